"""Comparison of runs: each group's metrics aggregated over seeds, and significance tests between the groups."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from scipy import stats

from grpo.compare.grouping import group_runs, partition_by_rewards
from grpo.compare.metrics import FINAL_SCORE_KEYS, METRICS, ScoreCurve, build_score_curve, compute_run_metrics
from grpo.compare.significance import SIGNIFICANCE_LEVEL, PairwiseTest, SeedSample, compare_means, compare_variances
from grpo.errors import InputError
from grpo.report.history import RunHistory, read_history
from grpo.run.diagnostics import compute_standard_error, get_finite_values, get_score_metric

MIN_EVAL_COUNT = 4


@dataclass(frozen=True)
class Estimate:
    """A metric aggregated over seeds. comparison.json stores these fields."""

    value: float
    low: float | None  # the bounds of a 95% confidence interval, if there is one
    high: float | None
    n: int  # the number of runs that have the metric, or that reached the threshold


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in their seed."""

    label: str
    runs: list[RunHistory]
    run_metrics: list[dict[str, float]]  # in the order of `runs`
    estimates: dict[str, Estimate]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_runs`."""

    groups: list[RunGroup]
    score_metric: str  # "accuracy" or "reward"
    score_curves: dict[Path, dict[str, ScoreCurve]]  # by run, then by score
    has_same_rewards: bool
    threshold: float | None
    budget: float  # the number of completions that every finished run reached
    verdicts: list[PairwiseTest]
    notes: list[str]


def compare_runs(directories: Sequence[Path], threshold: float | None = None) -> Comparison:
    """Compare the runs that have ended. Each directory is a run, or contains runs as a grid's output_dir does."""
    paths = {path.resolve(): path for directory in directories for path in _find_runs(directory)}
    runs, notes = [], []
    for run in map(read_history, paths.values()):
        if run.status in ("finished", "diverged"):
            runs.append(run)
        else:
            notes.append(f"{run.path} is excluded, because its status is: {run.summary['status']}")
    if not runs:
        raise InputError(f"No run has ended. {notes[0]}")
    metric = _select_score_metric(runs)
    if metric == "accuracy":
        check_accuracy_threshold(threshold)
    rewarded_runs = [run for run in runs if get_finite_values([*run.evals, *run.metrics], "reward")]
    has_same_rewards = len(partition_by_rewards(rewarded_runs)) <= 1
    has_same_score = has_same_rewards or metric == "accuracy"
    curves, budget = _build_score_curves(runs), _compute_budget(runs)
    runs_by_label = group_runs(runs, split_by_rewards=metric == "reward")
    if not has_same_score:
        threshold = None
    elif threshold is None:
        threshold = _compute_default_threshold([[curves[r.path][metric] for r in g] for g in runs_by_label.values()])
    groups = []
    for label, members in runs_by_label.items():
        run_metrics = [compute_run_metrics(run, curves[run.path], metric, threshold, budget) for run in members]
        groups.append(RunGroup(label, members, run_metrics, dict(_aggregate_seeds(run_metrics, metric))))
    notes += _list_caveats(runs, metric, budget)
    if not has_same_rewards:
        consequence = "" if has_same_score else ", and the runs are not ranked"
        notes.append(
            f"The runs have different reward configurations, so their rewards are not comparable{consequence}."
        )
    tests = []
    if not _has_same_evaluation(runs):
        notes.append(
            "The runs were evaluated on different problems or with different decoding, so they are not ranked."
        )
    elif has_same_score:
        scored_groups = [group for group in groups if FINAL_SCORE_KEYS[metric] in group.estimates]
        samples = {group.label: _summarize_final_scores(group, metric) for group in scored_groups}
        tests = compare_means(samples, metric)
        multi_seed_samples = {label: sample for label, sample in samples.items() if sample.seed_count > 1}
        if len(multi_seed_samples) > 1:
            notes.append(compare_variances(multi_seed_samples))
    return Comparison(groups, metric, curves, has_same_rewards, threshold, budget, tests, notes)


def check_accuracy_threshold(threshold: float | None) -> None:
    """Raise InputError if `threshold` is set and is not a valid accuracy."""
    if threshold is not None and not 0 < threshold <= 1:
        raise InputError(f"--threshold={threshold:g} is an accuracy for these runs, so it must be in (0, 1].")


def _find_runs(directory: Path) -> list[Path]:
    nested = sorted(path.parent for pattern in ("*", "runs/*") for path in directory.glob(f"{pattern}/summary.json"))
    return nested if nested and not (directory / "summary.json").exists() else [directory]


def _select_score_metric(runs: list[RunHistory]) -> str:
    """Return "reward" if some scored run has no accuracy and all have a held-out reward, and otherwise "accuracy"."""
    scored_evals = [run.evals for run in runs if get_score_metric(run.evals)]
    lacks_accuracy = not all(get_finite_values(evals, "accuracy") for evals in scored_evals)
    has_reward = all(get_finite_values(evals, "reward") for evals in scored_evals)
    return "reward" if lacks_accuracy and has_reward else "accuracy"


def _build_score_curves(runs: list[RunHistory]) -> dict[Path, dict[str, ScoreCurve]]:
    """The floor of a reward is 0, or the lowest held-out value under the same rewards if that is negative."""
    curves = {}
    for partition in partition_by_rewards(runs):
        rewards = [reward for run in partition for reward in get_finite_values(run.evals, "reward")]
        floors = {"accuracy": 0.0, "reward": min([0.0, *rewards])}
        for run in partition:
            curves[run.path] = {metric: build_score_curve(run, metric, floor) for metric, floor in floors.items()}
    return curves


def _count_completions(run: RunHistory) -> int:
    return run.metrics[-1]["num_completions"] if run.metrics else 0


def _compute_budget(runs: list[RunHistory]) -> int:
    """Return the completions of the shortest finished run, or of the longest run if all diverged."""
    counts = [_count_completions(run) for run in runs if run.status == "finished"]
    return min(counts) if counts else max(map(_count_completions, runs))


def _compute_default_threshold(curves_by_group: list[list[ScoreCurve]]) -> float | None:
    """Return the midpoint of the initial and final scores of the best group, or None if it did not improve."""
    endpoints = []
    for curves in curves_by_group:
        if scores := [curve.values for curve in curves if curve.points]:
            endpoints.append([statistics.fmean(values[index] for values in scores) for index in (-1, 0)])
    final, initial = max(endpoints, default=(0, 0))
    return (initial + final) / 2 if final > initial else None


def _aggregate_seeds(run_metrics: list[dict[str, float]], score_metric: str) -> Iterator[tuple[str, Estimate]]:
    for name, spec in METRICS.items():
        key = FINAL_SCORE_KEYS[score_metric] if name == "spread" else name
        values = [metrics[key] for metrics in run_metrics if not math.isnan(metrics[key])]
        if not values:
            continue
        if name == "spread":
            if len(values) > 1:
                yield name, Estimate(statistics.stdev(values), None, None, len(values))
        elif name.endswith("_to_threshold"):  # a median, since it is infinite for a seed that never reaches it
            yield name, Estimate(statistics.median(values), None, None, sum(map(math.isfinite, values)))
        elif spec.is_total or len(values) == 1:
            yield name, Estimate(sum(values), None, None, len(values))
        else:
            mean = statistics.fmean(values)
            margin = float(stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, len(values) - 1) * stats.sem(values))
            low, high = (0.0, 1.0) if "%" in spec.get_format(score_metric) else (-math.inf, math.inf)
            yield name, Estimate(mean, max(low, mean - margin), min(high, mean + margin), len(values))


def _list_caveats(runs: list[RunHistory], metric: str, budget: int) -> Iterator[str]:
    finished = [run for run in runs if run.status == "finished"]
    if (longest := max(map(_count_completions, finished), default=0)) > 1.05 * budget:
        yield f"Runs took from {budget:,} to {longest:,} completions. Areas cover the first {budget:,}."
    if any(0 < len(get_finite_values(run.evals, metric)) < MIN_EVAL_COUNT for run in finished):
        yield "Some runs have too few evaluations for a reliable area, drawdown and time to threshold. Set eval.every."
    if any(get_score_metric(run.evals) and not get_finite_values(run.evals, metric) for run in runs):
        yield f"Some runs have no held-out {metric}, so those are not ranked."
    unseen_counts = [run.evals[-1].get("unseen_n") for run in runs if run.evals]
    if any(unseen_counts):
        yield f"Some evaluation problems are also in the training data. The {metric} shown here excludes them."
    if 0 in unseen_counts:
        yield f"Some runs trained on all their evaluation problems, so their {metric} is not held out."


def _has_same_evaluation(runs: list[RunHistory]) -> bool:
    unseen_digests = {run.evals[-1].get("problems_digest") for run in runs if run.evals} - {None}
    return len({run.eval_signature for run in runs}) == 1 and len(unseen_digests) <= 1


def _summarize_final_scores(group: RunGroup, metric: str) -> SeedSample:
    """The standard deviation is at least one evaluation's standard error, since seeds can agree by chance."""
    final = group.estimates[FINAL_SCORE_KEYS[metric]]
    result = next(result for run in group.runs for result in reversed(run.evals) if get_finite_values([result], metric))
    standard_error = compute_standard_error(result | {metric: final.value}, metric)
    spread = group.estimates["spread"].value if final.n > 1 else 0
    return SeedSample(final.value, max(standard_error, spread), final.n)
