"""Old and reference log-probabilities, KL log-ratios, importance correction (importance sampling), mismatch check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo.algorithms import LossInputs, RequiredInput
from grpo.errors import DivergenceError, TrainingError
from grpo.learner.micro_batching import MicroBatch, MicroBatchBuilder, Minibatch, annotate_episodes
from grpo.learner.optimizer import STABILITY_HINT, Optimizer
from grpo.learner.packing import DUMMY_BATCH, PackedSequence
from grpo.learner.policy import Policy
from grpo.types import EpisodeGroup

MISMATCH_METRIC = "sampling/sampling_logp_difference/mean"
# The largest mean |sampler - learner| log-probability at temperature 1 that rounding explains.
MAX_LOGPROB_MISMATCH = {torch.float32: 0.005, torch.float16: 0.1, torch.bfloat16: 0.3}
MAX_STALE_LOGPROB_MISMATCH = 1.0  # for episodes that were sampled from older weights


def compute_kl_log_ratios(optimizer: Optimizer, builder: MicroBatchBuilder, groups: Sequence[EpisodeGroup]) -> float:
    """Set each episode's `log_ratios` to the reference model, and return their mean, the k1 estimate of the KL.

    If the policy has a value head, the same forward pass also sets each episode's `values`.
    """

    def compute_fields(pack: PackedSequence) -> dict[str, Tensor]:
        outputs = optimizer.forward(pack)
        fields = {"log_ratios": outputs.logprobs - optimizer.forward(pack, frozen=True).logprobs}
        return fields if outputs.values is None else fields | {"values": outputs.values}

    annotate_episodes(builder, groups, compute_fields)
    log_ratios = (episode.log_ratios for group in groups for episode in group.episodes)
    return torch.cat([tensor for tensor in log_ratios if tensor is not None]).mean().item()


@torch.no_grad()
def compute_old_and_reference_logprobs(
    optimizer: Optimizer, minibatches: Sequence[Minibatch], required_inputs: RequiredInput
) -> None:
    """Set the required log-probabilities of each micro-batch. Call this before the step's first update."""
    for index, minibatch in enumerate(minibatches):
        for micro_batch in minibatch:
            if RequiredInput.REFERENCE_LOGPROBS in required_inputs:
                micro_batch.reference_logprobs = optimizer.forward(micro_batch.pack, frozen=True).logprobs
            # The first minibatch is trained on unchanged weights, so `build_loss_inputs` reuses its training pass.
            if index > 0 and RequiredInput.OLD_LOGPROBS in required_inputs:
                micro_batch.old_logprobs = optimizer.forward(micro_batch.pack).logprobs


@dataclass(frozen=True)
class ImportanceCorrection:
    """Importance sampling from the sampler's distribution to the learner's. The default truncates token ratios at 3."""

    per_sequence: bool = False  # use the product of a completion's token ratios
    masks_outliers: bool = False  # a ratio outside the bounds gets weight 0 instead of the bound
    min_ratio: float = 0.0
    max_ratio: float = 3.0

    def compute_importance_weights(self, tokens: LossInputs, sampler_logprobs: Tensor) -> Tensor:
        """Return each token's weight, [N]."""
        log_ratios = tokens.old_logprobs - sampler_logprobs
        ratios = (tokens.sample_sum(log_ratios) if self.per_sequence else log_ratios).exp()
        if self.masks_outliers:
            return ratios.masked_fill((ratios < self.min_ratio) | (ratios > self.max_ratio), 0.0)
        return ratios.clamp(self.min_ratio, self.max_ratio)


def build_loss_inputs(micro_batch: MicroBatch, logprobs: Tensor, correction: ImportanceCorrection | None) -> LossInputs:
    """Combine a micro-batch with the current policy's `logprobs`, and apply any importance correction."""
    if micro_batch.old_logprobs is None:
        micro_batch.old_logprobs = logprobs.detach()
    tokens = LossInputs(
        logprobs,
        micro_batch.old_logprobs,
        micro_batch.reference_logprobs,
        micro_batch.advantages,
        micro_batch.episode_indices,
        micro_batch.group_indices,
    )
    if correction is None or micro_batch.sampler_logprobs is None:
        return tokens
    # Scaling the advantage scales the policy loss by the same weight, and leaves the KL penalty unweighted.
    weights = correction.compute_importance_weights(tokens, micro_batch.sampler_logprobs)
    return replace(tokens, advantages=tokens.advantages * weights)


@torch.no_grad()
def measure_logprob_mismatch(optimizer: Optimizer, minibatches: Sequence[Minibatch], group: EpisodeGroup) -> float:
    """Return the mean absolute difference between the old and the sampler's log-probabilities over all ranks.

    If `minibatches` has no such tokens, the first episode of `group` is measured, so a faulty engine is still detected.
    """
    differences = [
        micro_batch.old_logprobs - micro_batch.sampler_logprobs
        for minibatch in minibatches
        for micro_batch in minibatch
        if micro_batch.pack is not DUMMY_BATCH
        and micro_batch.old_logprobs is not None
        and micro_batch.sampler_logprobs is not None
    ]
    local_sums = sum(difference.abs().sum().item() for difference in differences), sum(map(len, differences))
    total, token_count = map(sum, zip(*optimizer.distributed.all_gather(local_sums), strict=True))
    if token_count:
        return total / token_count
    episode = group.episodes[0]
    logprobs = optimizer.forward(PackedSequence([replace(group, episodes=[episode])])).logprobs
    return (logprobs - logprobs.new_tensor(episode.sampler_logprobs)).abs().sum().item() / episode.length


def compute_mismatch_limit(policy: Policy, staleness: int = 0) -> float:
    """Return the default of train.max_logprob_gap."""
    limit = MAX_STALE_LOGPROB_MISMATCH if staleness else MAX_LOGPROB_MISMATCH[policy.hardware.dtype]
    return limit / min(1.0, policy.logits_processor.temperature)


def check_logprob_mismatch(
    mismatch: float, policy: Policy, staleness: int, limit: float | None, is_engine_verified: bool
) -> None:
    """Raise an error if the episodes cannot have been sampled from the policy that is about to train on them.

    `is_engine_verified` means that the local engine matched on earlier steps, so that only training can be the cause.
    """
    limit = limit or compute_mismatch_limit(policy, staleness)
    if not math.isfinite(mismatch):
        raise DivergenceError(f"The learner's log-probabilities are not finite. {STABILITY_HINT}")
    if mismatch <= limit:
        return
    excess = f"by {mismatch:.3g} per token, which exceeds train.max_logprob_gap={limit:.3g}"
    if is_engine_verified:
        raise DivergenceError(
            f"Training has made the model numerically unstable: rounding changes its log-probabilities {excess}. "
            "Lower train.lr."
        )
    if staleness:
        cause = (
            f"The samples have staleness={staleness}, and the policy has changed too much since. "
            "Lower train.lr or rollout.max_staleness."
        )
    else:
        cause = f"Either the engine holds other weights, or the model is too sensitive for {policy.hardware.dtype}."
    raise TrainingError(f"The engine's and the learner's log-probabilities differ {excess}. {cause}")
