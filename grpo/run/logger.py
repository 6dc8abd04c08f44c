"""Logs a run's metrics, samples and summary to its directory, the console and wandb."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from grpo.config import Recipe
from grpo.errors import DivergenceError, InputError, StopRequested, format_error
from grpo.run.config_identity import flatten_config
from grpo.run.diagnostics import WINDOW_STEPS, diagnose_run
from grpo.run.directory import RunDirectory, read_state, write_recipe
from grpo.run.display import Display, format_metric_change
from grpo.run.system_metrics import SystemMonitor
from grpo.run.unseen_metrics import select_unseen_metrics
from grpo.run.versions import get_package_versions
from grpo.types import TrainerProgress

if TYPE_CHECKING:
    from grpo.run.wandb_logger import WandbLogger

log = logging.getLogger(__name__)


class RunLogger:
    """Every rank keeps the summary, and the rank with `is_writer` writes the files.

    The first of `eval_metrics` ranks the evaluations. `resumed_state` is the last checkpoint's state.json, or empty.
    """

    def __init__(
        self,
        recipe: Recipe,
        eval_metrics: tuple[str, ...],
        directory: RunDirectory,
        is_writer: bool,
        progress: TrainerProgress,
        setup: dict[str, Any],
        resumed_state: dict[str, Any],
        system_monitor: SystemMonitor,
    ) -> None:
        self._recipe, self._directory, self._is_writer = recipe, directory, is_writer
        self._eval_metrics, self._config = eval_metrics, recipe.model_dump(mode="json")
        self._system_monitor, self._log_sizes = system_monitor, resumed_state.get("log_sizes", {})
        self._first_steps: list[dict[str, Any]] = []
        self._recent_steps: deque[dict[str, Any]] = deque(maxlen=WINDOW_STEPS)
        self._logged_warnings: set[str] = set()
        self._wandb: WandbLogger | None = None
        self._has_failed = False
        self.display = Display(progress.length, quiet=not is_writer)
        self.summary: dict[str, Any] = {"id": uuid4().hex, "evals": []} | resumed_state.get("summary", {})
        self.summary |= {"output_dir": str(directory.path), "status": "running", "versions": get_package_versions()}
        self.summary |= setup
        completions = self.summary.get("completions", progress.batches * recipe.completions_per_batch)  # if not stored
        self.progress = replace(progress, completions=completions)

    def start(self) -> None:
        """Drop the log lines after the resumed checkpoint, write recipe.yaml and the summary, and connect to wandb."""
        path = self._directory.path
        if self._is_writer:
            self._directory.truncate_logs(self._log_sizes)
            for line in self._directory.read_records("metrics.jsonl"):
                self._add_to_windows(line)
            write_recipe(self._directory, self._recipe)
            if project := self._recipe.log.wandb:
                from grpo.run.wandb_logger import WandbLogger

                self._wandb = WandbLogger(project, path, self.summary["id"], self._config)
            self._restore_finished_status()
        self._write_summary()
        steps = self.progress.steps
        self.display.print_line(f"Resuming {path} after step {steps}" if steps else f"Writing to {path}")

    def close(self) -> None:
        """End the wandb run and the system monitor."""
        if self.summary["status"] == "running":
            with suppress(OSError):
                self._set_status("stopped: the trainer was closed")
        if self._wandb:
            self._wandb.close(exit_code=int(self._has_failed))
        self._system_monitor.close()

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Show the progress bar during a call of the trainer, and record an exception as the run's status."""
        self.display.start()
        try:
            yield
        except BaseException as error:
            self.display.stop()
            if self.summary["status"] != "finished":
                self._record_failure(error)
            raise
        finally:
            self.display.stop()

    def record_end(self) -> None:
        """Mark the run as finished, and print how its held-out metrics changed."""
        self.display.stop()
        if not self.progress.is_finished:
            self.summary["stopped_before"] = self.progress.length
        self._set_status("finished")
        if after := self.summary["eval_after"]:
            before = self.summary["eval_before"] or {}  # an earlier release may have computed other metrics
            for name in reversed(self._eval_metrics):
                if name in before and name in after:
                    self.display.print_line(format_metric_change(name, before, after))
        self.display.print_line(f"The trained model is in {self._directory.path / 'model'}")

    def record_interruption(self) -> None:
        """Mark the run as closed before its end."""
        self._set_status(f"stopped: closed after step {self.progress.steps}")

    def log_step(
        self, progress: TrainerProgress, metrics: dict[str, float], samples: list[dict[str, Any]]
    ) -> dict[str, float]:
        """Log a finished step, and return its line of metrics.jsonl. Only the writer's has the system metrics."""
        self.progress, self._has_failed = progress, False
        self.summary.pop("stopped_before", None)
        self._update_summary()
        if self.summary["status"] != "running":
            self._set_status("running")
        counters = {
            "step": progress.steps,
            "num_completions": progress.completions,
            "num_tokens": progress.tokens,
        }
        line = {"step": progress.steps} | metrics | counters  # `step` comes first, and no reward can overwrite it
        if self._is_writer:
            line |= self._system_monitor.read_metrics()
            self._directory.append_records("metrics.jsonl", [line])
            self._directory.append_records("samples.jsonl", samples)
            self.display.show_step(progress.position, metrics)
            self._add_to_windows(line)
            self._log_warnings()
            if self._wandb:
                self._wandb.log_metrics(line)
        return dict(line)

    def log_evaluation(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Log an evaluation of the current step, and return its entry in the summary's `evals`."""
        step = self.progress.steps
        if self._is_writer and samples:
            self._directory.append_records("eval_samples.jsonl", samples)
        self.summary["evals"].append(entry := {"step": step} | metrics)
        self._write_summary()
        self.display.show_evaluation(step, metrics)
        self._log_warnings()
        if self._wandb:
            self._wandb.log_metrics({"step": step} | {f"eval/{name}": value for name, value in flatten_config(metrics)})
        return entry

    def find_evaluation(self, step: int) -> dict[str, Any] | None:
        """Return the evaluation of `step`, if there is one."""
        return next((result for result in self.summary["evals"] if result["step"] == step), None)

    def rank_evaluated_steps(self) -> list[int]:
        """Return the evaluated steps after step 0, best first on the problems that are not in the training data."""
        if not self._eval_metrics:
            return []
        name = self._eval_metrics[0]
        penalties = [f"rewards/{reward.effective_label}/mean" for reward in self._recipe.rewards if reward.weight < 0]
        sign = 1 if name in ("loss", *penalties) else -1
        values = {result["step"]: result.get(name) for result in select_unseen_metrics(self.summary["evals"])}
        scores = {step: value for step, value in values.items() if step and value is not None and not math.isnan(value)}
        return sorted(scores, key=lambda step: sign * scores[step])

    @property
    def is_among_best(self) -> bool:
        """Whether train.keep_best retains a checkpoint of the current step."""
        return self.progress.steps in self.rank_evaluated_steps()[: self._recipe.train.keep_best]

    def _restore_finished_status(self) -> None:
        """Opening a finished run, to evaluate or generate, leaves it finished."""
        with suppress(InputError):
            stored = read_state(self._directory.path / "summary.json")
            has_ended = self.progress.is_finished or stored.get("stopped_before") == self.progress.length
            if has_ended and stored["status"] == "finished" and stored["steps"] == self.progress.steps:
                self.summary |= {
                    key: stored[key] for key in ("status", "model_from", "stopped_before") if key in stored
                }

    def _record_failure(self, error: BaseException) -> None:
        self._has_failed = True
        reason = "on a signal" if isinstance(error, StopRequested | KeyboardInterrupt) else format_error(error)
        with suppress(OSError):  # a full disk must not hide the error that it caused
            self._set_status(f"{'diverged' if isinstance(error, DivergenceError) else 'stopped'}: {reason}")
        if isinstance(error, StopRequested):
            self.display.print_line(
                f"Saved after step {self.progress.steps}. To resume, run again with output_dir={self._directory.path}"
            )

    def _add_to_windows(self, line: dict[str, Any]) -> None:
        if len(self._first_steps) < WINDOW_STEPS:
            self._first_steps.append(line)
        self._recent_steps.append(line)

    def _log_warnings(self) -> None:
        evaluations = select_unseen_metrics(self.summary["evals"])
        for diagnostic in diagnose_run(self._config, self._first_steps, list(self._recent_steps), evaluations):
            if diagnostic.urgent and diagnostic.title not in self._logged_warnings:
                self._logged_warnings.add(diagnostic.title)
                log.warning("%s. %s", diagnostic.title, diagnostic.text)

    def _set_status(self, status: str) -> None:
        self.summary["status"] = status
        self._write_summary()

    def _update_summary(self) -> None:
        progress = self.progress
        has_ended = progress.is_finished or self.summary["status"] == "finished"
        self.summary |= {key: getattr(progress, key) for key in ("steps", "batches", "tokens", "completions")}
        self.summary["eval_before"] = self.find_evaluation(0)
        self.summary["eval_after"] = self.find_evaluation(progress.steps) if has_ended else None

    def _write_summary(self) -> None:
        self._update_summary()
        if self._is_writer:
            self._directory.write_state("summary.json", self.summary)
