"""Rotary embeddings of the query and the key in one launch. Feature i of a head is paired with feature i + D / 2."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotate_heads(
    inputs, outputs, cos, sin, sign, head_count: tl.constexpr, half: tl.constexpr, block_half: tl.constexpr
):
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, block_half)[None, :]
    cosines = tl.load(cos + token * 2 * half + features, features < half).to(tl.float32)
    sines = tl.load(sin + token * 2 * half + features, features < half).to(tl.float32) * sign
    for first_head in tl.static_range(0, head_count, 16):
        heads = first_head + tl.arange(0, 16)[:, None]
        indices, mask = (token * head_count + heads) * 2 * half + features, (heads < head_count) & (features < half)
        first = tl.load(inputs + indices, mask).to(tl.float32)
        second = tl.load(inputs + indices + half, mask).to(tl.float32)
        tl.store(outputs + indices, first * cosines - second * sines, mask)
        tl.store(outputs + indices + half, second * cosines + first * sines, mask)


@triton.jit
def _rotate_kernel(
    query, key, rotated_query, rotated_key, cos, sin, sign,
    query_heads: tl.constexpr, key_heads: tl.constexpr, half: tl.constexpr, block_half: tl.constexpr,
):  # fmt: skip
    _rotate_heads(query, rotated_query, cos, sin, sign, query_heads, half, block_half)
    _rotate_heads(key, rotated_key, cos, sin, sign, key_heads, half, block_half)


def rotate_pairs(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: float) -> tuple[Tensor, Tensor]:
    """Rotate query [N, heads, D] and key [N, K, D] by `sign` times the angles of cos and sin [N, D], all contiguous."""
    outputs, half = (torch.empty_like(query), torch.empty_like(key)), query.shape[2] // 2
    _rotate_kernel[(len(query),)](
        query, key, *outputs, cos, sin, sign, query.shape[1], key.shape[1], half, triton.next_power_of_2(half)
    )
    return outputs
