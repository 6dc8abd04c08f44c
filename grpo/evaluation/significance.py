"""Paired significance tests of two evaluations. Pairing removes the variance that problem difficulty adds."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo.errors import InputError
from grpo.run.directory import RunDirectory, read_recipe, read_state
from grpo.run.eval_settings import get_eval_settings, get_prompt_settings


def check_finished(directory: Path) -> None:
    """Raise InputError unless `directory` holds a finished evaluation."""
    if not ((directory / "summary.json").is_file() and read_state(directory / "summary.json").get("eval")):
        raise InputError(f"{directory} is not the directory of a finished `grpo eval`.")


def exclude_seen[Key: tuple[str, Any]](shared: list[Key], *directories: Path) -> tuple[list[Key], dict[str, Any]]:
    """Drop the problems that either model trained on, unless too few would be left, and say which was done.

    The first part of a Key is the `key` of a problem in samples.jsonl.
    """
    seen_keys = set()
    for directory in directories:
        stored = read_state(directory / "summary.json").get("seen_indices", {})
        seen = {(label, index) for label, indices in stored.items() for index in indices}
        lines = RunDirectory(directory).read_records("samples.jsonl")
        seen_keys |= {line["key"] for line in lines if (line["set"], line["index"]) in seen}
    unseen = [key for key in shared if key[0] not in seen_keys]
    if len(unseen) == len(shared):
        return shared, {}
    return (unseen, {"left_out": len(shared) - len(unseen)}) if len(unseen) > 1 else (shared, {"is_seen": True})


def _read_pass_rates(directory: Path) -> dict[tuple[str, str], float]:
    """Return pass rates by the problem's key and gold, so that its file, index and template do not matter."""
    outcomes = defaultdict(list)
    for line in RunDirectory(directory).read_records("samples.jsonl"):
        if "correct" in line:
            outcomes[line["key"], line["gold"]].append(line["correct"])
    return {problem: fmean(values) for problem, values in outcomes.items()}


def _list_differing_settings(*directories: Path) -> list[str]:
    first, second = (
        get_prompt_settings(recipe) | get_eval_settings(recipe) for recipe in map(read_recipe, directories)
    )
    return [key for key in first if first[key] != second[key]]


def compare_paired(evaluation: Path, baseline: Path) -> dict[str, Any]:
    """Return the mean difference in pass rate on the shared problems, with its 95% interval and p-value."""
    from scipy import stats

    first, second = _read_pass_rates(evaluation), _read_pass_rates(baseline)
    shared, scope = exclude_seen([problem for problem in first if problem in second], evaluation, baseline)
    differences = [first[problem] - second[problem] for problem in shared]
    if len(differences) < 2:
        raise InputError(
            f"{evaluation} and {baseline} have {len(differences)} graded problems in common, too few to compare."
        )
    better, worse = sum(difference > 0 for difference in differences), sum(difference < 0 for difference in differences)
    # Two pseudo-observations, one won and one lost, keep the interval from collapsing when few differ.
    half_width = float(stats.t.ppf(0.975, len(differences) - 1) * stats.sem([*differences, 1, -1]))
    mean = fmean(differences)
    if set(differences) <= {-1, 0, 1}:
        p = stats.binomtest(better, better + worse).pvalue if better + worse else 1.0  # McNemar's exact test
    else:
        p = stats.ttest_1samp([*differences, 1, -1], 0).pvalue
    interval = {"low": max(-1.0, mean - half_width), "high": min(1.0, mean + half_width)}
    return (
        {"against": str(baseline), "n": len(differences), "difference": mean}
        | interval
        | scope
        | {
            "better": better,
            "worse": worse,
            "p": float(p),
            "also_differ": _list_differing_settings(evaluation, baseline),
        }
    )
