"""grpo-toolkit: reinforcement learning for language models, centred on GRPO."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.open_ended import register_task

if TYPE_CHECKING:
    from grpo.training.callbacks import Callback
    from grpo.training.trainer import Trainer

__all__ = ["Callback", "Trainer", "evaluate", "train"]
_LAZY_CLASSES = {"Callback": "grpo.training.callbacks", "Trainer": "grpo.training.trainer"}

# By default, these libraries send Hugging Face telemetry, dataset download counts and model conversion requests.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")

for _package in ("rewards", "rollouts"):
    _spec = importlib.util.find_spec(_package)
    if _spec and _spec.origin and Path(_spec.origin).parent != Path(__file__).parents[1] / _package:
        raise ImportError(
            f"{_spec.origin} hides grpo-toolkit's package `{_package}`. Rename it, or start Python "
            "with -P, or with PYTHONSAFEPATH=1. The `grpo` command needs neither."
        )

register_task("grpo.systems.problem_writer.parts:TASK")


def __getattr__(name: str) -> Any:
    """Import a class on first use, as `Trainer` imports torch and most commands do not need it."""
    if name not in _LAZY_CLASSES:
        raise AttributeError(f"module 'grpo' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_CLASSES[name]), name)


def train(recipe: str | Path | Mapping[str, Any], **overrides: Any) -> dict[str, Any]:
    """Run a recipe, given by name, path or content, and return the content of summary.json.

    Overrides are sections, `train={"steps": 10}`, or dotted keys, `**{"train.steps": 10}`.
    """
    from grpo.config import load_recipe
    from grpo.entry import run_recipe

    return run_recipe(load_recipe(recipe, overrides.items()))


def evaluate(recipe: str | Path | None = None, **overrides: Any) -> dict[str, Any]:
    """Run `grpo eval` without writing its report, and return the content of summary.json."""
    from grpo.run.config_identity import flatten_config
    from grpo.training.evaluation_recipe import load_eval_recipe
    from grpo.training.evaluation_run import run_evaluation

    return run_evaluation(*load_eval_recipe(str(recipe) if recipe else None, list(flatten_config(overrides))))
