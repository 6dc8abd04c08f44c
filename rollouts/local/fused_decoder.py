"""A fused inference pass for the standard pre-norm decoder layer, with about a third of transformers' operations.

A decoding step of a few rows is bound by the number of operations as much as by reading the weights. No layer is
recognized by its class: it is fused only if the fused pass reproduces its own in fp32.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from transformers import PreTrainedModel

from rollouts.local.merged_linear import merge_linear_layers
from rollouts.model.attention import (
    AttentionLayer,
    Layout,
    compute_hidden_states,
    get_language_model,
    use_layout_attention,
)
from rollouts.model.kernel_dispatch import compute_relative_error

MATCH_TOLERANCE = 1e-4
PROBE_POSITIONS = [1, 5, 11]


class _FusedLayer:
    """The forward pass of `layer`, whose linear layers it merges."""

    def __init__(self, layer: Any, settings: AttentionLayer) -> None:
        attention, self._settings = layer.self_attn, settings
        self._head_size = attention.head_dim
        self._head_counts = [each.out_features // self._head_size for each in (attention.q_proj, attention.k_proj)]
        self._attention_norm, self._mlp_norm = map(_RmsNorm, (layer.input_layernorm, layer.post_attention_layernorm))
        self._head_norms = [
            _RmsNorm(getattr(attention, name)) for name in ("q_norm", "k_norm") if hasattr(attention, name)
        ]
        self._qkv = merge_linear_layers(attention, "q_proj", "k_proj", "v_proj")
        self._output = merge_linear_layers(attention, "o_proj")
        self._gate_up = merge_linear_layers(layer.mlp, "gate_proj", "up_proj")
        self._down = merge_linear_layers(layer.mlp, "down_proj")
        self._signs = layer.input_layernorm.weight.new_tensor([[-1], [1]])

    def __call__(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: Layout, **_: Any
    ) -> Tensor:
        """Map hidden states [1, N, hidden] to the next layer's, given cos and sin [1, N, D]."""
        row_count, head_size, (query_count, key_count) = hidden.shape[1], self._head_size, self._head_counts
        heads = self._qkv(self._attention_norm(hidden)).view(row_count, -1, head_size)
        query, key, value = heads.split_with_sizes([query_count, key_count, key_count], dim=1)
        for states, norm in zip((query, key), self._head_norms, strict=False):
            states.copy_(norm(states))
        halves = heads[:, : query_count + key_count].view(row_count, -1, 2, head_size // 2)
        cos, sin = (values.view(row_count, 1, 2, -1) for values in position_embeddings)
        torch.addcmul(halves * cos, halves.flip(2), sin * self._signs, out=halves)  # rotates the query and the key
        output = layout.compute_attention(self._settings, query.view(row_count, key_count, -1, head_size), key, value)
        hidden = self._output(output.reshape(1, row_count, -1)).add_(hidden)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=-1)
        return self._down(silu(gate).mul_(up)).add_(hidden)


class _RmsNorm:
    def __init__(self, module: Any) -> None:
        self._weight, self._epsilon, self._width = module.weight, module.variance_epsilon, len(module.weight)
        self._min_norm = self._weight.new_tensor((self._width * self._epsilon) ** 0.5, dtype=torch.float32)
        self._zero = self._weight.new_zeros(())

    def __call__(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu:
            return rms_norm(inputs, [self._width], self._weight, self._epsilon)
        # On a CPU, rms_norm is not one kernel, and takes three times as long for a few rows.
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32).hypot_(self._min_norm)
        return torch.addcmul(self._zero, inputs / norms, self._weight, value=self._width**0.5).to(inputs.dtype)


class _ProbeLayout:
    """Records what each layer passes to attention, and returns a function of all of it."""

    images: tuple[Tensor, Tensor] | None = None

    def __init__(self, device: torch.device) -> None:
        self.token_ids = self.positions = torch.tensor(PROBE_POSITIONS, device=device)
        self.layers: list[AttentionLayer] = []

    def compute_attention(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.layers.append(layer)
        return query + (key - 2 * value)[:, :, None]


@torch.no_grad()
def fuse_decoder_layers(model: PreTrainedModel) -> int:
    """Fuse the layers that match, and return their count. The model then runs only through `compute_hidden_states`."""
    decoder, layout, fused_count = get_language_model(model), _ProbeLayout(model.device), 0
    compute_hidden_states(model, layout)
    for layer, settings in zip(getattr(decoder, "layers", []), list(layout.layers), strict=False):
        with use_layout_attention(model):
            is_match = _matches_fused_pass(decoder, layer, settings, layout)
        if is_match:
            layer.forward = _FusedLayer(layer, settings)
            fused_count += 1
    return fused_count


def _matches_fused_pass(decoder: Any, layer: nn.Module, settings: AttentionLayer, layout: _ProbeLayout) -> bool:
    probe = copy.deepcopy(layer, {id(decoder.config): decoder.config}).float()
    generator = torch.Generator().manual_seed(0)
    # Small inputs, so that the layer's contribution is not lost in the residual.
    hidden = torch.randn(1, len(PROBE_POSITIONS), decoder.config.hidden_size, generator=generator, dtype=torch.float32)
    hidden = hidden.to(layout.positions.device) * 0.01
    try:
        inputs = {"position_embeddings": decoder.rotary_emb(hidden, layout.positions[None]), "layout": layout}
        expected = probe(hidden, attention_mask=None, **inputs)
        error = compute_relative_error([_FusedLayer(probe, settings)(hidden, **inputs) - hidden], [expected - hidden])
    except (AttributeError, TypeError, RuntimeError):  # a layer of another design
        return False
    return error <= MATCH_TOLERANCE
