"""The backend of `grpo eval` for a model on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch
from transformers import TrainerState
from transformers.utils.logging import disable_progress_bar

from grpo.algorithms import build_algorithm
from grpo.config import Recipe
from grpo.data.splits import DatasetSplits
from grpo.distributed import DistributedContext, initialize_distributed
from grpo.evaluation.grading import Record
from grpo.learner.micro_batching import MicroBatchBuilder
from grpo.learner.policy import Policy
from grpo.orchestration.engine_factory import choose_engine, start_engine
from grpo.orchestration.engine_manager import EngineManager
from grpo.orchestration.episode_runner import EpisodeRunner
from grpo.run.behavior_changes import list_behavior_changes, warn_of_changes
from grpo.run.directory import RunDirectory
from grpo.run.input_digests import check_model_unchanged, record_model_digests
from grpo.run.migrations import is_unmigrated
from grpo.run.model_paths import check_adapter_base, pin_base_model
from grpo.run.signals import StopRequest
from grpo.training.encoding import encode_evaluation
from grpo.training.evaluation_episodes import HeldOutSampler
from grpo.training.factory import build_engine_requirements, build_policy
from grpo.training.text_loss import compute_text_loss
from rewards import Scorer
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model
from rollouts.model.weights import ModelWeights

STORED_SAMPLES_NOTICE = "Stored samples keep their verdicts. To sample and grade them again, choose another output_dir."


class LocalBackend:
    """Samples from a rollout engine. The weights are loaded only if a problem is still to be sampled."""

    def __init__(
        self,
        recipe: Recipe,
        data: DatasetSplits,
        scratch_directory: Path,
        stack: ExitStack,
        directory: RunDirectory | None = None,
        run: Path | None = None,
        scorer: Scorer | None = None,
        grades_answers: bool = True,
    ) -> None:
        """The base model is compared with the one that `directory` began with, and with that of the evaluated `run`."""
        disable_progress_bar()
        self._recipe, self._directory, self._scratch_directory, self._stack = (
            recipe,
            directory,
            scratch_directory,
            stack,
        )
        self._scorer, self._grades_answers = scorer, grades_answers
        model = pin_base_model(recipe.model, directory)
        self._source = open_model(model.name, model.image_size, model.revision)
        if run and model.adapter:
            check_model_unchanged(RunDirectory(run), self._source)
        self._hardware = select_hardware(recipe.model.device, self._source.resolve_dtype(recipe.model.dtype))
        self._data = encode_evaluation(recipe, data, None, True, self._source)
        self.sets = {label: prompts.problems for label, prompts in self._data.prompts.items()}
        if directory and directory.has_results():
            check_model_unchanged(directory, self._source)
            directory.check_base_weights(self._source.compute_fingerprint())
        if directory:
            if is_unmigrated(directory):
                warn_of_changes([*list_behavior_changes(directory, recipe, [], self._source), STORED_SAMPLES_NOTICE])
            record_model_digests(directory, self._source, recipe.model.revision)

    @cached_property
    def _policy(self) -> Policy:
        policy = build_policy(
            self._recipe, self._source, self._hardware, self._recipe.model.adapter, is_trainable=False
        )
        fingerprint = self._source.compute_fingerprint()
        if self._directory:
            self._directory.check_base_weights(fingerprint)
        check_adapter_base(self._recipe.model.adapter, self._source.name, fingerprint)
        return policy

    @cached_property
    def _engine_manager(self) -> EngineManager:
        recipe, device = self._recipe, self._hardware.device
        engine_kind = choose_engine(build_engine_requirements(recipe), device.type, True, self._source)
        distributed = self._stack.enter_context(
            initialize_distributed(device, recipe.train.timeout, engine_kind == "vllm")
        )
        engine = start_engine(
            engine_kind,
            build_engine_requirements(recipe),
            self._policy,
            self._data.longest,
            distributed,
            self._scratch_directory,
            self._stack,
        )
        manager = EngineManager(engine, recipe.rollout, distributed, StopRequest())
        manager.update_weights(ModelWeights(self._policy.model), 0)
        del self._policy  # the engine has the weights, and can use the memory
        torch.cuda.empty_cache()
        self._hardware.retain_freed_memory()
        return manager

    def compute_extra_metrics(self) -> dict[str, float]:
        """Return the metrics that need no samples: the loss on eval.text."""
        if not self._data.text:
            return {}
        recipe, max_tokens = self._recipe, self._recipe.rollout.max_tokens
        algorithm = build_algorithm(recipe.algorithm, max_tokens)
        batch_builder = MicroBatchBuilder(
            recipe.algorithm, recipe.train, max_tokens, algorithm, self._policy, DistributedContext()
        )
        return {"text_loss": compute_text_loss(batch_builder, self._policy, self._data.text)}

    def evaluate_problems(
        self, label: str, indices: Sequence[int], on_problem: Callable[[], None]
    ) -> Iterator[tuple[int, list[Record]]]:
        """Yield the index and the records of each of `indices` in the set `label`, in order."""
        runner, device_type = EpisodeRunner(self._engine_manager, self._source.tokenizer), self._hardware.device.type
        sampler = HeldOutSampler(self._recipe, runner, device_type, self._grades_answers, TrainerState())
        for index, records, _ in sampler.evaluate_problems(
            self._data.prompts[label], indices, self._scorer, on_problem
        ):
            yield index, records
