"""Starts the components of a run, in the order that reports a user's error soonest."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from grpo.config.loader import RUN_LENGTH_KEYS
from grpo.config.schema import ModelConfig
from grpo.data.dataset import ProblemDataset
from grpo.data.sampler import PromptSampler
from grpo.distributed import initialize_distributed
from grpo.errors import InputError, TrainingError
from grpo.learner.policy import Policy
from grpo.learner.state import LearnerState
from grpo.orchestration.engine_factory import ENGINE_DESCRIPTIONS, check_server_devices, choose_engine, start_engine
from grpo.orchestration.engine_manager import EngineManager
from grpo.orchestration.episode_runner import EpisodeRunner
from grpo.orchestration.offline_source import OfflineBatchSource
from grpo.run import manifest
from grpo.run.checkpoint import CheckpointManager
from grpo.run.directory import INITIAL_MODEL_DIRECTORY, lock_run_directory, read_recipe, restore_retention_config
from grpo.run.input_digests import CodeDigests, check_model_unchanged, record_model_digests
from grpo.run.logger import RunLogger
from grpo.run.model_paths import check_adapter_base, pin_base_model, preserve_base_model
from grpo.run.signals import StopRequest
from grpo.run.system_metrics import SystemMonitor
from grpo.training.arguments import LoadedModel
from grpo.training.data_positions import record_start_position
from grpo.training.evaluator import Evaluator
from grpo.training.factory import (
    build_batch_source,
    build_engine_requirements,
    build_learner,
    build_policy,
    encode_job,
)
from grpo.training.memory_estimate import MemoryEstimate
from grpo.training.preflight import Job, compute_run_length
from grpo.training.resuming import get_output_directory, record_job
from grpo.types import TrainerProgress
from rollouts.model.adapter_files import ADAPTER_CONFIG_FILE
from rollouts.model.device import select_hardware
from rollouts.model.hub import find_cached_snapshot
from rollouts.model.loading import open_model

log = logging.getLogger(__name__)


class TrainerComponents:
    """Everything that a `Trainer` drives. What must be released afterwards is added to `resources`."""

    def __init__(self, job: Job, code: CodeDigests, resources: ExitStack, loaded: LoadedModel | None = None) -> None:
        self.job, self.recipe, self._resources = job, job.recipe, resources
        self.stop_request = StopRequest()
        self.engine_kind: str | None = None
        self.runner: EpisodeRunner | None = None
        model = self._resolve_model(loaded)
        self.source = open_model(model.name, model.image_size, model.revision)
        self.train_data, eval_data, self.max_length = encode_job(job, self.source)
        progress = self._create_progress()
        self._select_backends()
        self._lock_directory(code)
        with _explain_out_of_memory():
            policy = self._load_policy(model, loaded)
            self.learner = build_learner(self.recipe, policy, progress.length, self.distributed)
            self.resumed_state = self.checkpoints.resume(LearnerState(self.learner))
            progress = self._restore_progress(progress)
            data_position = self._record_inputs(code, model)
            if self.engine_kind:
                self._start_engine(self.engine_kind, progress.steps)
        self.hardware.retain_freed_memory()  # not earlier, so that the memory of loading returns to the system
        self.checkpoints.restore_random_state()

        sampler = PromptSampler(
            self.recipe.train, self.train_data.problems, bool(self.recipe.data.by_pass_rate), data_position
        )
        self.batch_source = build_batch_source(
            job, self.train_data, sampler, self.source.tokenizer, self.runner, self.distributed, self.stop_request
        )
        if self.resumed_state:
            self.batch_source.load_state_dict(self.resumed_state["feed"])
        has_eval_data = job.data.eval or job.data.text
        self.evaluator = Evaluator(job, eval_data, self.learner, self.runner) if has_eval_data else None
        self.logger = self._create_logger(progress)
        if self.distributed.is_main_rank:
            resources.callback(code.record_mutations, self.directory)

    def get_synced_runner(self, step: int) -> EpisodeRunner:
        """Return the episode runner with the weights of `step`. A run that never samples starts its engine here."""
        if self.runner is None:
            self.engine_kind = "local"
            self._start_engine(self.engine_kind, step)
            assert self.runner is not None and isinstance(self.batch_source, OfflineBatchSource)
            self.batch_source.engine_manager = self.runner.engine_manager
        self.runner.engine_manager.update_weights(self.learner.weights, step)
        return self.runner

    def _resolve_model(self, loaded: LoadedModel | None) -> ModelConfig:
        model = self.recipe.model
        if loaded and loaded.files.adapter:
            model = model.model_copy(update={"adapter": loaded.files.adapter})
        if loaded and loaded.files.is_snapshot:  # a resume compares these files with the run's
            return model.model_copy(update={"name": loaded.files.name, "revision": None})
        return pin_base_model(model, get_output_directory(self.recipe))

    def _create_progress(self) -> TrainerProgress:
        length = compute_run_length(self.recipe, len(self.train_data))
        if (self.recipe.algorithm.get_option("critic_warmup") or 0) >= length:
            raise InputError(f"algorithm.critic_warmup takes all {length} steps, so the policy would never learn.")
        return TrainerProgress(length, counts_steps=bool(self.recipe.train.steps))

    def _select_backends(self) -> None:
        """Choose the device, the dtype and the engine, and join the other ranks."""
        recipe = self.recipe
        self.hardware = select_hardware(recipe.model.device, self.source.resolve_dtype(recipe.model.dtype))
        device = self.hardware.device
        if self.max_length:
            requirements = build_engine_requirements(recipe)
            self.engine_kind = choose_engine(requirements, device.type, recipe.algorithm.uses_rollouts, self.source)
        needs_process_group = bool(recipe.train.zero_stage) or self.engine_kind == "vllm"
        self.distributed = self._resources.enter_context(
            initialize_distributed(device, recipe.train.timeout, needs_process_group)
        )
        if recipe.log.wandb:
            from grpo.run.wandb_logger import check_login

            self.distributed.run_on_main_rank(check_login)
        if (world_size := self.distributed.world_size) % recipe.rollout.tensor_parallel:
            raise InputError(f"rollout.tensor_parallel must divide the number of processes, which is {world_size}.")
        check_server_devices(recipe.rollout.servers, device)

    def _lock_directory(self, code: CodeDigests) -> None:
        run_on_main_rank, recipe = self.distributed.run_on_main_rank, self.recipe
        self.directory = run_on_main_rank(
            lambda: self._resources.enter_context(lock_run_directory(recipe, self.job.identity))
        )
        run_on_main_rank(partial(check_model_unchanged, self.directory, self.source))
        train = run_on_main_rank(partial(restore_retention_config, recipe.train, self.directory))
        self.recipe = recipe.model_copy(update={"train": train})
        self._log_setup()
        record_mutations = partial(code.record_mutations, self.directory)
        self.checkpoints = CheckpointManager(self.directory, train, self.distributed, record_mutations)

    def _load_policy(self, model: ModelConfig, loaded: LoadedModel | None) -> Policy:
        """Load the weights, check that they are those that the run began with, and copy any that could disappear."""
        run_on_main_rank, directory, source = self.distributed.run_on_main_rank, self.directory, self.source
        adapter = run_on_main_rank(lambda: model.adapter and directory.preserve_adapter(model.adapter))
        torch.manual_seed(self.recipe.train.seed)  # for a new adapter's weights
        policy = build_policy(self.recipe, source, self.hardware, adapter, loaded_model=loaded and loaded.model)
        fingerprint = run_on_main_rank(source.compute_fingerprint)
        check_adapter_base(None if self.checkpoints.last_step else model.adapter, source.name, fingerprint)
        run_on_main_rank(partial(directory.check_base_weights, fingerprint))
        if loaded and loaded.files.is_snapshot:
            name = self._preserve_snapshot()
        else:
            name = run_on_main_rank(partial(preserve_base_model, directory, source.name))
        policy.source = self.source = replace(source, name=name)
        if adapter:  # one from the Hub has been downloaded by now
            run_on_main_rank(
                lambda: directory.preserve_adapter(find_cached_snapshot(adapter, ADAPTER_CONFIG_FILE) or adapter)
            )
        if loaded:  # so that recipe.yaml names files that outlive this process
            stored = self.recipe.model.model_copy(update={"name": name, "adapter": adapter})
            self.recipe = self.recipe.model_copy(update={"model": stored})
        return policy

    def _preserve_snapshot(self) -> str:
        if len(set(self.distributed.all_gather(self.recipe.model.name))) > 1:
            raise InputError("model has different weights on different ranks. Set the same seed before creating it.")
        destination = self.directory.path.resolve() / INITIAL_MODEL_DIRECTORY
        if not self.distributed.run_on_main_rank(destination.exists):
            self.distributed.run_on_main_rank(partial(manifest.copy_files, Path(self.source.name), destination))
        return str(destination)

    def _restore_progress(self, progress: TrainerProgress) -> TrainerProgress:
        if self.resumed_state:
            summary = self.resumed_state["summary"]
            progress = replace(progress, **{key: summary[key] for key in ("steps", "batches", "tokens")})
        if progress.position > progress.length and not self._has_stored_length():
            raise InputError(
                f"The run in {self.directory.path} is already at step {progress.steps}, past the requested length of "
                f"{progress.length}. Raise train.steps, or choose another output_dir."
            )
        return progress

    def _has_stored_length(self) -> bool:
        """Return whether the run's length is unchanged, in which case `Trainer.step` has taken it past the end."""
        stored = self.distributed.run_on_main_rank(lambda: read_recipe(self.directory.path)["train"])
        return all(stored[key] == getattr(self.recipe.train, key) for key in RUN_LENGTH_KEYS)

    def _record_inputs(self, code: CodeDigests, model: ModelConfig) -> int:
        """Store the digests that a resume compares, and return the position in the data at which the run starts."""
        run_on_main_rank, problems = self.distributed.run_on_main_rank, cast(ProblemDataset, self.job.data.train)
        run_on_main_rank(partial(record_job, self.directory, self.job, code, self.source))
        run_on_main_rank(partial(record_model_digests, self.directory, self.source, self.recipe.model.revision))
        return run_on_main_rank(partial(record_start_position, self.directory, model, problems))

    def _start_engine(self, kind: str, step: int) -> None:
        requirements, policy = build_engine_requirements(self.recipe), self.learner.policy
        demand = None
        if kind == "vllm":
            world_size, dtype = self.distributed.world_size, self.hardware.dtype
            demand = MemoryEstimate(self.recipe, self.source.config, world_size, kind, dtype).build_memory_demand()
        engine = start_engine(
            kind, requirements, policy, self.max_length, self.distributed, self.directory.path, self._resources, demand
        )
        manager = EngineManager(engine, self.recipe.rollout, self.distributed, self.stop_request)
        manager.release_memory()  # one full cycle of sleep, wake and weight sync, so that a failure shows at once
        manager.update_weights(self.learner.weights, step)
        self.runner = EpisodeRunner(manager, self.source.tokenizer)

    def _create_logger(self, progress: TrainerProgress) -> RunLogger:
        setup: dict[str, Any] = {
            "overlap": self.job.data.overlap,
            "device": self.hardware.device.type,
            "dtype": self._dtype_name,
            "engine": self.engine_kind,
            "ranks": self.distributed.world_size,
        }
        monitor, is_writer = SystemMonitor(self.hardware.device), self.distributed.is_main_rank
        logger = RunLogger(
            self.recipe,
            self.job.eval_plan.metrics,
            self.directory,
            is_writer,
            progress,
            setup,
            self.resumed_state,
            monitor,
        )
        self._resources.callback(logger.close)
        logger.start()
        logger.summary = self.distributed.run_on_main_rank(lambda: logger.summary)  # it has any restored status
        return logger

    @property
    def _dtype_name(self) -> str:
        return str(self.hardware.dtype).removeprefix("torch.")

    def _log_setup(self) -> None:
        name, algorithm = self.source.name, self.recipe.algorithm.name
        message = f"Training {name} by {algorithm} on {self.hardware.device.type} in {self._dtype_name}"
        if self.distributed.world_size > 1:
            message += f" on {self.distributed.world_size} ranks"
        if self.recipe.train.zero_stage:
            message += f" with ZeRO-{self.recipe.train.zero_stage}"
        if self.engine_kind:
            message += f", sampling from {ENGINE_DESCRIPTIONS[self.engine_kind]}"
        log.info("%s.", message)
        if not self.source.has_fast_path:
            log.warning("%s has no fast path, so it takes the slower fallback path.", self.source.config.model_type)


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "Out of memory while loading. Use lora, model.quantize=nf4, or train.zero_stage=3 on more GPUs; "
            f"dry_run=true estimates the memory of each. ({str(error)[:200]})"
        ) from error
