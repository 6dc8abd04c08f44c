"""Prompt sampling: epoch shuffling, weighted mixtures of sources, and sampling by pass rate."""

from typing import Any

import numpy as np

from grpo.config.schema import TrainConfig
from grpo.data.dataset import ProblemDataset

WEIGHT_EMA_RATE = 0.3  # the weight of the newest group in a category's moving average
MIN_SAMPLING_WEIGHT = 0.01  # so that every category can still be sampled


class PromptSampler:
    """Selects the problems of each batch. Each source is shuffled separately, and drawn in proportion to its weight.

    `start` is the number of problems that earlier runs or stages drew from the same dataset.
    """

    def __init__(
        self, train: TrainConfig, problems: ProblemDataset, by_pass_rate: bool = False, start: int = 0
    ) -> None:
        self._config, self._problem_count, self._start = train, len(problems), start
        if problems.weights[0]:
            sources = np.unique(problems.rows["source"])
            self._source_rows = [np.flatnonzero(problems.rows["source"] == source) for source in sources]
            weights = np.array([problems.weights[source] for source in sources])
        else:  # unweighted sources are concatenated
            self._source_rows, weights = [np.arange(len(problems))], np.array([1.0])
        self._source_shares = weights / weights.sum()
        self._epoch_cache: dict[int, Any] = {}
        self._categories = np.zeros(0, int)
        if by_pass_rate:
            self._categories = np.unique(problems.rows["category"], return_inverse=True)[1]
        # By category, the exponential moving average of p(1 - p), where p is a group's pass rate.
        self.sampling_weights = np.full(self._categories.max(initial=-1) + 1, 0.25)

    def get_batch_indices(self, batch: int) -> list[int]:
        """Return the problem indices of `batch`, counted from 1. Without `by_pass_rate`, they depend on no state."""
        if len(self._categories):
            return self._sample_by_pass_rate(batch)
        batch_start = self._start + (batch - 1) * self._config.prompts
        indices = []
        for position in range(batch_start, batch_start + self._config.prompts):
            epoch, offset = divmod(position, self._problem_count)
            indices.append(int(self._get_epoch_order(epoch)[offset]))
        return indices

    def update_sampling_weight(self, index: int, pass_rate: float) -> None:
        """Update the weight of problem `index`'s category. A pass rate of 0 or 1 gives no gradient, so it lowers it."""
        if len(self._categories):
            category, variance = self._categories[index], pass_rate * (1 - pass_rate)
            self.sampling_weights[category] += WEIGHT_EMA_RATE * (variance - self.sampling_weights[category])

    def _sample_by_pass_rate(self, batch: int) -> list[int]:
        weights = np.maximum(self.sampling_weights, MIN_SAMPLING_WEIGHT)[self._categories]
        for rows, share in zip(self._source_rows, self._source_shares, strict=True):
            weights[rows] *= share / len(rows)
        seed = [self._config.seed, batch]
        if self._start:
            seed.append(self._start)
        count, rng = self._config.prompts, np.random.default_rng(seed)
        needs_replacement = count > self._problem_count
        return rng.choice(self._problem_count, count, needs_replacement, weights / weights.sum()).tolist()

    def _get_epoch_order(self, epoch: int) -> Any:
        """Return the problem indices of `epoch`, with the sources interleaved by stride scheduling.

        A source's k-th draw has the virtual time (k + 0.5) / share, so a source with under one draw per epoch is
        still sampled.
        """
        if epoch not in self._epoch_cache:
            shares = self._source_shares
            start, margin = epoch * self._problem_count, len(shares)
            time_bounds = np.array([[max(0, start - margin)], [start + self._problem_count + margin]])
            first_draws, end_draws = np.ceil(time_bounds * shares - 0.5).astype(int)  # [source_count] each
            times, rows = [], []
            for source, (first, end) in enumerate(zip(first_draws, end_draws, strict=True)):
                if end > first:
                    times.append((np.arange(first, end) + 0.5) / shares[source])
                    rows.append(self._draw_from_source(source, first, end - first))
            order = np.concatenate(rows)[np.concatenate(times).argsort(kind="stable")]
            self._epoch_cache = {epoch: order[start - first_draws.sum() :]}
        return self._epoch_cache[epoch]

    def _draw_from_source(self, source: int, first_draw: int, count: int) -> Any:
        """Return `count` consecutive draws from `source`, which is reshuffled each time that it is exhausted."""
        rows = self._source_rows[source]
        first_cycle, offset = divmod(first_draw, len(rows))
        last_cycle = (first_draw + count - 1) // len(rows)
        orders = []
        for cycle in range(first_cycle, last_cycle + 1):
            seed = [self._config.seed, cycle, source] if source else [self._config.seed, cycle]
            orders.append(np.random.default_rng(seed).permutation(rows) if self._config.shuffle else rows)
        return np.concatenate(orders)[offset : offset + count]
