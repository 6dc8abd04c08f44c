"""Supervised fine-tuning (SFT), pretraining and rejection sampling (RFT): the negative log-likelihood loss."""

from collections.abc import Sequence

from grpo.algorithms.base import Algorithm, LossInputs, RequiredInput, TokenLoss
from grpo.config.algorithms import RftConfig
from grpo.types import Episode, EpisodeGroup


class Sft(Algorithm):
    """A group is one offline episode with advantage 1. Pretraining is the same with an empty prompt."""

    uses_dropout = True

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        for group in groups:
            group.episodes[0].advantage = 1.0
        return {}

    def compute_loss(self, tokens: LossInputs) -> TokenLoss:
        return -tokens.advantages * tokens.logprobs, {}


class Rft(Sft):
    """Rejection sampling: SFT on the policy's own episodes whose reward is at least `min_reward`."""

    required_inputs = RequiredInput.OLD_LOGPROBS | RequiredInput.SAMPLER_LOGPROBS
    uses_dropout = False

    def __init__(self, config: RftConfig) -> None:
        self.config = config

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        for group in groups:
            accepted = sorted(filter(self._is_accepted, group.episodes), key=lambda episode: -(episode.reward or 0))
            for episode in accepted[: self.config.keep]:
                episode.advantage = 1.0
        is_kept = [episode.advantage is not None for group in groups for episode in group.episodes]
        return {"completions/kept_ratio": sum(is_kept) / len(is_kept)}

    def _is_accepted(self, episode: Episode) -> bool:
        if episode.is_truncated and self.config.mask_truncated:
            return False
        return episode.reward is not None and episode.reward >= self.config.min_reward
