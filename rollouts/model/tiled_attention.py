"""Tiled attention over a packed sequence in PyTorch operations, for any device, window, soft cap or dropout.

A tile has T consecutive queries and the S keys that any of them attends to. On a CPU its scores fit the cache.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollouts.model.attention import AttentionLayer, Span
from rollouts.model.device import copy_to_device, round_up_to_bucket

TILE_SIZE = {"cpu": 64, "cuda": 512}
MAX_SAVED_KEYS = 768  # a wider tile recomputes its scores in backward, so that memory is linear in length


@dataclass
class _Tile:
    queries: slice
    key_ranges: list[range]
    width: int  # S
    unmasked_count: int  # of leading keys, which every query attends to
    mask: Tensor | None = None

    def gather_keys(self, states: Tensor) -> Tensor:
        """Select [K, S, ...] from states [K, N, ...]."""
        return torch.cat([states[:, part.start : part.stop] for part in self.key_ranges], 1)

    def add_to_keys(self, totals: Tensor, values: Tensor) -> None:
        """Add values [K, S, D] to this tile's rows of totals [K, N, D]."""
        for part, addend in zip(self.key_ranges, values.split(list(map(len, self.key_ranges)), 1), strict=True):
            totals[:, part.start : part.stop].add_(addend)

    def gather_queries(self, states: Tensor) -> Tensor:
        """Select [K, T * R, D] from states [N, K, R, D]."""
        return states[self.queries].transpose(0, 1).flatten(1, 2)

    def set_queries(self, states: Tensor, values: Tensor) -> None:
        """Write values [K, T * R, D] to this tile's rows of states [N, K, R, D]."""
        states[self.queries] = values.unflatten(1, (-1, states.shape[2])).transpose(0, 1)


class _Weights(NamedTuple):
    """The attention weights of a tile. Each field is [K, T * R, S]."""

    probabilities: Tensor
    softcap_slopes: Tensor | None = None
    dropout_factors: Tensor | None = None

    def apply_dropout(self, values: Tensor) -> Tensor:
        return values if self.dropout_factors is None else values * self.dropout_factors


class TiledAttention:
    """The tiles of one packed sequence, for all layers with the same sliding window."""

    def __init__(self, spans: Sequence[Span], positions: Tensor, window: int | None) -> None:
        device, length = positions.device, len(positions)
        self._positions, self._window, self._indices = positions, window, torch.arange(length, device=device)
        bounds = torch.tensor(
            [[prefix.stop, prompt.start, prompt.stop, queries.start] for prefix, prompt, queries in spans]
        )
        query_counts = torch.tensor([len(span.queries) for span in spans])
        self._bounds = copy_to_device(bounds.repeat_interleave(query_counts, dim=0), device)
        self.tiles, span_starts = list[_Tile](), [span.queries.start for span in spans]
        for start in range(0, length, TILE_SIZE[device.type]):
            queries = slice(start, min(length, start + TILE_SIZE[device.type]))
            tile = _create_tile(spans[bisect_right(span_starts, start) - 1], queries, window or length, length)
            if tile.width - tile.unmasked_count <= MAX_SAVED_KEYS:
                tile.mask = self._build_mask(tile)
            self.tiles.append(tile)
        self.tiles.sort(key=lambda tile: -tile.width)  # so that each fits the blocks that the one before it freed

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output [N, K, R, D] for query [N, K, R, D], and key and value [N, K, D]."""
        scaled_key = (key.float() if layer.has_fp32_scores else key) * layer.scale
        scaled_key, value = (states.transpose(0, 1).contiguous() for states in (scaled_key, value))
        seed = int(torch.randint(2**62, ())) if layer.dropout else 0
        with torch.autocast(query.device.type, enabled=False):
            return _Attention.apply(query, scaled_key, value, self, layer, seed)

    def compute_weights(self, layer: AttentionLayer, tile: _Tile, query: Tensor, key: Tensor, seed: int) -> _Weights:
        """Return the weights for query [K, T * R, D] and key [K, S, D]. `seed` fixes the dropout mask."""
        scores, slopes, factors = torch.bmm(query, key.mT), None, None
        if layer.softcap:
            slopes = 1 - scores.div_(layer.softcap).tanh_().square()
            scores *= layer.softcap
        mask = self._build_mask(tile) if tile.mask is None else tile.mask
        scores.unflatten(1, (len(mask), -1))[..., tile.unmasked_count :].add_(mask)
        if layer.dropout:
            generator = torch.Generator(scores.device).manual_seed(seed + tile.queries.start)
            factors = torch.empty_like(scores).bernoulli_(1 - layer.dropout, generator=generator)
            factors /= 1 - layer.dropout or 1
        return _Weights(scores.softmax(-1), slopes, factors)

    def _build_mask(self, tile: _Tile) -> Tensor:
        """Return the additive mask [T, 1, masked keys], which is 0 within a token's prompt and its span so far."""
        queries, keys = self._indices[tile.queries, None], tile.gather_keys(self._indices[None])
        keys = keys[:, tile.unmasked_count :]
        prefix_stop, prompt_start, prompt_stop, span_start = self._bounds[tile.queries, None].unbind(-1)
        is_in_prompt = (keys < prefix_stop) | ((keys >= prompt_start) & (keys < prompt_stop))
        is_visible = is_in_prompt | ((keys >= span_start) & (keys <= queries))
        if self._window:
            is_visible &= self._positions[keys] > self._positions[queries] - self._window
        return torch.where(is_visible, 0.0, -torch.inf)[:, None]


