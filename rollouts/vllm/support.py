"""Compatibility checks of the installed vLLM with a device, a dtype and a model."""

import os
from typing import Any

import torch

from rollouts.model.loading import ModelSource
from rollouts.vllm.config import get_environment_defaults

IMPLEMENTATION_ARGUMENTS = {"model_impl", "hf_overrides", "trust_remote_code"}  # they select the model's class


def find_device_incompatibility(device_type: str) -> str | None:
    """Return why vLLM cannot run on `device_type`, or None if it can."""
    os.environ.update(get_environment_defaults(device_type))  # vLLM reads some of these on import
    from vllm.platforms import current_platform

    if current_platform.device_type != device_type:
        return f"this build of vLLM cannot run on {device_type}"
    return None


def find_dtype_incompatibility(dtype: torch.dtype, device_type: str) -> str | None:
    """Return why vLLM's LoRA layers cannot run in `dtype`, or None if they can."""
    if device_type == "cuda" and dtype == torch.float32:
        return "vLLM's LoRA kernels need a 16-bit dtype"
    return None


def find_model_incompatibility(
    source: ModelSource, device_type: str, with_lora: bool, engine_arguments: dict[str, Any]
) -> str | None:
    """Return why vLLM cannot run the model, with LoRA layers if `with_lora` is set, or None if it can."""
    os.environ.update(get_environment_defaults(device_type))
    from vllm.config import ModelConfig

    options = {name: engine_arguments[name] for name in engine_arguments.keys() & IMPLEMENTATION_ARGUMENTS}
    try:
        config = ModelConfig(source.path, revision=source.commit, **options)
    except ValueError as error:
        reason = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)  # pydantic wraps it
        return f"vLLM cannot load {source.config.model_type} ({reason[:200]})"
    if with_lora and not config.is_lora_supported:
        return f"vLLM has no LoRA layers for {source.config.model_type}"
    return None
