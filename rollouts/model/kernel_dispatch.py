"""Kernel dispatch: a GPU kernel is used only after it matches the PyTorch reference on this GPU and these shapes."""

import logging
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollouts.model.attention import AttentionLayer, get_kv_shape
from rollouts.model.device import Hardware
from rollouts.model.layer_operators import ACTIVATIONS, apply_gate, apply_rms_norm, apply_rotary
from rollouts.model.lm_head import compute_token_logprobs
from rollouts.model.loading import ModelSource
from rollouts.model.packed_layout import PackedLayout
from rollouts.model.rounding import add_stochastically

log = logging.getLogger(__name__)
KERNEL_DEVICE_TYPES = {"cuda"}
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}  # relative error in the L2 norm
HEAD_TRIAL_TOKENS = 300  # the compiler tunes its kernel for this count, which is near a training chunk's size
LAYER_TRIAL_TOKENS = 5

Trial = Callable[[bool], Sequence[Tensor]]  # returns the results of the kernel (True) or the reference (False)


def are_kernels_disabled() -> bool:
    """Return whether the user has turned off the GPU kernels and the fused layers."""
    return os.environ.get("GRPO_PLAIN_KERNELS") == "1"


def verify_kernel(name: str, hardware: Hardware, trial: Trial | None) -> bool:
    """Return whether to use the kernel. `trial` is None if the kernel does not apply to the model."""
    if trial is None or hardware.device.type not in KERNEL_DEVICE_TYPES or are_kernels_disabled():
        return False
    expected = trial(False)
    try:
        error = compute_relative_error(trial(True), expected)
    except Exception as exception:  # a driver, a compiler or a kernel can raise any type
        reason = f"it fails here ({type(exception).__name__}: {str(exception).strip()[:200]})"
    else:
        if error <= TOLERANCE[hardware.dtype]:
            return True
        reason = f"its results differ by {error:.1%}"
    log.warning("The slower reference implementation replaces %s, as %s.", name, reason)
    return False


