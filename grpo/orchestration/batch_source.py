"""The protocol by which the trainer gets each step's groups, whether they are sampled or offline."""

from typing import Any, Protocol

from grpo.types import RolloutBatch, TrainerProgress
from rollouts.model.weights import ModelWeights


class BatchSource(Protocol):
    """A source of training batches. Every rank calls each method at the same time."""

    def get_next_batch(self, progress: TrainerProgress, trainer_state: Any = None) -> RolloutBatch:
        """Return the batch of the step after `progress`. `trainer_state` overrides what the rewards receive."""

    def prepare_update(self, weights: ModelWeights, progress: TrainerProgress) -> None:
        """Prepare the engine for the optimizer updates of a step that `progress` already counts."""

    def finish_update(self, weights: ModelWeights, progress: TrainerProgress) -> None:
        """Run the weight sync, if one is due after the updates."""

    def discard_samples(self) -> None:
        """Abort what is being sampled for later steps. Those problems are sampled again."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a checkpoint must hold besides the progress."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""
