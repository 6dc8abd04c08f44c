"""Summary metrics of one run, as docs/comparing.md defines them.

The score is the held-out metric by which runs are compared: accuracy, or reward if they have no accuracy.
"""

import math
import statistics
from dataclasses import dataclass

import numpy as np
from scipy.integrate import trapezoid

from grpo.report.history import Record, RunHistory
from grpo.run.diagnostics import SCORE_FORMATS, compute_difference_error, compute_mean, get_finite_values

# A gradient norm is a spike if it exceeds SPIKE_FACTOR times the median of the preceding SPIKE_WINDOW norms.
SPIKE_FACTOR, SPIKE_WINDOW = 5, 20


@dataclass(frozen=True)
class MetricSpec:
    """How a summary metric is shown and aggregated."""

    title: str  # {score} stands for the name of the score
    format_spec: str | None  # None: the score's format
    is_total: bool = False  # summed over seeds instead of averaged

    def get_format(self, score_metric: str) -> str:
        """Return the format specification in a comparison by `score_metric`."""
        return self.format_spec or SCORE_FORMATS[score_metric]


METRICS = {
    "accuracy": MetricSpec("Final accuracy", ".1%"),
    "eval_reward": MetricSpec("Final held-out reward", ".3f"),
    "spread": MetricSpec("Std of {score} over seeds", None),
    "best_accuracy": MetricSpec("Best accuracy", ".1%"),
    "best_eval_reward": MetricSpec("Best held-out reward", ".3f"),
    "auc": MetricSpec("Area under {score} curve", None),
    "samples_to_threshold": MetricSpec("Samples to threshold", ",.0f"),
    "seconds_to_threshold": MetricSpec("Seconds to threshold", ",.0f"),
    "drawdown": MetricSpec("Largest {score} drawdown", None),
    "collapses": MetricSpec("Collapses", ".0f", is_total=True),
    "diverged": MetricSpec("Runs diverged", ".0f", is_total=True),
    "kl": MetricSpec("Final KL", ".3f"),
    "entropy": MetricSpec("Final entropy", ".3f"),
    "clip_fraction": MetricSpec("Clip fraction", ".2%"),
    "gradient_spikes": MetricSpec("Gradient spikes", ".0f", is_total=True),
    "explained_variance": MetricSpec("Explained variance", ".2f"),
    "reward": MetricSpec("Final training reward", ".3f"),
    "train_loss": MetricSpec("Final training loss", ".3f"),
    "eval_loss": MetricSpec("Best validation loss", ".3f"),
    "completions": MetricSpec("Completions", ",.0f"),
    "seconds": MetricSpec("Training seconds", ",.0f"),
    "tokens_per_second": MetricSpec("Tokens per second", ",.0f"),
    "peak_gib": MetricSpec("Peak memory, GiB", ".1f"),
    "gpu_use": MetricSpec("GPU utilization", ".0%"),
}
FINAL_SCORE_KEYS = {"accuracy": "accuracy", "reward": "eval_reward"}  # the key in METRICS of each score's final value


@dataclass(frozen=True)
class ScoreCurve:
    """A run's evaluations that have a value of `metric`. If the run diverged, a last point has the value `floor`."""

    metric: str
    floor: float
    points: list[Record]

    @property
    def values(self) -> list[float]:
        return [point[self.metric] for point in self.points]


def build_score_curve(run: RunHistory, metric: str, floor: float) -> ScoreCurve:
    """Return the run's curve of `metric`. A diverged run has no usable model, so its curve drops to `floor`."""
    points = [result for result in run.evals if get_finite_values([result], metric)]
    if points and run.status == "diverged":
        end = max([points[-1], *run.metrics[-1:]], key=lambda record: record["step"])
        points.append(points[-1] | {key: end[key] for key in ("step", "num_completions", "seconds")} | {metric: floor})
    return ScoreCurve(metric, floor, points)