def compute_relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error of any tensor, or NaN if one contains NaN."""
    pairs = zip(results, expected, strict=True)
    return torch.stack([torch.dist(a.float(), b.float()) / b.float().norm() for a, b in pairs]).max().item()


def has_fused_attention(source: ModelSource, hardware: Hardware) -> bool:
    """Return whether the variable-length attention kernel applies and passes its self-test."""
    return verify_kernel("variable-length attention", hardware, build_attention_trial(source, hardware))


def has_fused_head(source: ModelSource, hardware: Hardware, temperature: float | None) -> bool:
    """Return whether the compiled output head applies and passes its self-test."""
    return verify_kernel("the compiled output head", hardware, build_head_trial(source, hardware, temperature))


def build_attention_trial(source: ModelSource, hardware: Hardware) -> Trial | None:
    """Return the self-test of variable-length attention, or None if that kernel does not apply."""
    if not source.has_fast_path or hardware.dtype == torch.float32:
        return None
    config = source.config.get_text_config()
    _, kv_head_count, head_size = get_kv_shape(config)
    windows = (None, 7) if getattr(config, "sliding_window", None) else (None,)

    @torch.enable_grad()
    def run_trial(fused: bool) -> list[Tensor]:
        lengths = [(70, [3, 150, 1]), (5, []), (4, [40, 9])]  # of each prompt, and of its completions
        groups = [([0] * prompt, [[0] * length for length in completions]) for prompt, completions in lengths]
        layout = PackedLayout(groups, hardware.device, fused)
        kv_shape = (len(layout.positions), kv_head_count, head_size)
        query_shape = (*kv_shape[:2], config.num_attention_heads // kv_head_count, head_size)
        *inputs, grad_output = _create_random_tensors(hardware, query_shape, kv_shape, kv_shape, query_shape)
        results = []
        for window in windows:
            layer = AttentionLayer(0, 2 * head_size**-0.5, window, None, 0.0, has_fp32_scores=True)
            output = layout.compute_attention(layer, *inputs)
            results += [output, *torch.autograd.grad(output, inputs, grad_output)]
        return results

    return run_trial


def build_head_trial(source: ModelSource, hardware: Hardware, temperature: float | None) -> Trial | None:
    """Return the self-test of the compiled output head, or None if that kernel does not apply."""
    if not source.has_fast_path:
        return None
    processor = source.build_logits_processor(temperature)
    head_row_count = source.config.get_text_config().vocab_size  # with padding, to compile training's graphs

    @torch.enable_grad()
    def run_trial(fused: bool) -> list[Tensor]:
        hidden, weight = _create_random_tensors(hardware, (HEAD_TRIAL_TOKENS, 8), (head_row_count, 8))
        target_limit = processor.banned_token_id or processor.vocab_size
        targets = torch.arange(len(hidden), device=hardware.device) * 7919 % target_limit
        logprobs = compute_token_logprobs(hidden, weight, None, targets, processor, fused)
        no_grad_logprobs = compute_token_logprobs(hidden.detach(), weight.detach(), None, targets, processor, fused)
        return [logprobs, no_grad_logprobs, *torch.autograd.grad(logprobs.sum(), [hidden, weight])]

    return run_trial


def build_norm_trial(source: ModelSource, hardware: Hardware) -> Trial:
    """Return the self-test of the RMSNorm kernel, over a token's and a head's features."""

    def run_trial(fused: bool) -> list[Tensor]:
        results = []
        for width in (source.config.get_text_config().hidden_size, get_kv_shape(source.config)[2]):
            inputs, weight = _create_random_tensors(hardware, (LAYER_TRIAL_TOKENS, width), (width,))
            # As with an adapter, and as with full weights, which are fp32 under autocast.
            for tensors in ((inputs, weight.detach()), (inputs.float(), weight.float())):
                with hardware.autocast():
                    output = apply_rms_norm(*tensors, 1.0, 0.1, fused)
                results += _append_gradients([output], tensors)
        return results

    return torch.enable_grad()(run_trial)


def build_rotary_trial(source: ModelSource, hardware: Hardware) -> Trial:
    """Return the self-test of the rotary kernel."""
    _, kv_head_count, head_size = get_kv_shape(source.config)
    head_counts = source.config.get_text_config().num_attention_heads, kv_head_count, 1

    def run_trial(fused: bool) -> list[Tensor]:
        shapes = [(1, head_count, LAYER_TRIAL_TOKENS, head_size) for head_count in head_counts]
        query, key, angles = _create_random_tensors(hardware, *shapes)
        angles = angles.detach()[0, ..., : head_size // 2].repeat(1, 1, 2)
        return _append_gradients(apply_rotary(query, key, angles.cos(), angles.sin(), fused), [query, key])

    return torch.enable_grad()(run_trial)


def build_gate_trial(source: ModelSource, hardware: Hardware) -> Trial | None:
    """Return the self-test of the gated activation kernel, or None if the model has no such MLP."""
    width = getattr(source.config.get_text_config(), "intermediate_size", None)
    if not isinstance(width, int):
        return None

    def run_trial(fused: bool) -> list[Tensor]:
        gate, up = _create_random_tensors(hardware, *[(LAYER_TRIAL_TOKENS, width)] * 2)
        return _append_gradients([apply_gate(gate, up, name, fused) for name in ACTIVATIONS], [gate, up])

    return torch.enable_grad()(run_trial)


def build_sum_trial(source: ModelSource, hardware: Hardware) -> Trial | None:
    """Return the self-test of the LoRA sum kernel, on an update that rounding to nearest would lose."""
    if hardware.dtype == torch.float32:
        return None

    def run_trial(fused: bool) -> list[Tensor]:
        shape = LAYER_TRIAL_TOKENS, source.config.get_text_config().hidden_size
        outputs, update = _create_random_tensors(hardware, shape, shape)
        return [add_stochastically(outputs, update * torch.finfo(hardware.dtype).eps / 8, fused) - outputs]

    return torch.no_grad()(run_trial)


LAYER_TRIALS: dict[str, Callable[[ModelSource, Hardware], Trial | None]] = {
    "RMSNorm kernel": build_norm_trial,
    "rotary kernel": build_rotary_trial,
    "gate kernel": build_gate_trial,
    "LoRA sum kernel": build_sum_trial,
}


def _append_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `outputs`, followed by the gradients of a fixed combination of them for the trainable `inputs`."""
    weights = [torch.arange(output.numel()).sin().view(output.shape).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [tensor for tensor in inputs if tensor.requires_grad], weights)]


def _create_random_tensors(hardware: Hardware, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)  # leaves the global random state unchanged
    tensors = (torch.randn(shape, generator=generator) for shape in shapes)
    return [tensor.to(hardware.device, hardware.dtype).requires_grad_() for tensor in tensors]
