"""Evaluation metrics restricted to the problems that are not in the training data, for rankings and reports."""

import re
from collections.abc import Sequence
from typing import Any

EvalResult = dict[str, Any]
# These describe all evaluated problems, so they must not survive where the unseen problems have no replacement.
_SEEN_FIELDS = ("accuracy", "accuracy_low", "accuracy_high", "reward", "reward_std", "sets", "by")


def get_reward_label(metric: str) -> str | None:
    """Return LABEL for a metric named `rewards/LABEL/mean`, and None for any other."""
    match = re.fullmatch(r"rewards/(.+)/mean", metric)
    return match[1] if match else None


def select_unseen_metrics(results: Sequence[EvalResult]) -> list[EvalResult]:
    """Return each result with `loss`, `accuracy`, `reward`, `n` and the other metrics taken from its unseen problems.

    A result is unchanged if none of its problems is in the training data, or all are. `evaluated_n` keeps the
    original `n`.
    """
    # Earlier releases stored no unseen loss. A run that one of them started must not rank both losses together.
    has_unseen_loss = all("unseen_loss" in result for result in results if "loss" in result)
    selected = []
    for result in results:
        if result.get("unseen_n"):
            result = _replace_seen_metrics(result)
        if has_unseen_loss and "loss" in result:
            result = result | {"loss": result["unseen_loss"]}
        selected.append(result)
    return selected


def _replace_seen_metrics(result: EvalResult) -> EvalResult:
    unseen = {"n": result["unseen_n"]}
    if "unseen_accuracy" in result:  # earlier releases stored this and no `unseen`
        unseen["accuracy"] = result["unseen_accuracy"]
    retained = {name: value for name, value in result.items() if not (name in _SEEN_FIELDS or get_reward_label(name))}
    unseen |= result.get("unseen", {})
    return {"evaluated_n": result["n"]} | retained | unseen
