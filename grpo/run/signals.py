"""Signal handling: a signal or a closed output stops the run where it can save. A second Ctrl-C stops it at once."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpo.errors import StopRequested
from grpo.run.streams import output_closed

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Handled only while they would kill the process, so `nohup` and a caller's own handler keep their effect.
HANGUP_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_replaced_handlers: list[dict[signal.Signals, Any]] = []  # one entry for each active `handle_signals`, outermost first
_fork_state = threading.local()


class StopRequest:
    """Records a signal, so that the trainer can raise `StopRequested` at a point where every rank can save."""

    def __init__(self) -> None:
        self._signal: int | None = None

    def clear(self) -> None:
        """Forget a request that has been served, so that the trainer can be used again."""
        self._signal = None

    def raise_if_requested(self) -> None:
        """Raise `StopRequested` if a signal has arrived or the output has closed."""
        if self._signal is not None:
            raise StopRequested(self._signal)
        if output_closed.is_set() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            raise StopRequested(int(signal.SIGPIPE))

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Install the handlers for the duration of the body. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [*STOP_SIGNALS, *(n for n in HANGUP_SIGNALS if signal.getsignal(n) == signal.SIG_DFL)]
        previous = {number: signal.signal(number, self._record_signal) for number in numbers}
        _replaced_handlers.append(previous)
        try:
            yield
        finally:
            _restore_handlers(_replaced_handlers.pop())

    def _record_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = self._signal or number


def _restore_handlers(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: it was not set from Python


def _block_signals() -> None:
    """A child that is terminated right after the fork would otherwise get the signal in our handler, and lose it."""
    _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [n for each in _replaced_handlers for n in each])


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)


def _reset_child_signals() -> None:
    """A process that a reward forks has no checkpoint to save, and must die when it is terminated."""
    for handlers in reversed(_replaced_handlers):
        _restore_handlers(handlers)
    _unblock_signals()


os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_reset_child_signals)
