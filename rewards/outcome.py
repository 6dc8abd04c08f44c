"""Validation of what a reward function returned or raised. An error is a failure, and only a timeout scores 0."""

import math
import traceback
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rewards.redaction import redact_message
from rewards.verdict import Status, Verdict
from rewards.workers import ResourceLimitError

MAX_MAGNITUDE = 1e15  # a reward is squared in the variance and the value loss, and that must fit in fp32


@dataclass(frozen=True)
class Outcome:
    """The result of one reward on one sample. If `value` and `failure` are both None, the reward does not apply."""

    value: float | None = None
    verdict: Verdict | None = None
    failure: str | None = None
    timed_out: bool = False  # the call exceeded its `timeout` or its worker's memory limit

    def __post_init__(self) -> None:
        if self.failure:  # an exception may quote the reward's options
            object.__setattr__(self, "failure", redact_message(self.failure))


def collect_outcomes(future: Future, batch_size: int | None) -> list[Outcome]:
    """Wait for one call, and return an outcome per sample. `batch_size` is None for a per-sample function."""
    try:
        result = future.result()
    except ResourceLimitError as error:
        return [Outcome(0.0, Verdict(Status.TIMEOUT, reason=str(error)), timed_out=True)] * (batch_size or 1)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "" if frame.filename.endswith("workers.py") else f" ({frame.filename}:{frame.lineno})"
        return [Outcome(failure=f"{type(error).__name__}: {error}{location}")] * (batch_size or 1)
    if batch_size is None:
        return [_convert_to_outcome(result)]
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, list | tuple) or len(result) != batch_size:
        returned = f"{len(result)} values" if isinstance(result, list | tuple) else f"{result!r:.60}"
        return [Outcome(failure=f"it returned {returned} for {batch_size} completions")] * batch_size
    return [_convert_to_outcome(value) for value in result]


def _convert_to_outcome(value: Any) -> Outcome:
    if isinstance(value, dict) and "score" in value:  # verl's return type
        value = value["score"]
    if isinstance(value, Verdict):
        if value.status in (Status.ERROR, Status.UNREADABLE_GOLD):
            return Outcome(verdict=value, failure=f"{value.status}: {value.reason}")
        return Outcome(float(value.correct), value)
    if value is None:
        return Outcome()
    try:
        if abs(value) > MAX_MAGNITUDE and math.isfinite(value):
            return Outcome(failure=f"it returned {float(value):g}, which exceeds the limit of ±{MAX_MAGNITUDE:g}")
        if math.isfinite(value):
            return Outcome(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    return Outcome(failure=f"it returned {value!r:.60}, which is not a finite number or None")
