"""Significance tests over seeds: Welch's t-test on final scores, and an F-test on their variance."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from scipy import stats

MIN_SEED_COUNT = 3
SIGNIFICANCE_LEVEL = 0.05


class SeedSample(NamedTuple):
    """The final scores of one group's seeds."""

    mean: float
    std: float
    seed_count: int


@dataclass(frozen=True)
class PairwiseTest:
    """The test of two groups, by their labels. comparison.json stores these fields."""

    higher: str
    lower: str
    difference: float  # in the final score
    p: float | None  # adjusted for the number of pairs; None if either group has too few seeds
    distinguishable: bool
    text: str


def compare_means(samples: dict[str, SeedSample], score_metric: str) -> list[PairwiseTest]:
    """Run Welch's t-test on each pair of groups, with Holm's correction. Pairs with the best group come first."""
    pairs = list(combinations(sorted(samples, key=lambda label: -samples[label].mean), 2))
    raw_p_values = {
        (higher, lower): float(stats.ttest_ind_from_stats(*samples[higher], *samples[lower], equal_var=False).pvalue)
        for higher, lower in pairs
        if min(samples[higher].seed_count, samples[lower].seed_count) >= MIN_SEED_COUNT
    }
    p_values, running_max = {}, 0.0
    for rank, (pair, raw_p) in enumerate(sorted(raw_p_values.items(), key=lambda item: item[1])):
        p_values[pair] = running_max = max(running_max, min(1.0, raw_p * (len(raw_p_values) - rank)))
    tests = []
    for higher, lower in pairs:
        difference, p = samples[higher].mean - samples[lower].mean, p_values.get((higher, lower))
        gap = f"{100 * difference:.1f} points" if score_metric == "accuracy" else f"{difference:.3g} in held-out reward"
        is_significant = p is not None and p < SIGNIFICANCE_LEVEL
        if is_significant:
            text = f"{higher} ends above {lower} by {gap}, which is significant (p = {p:.2g})."
        elif p is None:
            text = f"Too few seeds to tell {higher} from {lower}, which differ by {gap}: each needs {MIN_SEED_COUNT}."
        else:
            seed_count = _estimate_seed_count(samples[higher], samples[lower], len(raw_p_values))
            estimate = f"about {seed_count}" if seed_count <= 100 else "over 100"
            text = (
                f"Too few seeds to tell {higher} from {lower}, which differ by {gap} (p = {p:.2g}): "
                f"detecting this difference needs {estimate} each."
            )
        tests.append(PairwiseTest(higher, lower, difference, p, is_significant, text))
    return tests


def compare_variances(samples: dict[str, SeedSample]) -> str:
    """Describe an F-test of the largest variance against the smallest, with Bonferroni's correction for the choice."""
    smallest_label, *_, largest_label = sorted(samples, key=lambda label: samples[label].std)
    smallest, largest = samples[smallest_label], samples[largest_label]
    level = SIGNIFICANCE_LEVEL / len(samples) / (len(samples) - 1)
    critical_ratio = math.sqrt(stats.f.ppf(1 - level, largest.seed_count - 1, smallest.seed_count - 1))
    if (ratio := largest.std / smallest.std) > critical_ratio:
        return f"{largest_label} varies significantly more over seeds than {smallest_label}."
    return (
        f"Too few seeds to say which is more stable: the largest standard deviation is {ratio:.1f} times the smallest, "
        f"and significance needs {critical_ratio:.1f}. Each is taken as at least the standard error of one "
        "evaluation. Differences in drawdown, collapses and spikes are not tested."
    )


def _estimate_seed_count(higher: SeedSample, lower: SeedSample, test_count: int) -> int:
    """Return the seeds per group for a power of 80%, which is more than the smaller group has."""
    z_level, z_power = stats.norm.ppf([1 - SIGNIFICANCE_LEVEL / test_count / 2, 0.8])
    difference = max(higher.mean - lower.mean, 1e-6)
    normal_estimate = (z_level + z_power) ** 2 * (higher.std**2 + lower.std**2) / difference**2
    small_sample_correction = z_level**2 / 4
    return max(math.ceil(normal_estimate + small_sample_correction), min(higher.seed_count, lower.seed_count) + 1)
