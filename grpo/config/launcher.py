"""Merges the settings that `accelerate launch` passes in the environment into a recipe. A conflict is an error."""

import json
import os
from pathlib import Path
from typing import Any

from grpo.config.recipe import Recipe
from grpo.config.schema import TrainConfig
from grpo.errors import InputError

# The recipe configures the optimizer, and the learner builds micro-batches by train.token_budget.
_RESERVED_DEEPSPEED_KEYS = (
    "optimizer",
    "scheduler",
    "gradient_clipping",
    "gradient_accumulation_steps",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
)
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def apply_launcher_settings(recipe: Recipe) -> Recipe:
    """Return `recipe` with accelerate's mixed precision and DeepSpeed settings."""
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        raise InputError("FSDP is not supported. Launch with --use_deepspeed, or with neither for data parallelism.")
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        raise InputError("fp8 is not supported. Omit --mixed_precision, or set it to bf16 or fp16.")
    train, model = recipe.train, recipe.model
    dtype = _DTYPES.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        train, dtype = _apply_deepspeed_settings(train, dtype)
    dtype = _merge_setting("model.dtype", None if model.dtype == "auto" else model.dtype, dtype)
    return recipe.model_copy(update={"train": train, "model": model.model_copy(update={"dtype": dtype or "auto"})})


def _apply_deepspeed_settings(train: TrainConfig, dtype: str | None) -> tuple[TrainConfig, str | None]:
    """Return `train` with the launcher's ZeRO settings, and the launcher's `dtype` merged with the DeepSpeed file's."""
    for key, expected in (("gradient_accumulation_steps", 1), ("gradient_clipping", train.max_grad_norm)):
        if (value := _read_accelerate_variable(key.upper())) and float(value) != expected:
            raise InputError(f"accelerate sets {key}={value}, which the recipe controls. Remove it from accelerate.")
    stage = _read_accelerate_variable("DEEPSPEED_ZERO_STAGE")
    devices = {
        target: _read_accelerate_variable(f"DEEPSPEED_OFFLOAD_{target.upper()}_DEVICE")
        for target in ("optimizer", "param")
    }
    zero_options: dict[str, Any] = {}
    if path := _read_accelerate_variable("DEEPSPEED_CONFIG_FILE"):
        zero_options, file_dtype = _read_deepspeed_config(Path(path))
        dtype = _merge_setting("the mixed precision in the DeepSpeed file", file_dtype, dtype)
        stage = zero_options.pop("stage", stage)
        devices = {
            target: zero_options.pop(f"offload_{target}", {}).get("device", devices[target]) for target in devices
        }
    if "nvme" in devices.values():
        raise InputError("Offloading to NVMe is not supported. Set the offload device to cpu.")
    offload = "all" if devices["param"] == "cpu" else "optimizer" if devices["optimizer"] == "cpu" else None
    zero_stage = _merge_setting("train.zero_stage", train.zero_stage, None if stage is None else int(stage))
    changes = {
        "zero_stage": 2 if zero_stage is None else zero_stage,
        "zero_options": zero_options | train.zero_options,
        "offload": _merge_setting("train.offload", train.offload, offload),
    }
    return train.model_copy(update=changes), dtype


def _read_accelerate_variable(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "none")
    return None if value.lower() in ("none", "auto", "") else value


def _merge_setting(key: str, value: Any, launcher_value: Any) -> Any:
    if None not in (value, launcher_value) and value != launcher_value:
        raise InputError(f"{key} is {value}, but accelerate sets {launcher_value}. Remove one of the two settings.")
    return launcher_value if value is None else value


def _read_deepspeed_config(path: Path) -> tuple[dict[str, Any], str | None]:
    """Return the `zero_optimization` section of a DeepSpeed config file, and the dtype that the file enables."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the DeepSpeed file {path}: {error}") from None
    for key in _RESERVED_DEEPSPEED_KEYS:
        if config.get(key, "auto") != "auto":
            raise InputError(f"{path} sets {key}, which the recipe controls. Remove it from that file.")
    zero_options = {key: value for key, value in config.get("zero_optimization", {}).items() if value != "auto"}
    enabled_dtypes = (dtype for key, dtype in _DTYPES.items() if config.get(key, {}).get("enabled") is True)
    return zero_options, next(enabled_dtypes, None)
