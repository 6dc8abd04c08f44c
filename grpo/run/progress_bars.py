"""Live progress bars, rendered on a terminal or in a Jupyter notebook."""

import html
import sys
import time
from typing import Any, Protocol

from rich.console import Console
from rich.live import Live
from rich.progress import Progress

NOTEBOOK_REFRESH_SECONDS = 0.5  # the minimum interval between unforced updates, since Jupyter limits the message rate


class BarRenderer(Protocol):
    """Renders the visible tasks of a `Progress` between `start` and `stop`, which may alternate any number of times."""

    def start(self) -> None: ...

    def refresh(self, force: bool = False) -> None: ...

    def stop(self) -> None: ...


def get_notebook_shell() -> Any:
    """Return the IPython shell if this process is a Jupyter kernel, and otherwise None."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


class TerminalBars:
    """Renders the bars below the terminal's other output, once per second."""

    def __init__(self, progress: Progress, console: Console) -> None:
        self._progress, self._console = progress, console
        self._live: Live | None = None
        self._has_printed_final_bar = False

    def start(self) -> None:
        self._live = Live(self._progress, console=self._console, refresh_per_second=1)
        self._live.start(refresh=True)

    def refresh(self, force: bool = False) -> None:
        """Do nothing, since `Live` refreshes from a background thread."""

    def stop(self) -> None:
        """Erase the bars unless training has just ended, so that a loop over `Trainer.step` leaves only one."""
        if self._live:
            is_complete = any(task.visible and task.finished for task in self._progress.tasks)
            self._live.transient = self._has_printed_final_bar or not is_complete
            self._has_printed_final_bar = is_complete
            self._live.stop()
            self._live = None


class NotebookBars:
    """Renders the bars in one output per notebook cell, updated through a display handle. It needs no ipywidgets."""

    def __init__(self, progress: Progress, shell: Any) -> None:
        self._progress, self._shell = progress, shell
        self._handle: Any = None
        self._execution_count: int | None = None  # identifies the cell that contains the handle's output
        self._refresh_time = 0.0

    def start(self) -> None:
        if self._execution_count != self._shell.execution_count:
            self._handle, self._execution_count = None, self._shell.execution_count

    def refresh(self, force: bool = False) -> None:
        if not force and time.monotonic() - self._refresh_time < NOTEBOOK_REFRESH_SECONDS:
            return
        self._refresh_time = time.monotonic()
        content = self._build_mime_bundle()
        if self._handle:
            self._handle.update(content, raw=True)
        elif content["text/plain"]:
            self._handle = sys.modules["IPython"].display.display(content, raw=True, display_id=True)

    def stop(self) -> None:
        if self._handle:
            self.refresh(force=True)

    def _build_mime_bundle(self) -> dict[str, str]:
        lines, elements = [], []
        for task in self._progress.tasks:
            if task.visible:
                line = f"{task.description} {task.completed:.0f}/{task.total:.0f}  {task.fields['status']}".rstrip()
                bar = f'<progress value="{task.completed}" max="{task.total or 1}"></progress>'
                lines.append(line)
                elements.append(f'<div style="white-space: pre-wrap">{bar} {html.escape(line)}</div>')
        return {"text/plain": "\n".join(lines), "text/html": "".join(elements)}
