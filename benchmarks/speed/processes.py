"""Runs each measurement in a fresh process, and prints its records as JSON Lines."""

import importlib
import json
import sys
from contextlib import closing, redirect_stdout
from multiprocessing import get_context

EXIT_TIMEOUT_SECONDS = 5


def print_record(**fields):
    """Print one line of JSON to the process's real standard output, even where `sys.stdout` is redirected."""
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in fields.items()}
    print(json.dumps(rounded), file=sys.__stdout__, flush=True)


def print_table(header, rows):
    """Print a Markdown table."""
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _serve_call(pipe, module_names):
    with redirect_stdout(sys.stderr):  # the trainers' own logs
        for name in module_names:
            importlib.import_module(name)
        function, arguments = pipe.recv()
        pipe.send(function(*arguments))


class Worker:
    """A new process that imports `module_names` at once, and then runs one call."""

    def __init__(self, module_names=()):
        context = get_context("spawn")
        self._pipe, worker_pipe = context.Pipe()
        self._process = context.Process(target=_serve_call, args=(worker_pipe, module_names))
        self._process.start()
        worker_pipe.close()

    def call_function(self, function, *arguments, timeout=None):
        """Return `function(*arguments)`, and close. Raises ChildProcessError on a failure, or after `timeout`."""
        with closing(self):
            try:
                self._pipe.send((function, arguments))
                if not self._pipe.poll(timeout):
                    raise ChildProcessError(f"no result within timeout={timeout:.0f} s")
                result = self._pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join(EXIT_TIMEOUT_SECONDS)  # so that it prints its traceback
                raise ChildProcessError("the process failed; its traceback is on standard error") from None
            self._process.join(EXIT_TIMEOUT_SECONDS)
            return result

    def close(self):
        """Kill the process."""
        self._process.kill()
        self._process.join()
