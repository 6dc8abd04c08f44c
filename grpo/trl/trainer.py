"""`GRPOTrainer`: TRL's constructor and methods, implemented by calls to `grpo.Trainer`."""

import dataclasses
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import trl
from transformers import DefaultFlowCallback, PrinterCallback, TrainerCallback, TrainerControl, TrainerState, set_seed
from transformers.integrations import get_reporting_integration_callbacks
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from grpo.config.lora import convert_peft_config
from grpo.distributed import DistributedContext
from grpo.errors import InputError
from grpo.learner.state import LearnerState
from grpo.orchestration.scheduler import RolloutScheduler
from grpo.run.directory import RunDirectory
from grpo.training.trainer import Trainer
from grpo.trl import checkpoints, overrides
from grpo.trl.batching import BatchPlan, DropLastSampler, ShuffledBatchBuilder
from grpo.trl.fields import check_config_fields
from grpo.trl.loop import EventEmitter, TrainingLoop, get_best_metric_name
from grpo.trl.reward_funcs import convert_reward_funcs

# TRL's names of the held-out metrics, by this toolkit's. The mean of each reward has the same name in both.
_EVAL_METRIC_NAMES = {
    "reward": "reward",
    "cut_off": "completions/clipped_ratio",
    "mean_length": "completions/mean_length",
}