def compute_run_metrics(
    run: RunHistory, curves: dict[str, ScoreCurve], score_metric: str, threshold: float | None, budget: float
) -> dict[str, float]:
    """Return every key of METRICS. A missing metric is NaN, and the time to a threshold that is never reached is inf.

    `curves` has the run's curve for each score, and `budget` is the number of completions that the area covers.
    """
    records, has_diverged = run.metrics, run.status == "diverged"
    last_tenth, last = records[-max(1, len(records) // 10) :], records[-1] if records else {}
    kl_values = get_finite_values(run.evals, "kl") or [compute_mean(last_tenth, "kl")]
    metrics = dict.fromkeys(METRICS, math.nan) | {
        "diverged": float(has_diverged),
        "kl": math.nan if has_diverged else kl_values[-1],
        "entropy": compute_mean(last_tenth, "entropy"),
        "clip_fraction": compute_mean(records, "clip_ratio/region_mean"),
        "gradient_spikes": float(_count_spikes(get_finite_values(records, "grad_norm"))),
        "explained_variance": compute_mean(last_tenth, "critic/explained_variance"),
        "reward": compute_mean(last_tenth, "reward"),
        "train_loss": compute_mean(last_tenth, "loss"),
        "eval_loss": min(get_finite_values(run.evals, "loss"), default=math.nan),
        "completions": last.get("num_completions", 0),
        "seconds": last.get("seconds", 0),
        "tokens_per_second": last["num_tokens"] / last["seconds"] if last else math.nan,
        "peak_gib": max(get_finite_values(records, "system/peak_gib"), default=math.nan),
        "gpu_use": compute_mean(records, "system/gpu_use"),
    }
    for metric, key in FINAL_SCORE_KEYS.items():
        if values := curves[metric].values:
            metrics |= {key: float(values[-1]), f"best_{key}": float(max(values))}
    curve = curves[score_metric]
    if curve.points:
        metrics |= _compute_curve_metrics(curve, budget)
        if threshold is not None:
            metrics["samples_to_threshold"] = _find_crossing(curve, threshold, "num_completions")
            metrics["seconds_to_threshold"] = _find_crossing(curve, threshold, "seconds")
    return metrics


def _compute_curve_metrics(curve: ScoreCurve, budget: float) -> dict[str, float]:
    scores, completions = np.array(curve.values), np.array([point["num_completions"] for point in curve.points])
    is_in_budget = completions < budget
    x = np.append(completions[is_in_budget], budget)
    y = np.append(scores[is_in_budget], np.interp(budget, completions, scores))
    return {
        "auc": float(trapezoid(y, x) / np.ptp(x)) if np.ptp(x) else math.nan,
        "drawdown": float((np.maximum.accumulate(scores) - scores).max()),
        "collapses": float(_count_collapses(curve)),
    }


def _find_crossing(curve: ScoreCurve, threshold: float, x_key: str) -> float:
    """Return the interpolated value of `x_key` where the curve first reaches `threshold`, or inf."""
    index = next((index for index, value in enumerate(curve.values) if value >= threshold), None)
    if index is None:
        return math.inf
    segment = slice(max(0, index - 1), index + 1)
    return float(np.interp(threshold, curve.values[segment], [point[x_key] for point in curve.points[segment]]))


def _count_collapses(curve: ScoreCurve) -> int:
    """Count significant drops of over half the distance from the peak to the floor. Each one resets the peak."""
    count, peak, metric = 0, curve.points[0], curve.metric
    for point in curve.points:
        drop = peak[metric] - point[metric]
        has_collapsed = drop > max((peak[metric] - curve.floor) / 2, 3 * compute_difference_error(peak, point, metric))
        count += has_collapsed
        if has_collapsed or drop < 0:
            peak = point
    return count


def _count_spikes(grad_norms: list[float]) -> int:
    norms = [norm for norm in grad_norms if norm > 0]  # a step whose advantages are all 0 has no gradient
    count = 0
    for index, norm in enumerate(norms):
        window = norms[max(0, index - SPIKE_WINDOW) : index]
        count += len(window) >= 5 and norm > SPIKE_FACTOR * statistics.median(window)
    return count
