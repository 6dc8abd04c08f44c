"""User-facing exceptions, which the CLI prints without a traceback."""

import errno

from rewards.chat_client import ChatError
from rewards.redaction import RedactedError, redact_message
from rewards.timeouts import RewardTimeoutError
from rewards.verdict import RewardError
from rollouts import EngineError, ModelError


class InputError(RedactedError, ValueError):
    """The recipe, the data, an argument or the output directory is invalid."""


class TrainingError(RedactedError, RuntimeError):
    """The run cannot continue, or would train on incorrect data."""


class DivergenceError(TrainingError):
    """Training made the weights, the logits or the loss non-finite, or too unstable to continue."""


class GradingError(TrainingError):
    """The answer checker or its judge failed during an evaluation."""


class StopRequested(Exception):
    """A signal, whose number is the argument, or a closed output stopped the run after it saved a checkpoint."""


INPUT_ERRORS = (InputError, ModelError, RewardError)
USER_ERRORS = (*INPUT_ERRORS, TrainingError, EngineError, ChatError, RewardTimeoutError, OSError)
_OS_ERROR_HINTS = {
    (errno.ENOSPC, errno.EDQUOT): "Free some space, and run the same command again. Data is spooled in $TMPDIR.",
    (errno.EROFS, errno.EACCES, errno.EPERM): "Use a path that this user may read and, for output, write.",
}


def format_error(error: BaseException) -> str:
    """Return the message of `error` without credentials, and with a hint for a full or read-only disk."""
    if not (isinstance(error, OSError) and error.strerror):
        return redact_message(str(error))
    hint = next((f" {hint}" for error_codes, hint in _OS_ERROR_HINTS.items() if error.errno in error_codes), "")
    return redact_message(f"{error.strerror}{f': {error.filename}' if error.filename else ''}.{hint}")
