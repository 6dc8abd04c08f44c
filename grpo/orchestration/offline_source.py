"""The batch source of SFT, pretraining and DPO: offline episodes from the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from grpo.data.sampler import PromptSampler
from grpo.distributed import DistributedContext
from grpo.orchestration.engine_manager import EngineManager
from grpo.run.signals import StopRequest
from grpo.types import EpisodeGroup, RolloutBatch, TrainerProgress
from rollouts.model.weights import ModelWeights


@dataclass
class OfflineBatchSource:
    """Implements `BatchSource` without sampling."""

    examples: Sequence[EpisodeGroup]
    sampler: PromptSampler
    tokenizer: PreTrainedTokenizerBase
    logged_group_count: int
    engine_manager: EngineManager | None  # only evaluation and `Trainer.generate` use it
    distributed: DistributedContext
    stop_request: StopRequest

    def get_next_batch(self, progress: TrainerProgress, trainer_state: Any = None) -> RolloutBatch:
        self.distributed.run_on_all_ranks(self.stop_request.raise_if_requested)
        groups = [self.examples[index] for index in self.sampler.get_batch_indices(progress.batches + 1)]
        lengths = [episode.length for group in groups for episode in group.episodes]
        records = [
            {
                "step": progress.steps + 1,
                "group": index,
                "prompt": self.tokenizer.decode(group.prompt_ids),
                "completion": self.tokenizer.decode(episode.token_ids.tolist()),
            }
            for index, group in enumerate(groups[: self.logged_group_count])
            for episode in group.episodes
        ]
        metrics = {
            "completions/mean_length": sum(lengths) / len(lengths),
            "epoch": (progress.batches + 1) * len(groups) / len(self.examples),
        }
        token_count = sum(lengths) + sum(len(group.prompt_ids) * len(group.episodes) for group in groups)
        return RolloutBatch(groups, metrics, records, token_count, len(lengths))

    def prepare_update(self, weights: ModelWeights, progress: TrainerProgress) -> None:
        if self.engine_manager:
            self.engine_manager.release_memory()

    def finish_update(self, weights: ModelWeights, progress: TrainerProgress) -> None:
        """Do nothing: the engine gets the weights only when it is about to generate."""

    def discard_samples(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
