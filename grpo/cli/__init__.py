"""The `grpo` command line.

Each subcommand is a module with `add_arguments` and `run_command`, whose docstring is its help. It imports its
dependencies lazily, so that `--help` does not import torch.
"""

import argparse
import io
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from grpo.cli import arena, compare, data, doctor, eval, export, keys, report, reward, serve, train, vllm, write
from grpo.errors import INPUT_ERRORS, USER_ERRORS, StopRequested, format_error
from grpo.run.streams import guard_streams
from grpo.run.versions import get_package_versions
from rewards.redaction import redact_message
from rewards.workers import count_available_cores

COMMANDS = {
    "train": train,
    "eval": eval,
    "compare": compare,
    "arena": arena,
    "write": write,
    "serve": serve,
    "data": data,
    "report": report,
    "reward": reward,
    "export": export,
    "vllm": vllm,
    "doctor": doctor,
    "keys": keys,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand in this process, and return its exit status."""
    parsed = _parse_arguments(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover generated text
    _configure_logging()
    with guard_streams():
        try:
            return parsed.run_command(parsed)
        except USER_ERRORS as error:
            print(f"error: {format_error(error)}", file=sys.stderr)
            return 2 if isinstance(error, INPUT_ERRORS) else 1
        except StopRequested as stop:
            return 128 + stop.args[0]
        except KeyboardInterrupt:
            return 130


def program(arguments: Sequence[str] | None = None) -> int:
    """Run `main` as the process's entry point, with the setup that `accelerate launch` requires."""
    import psutil

    sys.excepthook = _print_redacted_traceback
    if "ACCELERATE_MIXED_PRECISION" in os.environ and (launcher := psutil.Process().parent()):
        if "OMP_NUM_THREADS" not in launcher.environ() and "threads_per_process" not in " ".join(launcher.cmdline()):
            _reset_thread_count()
        stop_when_parent_exits(launcher.pid)
    return main(arguments)


def stop_when_parent_exits(parent_pid: int) -> None:
    """Send SIGTERM to this process when `parent_pid` exits.

    A killed launcher does not always forward the signal, and an orphan would hold the GPUs and the run's lock.
    """
    import psutil

    def monitor_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=monitor_parent, daemon=True).start()


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="grpo", description="Reinforcement learning for language models.")
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the versions of grpo-toolkit and its main dependencies"
    )
    subparsers = parser.add_subparsers(required=True, title="commands")
    for name, module in COMMANDS.items():
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, epilog=examples, formatter_class=argparse.RawTextHelpFormatter
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    parsed, unparsed = parser.parse_known_args(arguments)
    if unparsed:
        message = f"unrecognized arguments: {redact_message(' '.join(unparsed))}"
        if not hasattr(parsed, "settings"):
            parser.error(message)
        if any(argument.startswith("-") for argument in unparsed):
            parser.error(f"{message}. Settings are written key=value, as in dry_run=true")
        parsed.settings += unparsed  # argparse stops collecting positional arguments at the first option
    return parsed


def _reset_thread_count() -> None:
    """Undo accelerate's default of one thread per process, which slows CPU training and an offloaded optimizer."""
    os.environ.pop("OMP_NUM_THREADS", None)
    if (local_world_size := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
        os.environ["OMP_NUM_THREADS"] = str(max(1, count_available_cores() // local_world_size))


def _print_redacted_traceback(_: type[BaseException], error: BaseException, __: object) -> None:
    """Print an uncaught exception without credentials, which a library's message may contain."""
    print(redact_message("".join(traceback.format_exception(error))), end="", file=sys.stderr)


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(*(f"{name} {version}" for name, version in get_package_versions().items()), sep="\n")
        parser.exit()


class _StderrHandler(logging.Handler):
    """Prints each distinct message once, because a grid or a multi-stage recipe validates the same data repeatedly."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message in self._printed_messages:
            return
        self._printed_messages.add(message)
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up on each call, because the progress display replaces it to print above its bars.
        print(prefix + redact_message(message), file=sys.stderr)


def _configure_logging() -> None:
    for logger in map(logging.getLogger, ("grpo", "rewards", "rollouts")):
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        logger.handlers = [_StderrHandler()]
