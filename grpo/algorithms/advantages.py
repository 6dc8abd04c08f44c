"""Advantage estimators: group-relative (GRPO, Dr. GRPO, RLOO), discounted returns, GAE and whitening."""

import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

STD_EPSILON = 1e-4


def center_rewards(rewards: list[float]) -> list[float]:
    """Return Dr. GRPO's advantages: each reward minus the group mean.

    `statistics.mean` is exact, so a group of equal rewards gets exactly 0.
    """
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def normalize_rewards(rewards: list[float]) -> list[float]:
    """Return GRPO's advantages: the centered rewards divided by the group's standard deviation."""
    std = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [value / (std + STD_EPSILON) for value in center_rewards(rewards)]


def compute_leave_one_out_advantages(rewards: list[float]) -> list[float]:
    """Return RLOO's advantages: each reward minus the mean of the group's other rewards."""
    return [value * len(rewards) / max(1, len(rewards) - 1) for value in center_rewards(rewards)]


# By the value of algorithm.advantage. Each maps one group's known rewards to one advantage per reward.
GROUP_ADVANTAGES: dict[str, Callable[[list[float]], list[float]]] = {
    "centred": center_rewards,
    "normalised": normalize_rewards,
    "leave_one_out": compute_leave_one_out_advantages,
}


def compute_discounted_sums(values: Tensor, discount: float) -> Tensor:
    """Return sums[t] = values[t] + discount * sums[t + 1]. [T] -> [T]."""
    sums = accumulate(reversed(values.tolist()), lambda next_sum, value: value + discount * next_sum)
    return values.new_tensor(list(sums)).flip(0)


def compute_gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Return the generalized advantage estimates. All tensors are [T].

    `values[t]` is the value of the state before token t. The terminal state has value 0.
    """
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    return compute_discounted_sums(rewards + gamma * next_values - values, gamma * gae_lambda)


def whiten_advantages(advantages: Sequence[Tensor]) -> list[Tensor]:
    """Scale the episodes' advantages to mean 0 and standard deviation 1 over all their tokens."""
    if not advantages:
        return []
    flat = torch.cat(list(advantages)).double()
    is_constant = flat.min() == flat.max()
    flat = torch.zeros_like(flat) if is_constant else (flat - flat.mean()) / (flat.std() + 1e-8)
    return list(flat.float().split([len(episode_advantages) for episode_advantages in advantages]))
