"""Memory planning: the token budget of a micro-batch, and when activation checkpointing is needed."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from grpo.config.schema import TrainConfig
from grpo.learner.packing import PackedSequence
from grpo.learner.policy import Policy
from grpo.types import EpisodeGroup
from rollouts.model.attention import compute_kv_bytes_per_token, get_language_model

# Enough tokens to saturate the matrix multiplications. A larger micro-batch would only use more memory.
BASE_TOKEN_BUDGET = {"cpu": 1280, "cuda": 8192}
MAX_NARROW_HIDDEN_SIZE = 2048  # a wider model saturates a GPU with half of the tokens
FUSED_ACTIVATION_FRACTION = 0.625  # of `count_activation_elements`, as the GPU kernels save fewer tensors
MAX_ACTIVATION_FRACTION = 0.7  # of the free memory; above it, activations are checkpointed
MAX_UNSHARDED_GRADIENT_BYTES = 2**31  # for the default of train.reduce_once


def should_reduce_once(config: TrainConfig, trainable_count: int) -> bool:
    """Return whether ZeRO-2 or 3 accumulates an unsharded gradient and reduces it once, as ZeRO-1 always does."""
    if (config.zero_stage or 0) < 2:
        return False
    if config.reduce_once is not None:
        return config.reduce_once
    return not config.offload and 4 * trainable_count <= MAX_UNSHARDED_GRADIENT_BYTES


def get_base_token_budget(config: PretrainedConfig, device_type: str, is_sharded: bool) -> int:
    """Return the default budget without prompts. ZeRO-3 keeps the larger one, as it communicates per micro-batch."""
    is_halved = device_type == "cuda" and config.get_text_config().hidden_size > MAX_NARROW_HIDDEN_SIZE
    return BASE_TOKEN_BUDGET[device_type] // (2 if is_halved and not is_sharded else 1)


def compute_token_budget(policy: Policy, groups: Sequence[EpisodeGroup], requested_budget: int | None) -> int:
    """Return the maximum input tokens per micro-batch.

    The default grows with the longest prompt, because every part of a split group recomputes its prompt.
    """
    if not policy.source.has_fast_path:
        return 1  # one episode per micro-batch
    if requested_budget:
        return requested_budget
    base_budget = get_base_token_budget(policy.source.config, policy.hardware.device.type, policy.is_sharded)
    return base_budget + 2 * max(len(group.prompt_ids) for group in groups)


def find_linear_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Return the linear layers inside the decoder layers by name, excluding LoRA's."""
    modules = get_language_model(model).named_modules()
    layers = [(name, layer) for name, layer in modules if isinstance(layer, GradientCheckpointingLayer)]
    children = (item for name, layer in layers for item in layer.named_modules(prefix=name))
    return {name: module for name, module in children if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name}


def count_activation_elements(linears: Iterable[Any]) -> int:
    """Return an upper bound on the activations saved per token.

    Each linear layer saves its input and output, and the operations between the layers save at most as much.
    """
    return 2 * sum(
        layer.in_features + layer.out_features if isinstance(layer, nn.Linear) else sum(layer.weight.shape)
        for layer in linears
    )


def get_activation_fraction(config: PretrainedConfig, has_fused_attention: bool, has_dropout: bool) -> float:
    """Return the fraction of `count_activation_elements` that bounds what a backward pass saves."""
    has_softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return FUSED_ACTIVATION_FRACTION if has_fused_attention and not (has_softcap or has_dropout) else 1.0


def estimate_activation_bytes_per_token(policy: Policy) -> int:
    """Return an upper bound on the bytes saved per token for the backward pass."""
    has_dropout = any(isinstance(module, nn.Dropout) and module.p for module in policy.modules())
    fraction = get_activation_fraction(policy.source.config, bool(policy.fused_attention), has_dropout)
    element_count = count_activation_elements(find_linear_layers(policy.model).values())
    return round(fraction * element_count * policy.hardware.dtype.itemsize)


def estimate_prompt_kv_bytes(policy: Policy, pack: PackedSequence) -> int:
    """Return the bytes of the prompt keys and values that variable-length attention copies for each completion."""
    if not policy.fused_attention:
        return 0
    copied_token_count = sum(len(group.prompt_ids) * len(group.episodes) for group in pack.groups)
    return copied_token_count * compute_kv_bytes_per_token(policy.source.config, policy.hardware.dtype)


def needs_activation_checkpointing(policy: Policy, packs: Iterable[PackedSequence], bytes_per_token: int) -> bool:
    """Return whether the activations of the largest of `packs` would not fit in this rank's free memory."""
    peak_bytes = max(
        (pack.size * bytes_per_token + estimate_prompt_kv_bytes(policy, pack) for pack in packs), default=0
    )
    if policy.hardware.dtype != torch.float32 and not policy.is_sharded:  # backward keeps autocast's copies
        peak_bytes += policy.hardware.dtype.itemsize * sum(map(torch.numel, policy.get_trainable_parameters().values()))
    return peak_bytes > policy.hardware.get_free_memory() * MAX_ACTIVATION_FRACTION
