"""Evaluation metrics, computed from graded records. docs/evaluation.md defines each."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist, fmean, stdev, variance
from typing import Any

from grpo.data.dataset import ProblemDataset
from grpo.data.problems import Problem
from grpo.evaluation.grading import Record
from grpo.run.config_identity import hash_json
from grpo.run.diagnostics import get_finite_values

log = logging.getLogger(__name__)
Groups = Sequence[Sequence[Record]]  # each problem's samples
Z = NormalDist().inv_cdf(0.975)  # 95% of a normal distribution lies within this many standard deviations
PASS_AT_K = (1, 2, 3, 4, 5, 8, 10, 16, 32, 64, 128, 256)


def compute_wilson_interval(proportion: float, n: float) -> tuple[float, float]:
    """Return Wilson's 95% interval, which unlike the normal approximation has a positive width at 0 and 1."""
    center = (proportion + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half_width = Z * math.sqrt(proportion * (1 - proportion) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return max(0.0, center - half_width), min(1.0, center + half_width)


def compute_pass_at_k(k: int, sample_count: int, correct_count: int) -> float:
    """Return the unbiased pass@k: the probability that k samples drawn without replacement include a correct one."""
    return 1 - math.comb(sample_count - correct_count, k) / math.comb(sample_count, k)


def compute_majority_accuracy(group: Sequence[Record]) -> float:
    """Return maj@k for one problem. A tie counts as the probability of picking the correct answer among the tied."""
    votes = Counter(record["vote"] for record in group if record["vote"] is not None)
    leaders = [vote for vote, count in votes.items() if count == max(votes.values())]
    return (0 in leaders) / max(1, len(leaders))


def summarize_groups(groups: Groups) -> dict[str, Any]:
    """Return every metric that the records of `groups` have the fields for."""
    records = [record for group in groups for record in group]
    result: dict[str, Any] = {"n": len(groups), "cut_off": fmean(not record["finished"] for record in records)}
    if lengths := get_finite_values(records, "length"):
        result["mean_length"] = fmean(lengths)
    if completeness := [record["complete"] for record in records if "complete" in record]:
        result["complete"] = fmean(completeness)
    if graded := [group for group in groups if "correct" in group[0]]:
        result = _compute_answer_metrics(graded) | result | {"n": len(graded)}
    if rewarded := [group for group in groups if "reward" in group[0]]:
        result |= _compute_reward_metrics(rewarded)
    for name in dict.fromkeys(name for record in records for name in record.get("rubric", ())):
        scores = get_finite_values([record.get("rubric", {}) for record in records], name)
        result[f"rubric/{name}"] = fmean(scores) if scores else math.nan
        result[f"rubric/{name}/unscored"] = 1 - len(scores) / len(records)
    classes = Counter(record["error_class"] or "unclassified" for record in records if "error_class" in record)
    return result | {f"errors/{name}": count / classes.total() for name, count in classes.most_common()}


def warn_of_reward_failures(records: Sequence[Record]) -> None:
    """Log how many samples a reward failed on, as the mean reward leaves those out."""
    if failed := [record for record in records if "failures" in record]:
        label, failure = next(iter(failed[0]["failures"].items()))
        log.warning(
            "A reward failed on %d of %d evaluation samples, which `reward` leaves out. The first was %s, in %s: %s",
            *(len(failed), len(records), label, failed[0]["set"], failure),
        )


def _compute_reward_metrics(groups: Groups) -> dict[str, float]:
    """As in training, a mean leaves out the samples for which its value is unknown."""
    records = [record for group in groups for record in group]
    problem_means = [fmean(rewards) for group in groups if (rewards := get_finite_values(group, "reward"))]
    result = {
        "reward": _compute_mean(records, "reward"),
        "reward_std": stdev(problem_means) if len(problem_means) > 1 else math.nan,
        "reward_failures": sum("failures" in record for record in records),
    }
    by_label = [record["rewards"] for record in records]
    return result | {f"rewards/{label}/mean": _compute_mean(by_label, label) for label in by_label[0]}


def _compute_mean(records: Sequence[Record], key: str) -> float:
    values = get_finite_values(records, key)
    return fmean(values) if values else math.nan


def _compute_answer_metrics(groups: Groups) -> dict[str, float]:
    records, sample_count = [record for group in groups for record in group], len(groups[0])
    correct_counts = [sum(record["correct"] for record in group) for group in groups]
    accuracy, effective_size = sum(correct_counts) / len(records), float(len(groups))
    if (
        sample_count > 1 and len(set(correct_counts)) > 1
    ):  # a problem's samples are correlated, which lowers the sample size
        effective_size = min(
            len(records),
            max(
                effective_size, effective_size * accuracy * (1 - accuracy) * sample_count**2 / variance(correct_counts)
            ),
        )
    low, high = compute_wilson_interval(accuracy, effective_size)
    result = {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
    if sample_count > 1:
        for k in sorted({sample_count, *(k for k in PASS_AT_K if k < sample_count)}):
            result[f"pass@{k}"] = fmean(
                compute_pass_at_k(k, sample_count, correct_count) for correct_count in correct_counts
            )
        result["majority"] = fmean(map(compute_majority_accuracy, groups))
    result["unanswered"] = fmean(record["status"] == "no answer" for record in records)
    return result | {
        name: fmean(get_finite_values(records, name))
        for name in ("levenshtein", "relative_levenshtein", "length_error")
    }


def find_seen_indices(problems: ProblemDataset, seen_records: Collection[int]) -> list[int]:
    """Return the indices of the problems that are also in the training data or the few-shot examples."""
    return [index for index, record in enumerate(problems.rows["record"].tolist()) if record in seen_records]


def summarize_unseen(sets: Mapping[str, tuple[ProblemDataset, Groups]], seen: Mapping[str, set[int]]) -> dict[str, Any]:
    """If some of the problems are in the training data, return the metrics of the others."""
    if not any(seen.values()):
        return {}
    by_set: dict[str, list[Sequence[Record]]] = defaultdict(list)
    keys = []
    has_accuracy = any("correct" in group[0] for _, groups in sets.values() for group in groups)
    metric, field = ("accuracy", "correct") if has_accuracy else ("reward", "reward")
    for label, (problems, groups) in sets.items():
        excluded = set(find_seen_indices(problems, seen.get(label, ())))
        for index, (key, group) in enumerate(zip(problems.rows["key"].tolist(), groups, strict=True)):
            if field in group[0] and index not in excluded:
                by_set[label].append(group)
                keys.append(key)
    if not keys:
        return {"unseen_n": 0}
    result = summarize_groups([group for groups in by_set.values() for group in groups])
    if len(sets) > 1:
        result["sets"] = {label: summarize_groups(groups) for label, groups in by_set.items()}
        if has_accuracy:
            result["mean_of_sets"] = fmean(part["accuracy"] for part in result["sets"].values())
    result["problems_digest"] = hash_json(sorted(keys))[:12]  # runs are ranked only on the same problems
    return {"unseen_n": result["n"], f"unseen_{metric}": result[metric], "unseen": result}


def summarize_sets(sets: Mapping[str, tuple[Sequence[Problem], Groups]], by: Sequence[str]) -> dict[str, Any]:
    """Return the metrics over all problems, for each set, and for each value of each column in `by`."""
    result = summarize_groups([group for _, groups in sets.values() for group in groups])
    if len(sets) > 1:
        result["sets"] = {label: summarize_sets({label: parts}, by) for label, parts in sets.items()}
        if accuracies := get_finite_values(list(result["sets"].values()), "accuracy"):
            result["mean_of_sets"] = fmean(accuracies)
        return result
    ((problems, groups),) = sets.values()
    for column in (column for column in by if column in problems[0].columns):
        parts = defaultdict(list)
        for problem, group in zip(problems, groups, strict=True):
            value = problem.columns[column]
            for each in dict.fromkeys(map(str, value if isinstance(value, list) else [value])):
                parts[each].append(group)
        result.setdefault("by", {})[column] = {
            value: summarize_groups(parts[value]) for value in sorted(parts, key=_get_natural_sort_key)
        }
    return result


def _get_natural_sort_key(text: str) -> list[Any]:
    """Sort embedded numbers by value, so that 9 comes before 10."""
    return [float(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+(?:\.\d+)?)", text))]
