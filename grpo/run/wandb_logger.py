"""Logging of a run's metrics and config to Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from grpo.errors import InputError

FINISH_TIMEOUT_SECONDS = 300  # without it, a network outage would keep a finished run on its GPUs
_recorded_keys: dict[str, set[str]] = {}  # by run ID: the config keys written here, which a later stage overwrites


@contextmanager
def _translate_wandb_errors() -> Iterator[None]:
    try:
        yield
    except wandb.Error as error:
        raise InputError(
            f"log.wandb: {str(error).rstrip('.')}. To log to the run directory and sync later, set WANDB_MODE=offline."
        ) from error


def check_login() -> None:
    """Log in to wandb if a new online run will need it. Raise InputError if that fails."""
    with _translate_wandb_errors():
        if wandb.run is None and wandb.setup().settings.mode == "online":
            wandb.login()


class WandbLogger:
    """Logs to the caller's active run, which it leaves open, or else to a new wandb run."""

    def __init__(self, project: str, directory: Path, run_id: str, settings: dict[str, Any]) -> None:
        """`project` may be ENTITY/PROJECT. `settings` must already be redacted."""
        self._owns_run, self._defined_metrics = wandb.run is None, {"step"}
        with _translate_wandb_errors():
            self._run: Any = _start_run(project, directory, run_id) if self._owns_run else wandb.run
            _record_settings(self._run, settings, self._owns_run)

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        """Log with `step` as the x-axis, since wandb's built-in step cannot go back to repeat steps after a resume."""
        for name in metrics.keys() - self._defined_metrics:  # by name: a pattern would match the caller's metrics too
            self._run.define_metric(name, step_metric="step")
        self._defined_metrics |= metrics.keys()
        self._run.log(metrics)

    def close(self, exit_code: int) -> None:
        """Finish the wandb run, unless it belongs to the caller."""
        if self._owns_run:
            self._run.finish(exit_code=exit_code)


def _start_run(project: str, directory: Path, run_id: str) -> Any:
    entity, _, project = project.rpartition("/")
    # wandb's record of the console, the command line, the code and the git remote cannot be redacted, so it is off.
    settings = wandb.Settings(
        finish_timeout=FINISH_TIMEOUT_SECONDS, console="off", x_disable_meta=True, save_code=False, disable_git=True
    )
    identifiers: dict[str, Any] = {"entity": entity or None, "project": project, "name": directory.name, "id": run_id}
    return wandb.init(**identifiers, dir=directory, resume="allow", settings=settings)


def _record_settings(run: Any, settings: dict[str, Any], owns_run: bool) -> None:
    """Update the config. A key that the caller has already set, such as `model`, is written as `grpo_model`."""
    recorded = _recorded_keys.setdefault(run.id, set())
    caller_keys = set() if owns_run else set(run.config.keys()) - recorded
    config = {f"grpo_{key}" if key in caller_keys else key: value for key, value in settings.items()}
    run.config.update(config, allow_val_change=True)
    recorded.update(config)
