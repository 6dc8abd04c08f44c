"""Packed attention in one call of FlashAttention's variable-length kernel, which needs a GPU and a 16-bit dtype."""

from collections.abc import Sequence
from inspect import signature
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rollouts.model.attention import AttentionLayer, Span, concatenate_ranges
from rollouts.model.device import copy_to_device

# torch 2.11 enables grouped-query attention automatically, and has no such argument.
GQA_ARGUMENTS: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


class VarlenAttention:
    """Treats each span as one sequence, whose keys are a copy of its prompt's keys followed by its own."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self._key_indices = copy_to_device(concatenate_ranges(part for span in spans for part in span), device)
        query_lengths, key_lengths = [len(span.queries) for span in spans], [span.length for span in spans]
        self._cumulative_lengths = [
            copy_to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
            for lengths in (query_lengths, key_lengths)
        ]
        self._max_lengths = max(query_lengths), max(key_lengths)

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output [N, K, R, D] for query [N, K, R, D], and key and value [N, K, D]."""
        # The kernel aligns a sequence's last query with its last key, which is what a completion needs.
        output = varlen_attn(
            query.flatten(1, 2).contiguous(),
            key.index_select(0, self._key_indices),
            value.index_select(0, self._key_indices),
            *(self._cumulative_lengths[0], self._cumulative_lengths[1], *self._max_lengths),
            scale=layer.scale,
            window_size=(layer.window - 1 if layer.window else -1, 0),
            **GQA_ARGUMENTS,
        )
        assert isinstance(output, Tensor)
        return output.view(query.shape)
