"""The admission policy: which groups a step consumes, and how many to sample ahead of it.

Steps consume groups in the order of submission, so a group's length never decides whether or when it is trained.
That order is also the order of their deadlines.
"""

from collections.abc import Sequence
from dataclasses import dataclass

VARIANCE_RATE_EMA_RATE = 0.3  # the weight of the newest step

# For each outstanding group in order, whether its rewards differ. None, like any index past the end, is not yet known.
type GroupOutcomes = Sequence[bool | None]


@dataclass
class AdmissionPolicy:
    """A step consumes groups until `group_count` of them have a reward variance, and at most `max_group_count`."""

    group_count: int
    max_group_count: int  # equal to `group_count` without dynamic sampling
    variance_rate: float = 1.0  # the moving average of the fraction of groups with a reward variance

    def find_step_end(self, outcomes: GroupOutcomes, start: int = 0, rate: float = 1.0) -> int:
        """Return the end of the step that begins at index `start`, if unknown groups have a variance at `rate`.

        With rate=1 it is a lower bound, which is exact once the outcomes before it are known.
        """
        known_count = unknown_count = 0
        for index in range(start, start + self.max_group_count):
            outcome = outcomes[index] if index < len(outcomes) else None
            known_count += outcome is True
            unknown_count += outcome is None
            if round(known_count + unknown_count * rate, 1) >= self.group_count:  # a rate near 1 adds no group
                return index + 1
        return start + self.max_group_count

    def count_admitted_groups(self, outcomes: GroupOutcomes, step_count: int) -> int:
        """Return how many groups should be outstanding, if one that starts now must be consumed in `step_count` steps.

        Those steps are certain to consume them, unless the next step alone is expected to need more.
        """
        end = 0
        for _ in range(step_count):
            end = self.find_step_end(outcomes, end)
        return max(end, self.find_step_end(outcomes, rate=self.variance_rate))

    def update_variance_rate(self, outcomes: GroupOutcomes) -> None:
        """Record the outcomes of the groups that a step has consumed."""
        self.variance_rate += VARIANCE_RATE_EMA_RATE * (outcomes.count(True) / len(outcomes) - self.variance_rate)
