"""Checks of each GPU kernel against its PyTorch reference implementation."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor

from grpo.config import Recipe
from grpo.doctor.results import CheckFailure, CheckResult, CheckSkipped, run_check
from rollouts.local.engine import build_graph_trial, build_paged_attention_trial
from rollouts.model.device import Hardware
from rollouts.model.kernel_dispatch import (
    KERNEL_DEVICE_TYPES,
    LAYER_TRIALS,
    TOLERANCE,
    Trial,
    build_attention_trial,
    build_head_trial,
    compute_relative_error,
)
from rollouts.model.loading import ModelSource

FALLBACK_NOTE = "Until then, training uses the slower reference implementation."
REINSTALL_TORCH_FIX = f"Install the latest torch and NVIDIA driver. {FALLBACK_NOTE}"
INSTALL_TRITON_FIX = f"It needs Triton, a C compiler and Python's headers. {FALLBACK_NOTE}"


def check_kernels(
    recipe: Recipe, tiny_source: ModelSource, recipe_source: ModelSource | None, hardware: Hardware
) -> Iterator[CheckResult]:
    """Check each kernel. Those of the learner need no weights, so they use the shapes of the recipe's model."""
    source = recipe_source or tiny_source
    load_tiny_model = partial(tiny_source.load_model, hardware.device, hardware.dtype)
    checks: dict[str, tuple[Callable[[], Trial | None], str]] = {
        "attention kernel": (
            lambda: build_attention_trial(source, hardware),
            f"It needs an Ampere GPU or later. {REINSTALL_TORCH_FIX}",
        ),
        "compiled head": (
            lambda: build_head_trial(source, hardware, recipe.rollout.temperature),
            INSTALL_TRITON_FIX,
        ),
        **{name: (partial(build, source, hardware), INSTALL_TRITON_FIX) for name, build in LAYER_TRIALS.items()},
        "paged attention": (lambda: build_paged_attention_trial(tiny_source, load_tiny_model()), INSTALL_TRITON_FIX),
        "CUDA graphs": (
            lambda: build_graph_trial(tiny_source, load_tiny_model()),
            REINSTALL_TORCH_FIX,
        ),
        "4-bit layers": (
            lambda: _build_nf4_trial(tiny_source, hardware),
            "Install a bitsandbytes build for torch's CUDA version, or leave model.quantize unset.",
        ),
    }
    for name, (build_trial, fix) in checks.items():
        yield run_check(name, partial(_compare_with_reference, build_trial, hardware), fix)


def _compare_with_reference(build_trial: Callable[[], Trial | None], hardware: Hardware) -> str:
    if hardware.device.type not in KERNEL_DEVICE_TYPES:
        raise CheckSkipped("needs a GPU")
    trial = build_trial()
    if trial is None:
        raise CheckSkipped("not used with this model and dtype")
    error, limit = compute_relative_error(trial(True), trial(False)), TOLERANCE[hardware.dtype]
    detail = f"relative error {error:.1e}, limit {limit:g}"
    if not error <= limit:
        raise CheckFailure(detail)
    return detail


def _build_nf4_trial(source: ModelSource, hardware: Hardware) -> Trial:
    if not find_spec("bitsandbytes"):
        raise CheckSkipped("needs bitsandbytes")
    model = source.load_model(hardware.device, hardware.dtype, quantize=True)
    layer = next(module for module in model.modules() if type(module).__name__ == "Linear4bit")
    inputs = torch.randn(5, layer.in_features, device=hardware.device, dtype=hardware.dtype)
    weight = dequantize_module_weight(layer).to(inputs)
    bias = None if layer.bias is None else layer.bias.to(inputs)

    def run_trial(quantized: bool) -> list[Tensor]:
        """Run a batch and a single row, for which bitsandbytes uses a different kernel."""
        forward = layer if quantized else partial(torch.nn.functional.linear, weight=weight, bias=bias)
        return [forward(rows) for rows in (inputs, inputs[:1])]

    return run_trial
