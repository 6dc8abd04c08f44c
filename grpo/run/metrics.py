"""Rollout metrics for metrics.jsonl, and episodes as lines of samples.jsonl. Metric names follow TRL's."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from grpo.types import EpisodeGroup


def compute_rollout_metrics(groups: Sequence[EpisodeGroup]) -> dict[str, float]:
    """Return the reward, length and entropy metrics of a step's scored groups."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores = [score for group in groups for score in group.scores]
    lengths = [episode.length for episode in episodes]
    totals = [episode.reward for episode in episodes if episode.reward is not None]
    logprobs = [episode.sampler_logprobs for episode in episodes if episode.sampler_logprobs is not None]
    metrics = {
        "reward": _compute_mean(totals),
        "reward_std": _compute_std(totals),
        "frac_reward_zero_std": _compute_mean([group.has_zero_variance for group in groups]),
        "reward_failures": sum(score.failed for score in scores),
        "reward_timeouts": sum(score.timed_out for score in scores),
        "completions/mean_length": _compute_mean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": _compute_mean([episode.is_truncated for episode in episodes]),
        # The mean negative log-probability of the sampled tokens is an unbiased estimate that needs no extra pass.
        "entropy": -sum(sum(each.tolist()) for each in logprobs) / sum(lengths),
    }
    for label in scores[0].outcomes:
        values = [value for score in scores if (value := score.outcomes[label].value) is not None]
        metrics[f"rewards/{label}/mean"] = _compute_mean(values)
        metrics[f"rewards/{label}/std"] = _compute_std(values)
        metrics[f"rewards/{label}/valid"] = len(values) / len(scores)
        metrics[f"rewards/{label}/above_0.9"] = _compute_mean([value > 0.9 for value in values])
    names = sorted({name for group in groups for name in group.logged_metrics})
    logged = {name: _compute_mean([v for g in groups for v in g.logged_metrics.get(name, [])]) for name in names}
    return logged | metrics


def compute_staleness_metrics(groups: Sequence[EpisodeGroup], version: int) -> dict[str, float]:
    """Return the maximum and the mean, over tokens, of the steps by which their sampling weights precede `version`."""
    versions = (episode.weight_versions for group in groups for episode in group.episodes)
    staleness = version - np.concatenate([each for each in versions if each is not None])
    return {"staleness": int(staleness.max()), "staleness_mean": float(staleness.mean())}


def build_sample_records(step: int, groups: Sequence[EpisodeGroup], group_count: int) -> Iterator[dict[str, Any]]:
    """Yield the episodes of `group_count` groups, preferring those with a failed reward, then a reward variance."""

    def get_priority(index: int) -> tuple[bool, bool]:
        return not any(score.failed for score in groups[index].scores), groups[index].has_zero_variance

    for group_index in sorted(range(len(groups)), key=get_priority)[:group_count]:
        group = groups[group_index]
        for index, (episode, score) in enumerate(zip(group.episodes, group.scores, strict=True)):
            outcomes = score.outcomes.items()
            yield {
                "step": step,
                "group": group_index,
                "prompt": group.prompt_text,
                "completion": episode.text,
                "finished": not episode.is_truncated,
                "gold": group.gold,
                "reward": episode.reward,
                "rewards": {label: outcome.value for label, outcome in outcomes},
                "verdicts": {
                    label: vars(outcome.verdict) for label, outcome in outcomes if outcome.verdict is not None
                },
                "failures": {label: outcome.failure for label, outcome in outcomes if outcome.failure},
                "extra": {name: values[index] for name, values in group.logged_columns.items() if index < len(values)},
            }


def _compute_mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else math.nan


def _compute_std(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else math.nan
