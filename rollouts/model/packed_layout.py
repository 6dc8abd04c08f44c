"""Sequence packing with prefix sharing: the common prefix once, then the rest of each prompt and its completions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollouts.model.attention import AttentionLayer, Span, concatenate_ranges
from rollouts.model.device import copy_to_device
from rollouts.model.tiled_attention import TiledAttention
from rollouts.model.varlen_attention import VarlenAttention
from rollouts.model.vision import ImageEmbeddings


def find_common_prefix(prompts: list[list[int]]) -> list[int]:
    """Return the longest common prefix of `prompts` without their last tokens, whose hidden states each one needs."""
    sequences = [prompt[:-1] for prompt in prompts]
    first, last = min(sequences), max(sequences)  # in sorted order, these two share the least
    return first[: next((index for index, token in enumerate(first) if token != last[index]), len(first))]


class PackedLayout:
    """The tokens, positions and attention pattern of one packed sequence."""

    def __init__(
        self,
        groups: Sequence[tuple[list[int], Sequence[list[int]]]],
        device: torch.device,
        fused: bool = False,
        image_embeddings: Sequence[ImageEmbeddings | None] = (),
    ) -> None:
        """`groups` holds each prompt's token ids with those of its completions. `image_embeddings` is per prompt."""
        images = {index: embeddings for index, embeddings in enumerate(image_embeddings) if embeddings}
        # The shared prefix ends before any image, because different images have equal token ids.
        first_image = min((embeddings.positions[0] for embeddings in images.values()), default=None)
        sequence = find_common_prefix([prompt for prompt, _ in groups])[:first_image]
        prefix = range(len(sequence))

        def append_tokens(token_ids: list[int]) -> range:
            sequence.extend(token_ids)
            return range(len(sequence) - len(token_ids), len(sequence))

        self.prompts: list[Span] = []
        self.completions: list[Span] = []
        spans = [Span(range(0), range(0), prefix)]
        for prompt_ids, completions in groups:
            prompt = Span(prefix, range(0), append_tokens(prompt_ids[len(prefix) :]))
            completion_spans = [Span(prefix, prompt.queries, append_tokens(token_ids)) for token_ids in completions]
            self.prompts.append(prompt)
            self.completions += completion_spans
            spans += [prompt, *completion_spans]
        self._spans = [span for span in spans if span.queries]
        self.token_ids = copy_to_device(torch.tensor(sequence), device)
        positions = [range(span.length - len(span.queries), span.length) for span in self._spans]
        self.positions = copy_to_device(concatenate_ranges(positions), device)
        self.images: tuple[Tensor, Tensor] | None = None
        if images:
            indices = [
                self.prompts[index].queries[position - len(prefix)]
                for index, embeddings in images.items()
                for position in embeddings.positions
            ]
            values = torch.cat([embeddings.values for embeddings in images.values()])
            self.images = copy_to_device(torch.tensor(indices), device), values
        self._tiles: dict[int | None, TiledAttention] = {}
        self._varlen = VarlenAttention(self._spans, device) if fused else None

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output [N, K, R, D] for query [N, K, R, D], and key and value [N, K, D]."""
        if self._varlen and layer.softcap is None and not layer.dropout:
            return self._varlen.compute_attention(layer, query, key, value)
        if layer.window not in self._tiles:
            self._tiles[layer.window] = TiledAttention(self._spans, self.positions, layer.window)
        return self._tiles[layer.window].compute_attention(layer, query, key, value)
