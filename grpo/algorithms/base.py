"""The `Algorithm` interface, the inputs that an algorithm can require, and the tensors that its loss receives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto

from torch import Tensor

from grpo.types import EpisodeGroup


class RequiredInput(Flag):
    """Per-token quantities that the learner provides only to the algorithms that declare them."""

    NONE = 0
    # Inputs of the advantage function.
    LOG_RATIOS = auto()  # Episode.log_ratios, for a KL penalty in the reward
    VALUES = auto()  # Episode.values, from a critic that is trained with `compute_value_loss`
    # Inputs of the loss.
    OLD_LOGPROBS = auto()
    REFERENCE_LOGPROBS = auto()
    SAMPLER_LOGPROBS = auto()  # for the importance correction and the mismatch check


@dataclass(frozen=True)
class LossInputs:
    """The N completion tokens of one micro-batch, which never splits a completion. Every tensor is [N]."""

    logprobs: Tensor  # under the current policy; the only tensor with a gradient
    old_logprobs: Tensor  # under the policy at the start of the step
    reference_logprobs: Tensor | None
    advantages: Tensor
    samples: Tensor  # the index of each token's episode within the micro-batch
    groups: Tensor  # the index of each token's group within the micro-batch

    def sample_sum(self, values: Tensor) -> Tensor:
        """Return for each token the sum of `values` over its completion. [N] -> [N]."""
        return _sum_segments(values, self.samples)

    def sample_mean(self, values: Tensor) -> Tensor:
        """Return for each token the mean of `values` over its completion. [N] -> [N]."""
        return self.sample_sum(values) / self.sample_sum(values.new_ones(len(values)))

    def group_sum(self, values: Tensor) -> Tensor:
        """Return for each token the sum of `values` over its group. Requires `Algorithm.keeps_groups_together`."""
        return _sum_segments(values, self.groups)


def _sum_segments(values: Tensor, segment_indices: Tensor) -> Tensor:
    return values.new_zeros(len(values)).index_add(0, segment_indices, values)[segment_indices]


type TokenLoss = tuple[Tensor, dict[str, Tensor]]  # the per-token loss and any per-token metrics, each [N]


class Algorithm(ABC):
    """An advantage function and a per-token loss, with the attributes that tell the learner how to run them."""

    required_inputs = RequiredInput.NONE
    loss_aggregation = "token"  # "token", "sequence" or "constant"; applied by MicroBatchBuilder
    skips_zero_advantages = False  # an episode with advantage 0 adds nothing to the loss, so it needs no forward pass
    keeps_groups_together = False  # a group is never split across micro-batches
    uses_dropout = False

    @abstractmethod
    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        """Set each episode's advantage, and return any metrics. Every rank receives all groups of the step."""

    @abstractmethod
    def compute_loss(self, tokens: LossInputs) -> TokenLoss:
        """Return the policy's loss and metrics for each token."""

    def compute_value_loss(self, values: Tensor, old_values: Tensor, returns: Tensor) -> TokenLoss:
        """Return the critic's loss and metrics for each token. Only called if `VALUES` is required. All are [N]."""
        raise NotImplementedError(f"{type(self).__name__} requires VALUES, so it must define compute_value_loss.")
