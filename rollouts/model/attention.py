"""The attention function for packed sequences, registered with transformers. It delegates each layer to a Layout.

The model receives one sequence of N tokens with their position ids, and builds no mask. Only the layout knows which
tokens attend to each other. Shapes: K key-value heads, R query heads per key-value head, head dimension D.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, PretrainedConfig, PreTrainedModel

ATTENTION_NAME = "grpo_layout"


class Span(NamedTuple):
    """The index ranges of one text in a packed sequence, in order. Only `queries` is not shared with other texts."""

    shared_prefix: range  # the common prefix of all prompts
    prompt: range  # for a completion, the rest of its prompt
    queries: range

    @property
    def length(self) -> int:
        return sum(map(len, self))


def concatenate_ranges(parts: Iterable[range]) -> Tensor:
    """Return the indices in all `parts`, in order, as one tensor."""
    return torch.cat([torch.arange(part.start, part.stop) for part in parts])


@dataclass(frozen=True)
class AttentionLayer:
    """The attention settings of one decoder layer."""

    index: int
    scale: float
    window: int | None  # a token attends to itself and window - 1 earlier positions
    softcap: float | None
    dropout: float  # of attention weights; 0 unless the model is in train mode
    has_fp32_scores: bool = False  # whether scores are fp32, regardless of the compute dtype


class Layout(Protocol):
    """The inputs of one forward pass, and the attention pattern between its tokens."""

    token_ids: Tensor  # [N]
    positions: Tensor
    images: tuple[Tensor, Tensor] | None  # token indices [M], and the image embeddings [M, hidden] that replace them

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention output [N, K, R, D] for query [N, K, R, D], and key and value [N, K, D]."""


def get_kv_shape(config: PretrainedConfig) -> tuple[int, int, int]:
    """Return the shape (layers, K, D) of one token's cached keys or values."""
    config = config.get_text_config()
    head_count = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
    return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or head_count, head_size


def compute_kv_bytes_per_token(config: PretrainedConfig, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in all layers."""
    return 2 * math.prod(get_kv_shape(config)) * dtype.itemsize


def compute_hidden_states(model: PreTrainedModel, layout: Layout) -> Tensor:
    """Run the language model on `layout`, and return the input of the output head, [N, hidden]."""
    embeddings = model.get_input_embeddings()(layout.token_ids)
    if layout.images:
        embeddings = embeddings.index_copy(0, layout.images[0], layout.images[1].to(embeddings.dtype))
    inputs = {"inputs_embeds": embeddings[None], "position_ids": layout.positions[None]}
    with use_layout_attention(model):
        return get_language_model(model)(**inputs, use_cache=False, layout=layout).last_hidden_state[0]


@contextmanager
def use_layout_attention(model: PreTrainedModel) -> Iterator[None]:
    """Select our attention function. Outside this context the model's own forward pass and `generate` still work."""
    config = get_language_model(model).config
    previous, config._attn_implementation_internal = config._attn_implementation, ATTENTION_NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = previous


def get_language_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the decoder, without the output head and any vision encoder."""
    return getattr(model.base_model, "text_model", model.base_model)


def apply_softcap(values: Tensor, cap: float | None) -> Tensor:
    """Bound `values` smoothly to (-cap, cap), unless `cap` is None."""
    return values if cap is None else torch.tanh(values / cap) * cap


def _forward_attention(
    module: Any,
    query: Tensor,  # [1, K * R, N, D]
    key: Tensor,  # [1, K, N, D]
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast, rotary embeddings leave the query and the key in fp32.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    # 16-bit scores are faster only on a CPU in bf16, and too imprecise for Qwen2, whose key biases are in the hundreds.
    has_fp32_scores = value.is_cuda or value.dtype == torch.float16 or module.config.model_type == "qwen2"
    layer = AttentionLayer(module.layer_idx, scaling, sliding_window, softcap, dropout, has_fp32_scores)
    output = layout.compute_attention(layer, query.unflatten(1, (key.shape[1], -1)), key, value)
    return output.flatten(1, 2)[None], None


AttentionInterface.register(ATTENTION_NAME, _forward_attention)
