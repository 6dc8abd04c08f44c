"""The outputs of a comparison: a terminal table, comparison.json, CSV files, PDF charts and report.html."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from grpo.compare.comparison import Comparison, RunGroup
from grpo.compare.curves import build_charts
from grpo.compare.grouping import format_setting, get_seed, get_settings, list_differing_keys
from grpo.compare.metrics import FINAL_SCORE_KEYS, METRICS
from grpo.report.pages import write_page
from grpo.report.terminal import show_table
from grpo.run import atomic_io
from grpo.run.diagnostics import SCORE_FORMATS
from grpo.run.directory import RunDirectory

METRICS_WITH_INTERVAL = ("accuracy", "eval_reward", "auc")
MAX_TEST_COUNT = 10  # with more pairs than this, only those that include the best group are shown


def write_comparison(comparison: Comparison, directory: Path) -> None:
    """Write all output files to `directory`, and print the table, the test results and the notes."""
    (directory / "figures").mkdir(parents=True, exist_ok=True)
    RunDirectory(directory).write_state("comparison.json", _serialize_comparison(comparison))
    _write_csv_files(comparison, directory)
    charts = dict(build_charts(comparison))
    for name, chart in charts.items():
        chart.save(directory / "figures" / f"{name}.pdf", "pdf")
    rows, tests = _format_rows(comparison), comparison.verdicts
    if len(tests) > MAX_TEST_COUNT:
        tests = [test for test in tests if test.higher == tests[0].higher]
    score_key, score_format = FINAL_SCORE_KEYS[comparison.score_metric], SCORE_FORMATS[comparison.score_metric]
    legend = "In brackets: a 95% confidence interval over seeds, or how many seeds reached the threshold"
    legend += "." if comparison.threshold is None else f" of {comparison.threshold:{score_format}}."
    scores = {
        run.path: "" if math.isnan(metrics[score_key]) else format(metrics[score_key], score_format)
        for group in comparison.groups
        for run, metrics in zip(group.runs, group.run_metrics, strict=True)
    }
    write_page(
        directory / "report.html",
        "comparison.html",
        title=directory.resolve().name,
        comparison=comparison,
        rows=rows,
        tests=tests,
        legend=legend,
        settings=_format_differing_settings(comparison),
        charts=charts.values(),
        score_title=METRICS[score_key].title,
        scores=scores,
    )
    show_table([group.label for group in comparison.groups], rows)
    print(legend, *(test.text for test in tests), *comparison.notes, f"Wrote {directory / 'report.html'}", sep="\n")


def _format_rows(comparison: Comparison) -> dict[str, list[str]]:
    groups, score_metric = comparison.groups, comparison.score_metric
    rows = {"Seeds": [str(len(group.runs)) for group in groups]}
    for name, spec in METRICS.items():
        if any(name in group.estimates for group in groups):
            cells = [_format_cell(group, name, spec.get_format(score_metric)) for group in groups]
            rows[spec.title.format(score=score_metric)] = cells
    return rows


def _format_cell(group: RunGroup, name: str, format_spec: str) -> str:
    if name not in group.estimates:
        return ""
    estimate = group.estimates[name]
    text = format(estimate.value, format_spec)
    if name.endswith("_to_threshold"):
        if not math.isfinite(estimate.value):
            text = "too few" if estimate.n else "never"
        return f"{text} ({estimate.n}/{len(group.runs)})"
    if name not in METRICS_WITH_INTERVAL or estimate.low is None or estimate.low == estimate.high:
        return text
    if "%" in format_spec:
        return f"{text} ({100 * estimate.low:.0f}-{estimate.high:.0%})"
    return f"{text} ({estimate.low:.2f} to {estimate.high:.2f})"


def _format_differing_settings(comparison: Comparison) -> dict[str, list[str]]:
    representatives = [group.runs[0] for group in comparison.groups]
    settings = list(map(get_settings, representatives))
    return {
        key: [format_setting(each[key], 60) if key in each else "" for each in settings]
        for key in list_differing_keys(representatives)
    }


def _list_run_records(group: RunGroup) -> list[dict[str, Any]]:
    return [
        {"seed": get_seed(run), "status": run.status, "folder": str(run.path)}
        | {name: value for name, value in metrics.items() if name != "spread"}
        for run, metrics in zip(group.runs, group.run_metrics, strict=True)
    ]


def _serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    """Return the content of comparison.json, whose field names are a stored format."""
    groups = [
        {
            "label": group.label,
            "algorithm": group.runs[0].algorithm,
            "runs": _list_run_records(group),
            "measures": {name: asdict(estimate) for name, estimate in group.estimates.items()},
            "settings": get_settings(group.runs[0]),
        }
        for group in comparison.groups
    ]
    return {
        "score": comparison.score_metric,
        "threshold": comparison.threshold,
        "budget": comparison.budget,
        "notes": comparison.notes,
        "verdicts": list(map(asdict, comparison.verdicts)),
        "arms": groups,
    }


def _write_csv_files(comparison: Comparison, directory: Path) -> None:
    runs = [{"arm": group.label} | record for group in comparison.groups for record in _list_run_records(group)]
    atomic_io.write_csv(directory / "comparison.csv", runs)
    keys = ("step", "num_completions", "seconds", "accuracy", "loss", "kl", "reward")
    points = [
        {"arm": group.label, "seed": get_seed(run)} | {key: result.get(key) for key in keys}
        for group in comparison.groups
        for run in group.runs
        for result in run.evals
    ]
    atomic_io.write_csv(directory / "curves.csv", points)
