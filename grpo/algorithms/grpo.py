"""GRPO and its variants, and REINFORCE++: an advantage estimator, a policy loss and an optional KL penalty."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grpo.algorithms.advantages import GROUP_ADVANTAGES, compute_discounted_sums, whiten_advantages
from grpo.algorithms.base import Algorithm, LossInputs, RequiredInput, TokenLoss
from grpo.algorithms.losses import POLICY_LOSSES, compute_kl_penalty
from grpo.algorithms.plugins import load_custom_advantage, load_custom_loss
from grpo.config.algorithms import GrpoConfig, PolicyGradientConfig
from grpo.types import Episode, EpisodeGroup
from rewards import overlong_penalty


class PolicyGradient(Algorithm):
    """The loss and the reward shaping that all policy gradient algorithms share."""

    def __init__(self, config: PolicyGradientConfig, max_tokens: int) -> None:
        self.config, self._max_tokens = config, max_tokens
        self._has_kl_loss = config.beta > 0 and config.kl_in == "loss"
        self._has_kl_reward = config.beta > 0 and config.kl_in == "reward"
        self._compute_policy_loss = POLICY_LOSSES.get(config.loss) or load_custom_loss(config.loss)
        self.loss_aggregation = config.average
        self.skips_zero_advantages = config.loss in POLICY_LOSSES and not self._has_kl_loss
        self.required_inputs = RequiredInput.OLD_LOGPROBS | RequiredInput.SAMPLER_LOGPROBS
        if self._has_kl_loss:
            self.required_inputs |= RequiredInput.REFERENCE_LOGPROBS
        if self._has_kl_reward:
            self.required_inputs |= RequiredInput.LOG_RATIOS

    def compute_loss(self, tokens: LossInputs) -> TokenLoss:
        loss, metrics = self._compute_policy_loss(tokens, self.config)
        if not self._has_kl_loss:
            return loss, metrics
        kl = compute_kl_penalty(tokens)
        return loss + self.config.beta * kl, metrics | {"kl": kl}

    def compute_token_rewards(self, episode: Episode) -> Tensor:
        """Return [T] rewards: the episode's reward and overlong penalty on the last token, and any KL penalty."""
        rewards = torch.zeros(episode.length, dtype=torch.float64)
        rewards[-1] = episode.reward or 0.0
        if buffer := int(self.config.overlong_share * self._max_tokens):
            token_ids = episode.token_ids.tolist()
            rewards[-1] += overlong_penalty.function("", token_ids, max_tokens=self._max_tokens, buffer=buffer)
        if self._has_kl_reward and episode.log_ratios is not None:
            rewards -= self.config.beta * episode.log_ratios
        return rewards

    def select_trainable_episodes(self, groups: Sequence[EpisodeGroup]) -> list[Episode]:
        """Return the episodes that get per-token advantages. The others keep None, which excludes them."""
        scored = (episode for group in groups for episode in group.episodes if episode.reward is not None)
        return [episode for episode in scored if not episode.is_truncated or not self.config.mask_truncated]


class Grpo(PolicyGradient):
    """An episode's advantage is its reward relative to its group, or 0 if its reward is unknown."""

    config: GrpoConfig

    def __init__(self, config: GrpoConfig, max_tokens: int) -> None:
        super().__init__(config, max_tokens)
        is_builtin = config.advantage in GROUP_ADVANTAGES
        self._custom_advantage = None if is_builtin else load_custom_advantage(config.advantage)

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        for group in groups:
            scored = [episode for episode in group.episodes if episode.reward is not None]
            advantages = iter(self._compute_group_advantages(scored) if scored else [])
            for episode in group.episodes:
                episode.advantage = 0.0 if episode.reward is None else next(advantages)
        return {}

    def _compute_group_advantages(self, episodes: list[Episode]) -> list[float]:
        rewards = [self.compute_token_rewards(episode).sum().item() for episode in episodes]
        if self._custom_advantage:
            return self._custom_advantage(rewards, [episode.length for episode in episodes])
        return GROUP_ADVANTAGES[self.config.advantage](rewards)


class ReinforcePlusPlus(PolicyGradient):
    """A token's advantage is its undiscounted return, whitened over the step."""

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        episodes = self.select_trainable_episodes(groups)
        returns = [compute_discounted_sums(self.compute_token_rewards(episode), 1.0) for episode in episodes]
        for episode, advantages in zip(episodes, whiten_advantages(returns), strict=True):
            episode.advantage = advantages
        return {}
