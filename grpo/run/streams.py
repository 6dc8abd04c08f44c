"""Wrappers of stdout and stderr that redact known credentials, and do not raise after the reader has closed."""

import errno
import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from rewards.redaction import redact_records

output_closed = threading.Event()  # set when a write finds that its pipe or terminal has closed


class _GuardedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_if_closed():
            self._stream.write(redact_records(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._discard_if_closed():
            self._stream.flush()

    @contextmanager
    def _discard_if_closed(self) -> Iterator[None]:
        """Redirect the descriptor itself, so that child processes and the flush at exit do not fail either."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            # A Jupyter kernel's stream may have no descriptor.
            with suppress(io.UnsupportedOperation), Path(os.devnull).open("wb") as null_file:
                os.dup2(null_file.fileno(), self._stream.fileno())
            output_closed.set()


@contextmanager
def guard_streams() -> Iterator[None]:
    """Wrap sys.stdout and sys.stderr. Nested uses share the outermost wrappers."""
    with ExitStack() as stack:
        if not isinstance(sys.stdout, _GuardedStream):
            stack.callback(output_closed.clear)
            for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
                if stream is not None:  # None if the descriptor was closed when the process started
                    guarded: Any = _GuardedStream(stream)
                    stack.enter_context(redirect(guarded))
                    stack.callback(guarded.flush)
        yield
