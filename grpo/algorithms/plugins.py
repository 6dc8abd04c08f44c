"""Loads a custom advantage function or loss from `file.py:function`, and validates the result of every call."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from grpo.algorithms.base import LossInputs, TokenLoss
from grpo.algorithms.losses import PolicyLoss
from grpo.config.algorithms import PolicyGradientConfig
from grpo.errors import TrainingError
from rewards.loading import load_function


def _load_plugin(name: str) -> Callable[..., Any]:
    """Return a wrapper that passes only the keyword arguments in the function's signature, and reports its errors."""
    function = load_function(name)
    parameters = inspect.signature(function).parameters

    def call_plugin(argument: Any, **keywords: Any) -> Any:
        try:
            return function(argument, **{key: value for key, value in keywords.items() if key in parameters})
        except Exception as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                raise
            raise TrainingError(f"{name} raised {type(error).__name__}: {error}") from error

    return call_plugin


def load_custom_advantage(name: str) -> Callable[[list[float], list[int]], list[float]]:
    """Return a function from one group's rewards and completion lengths to its advantages."""
    call_plugin = _load_plugin(name)

    def compute_advantages(rewards: list[float], lengths: list[int]) -> list[float]:
        result = call_plugin(list(rewards), lengths=lengths)
        try:
            advantages = [float(value) for value in result]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise TrainingError(
                f"{name} must return a finite number for each of rewards={rewards}, but returned {result!r:.200}."
            )
        return advantages

    return compute_advantages


def load_custom_loss(name: str) -> PolicyLoss:
    """Return a policy loss that calls the function `name`."""
    call_plugin = _load_plugin(name)

    def compute_loss(tokens: LossInputs, config: PolicyGradientConfig) -> TokenLoss:
        result = call_plugin(tokens, settings=config)
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        outputs = [losses, *metrics.values()] if isinstance(metrics, dict) else [None]
        if not all(isinstance(output, Tensor) and output.shape == tokens.logprobs.shape for output in outputs):
            raise TrainingError(
                f"{name} must return a tensor with one loss for each token, of shape {list(tokens.logprobs.shape)}, "
                "optionally with a dict of metrics of that shape. The learner averages over micro-batches and ranks."
            )
        if not losses.requires_grad:
            raise TrainingError(f"The loss from {name} has no gradient. It must depend on tokens.logprobs.")
        return losses, metrics

    return compute_loss
