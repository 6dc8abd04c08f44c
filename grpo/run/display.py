"""Console output of a run: a live progress bar on a terminal or in a notebook, and otherwise one line per step."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich import get_console
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from grpo.run.diagnostics import SCORE_FORMATS, get_finite_values
from grpo.run.progress_bars import BarRenderer, NotebookBars, TerminalBars, get_notebook_shell
from grpo.run.unseen_metrics import EvalResult, get_reward_label, select_unseen_metrics

_METRIC_FORMATS = SCORE_FORMATS | {"complete": ".1%", "cut_off": ".0%", "loss": ".4f", "text_loss": ".4f"}
_METRIC_TITLES = {"complete": "Complete problems", "loss": "Validation loss"}


def format_metric_change(metric: str, before: EvalResult, after: EvalResult) -> str:
    """Return a line with the value of `metric` before and after training, on the problems that were not trained on."""
    before, after = select_unseen_metrics([before, after])
    name = f"reward {label}" if (label := get_reward_label(metric)) else metric
    if metric in _METRIC_TITLES:
        title = _METRIC_TITLES[metric]
    elif "unseen_n" not in after:
        title = f"Held-out {name}"
    elif after["unseen_n"]:
        title = f"Held-out {name}, on the {after['unseen_n']} problems that are not in the training data"
    else:
        title = f"{name[0].upper()}{name[1:]} on problems that are all in the training data"
    return f"{title}: {_format_metric(before, metric)} before, {_format_metric(after, metric)} after"


def _format_metric(result: EvalResult, metric: str) -> str:
    if not get_finite_values([result], metric):
        return "n/a"
    return format(result[metric], _METRIC_FORMATS.get(metric, SCORE_FORMATS["reward"]))


def _list_eval_fields(result: EvalResult) -> Iterator[str]:
    if "loss" in result:
        yield f"loss {_format_metric(result, 'loss')}"
    score_metrics = [metric for metric in SCORE_FORMATS if metric in result]
    for metric in score_metrics:
        count = f" of {result['n']}" if metric == score_metrics[0] else ""
        yield f"{metric} {_format_metric(result, metric)}{count}"
    reward_metrics = list(filter(get_reward_label, result))
    if len(reward_metrics) > 1:
        parts = (f"{get_reward_label(metric)} {_format_metric(result, metric)}" for metric in reward_metrics)
        yield f"({', '.join(parts)})"
    if score_metrics and "cut_off" in result:
        yield f"truncated {_format_metric(result, 'cut_off')}"
    if "text_loss" in result:
        yield f"text loss {_format_metric(result, 'text_loss')}"
    for label, set_result in result.get("sets", {}).items():
        if "accuracy" in set_result:
            yield f"{label} {_format_metric(set_result, 'accuracy')}"
        elif "reward" in set_result:
            yield f"{label} reward {_format_metric(set_result, 'reward')}"
    if "complete" in result:
        yield f"complete problems {_format_metric(result, 'complete')}"


class Display:
    """Shows the progress of training and evaluation. `start` and `stop` are idempotent, and may alternate."""

    def __init__(self, steps: int, quiet: bool) -> None:
        """`steps` is the length of the training bar, or 0 for none. With `quiet`, nothing is printed."""
        shell = None if quiet else get_notebook_shell()
        # rich's own Jupyter mode makes each line a separate output, and bypasses the redaction of sys.stdout.
        self._console = (
            Console(quiet=quiet, force_terminal=False, force_jupyter=False) if quiet or shell else get_console()
        )
        self._step_count, self._step_times = steps, deque[float](maxlen=20)
        columns = (TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn(), "{task.fields[status]}")
        self._progress = Progress(*columns, console=self._console)
        self._training_task = self._progress.add_task("training", total=steps, status="", visible=steps > 0)
        self._is_notebook = shell is not None
        self._bars: BarRenderer | None = None
        if shell:
            self._bars = NotebookBars(self._progress, shell)
        elif self._console.is_terminal:
            self._bars = TerminalBars(self._progress, self._console)
        self._active_bars: BarRenderer | None = None

    def start(self, line: str = "") -> None:
        """Print `line`, if it is not empty, and show the progress bars."""
        if line:
            self.print_line(line)
        if self._bars and not self._active_bars:
            self._active_bars = self._bars
            self._bars.start()

    def stop(self) -> None:
        """Stop updating the progress bars."""
        if bars := self._active_bars:
            self._active_bars = None
            bars.stop()

    def print_line(self, line: str) -> None:
        """Print `line` without markup or highlighting."""
        self._console.out(line, highlight=False)

    def show_step(self, step: int, metrics: dict[str, float]) -> None:
        """Advance the training bar to `step`, or print a line if no bar is shown."""
        self._step_times.append(metrics["step_time"])
        remaining = timedelta(seconds=round(fmean(self._step_times) * max(0, self._step_count - step)))
        loss = f"loss {metrics['loss']:.4f}  "
        reward = f"reward {metrics['reward']:.3f}  " if "reward" in metrics else ""
        status = f"length {metrics['completions/mean_length']:.0f}  {remaining} left"
        self._progress.update(self._training_task, completed=step, status=(reward or loss) + status)
        # After a terminal closes, rich renders no bar. The line's failed write is what then stops the run.
        if self._active_bars and (self._is_notebook or self._console.is_terminal):
            self._active_bars.refresh(force=True)
        else:
            self.print_line(f"step {step}/{self._step_count}  {metrics['step_time']:.1f} s  {loss}{reward}{status}")

    def show_evaluation(self, step: int, result: EvalResult) -> None:
        """Print the main metrics of an evaluation, on the problems that were not trained on."""
        (result,) = select_unseen_metrics([result])
        self.print_line("  ".join([f"eval at step {step}", *_list_eval_fields(result)]))

    @contextmanager
    def track_task(self, description: str, total: int) -> Iterator[Callable[[], None]]:
        """Show an additional progress bar, and yield the function that advances it by one."""
        task = self._progress.add_task(description, total=total, status="")

        def advance_task() -> None:
            self._progress.advance(task)
            self._refresh_bars(force=False)

        try:
            self._refresh_bars(force=True)
            yield advance_task
        finally:
            self._progress.remove_task(task)
            self._refresh_bars(force=True)

    def _refresh_bars(self, force: bool) -> None:
        if self._active_bars:
            self._active_bars.refresh(force)
