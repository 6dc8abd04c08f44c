"""Per-token policy losses (PPO clip, GSPO, RLOO, CISPO) and the KL penalty, numerically equal to TRL's."""

from collections.abc import Callable

import torch
from torch import Tensor

from grpo.algorithms.base import LossInputs, TokenLoss
from grpo.config.algorithms import PolicyGradientConfig

CLIP_RATIO_METRIC = "clip_ratio/region_mean"
MAX_LOG_RATIO = 20.0  # exp overflows fp32 at 88, and one infinite token makes the entire gradient non-finite

type PolicyLoss = Callable[[LossInputs, PolicyGradientConfig], TokenLoss]


def _compute_clipped_surrogate(log_ratio: Tensor, advantages: Tensor, config: PolicyGradientConfig) -> TokenLoss:
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    objective = ratio * advantages
    clipped_objective = ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip)) * advantages
    is_clipped = clipped_objective < objective
    return -torch.minimum(objective, clipped_objective), {CLIP_RATIO_METRIC: is_clipped.float()}


def compute_ppo_clip_loss(tokens: LossInputs, config: PolicyGradientConfig) -> TokenLoss:
    """Return the clipped surrogate loss of PPO and GRPO, with one probability ratio per token."""
    return _compute_clipped_surrogate(tokens.logprobs - tokens.old_logprobs, tokens.advantages, config)


def compute_gspo_loss(tokens: LossInputs, config: PolicyGradientConfig) -> TokenLoss:
    """Return GSPO's clipped loss, whose ratio is the geometric mean of a completion's token ratios."""
    log_ratio = tokens.sample_mean(tokens.logprobs - tokens.old_logprobs)
    return _compute_clipped_surrogate(log_ratio, tokens.advantages, config)


def compute_rloo_loss(tokens: LossInputs, config: PolicyGradientConfig) -> TokenLoss:
    """Return RLOO's clipped loss, which treats a completion as one action."""
    log_ratio = tokens.sample_sum(tokens.logprobs - tokens.old_logprobs)
    return _compute_clipped_surrogate(log_ratio, tokens.advantages, config)


def compute_cispo_loss(tokens: LossInputs, config: PolicyGradientConfig) -> TokenLoss:
    """Return CISPO's loss. The ratio is a detached weight, so a clipped token keeps its gradient."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    weight = ratio.clamp(max=config.clip_high)
    return -weight * tokens.advantages * tokens.logprobs, {CLIP_RATIO_METRIC: (weight < ratio).float()}


# By the value of algorithm.loss.
POLICY_LOSSES: dict[str, PolicyLoss] = {
    "token_ratio": compute_ppo_clip_loss,
    "mean_ratio": compute_gspo_loss,
    "sequence_ratio": compute_rloo_loss,
    "capped_weight": compute_cispo_loss,
}


def compute_kl_penalty(tokens: LossInputs) -> Tensor:
    """Return the k3 estimate of the KL divergence to the reference model, [N].

    The estimate is multiplied by the probability ratio. That ratio is 1 on-policy, but its gradient is what makes the
    gradient of the estimate unbiased.
    """
    assert tokens.reference_logprobs is not None
    log_ratio = (tokens.reference_logprobs - tokens.logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio) * (tokens.logprobs - tokens.old_logprobs).exp()
