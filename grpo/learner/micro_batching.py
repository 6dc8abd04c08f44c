"""Micro-batching and gradient accumulation: splits a step's groups, and weights each token for loss aggregation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from grpo.algorithms import Algorithm, RequiredInput, TokenLoss
from grpo.config.algorithms import AlgorithmConfig
from grpo.config.schema import TrainConfig
from grpo.distributed import DistributedContext
from grpo.learner import memory
from grpo.learner.optimizer import Optimizer
from grpo.learner.packing import DUMMY_BATCH, PackedSequence, pack_for_ranks
from grpo.learner.policy import Policy, PolicyOutputs
from grpo.types import Episode, EpisodeGroup
from rollouts.model.device import copy_to_device


@dataclass
class MicroBatch:
    """A packed sequence with the tensors that are constant during a step. Each is [N], for N completion tokens."""

    pack: PackedSequence
    advantages: Tensor
    loss_weights: Tensor  # the weighted sum over a minibatch on all ranks is its mean loss, skipped episodes included
    metric_weights: Tensor
    episode_indices: Tensor  # within the pack
    group_indices: Tensor
    sampler_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None


type Minibatch = list[MicroBatch]  # this rank's part of one optimizer update


@dataclass(frozen=True)
class MicroBatchBuilder:
    """Builds this rank's micro-batches. Every rank receives all groups and computes the same assignment."""

    algorithm_config: AlgorithmConfig
    train_config: TrainConfig
    max_tokens: int
    algorithm: Algorithm
    policy: Policy
    distributed: DistributedContext

    def build_minibatches(self, groups: Sequence[EpisodeGroup]) -> list[Minibatch]:
        """Split a step's groups evenly into `algorithm.minibatches` minibatches, without splitting a group."""
        count = self.algorithm_config.minibatches
        bounds = [len(groups) * index // count for index in range(count + 1)]
        return [self.build_micro_batches(groups[start:end]) for start, end in pairwise(bounds)]

    def build_micro_batches(self, groups: Sequence[EpisodeGroup]) -> Minibatch:
        """Pack the episodes that have a gradient. The others only count in the denominator of the mean loss."""
        episode_count = sum(episode.advantage is not None for group in groups for episode in group.episodes)
        token_count = self.count_loss_tokens(groups)
        packed_groups = [replace(group, episodes=list(filter(self._has_gradient, group.episodes))) for group in groups]
        packs = self.pack_groups(packed_groups)
        return [self._build_micro_batch(pack, max(1, episode_count), max(1, token_count)) for pack in packs]

    def pack_groups(self, groups: Sequence[EpisodeGroup]) -> list[PackedSequence]:
        """Return this rank's packed sequences of `groups`."""
        token_budget = memory.compute_token_budget(self.policy, groups, self.train_config.token_budget)
        world_size = self.distributed.world_size
        packs_by_rank = pack_for_ranks(groups, token_budget, world_size, self.algorithm.keeps_groups_together)
        packs = packs_by_rank[self.distributed.rank]
        if self.train_config.zero_stage:  # ZeRO requires the same number of forward passes on every rank
            packs += [DUMMY_BATCH] * (max(1, *map(len, packs_by_rank)) - len(packs))
        return packs

    def count_loss_tokens(self, groups: Sequence[EpisodeGroup]) -> int:
        """Return the number of tokens that the loss averages over."""
        episodes = (episode for group in groups for episode in group.episodes)
        return sum(int(episode.loss_mask.sum()) for episode in episodes if self._is_in_loss(episode))

    def _is_in_loss(self, episode: Episode) -> bool:
        is_masked = episode.is_truncated and self.algorithm_config.get_option("mask_truncated")
        return episode.advantage is not None and not is_masked

    def _has_gradient(self, episode: Episode) -> bool:
        is_zero = not (episode.advantage.any() if isinstance(episode.advantage, Tensor) else episode.advantage)
        return self._is_in_loss(episode) and not (is_zero and self.algorithm.skips_zero_advantages)

    def _build_micro_batch(self, pack: PackedSequence, episode_count: int, token_count: int) -> MicroBatch:
        """`episode_count` and `token_count` are totals of the minibatch over all ranks."""
        episodes, device = pack.episodes, self.policy.hardware.device

        def expand_to_tokens(values: Iterable[object], dtype: torch.dtype = torch.float32) -> Tensor:
            """Concatenate a scalar or a [T] array for each episode to [N]."""
            pairs = zip(values, episodes, strict=True)
            tensors = [torch.as_tensor(value, dtype=dtype).expand(episode.length) for value, episode in pairs]
            return copy_to_device(torch.cat(tensors), device)

        def compute_denominator(episode: Episode) -> int:
            match self.algorithm.loss_aggregation:
                case "token":
                    return token_count
                case "constant":
                    return episode_count * self.max_tokens
            return episode_count * int(episode.loss_mask.sum())

        loss_mask = expand_to_tokens(episode.loss_mask for episode in episodes)
        loss_weights = loss_mask / expand_to_tokens(map(compute_denominator, episodes))
        group_indices = (index for index, group in enumerate(pack.groups) for _ in group.episodes)
        micro_batch = MicroBatch(
            pack,
            advantages=expand_to_tokens(episode.advantage for episode in episodes),
            loss_weights=loss_weights,
            metric_weights=loss_weights if self.algorithm.keeps_groups_together else loss_mask / token_count,
            episode_indices=expand_to_tokens(range(len(episodes)), torch.long),
            group_indices=expand_to_tokens(group_indices, torch.long),
        )
        if RequiredInput.SAMPLER_LOGPROBS in self.algorithm.required_inputs:
            micro_batch.sampler_logprobs = expand_to_tokens(episode.sampler_logprobs for episode in episodes)
        if episodes[0].returns is not None:
            micro_batch.old_values = expand_to_tokens(episode.values for episode in episodes)
            micro_batch.returns = expand_to_tokens(episode.returns for episode in episodes)
        return micro_batch


def accumulate_micro_batch_gradients(
    optimizer: Optimizer,
    minibatch: Minibatch,
    compute_losses: Callable[[MicroBatch, PolicyOutputs], list[TokenLoss]],
    checkpoint_activations: bool = False,
) -> dict[str, float]:
    """Run the forward pass of each micro-batch, and its backward pass unless gradients are disabled.

    Returns the means of the metrics over all ranks, with the first loss of `compute_losses` as "loss".
    """
    totals: dict[str, Any] = defaultdict(float, loss=0.0)
    for micro_batch in minibatch:
        outputs = optimizer.forward(micro_batch.pack, recompute=checkpoint_activations)
        loss = outputs.compute_zero_loss()
        if micro_batch.pack is not DUMMY_BATCH and (losses := compute_losses(micro_batch, outputs)):
            totals["loss"] += (losses[0][0].detach() * micro_batch.loss_weights).sum()
            for token_losses, metrics in losses:
                loss = loss + (token_losses * micro_batch.loss_weights).sum()
                for name, values in metrics.items():
                    totals[name] += (values.detach() * micro_batch.metric_weights).sum()
        if torch.is_grad_enabled():
            optimizer.backward(loss)
    rank_totals = optimizer.distributed.all_gather({name: float(total) for name, total in totals.items()})
    names = dict.fromkeys(name for rank_total in rank_totals for name in rank_total)
    return {name: sum(rank_total.get(name, 0.0) for rank_total in rank_totals) for name in names}


@torch.no_grad()
def annotate_episodes(
    builder: MicroBatchBuilder,
    groups: Sequence[EpisodeGroup],
    compute_fields: Callable[[PackedSequence], dict[str, Tensor]],
) -> None:
    """Set per-token fields of every episode on every rank. `compute_fields` returns a pack's [N] tensors by name."""
    episodes = [episode for group in groups for episode in group.episodes]
    indices = {id(episode): index for index, episode in enumerate(episodes)}
    results = []
    for pack in builder.pack_groups(groups):
        fields = compute_fields(pack)
        if pack is DUMMY_BATCH:
            continue
        lengths = [episode.length for episode in pack.episodes]
        for name, tensor in fields.items():
            for episode, values in zip(pack.episodes, tensor.cpu().split(lengths), strict=True):
                results.append((indices[id(episode)], name, values.numpy()))
    for rank_results in builder.distributed.all_gather(results):
        for index, name, array in rank_results:
            setattr(episodes[index], name, torch.from_numpy(array))
