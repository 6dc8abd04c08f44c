"""Stochastic rounding to 16 bits, for weights and outputs that include an adapter's update.

The base weight is exact in 16 bits, and most of a small adapter's entries are under half its spacing. Rounding to the
nearest value would give the base weight back. Here a value rounds up with probability equal to its fractional part.
"""

from functools import cache

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 mantissa
QUIET_NAN = 0x7FC00000
NOISE_LENGTH = 65521  # a prime, so that its period aligns with no row length


def round_stochastically(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 `values` of any shape to `dtype`, without bias. `values` is overwritten.

    The noise is fixed, so every rank, engine and resumed run gets the same result from the same values.
    """
    if dtype not in DROPPED_BITS:
        return values.to(dtype)
    values = values.contiguous()
    bits, noise = values.view(-1).view(torch.int32), _generate_noise(DROPPED_BITS[dtype], values.device)
    bits.clamp_(max=QUIET_NAN)  # CUDA's NaN has every mantissa bit set, so noise would overflow it to -0
    periods, remainder = bits.tensor_split([len(bits) - len(bits) % NOISE_LENGTH])
    periods.view(-1, NOISE_LENGTH).add_(noise)
    remainder.add_(noise[: len(remainder)])
    bits.bitwise_and_(-(2 ** DROPPED_BITS[dtype]))
    return values.to(dtype)


def add_stochastically(outputs: Tensor, update: Tensor, fused: bool = False) -> Tensor:
    """Add two tensors [..., width], and round the sum to the dtype of `outputs`. `fused` selects a Triton kernel."""
    if not fused or outputs.dtype not in DROPPED_BITS:
        return round_stochastically(outputs.float() + update, outputs.dtype)
    from rollouts.kernels.rounded_sum import add_with_noise

    bit_count = DROPPED_BITS[outputs.dtype]
    noise = _generate_noise(bit_count, outputs.device)
    return add_with_noise(outputs.contiguous(), update.contiguous(), noise, bit_count, QUIET_NAN)


@cache
def _generate_noise(bit_count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**bit_count, (NOISE_LENGTH,), generator=generator, dtype=torch.int32).to(device)