class _Attention(torch.autograd.Function):
    """All tiles as one operation, as autograd would allocate a gradient of the whole sequence for each tile.

    Results are written to preallocated tensors. A small allocation that outlived a wide tile would split the
    block that its scores had freed, and glibc's heap would grow by one block for each tile.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, attention: TiledAttention, layer: AttentionLayer, seed: int
    ) -> Tensor:
        """query [N, K, R, D], key and value [K, N, D] -> [N, K, R, D]. `key` is scaled, and has the scores' dtype."""
        output, saved = query.new_empty(query.shape), list[Tensor | None]()
        saves_weights = any(ctx.needs_input_grad) and not (layer.softcap or layer.dropout)
        for tile in attention.tiles:
            tile_query = tile.gather_queries(query).to(key.dtype)
            weights = attention.compute_weights(layer, tile, tile_query, tile.gather_keys(key), seed)
            dropped = weights.apply_dropout(weights.probabilities).to(value.dtype)
            tile.set_queries(output, torch.bmm(dropped, tile.gather_keys(value)))
            saved.append(weights.probabilities if saves_weights and tile.width <= MAX_SAVED_KEYS else None)
            del weights, dropped
        ctx.save_for_backward(query, key, value, *saved)
        ctx.settings = attention, layer, seed
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *saved), (attention, layer, seed) = ctx.saved_tensors, ctx.settings
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        for tile, probabilities in zip(attention.tiles, saved, strict=True):
            tile_query, tile_key = tile.gather_queries(query).to(key.dtype), tile.gather_keys(key)
            if probabilities is None:
                weights = attention.compute_weights(layer, tile, tile_query, tile_key, seed)
            else:
                weights = _Weights(probabilities)
            gradient = tile.gather_queries(grad_output)
            dropped = weights.apply_dropout(weights.probabilities).to(value.dtype)
            tile.add_to_keys(grad_value, torch.bmm(dropped.mT, gradient))
            gradient = weights.apply_dropout(torch.bmm(gradient, tile.gather_keys(value).mT).to(key.dtype))
            gradient = torch._softmax_backward_data(gradient, weights.probabilities, -1, key.dtype)
            if weights.softcap_slopes is not None:
                gradient *= weights.softcap_slopes
            tile.set_queries(grad_query, torch.bmm(gradient, tile_key))
            tile.add_to_keys(grad_key, torch.bmm(gradient.mT, tile_query))
            del weights, dropped, gradient
        return grad_query, grad_key, grad_value, None, None, None


def _create_tile(span: Span, queries: slice, window: int, length: int) -> _Tile:
    """Return the tile of `queries`, the first of which is in `span`, in a sequence of `length` tokens."""
    # A later span in the tile attends no further back than the first, except to the ranges that they share.
    shared = [part[-window:] for part in (span.shared_prefix, span.prompt) if part]
    start = max(span.queries.start, queries.start - window + 1)
    width = sum(map(len, shared)) + queries.stop - start
    # Later tokens, which the mask excludes, pad the width to one of few values.
    padding = min(round_up_to_bucket(width, 16) - width, length - queries.stop)
    is_causal = queries.stop <= span.queries.stop and span.length <= window
    unmasked_count = width - (queries.stop - queries.start) if is_causal else 0
    return _Tile(queries, [*shared, range(start, queries.stop + padding)], width + padding, unmasked_count)
