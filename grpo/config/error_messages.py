"""Converts pydantic's validation errors to messages that name the recipe key and the fix."""

import difflib
from typing import Any

from pydantic import ValidationError

from grpo.config.algorithms import list_algorithms_with_key
from grpo.config.keys import get_key_types
from grpo.config.migrations import RENAMED_KEYS
from grpo.config.schema import EvalConfig
from grpo.errors import InputError

_UNSUPPORTED_SAMPLING_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty")
_TRL_EQUIVALENTS = {
    "learning_rate": "train.lr",
    "lr_scheduler_type": "train.schedule",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "warmup_ratio": "train.warmup_steps",
    "save_steps": "train.save_every",
    "per_device_train_batch_size": "train.prompts",
    "gradient_accumulation_steps": "train.prompts",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_tokens",
    "use_vllm": "rollout.engine",
    "epsilon": "algorithm.clip",
    "num_iterations": "algorithm.passes",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "target_modules": "lora.targets",
}
_SENSITIVE_KEYS = {"judge", "endpoint", "servers"}  # their values may contain credentials, and are not quoted


def convert_validation_error(error: ValidationError) -> InputError:
    """Return an InputError with one line for each invalid key."""
    return InputError("\n".join(map(_format_error, error.errors())))


def _format_error(error: Any) -> str:
    key = ".".join(str(part) for part in error["loc"] if part not in ("<one>", "<list>"))
    if error["type"] == "extra_forbidden":
        return _format_unknown_key(key, section=error["loc"][0], name=error["loc"][-1])
    if error["type"] == "missing":
        return f"{key} is required."
    if error["type"] == "model_type" and hasattr(error["input"], "to_json"):
        return (
            f"{key} takes a file. Write the dataset to one with its to_json, or pass it to grpo.Trainer as "
            "train_dataset or eval_dataset."
        )
    is_sensitive = not _SENSITIVE_KEYS.isdisjoint(error["loc"])
    if error["type"] in ("model_type", "dataclass_type"):  # pydantic's message would name the Python class
        actual = "" if is_sensitive else f", but is {error['input']!r:.80}"
        return f"{key} should hold `key: value` settings{actual}."
    value = "" if is_sensitive else f"={error['input']!r:.80}"
    return f"{key}{value}: {error['msg'].removeprefix('Value error, ')}."


def _format_unknown_key(key: str, section: str, name: str) -> str:
    if key in RENAMED_KEYS:
        values = "is 1 for true and 0 for false" if key == "rollout.overlap" else "takes the same values"
        return f"{key} was renamed. Use {RENAMED_KEYS[key]}, which {values}."
    if section == "algorithm" and (algorithms := list_algorithms_with_key(name)):
        return f"{key} is not a setting of this algorithm, but of {', '.join(algorithms)}."
    if name in _UNSUPPORTED_SAMPLING_KEYS and section != "eval":
        hint = f" For evaluation, set eval.{name}." if name in EvalConfig.model_fields else ""
        return f"{key} is not supported: the gradient is unbiased only for samples from the full distribution.{hint}"
    suggestion = _TRL_EQUIVALENTS.get(name) or max(
        [*get_key_types(), *RENAMED_KEYS], key=lambda known_key: _compute_key_similarity(key, known_key)
    )
    return f"Unknown key {key}. Did you mean {RENAMED_KEYS.get(suggestion, suggestion)}?"


def _compute_key_similarity(key: str, known_key: str) -> float:
    """Compare the full keys and their last components, so that a key in the wrong section is also matched."""
    pairs = [(key, known_key), (key.rpartition(".")[2], known_key.rpartition(".")[2])]
    return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
