"""The stochastically rounded sum of a layer's output and its adapter's, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_WIDTH = 1024


@triton.jit
def _add_kernel(
    first, second, noise, outputs, width,
    noise_length: tl.constexpr, kept_bits: tl.constexpr, max_bits: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(1) * block_width + tl.arange(0, block_width)
    row_start, mask = tl.program_id(0).to(tl.int64) * width, columns < width
    indices = row_start + columns
    total = tl.load(first + indices, mask).to(tl.float32) + tl.load(second + indices, mask).to(tl.float32)
    bits = tl.minimum(total.to(tl.int32, bitcast=True), max_bits)
    bits += tl.load(noise + ((row_start % noise_length).to(tl.int32) + columns) % noise_length)
    tl.store(outputs + indices, (bits & kept_bits).to(tl.float32, bitcast=True), mask)


def add_with_noise(first: Tensor, second: Tensor, noise: Tensor, dropped_bit_count: int, max_bits: int) -> Tensor:
    """Add contiguous tensors [..., width] in fp32, add the periodic int32 `noise` to the bits, and truncate them."""
    outputs, width = torch.empty_like(first), first.shape[-1]
    grid = first.numel() // width, -(-width // BLOCK_WIDTH)
    _add_kernel[grid](first, second, noise, outputs, width, len(noise), -(2**dropped_bit_count), max_bits, BLOCK_WIDTH)
    return outputs
