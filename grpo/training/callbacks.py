"""Callbacks: user code that the trainer calls at fixed points of a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.types import RolloutBatch


class Callback:
    """Base class whose methods do nothing. Every rank calls them, with the `Trainer` as the first argument."""

    def on_train_begin(self, trainer: Any) -> None:
        """Called before the first step of this trainer, and before the initial evaluation."""

    def on_step_begin(self, trainer: Any) -> None:
        """Called before a step's rollouts."""

    def on_batch(self, trainer: Any, batch: RolloutBatch) -> None:
        """Called with the step's scored episodes, before advantages are computed."""

    def on_update(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Called after each optimizer update. A step has algorithm.passes x algorithm.minibatches of them."""

    def on_step_end(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Called after the step is logged, and before any evaluation or checkpoint that is due."""

    def on_evaluate(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """Called after each evaluation."""

    def on_save(self, trainer: Any, path: Path) -> None:
        """Called after the checkpoint at `path` is written."""

    def on_train_end(self, trainer: Any) -> None:
        """Called after `model/` is written, by `Trainer.train` or `Trainer.close`."""


class _StepCallback(Callback):
    def __init__(self, function: Callable[[Any, dict[str, float]], object]) -> None:
        self._function = function

    def on_step_end(self, trainer: Any, metrics: dict[str, float]) -> None:
        self._function(trainer, metrics)


def convert_callback(callback: Any) -> Callback:
    """Return a `Callback` unchanged, and wrap a function of `(trainer, metrics)` as `on_step_end`."""
    if isinstance(callback, Callback):
        defined = {name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))}
        events = [name for name in vars(Callback) if name.startswith("on_")]
        if unknown := defined - set(events):
            raise InputError(
                f"{type(callback).__name__}.{min(unknown)} would never be called. The events are {', '.join(events)}."
            )
        return callback
    if callable(callback) and not isinstance(callback, type):
        return _StepCallback(callback)
    raise InputError(
        f"callbacks holds {callback!r:.100}, but each must be an instance of grpo.Callback or a function of "
        "(trainer, metrics). For transformers' TrainerCallback, use grpo.trl.GRPOTrainer."
    )
