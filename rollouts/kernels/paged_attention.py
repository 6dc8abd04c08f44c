"""Decoding attention over pages in Triton. rollouts/local/paged_attention.py is its reference, and gives the method.

One program reads one page for one key-value head, so the work is even however uneven the lengths are.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

MERGE_BLOCK = 16  # partial outputs per iteration


def attend_pages(
    query: Tensor,
    positions: Tensor,
    pools: Sequence[tuple[Tensor, Tensor]],
    page_tables: Sequence[tuple[Tensor, Tensor]],
    row_entries: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """Return the output [N, K, R, D] for query [N, K, R, D] at `positions` [N].

    Each pool has keys [capacity * K, D, S] and values [capacity * K, S, D], and a table of page spans [P, 2] and page
    rows [P, G]. `row_entries` [N, pages] indexes the concatenated page rows of all pools, or is -1.
    """
    row_count, head_count, repeat_count, head_size = query.shape
    query = query if query.stride()[1:] == (repeat_count * head_size, head_size, 1) else query.contiguous()
    entry_counts = [page_rows.numel() for _, page_rows in page_tables]
    partials = query.new_empty(sum(entry_counts), *query.shape[1:], dtype=torch.float32)
    logsumexps = partials.new_empty(partials.shape[:-1])
    sizes = {"K": head_count, "R": repeat_count, "D": head_size, "BLOCK_D": max(16, triton.next_power_of_2(head_size))}
    offset = 0
    for (keys, values), (page_spans, page_rows), entry_count in zip(pools, page_tables, entry_counts, strict=True):
        page_count, group_size = page_rows.shape
        block_size = 16 if group_size * repeat_count <= 16 else 32
        _compute_partials[page_count, head_count, triton.cdiv(group_size * repeat_count, block_size)](
            *(query, positions, keys, values, page_spans, page_rows, partials, logsumexps),
            *(query.stride(0), offset, group_size, scale),
            **sizes,
            S=values.shape[1],
            BLOCK_Q=block_size,
            WINDOW=window or 0,
            SOFTCAP=softcap or 0.0,
        )
        offset += entry_count
    output = query.new_empty(query.shape)
    _merge_partials[row_count, head_count * repeat_count](
        partials, logsumexps, row_entries, output, row_entries.shape[1], **sizes, BLOCK_E=MERGE_BLOCK
    )
    return output


@triton.jit(do_not_specialize=["entry_offset", "group_size"])
def _compute_partials(
    query, positions, keys, values, page_spans, page_rows, partials, logsumexps,
    row_stride, entry_offset, group_size, scale,
    K: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, S: tl.constexpr, BLOCK_Q: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    page, head, first_query = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * BLOCK_Q
    if tl.load(page_rows + page * group_size + first_query // R) >= 0:  # a page's rows come before its padding
        queries = first_query + tl.arange(0, BLOCK_Q)
        entries = page * group_size + queries // R
        rows = tl.load(page_rows + entries, mask=queries < group_size * R, other=-1)
        query_heads, features, tokens = head * R + queries % R, tl.arange(0, BLOCK_D), tl.arange(0, S)
        query_mask = (rows >= 0)[:, None] & (features < D)[None, :]
        query_offsets = (rows * row_stride + query_heads * D)[:, None] + features[None, :]
        query_block = tl.load(query + query_offsets, mask=query_mask, other=0.0)

        query_positions = tl.load(positions + rows, mask=rows >= 0, other=0)
        key_positions = tl.load(page_spans + page * 2) + tokens
        is_written = key_positions < tl.minimum(tl.load(page_spans + page * 2 + 1), tl.max(query_positions) + 1)
        page_offset = (page * K + head) * (S * D)
        key_offsets = page_offset + features[:, None] * S + tokens[None, :]
        key_block = tl.load(keys + key_offsets, mask=(features < D)[:, None], other=0.0)
        scores = tl.dot(query_block, key_block, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # tanh
        is_visible = is_written[None, :]  # a shared page is a prompt's, which precedes all of its queries
        if WINDOW > 0:
            is_visible = is_visible & (query_positions[:, None] - key_positions[None, :] < WINDOW)
        scores = tl.where(is_visible, scores, -1e30)

        maxima = tl.max(scores, axis=1)
        weights = tl.exp(scores - maxima[:, None])
        sums = tl.sum(weights, axis=1)
        value_offsets = page_offset + tokens[:, None] * D + features[None, :]
        value_block = tl.load(values + value_offsets, mask=is_written[:, None] & (features < D)[None, :], other=0.0)
        outputs = tl.dot(weights.to(value_block.dtype), value_block, input_precision="ieee") / sums[:, None]
        targets = (entry_offset + entries) * (K * R) + query_heads
        tl.store(partials + targets[:, None] * D + features[None, :], outputs, mask=query_mask)
        tl.store(logsumexps + targets, maxima + tl.log(sums), mask=rows >= 0)


@triton.jit(do_not_specialize=["entry_count"])
def _merge_partials(
    partials, logsumexps, row_entries, output, entry_count,
    K: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    row, query_head, features = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)
    maximum, total = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    accumulator = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, entry_count, BLOCK_E):
        columns = start + tl.arange(0, BLOCK_E)
        entries = tl.load(row_entries + row * entry_count + columns, mask=columns < entry_count, other=-1)
        sources = entries * (K * R) + query_head
        scores = tl.load(logsumexps + sources, mask=entries >= 0, other=float("-inf"))
        mask = (entries >= 0)[:, None] & (features < D)[None, :]
        block = tl.load(partials + sources[:, None] * D + features[None, :], mask=mask, other=0.0)
        new_maximum = tl.maximum(maximum, tl.max(scores))
        weights, correction = tl.exp(scores - new_maximum), tl.exp(maximum - new_maximum)
        accumulator = accumulator * correction + tl.sum(weights[:, None] * block, axis=0)
        maximum, total = new_maximum, total * correction + tl.sum(weights)
    result = (accumulator / total).to(output.dtype.element_ty)
    tl.store(output + (row * K * R + query_head) * D + features, result, mask=features < D)
