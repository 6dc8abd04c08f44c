"""Check results, formatted as lines that can be pasted into a bug report."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grpo.errors import INPUT_ERRORS

MAX_ERROR_LENGTH = 400


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    name: str
    status: Literal["ok", "skip", "FAIL"]
    detail: str
    fix: str | None = None

    def format_line(self) -> str:
        """Return the result as one line, without the temporary and home directories."""
        line = f"{self.status:<5}{self.name:<21}{' '.join(self.detail.split())}"
        if self.fix:
            line = f"{line.rstrip('.')}. Fix: {self.fix}"
        line = re.sub(rf"{re.escape(tempfile.gettempdir())}/grpo-doctor-\w+", "$TMPDIR", line)
        return line.replace(f"{Path.home()}/", "~/")  # the path contains the username


class CheckFailure(Exception):
    """A check ran, and its result is wrong."""


class CheckSkipped(Exception):
    """A check does not apply to this machine or recipe."""


def format_error(error: Exception) -> str:
    """Return the type and the truncated message of `error`."""
    return f"{type(error).__name__}: {str(error)[:MAX_ERROR_LENGTH]}"


def run_check(name: str, check: Callable[[], str], fix: str) -> CheckResult:
    """Convert the return value of `check` (the detail of a success), or its exception, to a result."""
    try:
        return CheckResult(name, "ok", check())
    except CheckSkipped as reason:
        return CheckResult(name, "skip", str(reason))
    except CheckFailure as failure:
        return CheckResult(name, "FAIL", str(failure), fix)
    except INPUT_ERRORS as error:  # the message already includes the fix
        return CheckResult(name, "FAIL", str(error))
    except Exception as error:  # a driver, a compiler or a library may fail in any way
        return CheckResult(name, "FAIL", format_error(error), fix)
