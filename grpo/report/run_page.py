"""The report.html of a training run: diagnostics, training curves and sample groups."""

import io
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from grpo.report.history import Record, RunHistory, read_history
from grpo.report.pages import AXIS_MINIMUMS, EVAL_LABELS, TRAIN_LABELS, write_page
from grpo.report.plots import Curve, LineChart
from grpo.run.diagnostics import SCORE_FORMATS, get_finite_values
from grpo.run.directory import RunDirectory
from grpo.run.unseen_metrics import get_reward_label
from rewards.redaction import redact_message

SHOWN_STEP_COUNT = 8
HEADLINE_FORMATS = SCORE_FORMATS | {"complete": ".0%", "loss": ".3f"}


def write_report(directory: Path) -> Path:
    """Write report.html in the run directory, and return its path."""
    run = read_history(directory)
    stages = run.stages if "stages" in run.recipe else {"": run}
    sections = [
        {
            "name": name,
            "run": stage,
            "headlines": _build_headlines(stage),
            "charts": list(_build_charts(stage)),
            "groups": _select_groups(stage),
        }
        for name, stage in stages.items()
    ]
    recipe = _format_yaml(run.recipe)  # not the file itself, in which an earlier release may have stored a credential
    path = directory / "report.html"
    write_page(path, "run.html", run=run, title=directory.resolve().name, sections=sections, recipe=recipe)
    return path


def _format_yaml(settings: dict[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = 2**16
    yaml.dump(settings, text)
    return text.getvalue()


def _build_headlines(run: RunHistory) -> dict[str, str]:
    headlines = {}
    for metric, format_spec in HEADLINE_FORMATS.items():
        if values := get_finite_values(run.evals, metric):
            endpoints = [values[0], values[-1]] if len(values) > 1 else values
            headlines[_get_eval_label(run, metric)] = " → ".join(format(value, format_spec) for value in endpoints)
    if run.metrics:
        last = run.metrics[-1]
        headlines |= {"Steps": f"{last['step']:,}", "Completions": f"{last['num_completions']:,}"}
        headlines["Training time"] = f"{last['seconds'] / 60:,.1f} min"
        headlines["Peak memory"] = f"{max(get_finite_values(run.metrics, 'system/peak_gib')):.1f} GiB"
    return headlines


def _get_eval_label(run: RunHistory, metric: str) -> str:
    if metric in SCORE_FORMATS and run.evals[-1].get("unseen_n") == 0:
        return f"{metric.capitalize()} on training problems"
    return EVAL_LABELS[metric][0]


def _build_charts(run: RunHistory) -> Iterator[LineChart]:
    for metric, (_, is_percent) in EVAL_LABELS.items():
        if get_finite_values(run.evals, metric):
            yield LineChart("Step", _get_eval_label(run, metric), _build_curves(run.evals, metric), is_percent)
    for metric, (label, is_percent) in TRAIN_LABELS.items():
        values = set(get_finite_values(run.metrics, metric))
        if values and not (len(values) == 1 and metric in ("learning_rate", "clip_ratio/region_mean")):
            curves = _build_curves(run.metrics, metric)
            yield LineChart("Step", label, curves, is_percent, y_min=AXIS_MINIMUMS.get(metric, -np.inf))


def _build_curves(records: list[Record], metric: str) -> list[Curve]:
    """Return a curve per evaluation set if there are several, otherwise per reward if there are several, or one."""

    def build_curve(label: str, rows: list[Record], key: str) -> Curve:
        keys = [key, "accuracy_low", "accuracy_high"] if key == "accuracy" else [key]
        columns: Any = (np.array([row.get(name) for row in rows], dtype=float) for name in keys)
        return Curve(label, np.array([record["step"] for record in records], dtype=float), *columns)

    if metric in SCORE_FORMATS and all("sets" in record for record in records):
        sets = {label: [record["sets"].get(label, {}) for record in records] for label in records[0]["sets"]}
        return [build_curve(label, rows, metric) for label, rows in sets.items() if get_finite_values(rows, metric)]
    reward_labels = {key: label for key in records[-1] if (label := get_reward_label(key))}
    if metric == "reward" and len(reward_labels) > 1:
        return [build_curve(label, records, key) for key, label in ({"reward": "total"} | reward_labels).items()]
    return [build_curve("", records, metric)]


def _select_groups(run: RunHistory) -> list[list[Record]]:
    """Return the first logged group of each of SHOWN_STEP_COUNT evenly spaced steps."""
    steps = set(np.linspace(1, len(run.metrics), SHOWN_STEP_COUNT).round().astype(int).tolist())
    samples = (
        sample | {"failures": {label: redact_message(text) for label, text in sample.get("failures", {}).items()}}
        for sample in RunDirectory(run.path).read_records("samples.jsonl")
        if sample["step"] in steps
    )
    samples_by_step = (list(records) for _, records in groupby(samples, key=lambda sample: sample["step"]))
    return [[sample for sample in records if sample["group"] == records[0]["group"]] for records in samples_by_step]
