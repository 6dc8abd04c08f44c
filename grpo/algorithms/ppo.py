"""PPO (Schulman et al., 2017): GAE advantages from a learned critic. Truncation is treated as a terminal state."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from grpo.algorithms.advantages import compute_gae, whiten_advantages
from grpo.algorithms.base import RequiredInput, TokenLoss
from grpo.algorithms.grpo import PolicyGradient
from grpo.config.algorithms import PpoConfig
from grpo.types import EpisodeGroup


class Ppo(PolicyGradient):
    """The clipped policy loss with GAE advantages, and a clipped value loss for the critic."""

    config: PpoConfig

    def __init__(self, config: PpoConfig, max_tokens: int) -> None:
        super().__init__(config, max_tokens)
        self.required_inputs |= RequiredInput.VALUES
        self.skips_zero_advantages = False  # the critic trains on every token

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        episodes = self.select_trainable_episodes(groups)
        if not episodes:
            return {}
        advantages, values = [], []
        for episode in episodes:
            assert episode.values is not None
            rewards = self.compute_token_rewards(episode)
            values.append(episode.values.double())
            advantages.append(compute_gae(rewards, values[-1], self.config.gamma, self.config.gae_lambda))
            episode.returns = (advantages[-1] + values[-1]).float()
        scaled_advantages = whiten_advantages(advantages) if self.config.whiten else advantages
        for episode, advantage in zip(episodes, scaled_advantages, strict=True):
            episode.advantage = advantage.float()
        return _compute_critic_metrics(torch.cat(advantages), torch.cat(values))

    def compute_value_loss(self, values: Tensor, old_values: Tensor, returns: Tensor) -> TokenLoss:
        """Return the squared error, clipped so that moving a value more than `value_clip` does not reduce it."""
        value_clip = self.config.value_clip or math.inf
        error = (values - returns).square()
        clipped_error = (values.clamp(old_values - value_clip, old_values + value_clip) - returns).square()
        loss = 0.5 * torch.maximum(error, clipped_error)
        metrics = {"critic/loss": loss, "critic/clip_ratio": (clipped_error > error).float()}
        return self.config.value_weight * loss, metrics


def _compute_critic_metrics(advantages: Tensor, values: Tensor) -> dict[str, float]:
    return_variance = (advantages + values).var(correction=0).item()
    explained_variance = math.nan
    if return_variance > 1e-12:
        explained_variance = 1 - advantages.var(correction=0).item() / return_variance
    return {"critic/explained_variance": explained_variance, "critic/mean_value": values.mean().item()}
