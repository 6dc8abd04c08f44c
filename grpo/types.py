"""Episodes and the other types that rollouts, rewards, algorithms, the learner and the logs share. Needs no torch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rewards import Score
from rollouts import Completion, Image

if TYPE_CHECKING:
    from torch import Tensor


class FinishReason(StrEnum):
    """Why an episode ended."""

    STOP = "stop"  # an end-of-sequence token or a stop string
    LENGTH = "length"  # truncated at max_tokens


@dataclass(eq=False)
class Episode:
    """One attempt at a problem: the T tokens after the prompt, sampled from the policy or taken from the dataset.

    The engine sets the first block of fields, the rewards the second, and the algorithm and the learner the third.
    """

    token_ids: NDArray[np.int32]  # [T], as sampled: never decoded and encoded again
    loss_mask: NDArray[np.bool_]  # [T], False on tokens that the policy did not write, such as a user's turn
    finish_reason: FinishReason = FinishReason.STOP
    sampler_logprobs: NDArray[np.float32] | None = None  # [T]; None for an offline episode
    weight_versions: NDArray[np.int32] | None = None  # [T], the training step of the weights that sampled each token

    text: str = ""  # decoded, with thinking markers
    message: dict[str, Any] | None = None  # the assistant message, if the tokenizer has a response parser
    score: Score | None = None  # each reward's outcome
    reward: float | None = None  # the weighted total; None if a reward failed or none applied

    advantage: float | Tensor | None = None  # a scalar or [T]; None excludes the episode from the update
    log_ratios: Tensor | None = None  # [T], log policy - log reference
    values: Tensor | None = None  # [T], the critic's estimate before each token
    returns: Tensor | None = None  # [T], the critic's targets

    @classmethod
    def from_tokens(cls, token_ids: ArrayLike, loss_mask: ArrayLike | None = None, **fields: Any) -> Episode:
        """Create an episode from token ids. Every token is trained unless `loss_mask` is given."""
        ids = np.asarray(token_ids, np.int32)
        return cls(ids, np.ones(len(ids), bool) if loss_mask is None else np.asarray(loss_mask, bool), **fields)

    @classmethod
    def from_completion(cls, completion: Completion, weight_versions: ArrayLike = 0, **fields: Any) -> Episode:
        """Create an episode from an engine's output. `weight_versions` has a step for each token, or one for all."""
        return cls.from_tokens(
            completion.token_ids,
            finish_reason=FinishReason.STOP if completion.finished else FinishReason.LENGTH,
            sampler_logprobs=np.asarray(completion.logprobs, np.float32),
            weight_versions=np.full(len(completion.token_ids), weight_versions, np.int32),
            **fields,
        )

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason is FinishReason.LENGTH


@dataclass(eq=False)
class EpisodeGroup:
    """The episodes of one prompt: a GRPO group, a single SFT example, or a DPO pair with the chosen one first."""

    prompt_ids: list[int]
    episodes: list[Episode]
    images: tuple[Image, ...] = ()
    origin: str = ""  # the problem's file and line, for messages
    prompt_text: str = ""
    gold: Any = None
    # What the reward functions passed to `log_extra` and `log_metric`.
    logged_columns: dict[str, list[Any]] = field(default_factory=dict)
    logged_metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def input_token_count(self) -> int:
        """The tokens of a forward pass with a shared prompt. An episode's last token is only predicted."""
        return len(self.prompt_ids) + sum(episode.length - 1 for episode in self.episodes)

    @property
    def max_sequence_length(self) -> int:
        return len(self.prompt_ids) + max(episode.length for episode in self.episodes)

    @property
    def scores(self) -> list[Score]:
        """One for each episode once the group is scored, and empty before."""
        return [episode.score for episode in self.episodes if episode.score is not None]

    @property
    def has_zero_variance(self) -> bool:
        """Whether all known rewards are equal, so that every group-relative advantage is 0."""
        return len({episode.reward for episode in self.episodes} - {None}) < 2

    @property
    def pass_rate(self) -> float | None:
        """The fraction of episodes that solve the problem, among those for which that is known."""
        solved = [score.solved for score in self.scores if score.solved is not None]
        return sum(solved) / len(solved) if solved else None

    def add_episodes(self, other: EpisodeGroup) -> None:
        """Append the episodes of another group of the same prompt, with what their rewards logged."""
        self.episodes += other.episodes
        for logged, added in ((self.logged_columns, other.logged_columns), (self.logged_metrics, other.logged_metrics)):
            for name, values in added.items():
                logged.setdefault(name, []).extend(values)


@dataclass(frozen=True)
class RolloutBatch:
    """The groups of one training step, with what is logged about them."""

    groups: list[EpisodeGroup]
    metrics: dict[str, float]
    records: list[dict[str, Any]]  # lines of samples.jsonl
    token_count: int  # of all prompts and completions, including those that dynamic sampling discarded
    completion_count: int  # likewise
    batch_count: int = 1  # prompt batches begun; more than one with dynamic sampling
    staleness: int = 0  # steps since the oldest group was submitted; it bounds the staleness of tokens and KV caches


@dataclass(frozen=True)
class TrainerProgress:
    """Counters of a run. Together with the seed they fix the data position, the schedule and the sampling seeds."""

    length: int  # of the run, in the unit of `position`
    counts_steps: bool  # whether that unit is steps or prompt batches
    steps: int = 0
    batches: int = 0  # of train.prompts problems. A step consumes one, or several with dynamic sampling
    tokens: int = 0
    completions: int = 0

    @property
    def position(self) -> int:
        return self.steps if self.counts_steps else self.batches

    @property
    def is_finished(self) -> bool:
        return self.position >= self.length

    def advance_step(self, batch: RolloutBatch) -> TrainerProgress:
        """Return the counters after a step on `batch`."""
        batches, tokens = self.batches + batch.batch_count, self.tokens + batch.token_count
        completions = self.completions + batch.completion_count
        return replace(self, steps=self.steps + 1, batches=batches, tokens=tokens, completions=completions)

    def has_crossed_interval(self, interval: int | None, previous: TrainerProgress) -> bool:
        """Return whether a multiple of `interval`, or the end of the run, was reached since `previous`."""
        if self.is_finished and not previous.is_finished:
            return True
        return bool(interval and self.position // interval > previous.position // interval)
