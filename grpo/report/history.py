"""The metric history of a run, read from its directory whether the run has finished, is running or was killed."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.run.diagnostics import WINDOW_STEPS, Diagnostic, diagnose_run
from grpo.run.directory import RunDirectory, read_recipe, read_state
from grpo.run.eval_settings import get_eval_settings
from grpo.run.input_digests import has_same_rewards
from grpo.run.unseen_metrics import get_reward_label, select_unseen_metrics
from rewards.redaction import redact_message, redact_settings, register_secrets

Record = dict[str, Any]
_INITIAL_TOTALS = {"step": 0, "num_completions": 0, "num_tokens": 0, "seconds": 0.0}


@dataclass(frozen=True)
class RunHistory:
    """Each record of `metrics` and `evals` also has the cumulative `num_completions` and training `seconds`.

    `evals` cover the problems that are not in the training data. Credentials that an earlier release stored are
    redacted. A multi-stage run concatenates its stages, with only the evaluations that are comparable to the last one.
    """

    path: Path
    recipe: dict[str, Any]
    summary: dict[str, Any]
    run_state: dict[str, Any]  # the content of run.json
    metrics: list[Record]
    evals: list[Record]
    stages: dict[str, "RunHistory"]  # the stages that have started

    @property
    def identity(self) -> dict[str, Any]:
        return self.run_state["identity"]

    @property
    def stage_runs(self) -> list["RunHistory"]:
        """The stages that have started, or the run itself if there are none."""
        return list(self.stages.values()) or [self]

    @property
    def stage_recipes(self) -> list[dict[str, Any]]:
        return list(self.recipe.get("stages", {"": self.recipe}).values())

    @property
    def algorithm(self) -> str:
        return " then ".join(recipe["algorithm"]["name"] for recipe in self.stage_recipes)

    @property
    def status(self) -> str:
        """One of finished, diverged, stopped and running. A killed run still has the status running."""
        return self.summary["status"].partition(":")[0]

    @property
    def eval_signature(self) -> str:
        """The problems, decoding and grading of its evaluations. Only runs with equal signatures can be ranked."""
        unseen_count = self.evals[-1].get("unseen_n") if self.evals else None
        eval_digest = self.stage_runs[-1].identity["data.eval"]
        return repr([eval_digest, unseen_count, get_eval_settings(self.stage_recipes[-1])])

    def has_same_rewards(self, other: "RunHistory") -> bool:
        """Return whether the last stages of both runs have the same reward configuration."""
        return has_same_rewards(self.stage_runs[-1].run_state, other.stage_runs[-1].run_state)

    def list_diagnostics(self) -> list[Diagnostic]:
        """Return the diagnostics of a single-stage run, starting with the reason for an early end."""
        diagnostics = diagnose_run(self.recipe, self.metrics[:WINDOW_STEPS], self.metrics[-WINDOW_STEPS:], self.evals)
        if self.status in ("diverged", "stopped"):
            diagnostics.insert(0, Diagnostic(f"The run {self.status}", self.summary["status"].partition(": ")[2]))
        return diagnostics


def read_history(path: Path) -> RunHistory:
    """Read the run directory `path`, including its stages."""
    if not (path / "summary.json").is_file():
        raise InputError(f"{path} has no summary.json, so it is not the directory of a run that has started.")
    recipe, summary = read_recipe(path), read_state(path / "summary.json")
    if "eval" in summary:
        raise InputError(f"{path} contains an evaluation, not a run. To compare two, use `grpo eval --against`.")
    run_state = read_state(path / "run.json")
    register_secrets([recipe, run_state["identity"]])  # the logs may contain them
    recipe, summary["status"] = redact_settings(recipe), redact_message(summary["status"])
    stage_paths = [path / "stages" / name for name in recipe.get("stages", ())]
    stages = {stage.name: read_history(stage) for stage in stage_paths if (stage / "summary.json").exists()}
    metrics, evals = _concatenate_stages(list(stages.values())) if stage_paths else _read_logs(path, summary)
    return RunHistory(path, recipe, summary, run_state, metrics, evals, stages)


def _read_logs(path: Path, summary: dict[str, Any]) -> tuple[list[Record], list[Record]]:
    metrics: list[Record] = []
    totals = _INITIAL_TOTALS
    totals_by_step = {0: totals}
    for record in RunDirectory(path).read_records("metrics.jsonl"):
        metrics.append(record | {"seconds": totals["seconds"] + record["step_time"]})
        totals_by_step[record["step"]] = totals = {key: metrics[-1][key] for key in totals}
    results = select_unseen_metrics(summary["evals"])
    return metrics, [result | totals_by_step[result["step"]] for result in results if result["step"] in totals_by_step]


def _concatenate_stages(stages: list[RunHistory]) -> tuple[list[Record], list[Record]]:
    metrics: list[Record] = []
    evals: list[Record] = []
    for stage in stages:
        offsets = {key: metrics[-1][key] for key in _INITIAL_TOTALS} if metrics else _INITIAL_TOTALS
        metrics += _add_offsets(stage.metrics, offsets)
        if stage.identity["data.eval"] == stages[-1].identity["data.eval"]:
            results = stage.evals if stage.has_same_rewards(stages[-1]) else map(_drop_rewards, stage.evals)
            evals += _add_offsets(results, offsets)
    return metrics, evals


def _add_offsets(records: Iterable[Record], offsets: dict[str, float]) -> list[Record]:
    return [record | {key: record[key] + offset for key, offset in offsets.items()} for record in records]


def _drop_rewards(result: Record) -> Record:
    return {
        key: value for key, value in result.items() if not (key in ("reward", "reward_std") or get_reward_label(key))
    }
