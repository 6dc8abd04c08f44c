"""`Verdict`, the answer checker's result, and the error that reward configuration raises."""

from dataclasses import dataclass
from enum import StrEnum

from rewards.redaction import RedactedError


class RewardError(RedactedError, ValueError):
    """A reward cannot be loaded or used as configured. The message is shown to the user."""


class Status(StrEnum):
    """The category of a verdict. Sample logs store the values."""

    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no answer"
    UNREADABLE_GOLD = "unreadable gold"
    TIMEOUT = "timeout"  # checking the answer exceeded a time or complexity limit
    ERROR = "error"  # the checker or the judge failed, so correctness is unknown


@dataclass(frozen=True)
class Verdict:
    """The result of grading one response."""

    status: Status
    answer: str | None = None  # as extracted from the response
    reason: str = ""
    certain: bool = True  # False if it is WRONG only because no rule matched, so a judge may be queried

    @property
    def correct(self) -> bool:
        """Whether the status is CORRECT."""
        return self.status is Status.CORRECT

    def __bool__(self) -> bool:
        """Return `correct`, so that `if grade(...)` does not reward every answer."""
        return self.correct
