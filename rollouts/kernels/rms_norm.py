"""RMSNorm and its gradient, each in one pass over the rows: x / sqrt(mean(x^2) + epsilon) * (weight + offset)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_ELEMENTS = 4096  # a program takes as many whole rows as fit, and at least one
BLOCKS_PER_PARTIAL_SUM = 8  # of the weight's gradient


@triton.jit
def _load_normalized_rows(inputs, block_index, row_count, epsilon, columns, width, block_rows: tl.constexpr):
    rows = block_index.to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    indices, mask = rows * width + columns, (rows < row_count) & (columns < width)
    values = tl.load(inputs + indices, mask, 0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / width + epsilon)
    return values * inverse_rms, inverse_rms, indices, mask


@triton.jit(do_not_specialize=["row_count"])
def _normalize_kernel(
    inputs, weight, outputs, row_count, offset, epsilon,
    width: tl.constexpr, block_rows: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, block_width)[None, :]
    scale = tl.load(weight + columns, columns < width, 0).to(tl.float32) + offset
    normalized, _, indices, mask = _load_normalized_rows(
        inputs, tl.program_id(0), row_count, epsilon, columns, width, block_rows
    )
    tl.store(outputs + indices, normalized * scale, mask)


@triton.jit(do_not_specialize=["row_count"])
def _differentiate_kernel(
    inputs, weight, grad_outputs, grad_inputs, partial_sums, row_count, offset, epsilon,
    block_count: tl.constexpr, width: tl.constexpr, block_rows: tl.constexpr, block_width: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, block_width)[None, :]
    scale = tl.load(weight + columns, columns < width, 0).to(tl.float32) + offset
    grad_weight = tl.zeros((block_rows, block_width), tl.float32)
    for index in range(block_count):
        normalized, inverse_rms, indices, mask = _load_normalized_rows(
            inputs, tl.program_id(0) * block_count + index, row_count, epsilon, columns, width, block_rows
        )
        gradient = tl.load(grad_outputs + indices, mask, 0).to(tl.float32)
        grad_weight += tl.where(mask, gradient * normalized, 0.0)
        gradient *= scale
        projection = tl.sum(gradient * normalized, axis=1)[:, None] / width
        tl.store(grad_inputs + indices, (gradient - normalized * projection) * inverse_rms, mask)
    if partial_sums is not None:
        row = partial_sums + tl.program_id(0).to(tl.int64) * width
        tl.store(row + columns, tl.sum(grad_weight, axis=0)[None, :], columns < width)


def _choose_blocks(width: int) -> dict[str, int]:
    block_width = triton.next_power_of_2(width)
    block_rows, warp_count = max(1, BLOCK_ELEMENTS // block_width), 8 if block_width <= BLOCK_ELEMENTS else 16
    return {"width": width, "block_rows": block_rows, "block_width": block_width, "num_warps": warp_count}


def normalize_rows(inputs: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Return the normalized rows in `dtype`, for contiguous inputs [N, width] and weight [width]."""
    outputs, blocks = torch.empty_like(inputs, dtype=dtype), _choose_blocks(inputs.shape[1])
    grid = (-(-len(inputs) // blocks["block_rows"]),)
    _normalize_kernel[grid](inputs, weight, outputs, len(inputs), offset, epsilon, **blocks)
    return outputs


def compute_gradients(
    inputs: Tensor, weight: Tensor, offset: float, epsilon: float, grad_outputs: Tensor, needs_grad_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients for `inputs` and, if requested, for `weight`. grad_outputs [N, width] is contiguous."""
    row_count, width = inputs.shape
    grad_inputs, blocks = torch.empty_like(inputs), _choose_blocks(width)
    block_count = BLOCKS_PER_PARTIAL_SUM if needs_grad_weight else 1
    program_count = -(-row_count // (blocks["block_rows"] * block_count))
    partial_sums = inputs.new_empty(program_count, width, dtype=torch.float32) if needs_grad_weight else None
    _differentiate_kernel[(program_count,)](
        inputs, weight, grad_outputs, grad_inputs, partial_sums, row_count, offset, epsilon, block_count, **blocks
    )
    return grad_inputs, None if partial_sums is None else partial_sums.sum(0)
