"""Learning curves of a comparison: each group's mean over seeds, with a band from their minimum to their maximum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from grpo.compare.comparison import Comparison, RunGroup
from grpo.report.history import Record, RunHistory
from grpo.report.pages import AXIS_MINIMUMS, EVAL_LABELS, TRAIN_LABELS
from grpo.report.plots import Curve, LineChart
from grpo.run.diagnostics import SCORE_FORMATS, get_finite_values

X_AXES = {"samples": ("num_completions", "Completions"), "time": ("seconds", "Training time (s)")}
TRAIN_METRICS = """
reward entropy clip_ratio/region_mean grad_norm critic/explained_variance kl completions/mean_length loss learning_rate
system/gpu_use
""".split()


def build_charts(comparison: Comparison) -> Iterator[tuple[str, LineChart]]:
    """Yield each chart that has data, with its file name."""
    sources = [(metric, axis, True) for metric in SCORE_FORMATS for axis in X_AXES]
    sources += [(metric, "samples", True) for metric in ("kl", "loss")]
    sources += [(metric, "samples", False) for metric in TRAIN_METRICS]
    for metric, axis, is_eval in sources:
        is_score = is_eval and metric in SCORE_FORMATS
        if is_score and axis == "time" and metric != comparison.score_metric:
            continue
        (x_key, x_label), curves = X_AXES[axis], []
        for group in comparison.groups:
            records = [_get_records(comparison, run, metric, is_eval) for run in group.runs]
            curves.append(_build_curve(group, records, x_key, metric, is_score))
        if not any(curves) or (metric == "learning_rate" and all(np.ptp(c.y) == 0 for c in curves if c)):
            continue
        y_label, is_percent = (EVAL_LABELS if is_eval else TRAIN_LABELS)[metric]
        if metric == "reward" and not comparison.has_same_rewards:
            y_label += " (not comparable)"
        name = f"eval_{metric}" if is_eval and metric != "accuracy" else metric.replace("/", "_")
        chart = LineChart(
            x_label,
            y_label,
            curves,
            is_percent,
            is_log_scale=metric == "grad_norm",
            y_min=AXIS_MINIMUMS.get(metric, -np.inf),
            threshold=comparison.threshold if is_eval and metric == comparison.score_metric else None,
        )
        yield f"{name}_by_{axis}" if is_score else name, chart


def _get_records(comparison: Comparison, run: RunHistory, metric: str, is_eval: bool) -> list[Record]:
    """Return the run's records that have a plottable value of `metric`."""
    if is_eval and metric in SCORE_FORMATS:
        return comparison.score_curves[run.path][metric].points
    records = [record for record in (run.evals if is_eval else run.metrics) if get_finite_values([record], metric)]
    return [record for record in records if metric != "grad_norm" or record[metric] > 0]  # it has a log scale


def _build_curve(
    group: RunGroup, records_by_run: list[list[Record]], x_key: str, metric: str, is_score: bool
) -> Curve | None:
    """Interpolate the seeds linearly at the x values of the shortest finished run, or else of the longest run."""
    series: list[tuple[str, Any, Any]] = [
        (run.status, [record[x_key] for record in records], [record[metric] for record in records])
        for run, records in zip(group.runs, records_by_run, strict=True)
        if records
    ]
    if not series:
        return None
    if finished := [xs for status, xs, _ in series if status == "finished"]:
        x = min(finished, key=lambda xs: xs[-1])
    else:
        x = max((xs for _, xs, _ in series), key=lambda xs: xs[-1])
    value_after_end = None if is_score else np.nan  # None repeats the last value, which is a diverged run's floor
    y = np.ma.masked_invalid([np.interp(x, xs, ys, right=value_after_end) for _, xs, ys in series])  # [seeds, points]
    divergence_points = [(xs[-1], ys[-1]) for status, xs, ys in series if status == "diverged" and is_score]
    return Curve(group.label, x, y.mean(0), y.min(0), y.max(0), divergence_points)
