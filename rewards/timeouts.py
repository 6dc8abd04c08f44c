"""The abort timeout of custom reward functions (`train.reward_abort_timeout`), implemented with SIGALRM."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

DEFAULT_ABORT_TIMEOUT = 120.0  # seconds
_alarm_handlers: list[tuple[Any, Any]] = []  # (installed handler, previous handler) for each active timeout


class RewardTimeoutError(RuntimeError):
    """A reward function exceeded the abort timeout. The message is shown to the user."""


class _AlarmInterrupt(BaseException):
    """Not an Exception, so that `except Exception` in the reward function does not catch it."""


@contextmanager
def enforce_timeout(reward_name: str, timeout: float | None) -> Iterator[None]:
    """Raise RewardTimeoutError if the block takes over `timeout` seconds.

    SIGALRM also interrupts a regular expression or a huge integer power, but only the main thread receives it, so
    other threads have no timeout. A function that sets an alarm itself replaces this one for the rest of the call.
    """
    if not timeout or threading.current_thread() is not threading.main_thread():
        yield
        return
    locations, deadline = list[str](), time.monotonic() + timeout

    def handle_alarm(signal_number: int, frame: FrameType | None) -> None:
        if time.monotonic() < deadline and callable(previous_handler):  # the reward function set this alarm
            previous_handler(signal_number, frame)
        elif frame and frame.f_globals.get("__name__") not in (__name__, "contextlib"):  # else it has just returned
            locations.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise _AlarmInterrupt

    previous_handler = signal.signal(signal.SIGALRM, handle_alarm)
    _alarm_handlers.append((handle_alarm, previous_handler))
    # The alarm repeats every second, in case a bare `except` catches the interrupt.
    previous_timer = signal.setitimer(signal.ITIMER_REAL, timeout, 1)
    try:
        yield
    except _AlarmInterrupt:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)
        _alarm_handlers.pop()
    if locations:
        raise RewardTimeoutError(
            f"The reward {reward_name} has not returned in {timeout:g} s, and was stopped at {locations[0]}. If a "
            "completion can make it hang, give it a `timeout`, so that such a sample ranks last. If it is only "
            "slow, raise train.reward_abort_timeout."
        )


def _reset_child_alarm() -> None:
    """Restore the previous SIGALRM handler in a process that a reward forks, so that `signal.alarm` works there."""
    for installed_handler, previous_handler in reversed(_alarm_handlers):
        if signal.getsignal(signal.SIGALRM) is installed_handler:
            signal.signal(signal.SIGALRM, previous_handler)


os.register_at_fork(after_in_child=_reset_child_alarm)
