"""Decoding attention over pages in PyTorch: the CPU's implementation, and the reference of the Triton kernel.

Each page is read once, for all rows that share it. It gives each of them a partial output and the log-sum-exp of its
scores. A row's output is the mean of its partial outputs, weighted by the softmax of those log-sum-exps.
Shapes are as in page_pool.py.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rollouts.local.page_pool import LayerPages, PageTable
from rollouts.model.attention import AttentionLayer, apply_softcap

MASKED_SCORE = -1e30  # finite, as a page may have no visible token


class _PoolBuffers(NamedTuple):
    """The tensors of one pool, with B = P * K matrices of Q = G * R queries."""

    query_indices: Tensor  # [B * G], into the queries as [N * K, R * D]
    query_rows: Tensor  # [B * G, R * D]
    queries: Tensor  # [B, Q, D], a view of `query_rows`
    scores: Tensor  # [B, Q, S]
    weights: Tensor  # [B, Q, S]
    partials: Tensor  # [B, Q, D]


class PagedAttention:
    """The attention of one decoding step. Its indices, masks and buffers serve all layers, which saves operations.

    A partial belongs to one query head and one page. The A partials are ordered by pool, page, K, G and R.
    """

    def __init__(self, tables: Sequence[PageTable], positions: Tensor, query: Tensor, page_size: int) -> None:
        """`tables` has one table for each pool. `query` [N, K, R, D] at `positions` [N] gives the shape and dtype."""
        _, head_count, repeat_count, head_size = query.shape
        self._tables, self._positions, self._head_shape = tables, positions, (head_count, repeat_count)
        self._masks: dict[int | None, list[Tensor]] = {}  # by window
        offsets = list(accumulate((table.page_rows.numel() * head_count * repeat_count for table in tables), initial=0))
        self._scores, self._weights = query.new_empty(2, offsets[-1], page_size)
        # One more partial, of weight 0, pads each row's list.
        self._partials = query.new_zeros(offsets[-1] + 1, head_size)
        self._logsumexps = query.new_full([offsets[-1] + 1], -torch.inf, dtype=torch.float32)
        heads, repeats = (torch.arange(size, device=query.device)[:, None] for size in self._head_shape)
        self._pools, partial_indices = list[_PoolBuffers](), []
        for table, (start, end) in zip(tables, pairwise(offsets), strict=True):
            page_count, group_size = table.page_rows.shape
            query_indices = (table.page_rows.clamp(min=0)[:, None] * head_count + heads).flatten()
            query_rows = query.new_empty(len(query_indices), repeat_count * head_size)
            parts = query_rows, self._scores[start:end], self._weights[start:end], self._partials[start:end]
            matrices = (part.view(page_count * head_count, group_size * repeat_count, -1) for part in parts)
            self._pools.append(_PoolBuffers(query_indices, query_rows, *matrices))
            entries = table.row_entries[:, None, None]  # [N, 1, 1, pages]
            blocks = (entries // group_size * head_count + heads[:, None]) * group_size + entries % group_size
            partial_indices.append(torch.where(entries < 0, offsets[-1], blocks * repeat_count + (repeats + start)))
        self._partial_indices = torch.cat(partial_indices, dim=-1).flatten(0, 2)  # [N * K * R, pages of a row]
        index_count, width = self._partial_indices.numel(), self._partial_indices.shape[1]
        self._bags = self._partial_indices.flatten(), torch.arange(0, index_count, width, device=query.device)

    def compute_attention(self, layer: AttentionLayer, query: Tensor, pages: Sequence[LayerPages]) -> Tensor:
        """Return the output [N, K, R, D] for query [N, K, R, D], given the layer's pages in each pool."""
        if layer.window not in self._masks:
            self._masks[layer.window] = [self._build_mask(table, layer.window) for table in self._tables]
        scores, weights, dtype = self._scores, self._weights, self._scores.dtype
        query_rows = query.to(dtype).reshape(-1, query.shape[2] * query.shape[3])
        for pool, (keys, _), mask in zip(self._pools, pages, self._masks[layer.window], strict=True):
            torch.index_select(query_rows, 0, pool.query_indices, out=pool.query_rows)
            torch.baddbmm(mask, pool.queries, keys[: mask.shape[0]].to(dtype), alpha=layer.scale, out=pool.scores)
            if layer.softcap is not None:
                torch.add(apply_softcap(pool.scores, layer.softcap), mask, out=pool.scores)
        torch.softmax(scores, -1, out=weights)
        torch.sub(scores.amax(-1), weights.amax(-1).float().log_(), out=self._logsumexps[:-1])
        for pool, (_, values) in zip(self._pools, pages, strict=True):
            torch.bmm(pool.weights, values[: pool.weights.shape[0]].to(dtype), out=pool.partials)
        factors = self._logsumexps.take(self._partial_indices).softmax(-1).view(-1)
        output = torch.embedding_bag(self._partials.float(), *self._bags, per_sample_weights=factors)[0]  # sums
        return output.to(query.dtype).view_as(query)

    def _build_mask(self, table: PageTable, window: int | None) -> Tensor:
        """Return the additive mask [P * K, G * R, S]."""
        starts, ends = table.page_spans[:, :, None, None].unbind(1)
        key_positions = starts + torch.arange(self._scores.shape[1], device=starts.device)
        distances = self._positions[table.page_rows.clamp(min=0)][:, :, None] - key_positions  # [P, G, S]
        is_visible = (distances >= 0) & (key_positions < ends)
        if window is not None:
            is_visible &= distances < window
        mask = torch.where(is_visible, 0.0, MASKED_SCORE).to(self._scores.dtype)[:, None, :, None]
        return mask.expand(-1, self._head_shape[0], -1, self._head_shape[1], -1).flatten(2, 3).flatten(0, 1)
