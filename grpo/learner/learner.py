"""The learner: assigns a step's advantages, then runs its optimizer updates over micro-batches.

Packing, micro-batching and sharding do not change the gradient. It equals that of one padded batch.
"""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from grpo.algorithms import RequiredInput, TokenLoss, build_algorithm
from grpo.algorithms.losses import CLIP_RATIO_METRIC
from grpo.config.algorithms import AlgorithmConfig
from grpo.config.schema import TrainConfig
from grpo.distributed import DistributedContext
from grpo.errors import DivergenceError
from grpo.learner import logprobs, memory
from grpo.learner.critic import Critic
from grpo.learner.micro_batching import MicroBatch, MicroBatchBuilder, Minibatch, accumulate_micro_batch_gradients
from grpo.learner.optimizer import STABILITY_HINT, Optimizer, ReplicatedOptimizer, compute_lr_multiplier
from grpo.learner.policy import Policy, PolicyAndReference, PolicyOutputs
from grpo.learner.utilization import measure_utilization
from grpo.types import EpisodeGroup
from rollouts.model.weights import ModelWeights


class Learner:
    """Trains the policy on episodes. Every rank calls each method at the same time, with all groups of the step.

    A caller may replace `batch_builder`, `lr_schedule` and `importance_correction` between steps.
    """

    optimizer: Optimizer

    def __init__(
        self,
        policy: Policy,
        algorithm_config: AlgorithmConfig,
        train_config: TrainConfig,
        max_tokens: int,
        run_length: int,
        distributed: DistributedContext,
        keep_reference: bool = False,
    ) -> None:
        """`keep_reference` creates the reference model even if the algorithm requires none."""
        self._algorithm_config, self._train_config, self._distributed = algorithm_config, train_config, distributed
        self._activation_bytes_per_token = memory.estimate_activation_bytes_per_token(policy)
        self._skips_remaining_updates = False
        self.policy = policy
        self.algorithm = build_algorithm(algorithm_config, max_tokens)
        self.batch_builder = MicroBatchBuilder(
            algorithm_config, train_config, max_tokens, self.algorithm, policy, distributed
        )
        updates_per_step = algorithm_config.minibatches * algorithm_config.passes
        # Maps the index of an update within the run to a multiplier of train.lr.
        self.lr_schedule: Callable[[int], float] = partial(
            compute_lr_multiplier, train_config, run_length, updates_per_step
        )
        self.importance_correction: logprobs.ImportanceCorrection | None = logprobs.ImportanceCorrection()

        required_inputs = self.algorithm.required_inputs
        self.reference: Policy | None = None
        if keep_reference or required_inputs & (RequiredInput.LOG_RATIOS | RequiredInput.REFERENCE_LOGPROBS):
            self.reference = policy.create_reference_model()
        self.critic: Critic | None = None
        if RequiredInput.VALUES in required_inputs:
            self.critic = Critic(policy, self.algorithm, algorithm_config, train_config)

    def start(self) -> None:
        """Shard the models and create the optimizers. Before this call, weights can be overwritten in place."""
        self.optimizer = self._create_optimizer(PolicyAndReference(self.policy, self.reference))
        if self.critic:
            self.critic.start(self.optimizer, self._create_optimizer)

    @property
    def weights(self) -> ModelWeights:
        """The policy's current weights, for the weight sync."""
        return ModelWeights(self.policy.model, self.optimizer.gather_parameters)

    def assign_advantages(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        """Compute the inputs of the advantage function, set each episode's advantage, and return the metrics."""
        metrics = {}
        needs_log_ratios = RequiredInput.LOG_RATIOS in self.algorithm.required_inputs
        if needs_log_ratios:
            metrics["kl"] = self.measure_kl(groups)
        if self.critic and not (needs_log_ratios and self.critic.is_shared):  # else that pass has set the values
            self.critic.compute_values(self.batch_builder, groups)
        return metrics | self.algorithm.assign_advantages(groups)

    def update(
        self,
        groups: Sequence[EpisodeGroup],
        position: int = 0,
        corrects_importance: bool = False,
        staleness: int = 0,
        on_update: Callable[[dict[str, float]], None] | None = None,
    ) -> dict[str, float]:
        """Run the optimizer updates of one step, and return the means of their metrics.

        Args:
            groups: The step's groups, with advantages.
            position: The number of steps, or of prompt batches, before this one.
            corrects_importance: Whether to apply the importance correction, for an engine with other numerics.
            staleness: The number of steps by which the sampling weights lag.
            on_update: Called after each optimizer update with that update's metrics.
        """
        networks = [self.policy, self.reference, self.critic.network if self.critic else None]
        with measure_utilization(filter(None, networks), self._distributed) as utilization:
            metrics = self._run_updates(groups, position, corrects_importance, staleness, on_update)
        return metrics | utilization

    def _run_updates(
        self,
        groups: Sequence[EpisodeGroup],
        position: int,
        corrects_importance: bool,
        staleness: int,
        on_update: Callable[[dict[str, float]], None] | None,
    ) -> dict[str, float]:
        required_inputs = self.algorithm.required_inputs
        minibatches = self.batch_builder.build_minibatches(groups)
        checkpoint_activations = self._should_checkpoint_activations(minibatches)
        is_policy_frozen = self.critic is not None and self.critic.begin_step(position)
        # A frozen policy still runs if a value head shares its network.
        runs_policy = not is_policy_frozen or self.policy.value_head is not None
        if runs_policy:
            logprobs.compute_old_and_reference_logprobs(self.optimizer, minibatches, required_inputs)
        correction = self.importance_correction if corrects_importance else None
        compute_losses = partial(self._compute_losses, correction=correction, is_policy_frozen=is_policy_frozen)

        history, mismatch_metrics = defaultdict(list), {}
        schedule = minibatches * self._algorithm_config.passes
        self._skips_remaining_updates = False
        for index, minibatch in enumerate(schedule):
            update_index = position * len(schedule) + index
            lr_multiplier = self.lr_schedule(update_index)
            learning_rate = self._train_config.lr * lr_multiplier
            metrics = self._get_default_metrics()
            if runs_policy:
                self.optimizer.reset_gradients()
                with self._enable_dropout(update_index):
                    metrics |= accumulate_micro_batch_gradients(
                        self.optimizer, minibatch, compute_losses, checkpoint_activations
                    )
            if index == 0 and RequiredInput.SAMPLER_LOGPROBS in required_inputs:
                is_engine_verified = position > 0 and not corrects_importance
                mismatch_metrics = self._check_mismatch(minibatches, groups, staleness, is_engine_verified)
            self._check_finite_loss(metrics["loss"])
            metrics["grad_norm"] = self.optimizer.step(learning_rate) if runs_policy else 0.0
            if self.critic:
                metrics |= self.critic.update(minibatch, lr_multiplier, checkpoint_activations)
            metrics["learning_rate"] = learning_rate
            for name, value in metrics.items():
                history[name].append(value)
            if on_update:
                on_update(metrics | mismatch_metrics)
            if self._skips_remaining_updates:
                break
        return {name: statistics.fmean(values) for name, values in history.items()} | mismatch_metrics

    def skip_remaining_updates(self) -> None:
        """End the current step after the current update. Call this from `on_update`, on every rank."""
        self._skips_remaining_updates = True

    @torch.no_grad()
    def evaluate_loss(self, groups: Sequence[EpisodeGroup]) -> dict[str, float]:
        """Return the loss and its metrics on held-out groups, without an update."""
        self.assign_advantages(groups)
        minibatch = self.batch_builder.build_micro_batches(groups)
        logprobs.compute_old_and_reference_logprobs(self.optimizer, [minibatch], self.algorithm.required_inputs)
        metrics = accumulate_micro_batch_gradients(self.optimizer, minibatch, self._compute_losses)
        return self._get_default_metrics() | metrics

    def measure_kl(self, groups: Sequence[EpisodeGroup]) -> float:
        """Return the mean per-token KL estimate to the reference model, and set each episode's `log_ratios`."""
        return logprobs.compute_kl_log_ratios(self.optimizer, self.batch_builder, groups)

    def _create_optimizer(self, models: PolicyAndReference) -> Optimizer:
        if not self._train_config.zero_stage:
            return ReplicatedOptimizer(models, self._train_config, self._distributed)
        os.environ.setdefault("DS_ACCELERATOR", self.policy.hardware.device.type)  # DeepSpeed otherwise prefers a GPU
        from grpo.learner.zero import ShardedOptimizer

        return ShardedOptimizer(models, self._train_config, self._distributed)

    def _should_checkpoint_activations(self, minibatches: list[Minibatch]) -> bool:
        if self._train_config.checkpoint_activations is not None:
            return self._train_config.checkpoint_activations
        packs = (micro_batch.pack for minibatch in minibatches for micro_batch in minibatch)
        is_needed = memory.needs_activation_checkpointing(self.policy, packs, self._activation_bytes_per_token)
        return any(self._distributed.all_gather(is_needed))

    def _compute_losses(
        self,
        micro_batch: MicroBatch,
        outputs: PolicyOutputs,
        correction: logprobs.ImportanceCorrection | None = None,
        is_policy_frozen: bool = False,
    ) -> list[TokenLoss]:
        """Return the policy loss, followed by the value loss if the policy has a value head."""
        loss, metrics = self.algorithm.compute_loss(
            logprobs.build_loss_inputs(micro_batch, outputs.logprobs, correction)
        )
        losses = [(0.0 * loss if is_policy_frozen else loss, metrics)]
        if self.critic:
            losses += self.critic.compute_value_losses(micro_batch, outputs)
        return losses

    def _get_default_metrics(self) -> dict[str, float]:
        """Return the metrics that are logged even if every episode is skipped."""
        return {"loss": 0.0, CLIP_RATIO_METRIC: 0.0} if self.algorithm.skips_zero_advantages else {"loss": 0.0}

    @contextmanager
    def _enable_dropout(self, update_index: int) -> Iterator[None]:
        """Enable dropout if the algorithm uses it, seeded by `update_index` so that a resumed run is identical."""
        if not self.algorithm.uses_dropout:
            yield
            return
        torch.manual_seed(hash((self._train_config.seed, update_index, self._distributed.rank)) % 2**32)
        self.policy.train()
        try:
            yield
        finally:
            self.policy.eval()

    def _check_mismatch(
        self, minibatches: list[Minibatch], groups: Sequence[EpisodeGroup], staleness: int, is_engine_verified: bool
    ) -> dict[str, float]:
        """Compare the sampler's log-probabilities with the learner's, before the step changes any weight."""
        if self.algorithm.uses_dropout:  # the training pass includes dropout noise, so a separate pass is measured
            minibatches = []
        mismatch = logprobs.measure_logprob_mismatch(self.optimizer, minibatches, groups[0])
        limit = self._train_config.max_logprob_gap
        logprobs.check_logprob_mismatch(mismatch, self.policy, staleness, limit, is_engine_verified)
        return {logprobs.MISMATCH_METRIC: mismatch}

    def _check_finite_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            return
        loss_name = self._algorithm_config.get_option("loss") or ""
        hint = f"Check {loss_name} for a log of 0 or a division by 0." if ".py:" in loss_name else STABILITY_HINT
        raise DivergenceError(f"The loss is {loss}, and was not applied. {hint}")
