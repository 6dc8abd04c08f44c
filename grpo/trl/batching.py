"""TRL's batching: its batch sizes, its prompt order and its split of a generation batch into optimizer updates."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from transformers import TrainerState

from grpo.config.schema import TrainConfig
from grpo.data.dataset import ProblemDataset
from grpo.data.sampler import PromptSampler
from grpo.errors import InputError
from grpo.learner.micro_batching import MicroBatchBuilder, Minibatch
from grpo.types import EpisodeGroup


@dataclass(frozen=True)
class BatchPlan:
    """A run's sizes. A batch is TRL's generation batch and one `grpo.Trainer` step. TRL's step is one update."""

    prompts_per_batch: int
    minibatch_count: int
    updates_per_batch: int
    batches_per_epoch: int
    max_steps: int

    @classmethod
    def from_config(cls, args: Any, row_count: int) -> Self:
        """Derive the sizes from a GRPOConfig, for a dataset of `row_count` rows."""
        minibatch_count, remainder = divmod(args.steps_per_generation, args.gradient_accumulation_steps)
        if remainder:
            raise InputError(
                f"GRPOConfig.steps_per_generation={args.steps_per_generation} (generation_batch_size="
                f"{args.generation_batch_size}) must be a multiple of gradient_accumulation_steps="
                f"{args.gradient_accumulation_steps}, as an optimizer update cannot span two generation batches."
            )
        prompts_per_batch = args.generation_batch_size // args.num_generations
        if row_count < prompts_per_batch:
            raise InputError(
                f"train_dataset has {row_count} rows, but a generation batch needs {prompts_per_batch} prompts. "
                "Lower per_device_train_batch_size or gradient_accumulation_steps."
            )
        updates_per_batch, batches_per_epoch = minibatch_count * args.num_iterations, row_count // prompts_per_batch
        max_steps = args.max_steps
        if max_steps < 0:
            max_steps = math.ceil(args.num_train_epochs * (batches_per_epoch * updates_per_batch))
        if max_steps <= 0:
            raise InputError(
                f"GRPOConfig.max_steps={args.max_steps} with num_train_epochs={args.num_train_epochs} gives no steps."
            )
        return cls(prompts_per_batch, minibatch_count, updates_per_batch, batches_per_epoch, max_steps)

    def check_intervals(self, args: Any) -> None:
        """Reject an evaluation or save interval that falls between two updates of one generation batch."""
        state = TrainerState()
        state.compute_steps(args, self.max_steps)
        for action in ("eval", "save"):
            name = f"{action}_steps"
            interval = getattr(state, name)
            is_default = getattr(args, name) == getattr(type(args), name)
            if getattr(args, f"{action}_strategy") != "steps" or is_default or interval >= self.max_steps:
                continue
            if interval % self.updates_per_batch:
                raise InputError(
                    f"GRPOConfig.{name}={getattr(args, name)} must be a multiple of {self.updates_per_batch}, the "
                    "number of optimizer updates per generation batch."
                )


class DropLastSampler(PromptSampler):
    """Draws the same prompts as TRL for the same seed: a permutation per epoch, without its last partial batch."""

    def __init__(self, config: TrainConfig, problems: ProblemDataset) -> None:
        super().__init__(config, problems)
        self._batch_size, self._row_count, self._shuffles = config.prompts, len(problems), config.shuffle
        self._generator = torch.Generator().manual_seed(config.seed)
        self._epoch, self._order = -1, list(range(len(problems)))

    def get_batch_indices(self, batch: int) -> list[int]:
        """Return the row indices of a batch. Batches count from 1, and must be requested in order."""
        epoch, index = divmod(batch - 1, self._row_count // self._batch_size)
        while self._shuffles and self._epoch < epoch:
            self._epoch += 1
            self._order = torch.randperm(self._row_count, generator=self._generator).tolist()
        return self._order[index * self._batch_size : (index + 1) * self._batch_size]


def draw_permutation(episode_count: int, seed: int, global_step: int) -> list[int]:
    """Return the order in which a generation batch's episodes fill its minibatches. It is equal on all ranks."""
    return random.Random(f"{seed} {global_step}").sample(range(episode_count), episode_count)


@dataclass(frozen=True)
class ShuffledBatchBuilder(MicroBatchBuilder):
    """Assigns episodes to minibatches at random, regardless of their groups."""

    minibatch_count: int
    state: TrainerState

    def build_minibatches(self, groups: Sequence[EpisodeGroup]) -> list[Minibatch]:
        episodes = [episode for group in groups for episode in group.episodes]
        order = draw_permutation(len(episodes), self.train_config.seed, self.state.global_step)
        minibatch_size = len(episodes) // self.minibatch_count
        mean_token_count = max(1, self.count_loss_tokens(groups)) / self.minibatch_count
        minibatches = []
        for start in range(0, len(episodes), minibatch_size):
            selected = {episodes[index] for index in order[start : start + minibatch_size]}
            subgroups = [
                replace(group, episodes=list(filter(selected.__contains__, group.episodes))) for group in groups
            ]
            minibatch = self.build_micro_batches(subgroups)
            if self.algorithm.loss_aggregation == "token":  # TRL divides by the mean token count of the minibatches
                scale = self.count_loss_tokens(subgroups) / mean_token_count
                for micro_batch in minibatch:
                    micro_batch.loss_weights = scale * micro_batch.loss_weights
            minibatches.append(minibatch)
        return minibatches
