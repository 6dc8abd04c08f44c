"""Registry of open-ended tasks: problems without a gold answer, whose completions are checked for completeness.

The code of a publication registers its task here, so that data loading and evaluation need not import that code.
"""

from pkgutil import resolve_name
from typing import Any, Protocol

_task_names: list[str] = []
_tasks: list["OpenEndedTask"] = []


class OpenEndedTask(Protocol):
    """A type of problem whose evaluation metric is `complete` instead of `accuracy`."""

    def matches_problem(self, problem: Any) -> bool:
        """Return whether the `Problem` is of this task."""

    def is_complete(self, completion: str, finished: bool) -> bool:
        """Return whether the completion has every part that the task requires."""


def register_task(name: str) -> None:
    """Register the task at `module:attribute`. The module is imported on first use."""
    _task_names.append(name)


def find_open_ended_task(problem: Any) -> OpenEndedTask | None:
    """Return the registered task that the `Problem` belongs to, if any."""
    if len(_tasks) != len(_task_names):
        _tasks[:] = map(resolve_name, _task_names)
    for task in _tasks:
        if task.matches_problem(problem):
            return task
    return None


def is_open_ended(problem: Any) -> bool:
    """Return whether the `Problem` belongs to a registered task."""
    return find_open_ended_task(problem) is not None
