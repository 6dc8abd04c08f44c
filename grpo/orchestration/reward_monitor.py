"""Stops a run whose rewards fail too often, always time out, or never return a value."""

import logging
from collections import deque
from collections.abc import Sequence

from grpo.errors import InputError, TrainingError
from grpo.types import EpisodeGroup

log = logging.getLogger(__name__)
WINDOW_STEPS = 10
INITIAL_STEPS = 3


class RewardMonitor:
    """Checks each step's scores. `max_failure_rate` is train.max_reward_failures."""

    def __init__(self, max_failure_rate: float) -> None:
        self._max_failure_rate = max_failure_rate
        self.failure_counts: deque[int] = deque(maxlen=WINDOW_STEPS)  # failed samples in each recent step
        self._unrewarded_steps = self._timed_out_steps = 0
        self._has_warned_of_timeouts = False

    def check_step(self, step: int, run_length: int, groups: Sequence[EpisodeGroup]) -> None:
        """Raise an error if the rewards give no usable training signal, and warn of occasional failures."""
        scores = [score for group in groups for score in group.scores]
        self._unrewarded_steps += all(score.total is None and not score.failed for score in scores)
        if self._unrewarded_steps == step >= min(INITIAL_STEPS, run_length):
            raise InputError(
                f"In {step} steps every reward returned None, which means that it does not apply, so nothing was "
                "learned. Does a function lack its `return`?"
            )
        self._check_timeouts(step, run_length, groups)
        failed = [(group, index) for group in groups for index, score in enumerate(group.scores) if score.failed]
        if not failed:
            self.failure_counts.append(0)
            return
        group, index = failed[0]
        label, failure = next((k, v.failure) for k, v in group.scores[index].outcomes.items() if v.failure)
        message = (
            f"Step {step}: a reward failed on {len(failed)} of {len(scores)} samples. The first was {label}, "
            f"on the completion {group.episodes[index].text[:200]!r} for {group.origin}: {failure}."
        )
        failure_count = sum([*self.failure_counts, len(failed)][-WINDOW_STEPS:])
        if failure_count / (WINDOW_STEPS * len(scores)) >= self._max_failure_rate:
            raise TrainingError(
                f"{message} Failures have reached train.max_reward_failures={self._max_failure_rate} of "
                f"{WINDOW_STEPS} steps. Fix the reward or what it calls; `grpo reward` runs it without a model."
            )
        self.failure_counts.append(len(failed))  # after the check, as a step that stops the run is repeated on resume
        log.warning("%s Such samples get advantage 0.", message)

    def _check_timeouts(self, step: int, run_length: int, groups: Sequence[EpisodeGroup]) -> None:
        scores = [score for group in groups for score in group.scores]
        labels = [label for score in scores for label, outcome in score.outcomes.items() if outcome.timed_out]
        self._timed_out_steps += all(score.timed_out for score in scores)
        if self._timed_out_steps == step >= min(INITIAL_STEPS, run_length):
            raise TrainingError(
                f"In {step} steps the reward {labels[0]} timed out on every sample, so it gave no training signal. "
                "Raise its `timeout`; `grpo reward --audit` times it."
            )
        if labels and not self._has_warned_of_timeouts:
            self._has_warned_of_timeouts = True
            log.warning(
                "Step %d: the reward %s timed out on %d of %d samples. Such samples rank last, and the metric "
                "reward_timeouts counts them.",
                *(step, labels[0], labels.count(labels[0]), len(scores)),
            )
