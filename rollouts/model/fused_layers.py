"""Replace the forward passes of a model's norms, rotary embeddings and MLPs with those of layer_operators.py.

No module is recognized by its class. A replacement is installed only if it reproduces the module's own forward pass on
random inputs, and it runs only inside `compute_hidden_states`, so any other call of the model is unchanged.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from rollouts.model.attention import ATTENTION_NAME, get_language_model
from rollouts.model.device import Hardware
from rollouts.model.kernel_dispatch import LAYER_TRIALS, are_kernels_disabled, compute_relative_error, verify_kernel
from rollouts.model.layer_operators import ACTIVATIONS, apply_gate, apply_rms_norm, apply_rotary
from rollouts.model.loading import ModelSource

ROTARY_FUNCTION = "apply_rotary_pos_emb"  # a global that the attention modules of transformers call
MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")
MATCH_TOLERANCE = 1e-5  # in fp32; GELU differs from its tanh approximation by over 1e-4


def install_fused_layers(model: PreTrainedModel, source: ModelSource, hardware: Hardware) -> None:
    """Install the replacements in place. No weight is read, so the model may be sharded or on any device."""
    if not source.has_fast_path or are_kernels_disabled():
        return

    @cache
    def has_kernel(name: str) -> bool:
        return verify_kernel(f"the {name}", hardware, LAYER_TRIALS[name](source, hardware))

    language_model = get_language_model(model)
    replacements: dict[tuple[object, ...], Callable[..., Any] | None] = {}
    for module in language_model.modules():
        if hasattr(module, "lora_A"):
            module.has_fused_sum = has_kernel("LoRA sum kernel")
        if "forward" in vars(module):  # replaced by an earlier call, or by the user
            continue
        key = type(module), _get_epsilon(module), type(getattr(module, "act_fn", None))
        if key not in replacements:
            replacements[key] = next(_find_replacements(module, has_kernel), None)
        if forward := replacements[key]:
            module.forward = partial(_dispatch_forward, module, language_model.config, forward)


def _dispatch_forward(
    module: nn.Module, config: PretrainedConfig, forward: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    is_layout_pass = config._attn_implementation == ATTENTION_NAME
    return (forward if is_layout_pass else type(module).forward)(module, *arguments, **options)


def _forward_norm(module: Any, inputs: Tensor, offset: float, epsilon: float, fused: bool) -> Tensor:
    return apply_rms_norm(inputs, module.weight, offset, epsilon, fused)


def _forward_mlp(module: Any, inputs: Tensor, activation: str, fused: bool) -> Tensor:
    return module.down_proj(apply_gate(module.gate_proj(inputs), module.up_proj(inputs), activation, fused))


def _forward_attention(module: nn.Module, /, *arguments: Any, fused: bool, **options: Any) -> Any:
    return _replace_rotary_function(type(module).forward, fused)(module, *arguments, **options)


@cache
def _replace_rotary_function(forward: Callable[..., Any], fused: bool) -> Callable[..., Any]:
    """Return a copy of `forward` with its own globals, as patching the original's would affect every model."""
    original = inspect.unwrap(forward)
    namespace = original.__globals__ | {ROTARY_FUNCTION: partial(apply_rotary, fused=fused)}
    return FunctionType(original.__code__, namespace, None, original.__defaults__, original.__closure__)


def _get_epsilon(module: nn.Module) -> float | None:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _find_replacements(module: nn.Module, has_kernel: Callable[[str], bool]) -> Iterator[Callable[..., Any]]:
    """Yield the forward functions that match that of `module`, which runs as a copy with small random weights."""
    create_random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    own_forward = type(module).forward
    own_function = inspect.unwrap(own_forward)
    if (epsilon := _get_epsilon(module)) and list(module._parameters) == ["weight"] and not module._modules:
        probe = copy.copy(module)
        probe._parameters = {"weight": nn.Parameter(create_random(8))}
        inputs = create_random(1, 3, 8) * epsilon**0.5  # so small that epsilon affects the result
        for offset in (0.0, 1.0):  # Gemma stores its weight minus 1
            forward = partial(_forward_norm, offset=offset, epsilon=epsilon)
            if _has_same_results(own_forward, forward, probe, inputs):
                yield partial(forward, fused=has_kernel("RMSNorm kernel"))
    elif set(MLP_LAYERS) <= set(module._modules) <= {*MLP_LAYERS, "act_fn"}:
        layers: dict[str, Any] = {name: partial(torch.matmul, other=create_random(8, 8) / 3) for name in MLP_LAYERS}
        probe = copy.copy(module)
        probe._modules = module._modules | layers
        for activation in ACTIVATIONS:
            forward = partial(_forward_mlp, activation=activation)
            if _has_same_results(own_forward, forward, probe, create_random(1, 3, 8)) and has_kernel("gate kernel"):
                yield partial(forward, fused=True)  # without the kernel, the module's own pass is as fast
    elif isinstance(own_function, FunctionType) and ROTARY_FUNCTION in own_function.__code__.co_names:
        states, angles = create_random(2, 1, 2, 3, 8), create_random(1, 3, 4).repeat(1, 1, 2)
        own_rotary = own_function.__globals__.get(ROTARY_FUNCTION)
        if own_rotary and _has_same_results(own_rotary, apply_rotary, *states, angles.cos(), angles.sin()):
            yield partial(_forward_attention, fused=has_kernel("rotary kernel"))


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _has_same_results(original: Callable[..., Any], replacement: Callable[..., Any], *arguments: Any) -> bool:
    try:
        error = compute_relative_error(replacement(*arguments, fused=False), original(*arguments))
    except Exception:  # a module of another design, or a user's own kernel that needs a GPU
        return False
    return error <= MATCH_TOLERANCE
