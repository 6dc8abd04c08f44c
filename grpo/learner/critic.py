"""The critic: a value head on the policy or on a copy of it, with its forward passes and its optimizer update."""

from collections.abc import Callable, Sequence

from torch import nn

from grpo.algorithms import Algorithm, TokenLoss
from grpo.config.algorithms import AlgorithmConfig
from grpo.config.schema import TrainConfig
from grpo.learner.micro_batching import (
    MicroBatch,
    MicroBatchBuilder,
    Minibatch,
    accumulate_micro_batch_gradients,
    annotate_episodes,
)
from grpo.learner.optimizer import Optimizer
from grpo.learner.policy import Policy, PolicyAndReference, PolicyOutputs
from grpo.types import EpisodeGroup


class Critic:
    """Estimates per-token values for an algorithm that requires them.

    A shared critic is a head on the policy, and is trained by the policy's optimizer. A separate critic is a copy of
    the initial policy with its own optimizer.
    """

    optimizer: Optimizer

    def __init__(
        self, policy: Policy, algorithm: Algorithm, algorithm_config: AlgorithmConfig, train_config: TrainConfig
    ) -> None:
        self._algorithm = algorithm
        self._lr = algorithm_config.get_option("critic_lr") or train_config.lr
        self._warmup_steps = algorithm_config.get_option("critic_warmup") or 0
        self.is_shared = algorithm_config.get_option("critic") == "shared"
        # Two ZeRO-3 engines cannot gather the same parameters, so under ZeRO-3 the frozen weights are copied too.
        self.network = policy if self.is_shared else policy.clone_policy(share_frozen=train_config.zero_stage != 3)
        self.network.add_value_head(keep_logits=self.is_shared)

    def start(self, policy_optimizer: Optimizer, create_optimizer: Callable[[PolicyAndReference], Optimizer]) -> None:
        """Create the optimizer of a separate critic."""
        if self.is_shared:
            self.optimizer = policy_optimizer
        else:
            self.optimizer = create_optimizer(PolicyAndReference(self.network, None))

    def get_own_parameters(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters that are not saved with the policy."""
        parameters = self.network.get_trainable_parameters()
        if not self.is_shared:
            return parameters
        return {name: parameter for name, parameter in parameters.items() if name.startswith("value_head.")}

    def compute_values(self, builder: MicroBatchBuilder, groups: Sequence[EpisodeGroup]) -> None:
        """Set each episode's `values` on every rank."""
        annotate_episodes(builder, groups, lambda pack: {"values": self.optimizer.forward(pack).values})

    def begin_step(self, position: int) -> bool:
        """Return whether the step at `position` is in the warm-up, in which the policy's weights must not change."""
        is_warming_up = position < self._warmup_steps
        if self.is_shared:
            self.network.values_train_backbone = not is_warming_up
        return is_warming_up

    def compute_value_losses(self, micro_batch: MicroBatch, outputs: PolicyOutputs) -> list[TokenLoss]:
        """Return the value loss, or an empty list if `outputs` has no values or `micro_batch` has no returns."""
        if outputs.values is None or micro_batch.old_values is None or micro_batch.returns is None:
            return []
        return [self._algorithm.compute_value_loss(outputs.values, micro_batch.old_values, micro_batch.returns)]

    def update(self, minibatch: Minibatch, lr_multiplier: float, checkpoint_activations: bool) -> dict[str, float]:
        """Run one optimizer update of a separate critic, and return its metrics."""
        if self.is_shared:
            return {}
        metrics = accumulate_micro_batch_gradients(
            self.optimizer, minibatch, self.compute_value_losses, checkpoint_activations
        )
        del metrics["loss"]  # the algorithm reports it under its own name
        return metrics | {"critic/grad_norm": self.optimizer.step(lr_multiplier * self._lr)}