class GRPOTrainer:
    """Takes the arguments of `trl.GRPOTrainer`, and raises InputError naming any that it cannot honour.

    The model is loaded on first use, since only `train` says whether the run resumes. See docs/trl.md.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        _check_overridden_methods(type(self))
        unsupported = {"tools": tools, "rollout_func": rollout_func, "environment_factory": environment_factory}
        for name, value in (unsupported | {"optimizers": any(item is not None for item in optimizers)}).items():
            if value:
                raise InputError(f"The argument {name} of GRPOTrainer is not supported. Leave it at its default.")
        if isinstance(model, os.PathLike):
            model = os.fspath(model)
        if args is None:
            model_name = model if isinstance(model, str) else model.config.name_or_path
            args = trl.GRPOConfig(f"{model_name.rpartition('/')[2]}-GRPO")
        check_config_fields(args)
        if peft_config is not None:
            convert_peft_config(peft_config)  # reports an unsupported option before any model is loaded
        unset_hf_deepspeed_config()  # GRPOConfig makes from_pretrained shard under ZeRO-3, but the learner does that
        set_seed(args.seed)
        self.args, self.train_dataset, self.eval_dataset = args, train_dataset, eval_dataset
        self.reward_funcs = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs] if reward_funcs else []
        self._reward_processing_classes = reward_processing_classes
        self._rewards = convert_reward_funcs(self.reward_funcs, reward_processing_classes, args)
        self._applied_settings = self._snapshot_settings()
        self._model, self._processing_class = model, processing_class
        self._peft_config, self._quantization_config = peft_config, quantization_config
        self._trainer: Trainer | None = None
        self._has_trained = self._is_training = False
        self._plan, _ = self._translate_arguments()

        builtin_callbacks = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to)]
        self.callback_handler = CallbackHandler([*builtin_callbacks, *(callbacks or [])], None, None, None, None)
        self.add_callback(PrinterCallback)
        self._events = EventEmitter(args, self.callback_handler)
        if any(map(_handles_init_end, callbacks or [])):
            self._get_trainer()  # on_init_end receives the model
        self._events.emit_event("on_init_end")

    @property
    def model(self) -> Any:
        """The transformers or peft model that is being trained."""
        return self._get_trainer().model

    @property
    def processing_class(self) -> Any:
        """The tokenizer or processor that was given, or else the model's tokenizer."""
        return self._get_trainer().tokenizer if self._processing_class is None else self._processing_class

    @property
    def state(self) -> TrainerState:
        return self._events.state

    @property
    def control(self) -> TrainerControl:
        return self._events.control

    @property
    def accelerator(self) -> Any:
        """accelerate's `PartialState`, which has `is_main_process`, `wait_for_everyone`, `print` and `device`."""
        return self.args.distributed_state

    @property
    def optimizer(self) -> Any:
        """The AdamW optimizer, or None before `train`."""
        return self.callback_handler.optimizer

    def train(self, resume_from_checkpoint: str | os.PathLike | bool | None = None) -> TrainOutput:
        """Train from the start, or from a checkpoint directory. True selects the latest one in output_dir."""
        checkpoint = None
        if resume_from_checkpoint:
            checkpoint = checkpoints.find_checkpoint(resume_from_checkpoint, Path(self.args.output_dir))
            self._discard_trainer()
            self._events.state = TrainerState.load_from_json(str(checkpoint / checkpoints.STATE_FILE))
        elif self._has_trained:
            raise InputError("train() has already run. Pass resume_from_checkpoint, or create another GRPOTrainer.")
        was_loaded = self._trainer is not None
        trainer = self._get_trainer(checkpoint)
        self._check_settings_unchanged()
        self._has_trained = True
        if was_loaded:  # the script may have edited the model's weights
            trainer.sync_weights()
        self._initialize_state()
        start_time, loop = time.perf_counter(), TrainingLoop(self._events, self._plan, self.evaluate, self.log)
        try:
            self._is_training = True
            loop.run_training(trainer)
        finally:
            self._is_training = False

        runtime, step_count = time.perf_counter() - start_time, len(loop.losses)
        sample_count = step_count * self.args.generation_batch_size / self._plan.minibatch_count
        metrics = {
            "train_runtime": runtime,
            "train_samples_per_second": sample_count / runtime,
            "train_steps_per_second": step_count / runtime,
            "total_flos": 0.0,  # as in TRL's GRPOTrainer, which does not count them
            "train_loss": sum(loop.losses) / max(1, step_count),
        }
        metrics |= {name: mean for name, mean in loop.pop_metric_means().items() if name != "loss"}  # not yet logged
        self.log(metrics)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            LearnerState(trainer.learner).load_model(Path(self.state.best_model_checkpoint))
            trainer.sync_weights()
        self._events.emit_event("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score samples for the constructor's eval_dataset with the rewards. As in TRL, `ignore_keys` has no effect."""
        if self.eval_dataset is None or (eval_dataset is not None and eval_dataset is not self.eval_dataset):
            raise InputError("evaluate supports only the eval_dataset that was passed to GRPOTrainer.")
        trainer = self._get_trainer()
        if not self._is_training:
            self._check_settings_unchanged()
            trainer.sync_weights()  # the script may have edited the model's weights
        start_time, result = time.perf_counter(), trainer.evaluate()
        runtime = time.perf_counter() - start_time
        all_metrics: dict[str, float] = {}
        for label, prefix in self._get_eval_prefixes(metric_key_prefix).items():
            set_result = result.get("sets", {}).get(label, result)
            metrics = {f"{prefix}_{name}": set_result[key] for key, name in self._get_eval_metric_names().items()}
            metrics[f"{prefix}_runtime"] = runtime
            self.log(metrics)
            self._events.emit_event("on_evaluate", metrics)
            all_metrics |= metrics
        return all_metrics

    def save_model(self, output_dir: str | os.PathLike | None = None) -> None:
        """Write the adapter or the full model, with its tokenizer, to `output_dir` or else to args.output_dir."""
        self._get_trainer().save_model(Path(output_dir or self.args.output_dir))

    def save_state(self) -> None:
        """Write trainer_state.json to args.output_dir."""
        if self.is_world_process_zero():
            self.state.save_to_json(str(self._create_output_path(checkpoints.STATE_FILE)))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write SPLIT_results.json to args.output_dir and, if `combined`, update all_results.json."""
        if not self.is_world_process_zero():
            return
        contents = {self._create_output_path(f"{split}_results.json"): dict(metrics)}
        if combined:
            path = self._create_output_path("all_results.json")
            contents[path] = (json.loads(path.read_bytes()) if path.exists() else {}) | dict(metrics)
        for path, content in contents.items():
            path.write_text(json.dumps(content, indent=4, sort_keys=True), encoding="utf-8")

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print `metrics` on the main process."""
        if self.is_world_process_zero():
            print(f"{split} metrics:", *(f"  {name} = {metrics[name]}" for name in sorted(metrics)), sep="\n")

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Append `logs` to state.log_history, and pass them to the callbacks."""
        self._events.log_entry(logs)

    def add_callback(self, callback: Any) -> None:
        """Add a TrainerCallback, given as an instance or a class."""
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Remove and return a callback, given as an instance or a class."""
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        """Remove a callback, given as an instance or a class."""
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        """Return whether this is the main process of the run."""
        return self.args.process_index == 0

    def is_local_process_zero(self) -> bool:
        """Return whether this is the main process of its machine."""
        return self.args.local_process_index == 0

    def close(self) -> None:
        """Release the engine and the run directory now, instead of when this object is garbage collected."""
        if self._trainer is not None:
            self._trainer.close()

    def _translate_arguments(self) -> tuple[BatchPlan, dict[str, Any]]:
        """Validate the arguments, and return the batch sizes and the recipe overrides."""
        args = self.args
        check_config_fields(args)
        if int(os.environ.get("WORLD_SIZE", "1")) != args.world_size:
            raise InputError(
                f"WORLD_SIZE={os.environ.get('WORLD_SIZE')}, but GRPOConfig computed its batch sizes for "
                f"{args.world_size} process. For several processes without GPUs, set use_cpu=True."
            )
        settings = overrides.build_data_overrides(self.train_dataset, self.eval_dataset)
        plan = BatchPlan.from_config(args, len(self.train_dataset))
        plan.check_intervals(args)
        if self.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise InputError("GRPOConfig.eval_strategy or eval_on_start requests evaluation, but eval_dataset is None.")
        prefixes, names = self._get_eval_prefixes("eval").values(), self._get_eval_metric_names().values()
        choices = [f"{prefix}_{name}" for prefix in prefixes for name in names]
        if args.eval_strategy != "no" and get_best_metric_name(args) not in (None, *choices):
            raise InputError(
                f"GRPOConfig.metric_for_best_model={args.metric_for_best_model!r} is not supported. "
                f"The evaluation metrics are: {', '.join(choices)}."
            )
        settings |= overrides.build_overrides(args, plan)
        return plan, settings | overrides.build_model_overrides(args, self._model, self._quantization_config)

    def _snapshot_settings(self) -> dict[str, Any]:
        """Return a comparable copy of what a script can change through this object's attributes."""
        config = {f"args.{field.name}": repr(getattr(self.args, field.name)) for field in dataclasses.fields(self.args)}
        datasets = {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
        return config | datasets | {"reward_funcs": list(self.reward_funcs)}

    def _check_settings_unchanged(self) -> None:
        if changed := [key for key, value in self._snapshot_settings().items() if value != self._applied_settings[key]]:
            raise InputError(
                f"{', '.join(changed)} changed after the model was loaded, and would be ignored. Change it before the "
                "first use of trainer.model, evaluate or train, or create another GRPOTrainer."
            )

    def _get_eval_prefixes(self, prefix: str) -> dict[str, str]:
        """Return the prefix of each evaluation set's metrics, by the set's label."""
        if isinstance(self.eval_dataset, Mapping):
            return {label: f"{prefix}_{label}" for label in self.eval_dataset}
        return {"eval": prefix}

    def _get_eval_metric_names(self) -> dict[str, str]:
        reward_names = [f"rewards/{reward['label']}/mean" for reward in self._rewards]
        return _EVAL_METRIC_NAMES | {name: name for name in reward_names}

    def _get_trainer(self, checkpoint: Path | None = None) -> Trainer:
        """Return the underlying trainer. The first call creates it in a new run directory, from any `checkpoint`."""
        if self._trainer is not None:
            return self._trainer
        snapshot = self._snapshot_settings()
        if any(snapshot[key] != self._applied_settings[key] for key in ("reward_funcs", "args.reward_weights")):
            self._rewards = convert_reward_funcs(self.reward_funcs, self._reward_processing_classes, self.args)
        self._applied_settings = snapshot
        self._plan, settings = self._translate_arguments()
        distributed = DistributedContext(self.args.process_index, self.args.world_size)
        output_dir = Path(self.args.output_dir).absolute()
        directory = distributed.run_on_main_rank(lambda: checkpoints.create_run_directory(output_dir, checkpoint))
        trained_batches = distributed.run_on_main_rank(
            lambda: max(RunDirectory(directory).list_checkpoints(), default=0)
        )
        remaining_updates = max(0, self._plan.max_steps - self.state.global_step)
        settings["train.steps"] = trained_batches + math.ceil(remaining_updates / self._plan.updates_per_batch)
        if self._peft_config is None and not hasattr(self._model, "peft_config"):
            settings["lora"] = None
        preflight_log = logging.getLogger("grpo.training.preflight")
        preflight_log.addFilter(_hide_dropout_warning)
        trainer = None
        try:
            trainer = Trainer(
                model=self._model,
                tokenizer=self._processing_class,
                rewards=self._rewards,
                peft_config=self._peft_config,
                output_dir=str(directory),
                **settings,
            )
            self._configure_trainer(trainer)
        except Exception as error:
            if "data.drop_long" in str(error):
                error.add_note("With GRPOTrainer, lower max_completion_length, or remove them with Dataset.filter.")
            if trainer:
                trainer.close()
            if distributed.is_main_rank:
                shutil.rmtree(directory, ignore_errors=True)
            raise
        finally:
            preflight_log.removeFilter(_hide_dropout_warning)
        self._trainer = trainer
        return trainer

    def _configure_trainer(self, trainer: Trainer) -> None:
        """Apply the parts of TRL's behaviour that have no recipe key."""
        args, learner = self.args, trainer.learner
        model_config = learner.policy.model.config.get_text_config()
        _check_router_loss(args, model_config)
        if args.load_best_model_at_end and trainer.recipe.train.zero_stage == 3:
            raise InputError("GRPOConfig.load_best_model_at_end=True is not supported under ZeRO-3.")
        trainer.evaluates_at_start, trainer.reward_state = False, self.state
        scheduler = cast(RolloutScheduler, trainer.batch_source)
        scheduler.sampler = DropLastSampler(trainer.recipe.train, scheduler.prompts.problems)
        learner.importance_correction = overrides.build_importance_correction(args)
        learner.algorithm.uses_dropout = not args.disable_dropout and _has_dropout(trainer.model, model_config)
        if self._plan.minibatch_count > 1:
            learner.batch_builder = ShuffledBatchBuilder(
                **vars(learner.batch_builder), minibatch_count=self._plan.minibatch_count, state=self.state
            )
        self.callback_handler.model = trainer.model
        self.callback_handler.processing_class = self._processing_class or trainer.tokenizer

    def _discard_trainer(self) -> None:
        """Close a trainer that was created before the checkpoint to resume from was known."""
        trainer, self._trainer = self._trainer, None
        if trainer is None:
            return
        trainer.close()
        if self._peft_config is not None and not isinstance(self._model, str):
            self._model = trainer.model.unload()  # the adapter was added to the caller's model in place
        if not self._has_trained and self.is_world_process_zero():
            shutil.rmtree(trainer.output_dir)

    def _initialize_state(self) -> None:
        state, plan = self.state, self._plan
        state.max_steps, state.train_batch_size = plan.max_steps, self.args.per_device_train_batch_size
        state.num_train_epochs = math.ceil(plan.max_steps / (plan.batches_per_epoch * plan.updates_per_batch))
        state.compute_steps(self.args, plan.max_steps)
        if state.best_model_checkpoint and not Path(state.best_model_checkpoint).is_dir():
            state.best_model_checkpoint = None
        self._events.set_process_flags()

    def _create_output_path(self, name: str) -> Path:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.args.output_dir) / name


def _check_overridden_methods(subclass: type[GRPOTrainer]) -> None:
    """Reject a subclass that overrides a method of TRL's trainer that is never called here."""
    names = {name for base in subclass.__mro__ for name in vars(base)} - set(dir(GRPOTrainer))
    if subclass.save_model is not GRPOTrainer.save_model:  # transformers calls it for each checkpoint
        names.add("save_model")
    if uncalled := sorted(name for name in names if not name.startswith("__") and hasattr(trl.GRPOTrainer, name)):
        raise InputError(
            f"{subclass.__name__} overrides {', '.join(uncalled)}, which grpo.trl would never call during training."
        )


def _check_router_loss(args: Any, model_config: Any) -> None:
    coefficient = args.router_aux_loss_coef
    if coefficient is None and hasattr(model_config, "output_router_logits"):
        coefficient = getattr(model_config, "router_aux_loss_coef", 0.0)
    if coefficient:
        raise InputError(
            f"GRPOConfig.router_aux_loss_coef={args.router_aux_loss_coef} adds a load-balancing loss with weight "
            f"{coefficient}, which is not supported. Set it to 0."
        )


def _has_dropout(model: Any, model_config: Any) -> bool:
    probabilities = [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    probabilities += [value for name, value in vars(model_config).items() if name.endswith(("dropout", "pdrop"))]
    return any(probabilities)


def _handles_init_end(callback: Any) -> bool:
    callback_class = callback if isinstance(callback, type) else type(callback)
    return getattr(callback_class, "on_init_end", None) is not TrainerCallback.on_init_end


def _hide_dropout_warning(record: logging.LogRecord) -> bool:
    """The preflight check warns that lora.dropout is ignored, but here it applies as in TRL."""
    return not record.getMessage().startswith("lora.dropout")
