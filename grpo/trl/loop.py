"""Emits transformers' callback events from those of `grpo.Trainer`, counting one step per optimizer update."""

import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl, TrainerState, get_scheduler
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import rotate_checkpoints

from grpo.errors import InputError, StopRequested
from grpo.training.callbacks import Callback
from grpo.training.trainer import Trainer
from grpo.trl.batching import BatchPlan
from grpo.trl.checkpoints import write_checkpoint
from grpo.types import RolloutBatch


class EventEmitter:
    """Holds the state and the control that transformers' callbacks share, and calls those callbacks."""

    def __init__(self, args: Any, handler: CallbackHandler) -> None:
        self.args, self.handler = args, handler
        self.state, self.control = TrainerState(), TrainerControl()
        self.set_process_flags()

    def set_process_flags(self) -> None:
        """Record in the state whether this is the main process."""
        self.state.is_local_process_zero = self.args.local_process_index == 0
        self.state.is_world_process_zero = self.args.process_index == 0

    def emit_event(self, event: str, *arguments: Any) -> None:
        """Call the method `event` of every callback."""
        self.control = getattr(self.handler, event)(self.args, self.state, self.control, *arguments)

    def log_entry(self, logs: dict[str, Any]) -> None:
        """Add the epoch to `logs`, append them to the log history and emit on_log."""
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.emit_event("on_log", logs)


def get_best_metric_name(args: Any) -> str | None:
    """Return metric_for_best_model with its `eval_` prefix."""
    return args.metric_for_best_model and f"eval_{args.metric_for_best_model.removeprefix('eval_')}"


class TrainingLoop(Callback):
    """The control flow of one `train` call: the schedule, logging, evaluation, checkpoints and stopping.

    Evaluation and checkpoints are possible only between generation batches. If one is requested between two updates of
    the same batch, it is deferred to the end of that batch.
    """

    def __init__(
        self,
        events: EventEmitter,
        plan: BatchPlan,
        evaluate: Callable[[], Mapping[str, float]],
        log: Callable[[dict[str, Any]], None],
    ) -> None:
        self._log = log
        self._events, self._args, self._plan, self._evaluate = events, events.args, plan, evaluate
        self.losses: list[float] = []  # of each update
        self._metrics: dict[str, list[float]] = defaultdict(list)  # since the last log entry
        self._latest_metrics: dict[str, float] = {}  # those that TRL does not average
        self._batch_index = self._update_count = 0  # the batch within the run, and its finished updates
        self._update_start_time = 0.0
        self._is_in_epoch = self._has_emitted_optimizer_step = False
        self._is_evaluation_due = self._is_save_due = False

    def run_training(self, trainer: Trainer) -> None:
        """Train until max_steps, or until a callback stops the run."""
        adamw = trainer.learner.optimizer.adamw
        self._create_scheduler(trainer)
        trainer.callbacks.append(self)
        with (
            adamw.register_step_pre_hook(self._emit_pre_optimizer_step),
            adamw.register_step_post_hook(self._emit_optimizer_step),
        ):
            self._events.emit_event("on_train_begin")
            if self._args.eval_on_start:
                self._evaluate()
            if self._events.control.should_training_stop or self._events.state.global_step >= self._plan.max_steps:
                trainer.request_stop()
            try:
                trainer.train()
            except StopRequested as error:  # a signal, which every rank handles between two batches
                if not self._events.state.global_step:
                    raise
                directory = self._save_checkpoint(trainer)
                error.add_note(f"To resume, call train(resume_from_checkpoint={str(directory)!r}).")
                raise

    def pop_metric_means(self) -> dict[str, Any]:
        """Return each metric's mean since the last log entry, or None if it was always NaN, and reset the means."""
        means: dict[str, Any] = {}
        for name, values in self._metrics.items():
            numbers = [value for value in values if not math.isnan(value)]
            means[name] = statistics.fmean(numbers) if numbers else None
        if means:
            means["num_tokens"] = self._events.state.num_input_tokens_seen
        self._metrics.clear()
        return means

    def on_step_begin(self, trainer: Trainer) -> None:
        self._batch_index, self._update_count = trainer.progress.batches, 0
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._events.emit_event("on_epoch_begin")
        self._begin_update()

    def on_batch(self, trainer: Trainer, batch: RolloutBatch) -> None:
        self._events.state.num_input_tokens_seen += batch.token_count
        episodes = [episode for group in batch.groups for episode in group.episodes]
        lengths = [episode.length for episode in episodes if not episode.is_truncated] or [0]
        excluded = ("epoch", "staleness", "staleness_mean")
        metrics = {name: value for name, value in batch.metrics.items() if name not in excluded}
        metrics["completions/mean_terminated_length"] = statistics.fmean(lengths)
        metrics["completions/min_terminated_length"] = min(lengths)
        metrics["completions/max_terminated_length"] = max(lengths)
        self._record_metrics(metrics)

    def on_update(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        events, metrics = self._events, dict(metrics)
        self._latest_metrics = {name: metrics.pop(name) for name in ("grad_norm", "learning_rate")}
        self._record_metrics(metrics | {"step_time": time.perf_counter() - self._update_start_time})
        self.losses.append(metrics["loss"])
        if math.isfinite(self._latest_metrics["grad_norm"]):  # otherwise fp16 overflowed, and the update was skipped
            events.handler.lr_scheduler.step()
        self._update_count += 1
        events.state.global_step += 1
        trained_batches = self._batch_index + self._update_count / self._plan.updates_per_batch
        events.state.epoch = trained_batches / self._plan.batches_per_epoch
        if self._update_count < self._plan.updates_per_batch:  # on_step_end handles the batch's last update
            self._emit_and_log("on_step_end")
            if events.control.should_training_stop:
                trainer.learner.skip_remaining_updates()
            else:
                self._begin_update()

    def on_step_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if self._update_count == self._plan.updates_per_batch:
            self._emit_and_log("on_step_end")
        self._evaluate_and_save(trainer)
        control = self._events.control
        if control.should_training_stop or trainer.progress.batches % self._plan.batches_per_epoch == 0:
            self._is_in_epoch = False
            self._emit_and_log("on_epoch_end")
            self._evaluate_and_save(trainer)
        elif control.should_epoch_stop:
            raise InputError("A callback set TrainerControl.should_epoch_stop, which is not supported.")
        if self._events.control.should_training_stop:
            trainer.request_stop()

    def _create_scheduler(self, trainer: Trainer) -> None:
        """Make transformers' scheduler, or a callback that edits the optimizer, decide the learning rate."""
        args, optimizer, max_steps = self._args, trainer.learner.optimizer, self._plan.max_steps
        settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        for group in (optimizer.adamw.defaults, *optimizer.adamw.param_groups):
            group.update(settings)
        warmup_steps = args.get_warmup_steps(max_steps)
        scheduler = get_scheduler(
            args.lr_scheduler_type, optimizer.adamw, warmup_steps, max_steps, dict(args.lr_scheduler_kwargs or {})
        )
        scheduler.last_epoch = int(optimizer.get_counters()["steps"]) - 1
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler step before an optimizer step
            scheduler.step()
        self._events.handler.optimizer, self._events.handler.lr_scheduler = optimizer.adamw, scheduler
        trainer.learner.lr_schedule = lambda _: optimizer.adamw.param_groups[0]["lr"] / (args.learning_rate or 1.0)

    def _begin_update(self) -> None:
        self._update_start_time, self._has_emitted_optimizer_step = time.perf_counter(), False
        self._events.emit_event("on_step_begin")

    def _emit_pre_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._has_emitted_optimizer_step:  # ZeRO steps AdamW once for each parameter group
            for _substep in range(self._args.gradient_accumulation_steps - 1):
                self._events.emit_event("on_substep_end")
            self._events.emit_event("on_pre_optimizer_step")

    def _emit_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._has_emitted_optimizer_step:
            self._has_emitted_optimizer_step = True
            self._events.emit_event("on_optimizer_step")

    def _record_metrics(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics[name].append(value)

    def _emit_and_log(self, event: str) -> None:
        """Emit `event`, write a log entry if one is due, and note any request to evaluate or save."""
        events = self._events
        events.emit_event(event)
        if events.control.should_log and self._metrics:
            means = self.pop_metric_means()
            self._log({"loss": means.pop("loss")} | self._latest_metrics | means)
        self._is_evaluation_due |= events.control.should_evaluate
        self._is_save_due |= events.control.should_save

    def _evaluate_and_save(self, trainer: Trainer) -> None:
        events, args = self._events, self._args
        is_save_due, is_evaluation_due = self._is_save_due, self._is_evaluation_due
        self._is_save_due = self._is_evaluation_due = False
        if is_evaluation_due:
            is_best = self._update_best_metric(self._evaluate())
            is_save_due = is_best if args.save_strategy == "best" else is_save_due or events.control.should_save
        if is_save_due:
            self._save_checkpoint(trainer)

    def _save_checkpoint(self, trainer: Trainer) -> Path:
        args, state = self._args, self._events.state
        directory = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(directory)
        write_checkpoint(trainer, directory, state, args.save_only_model)
        trainer.distributed.run_on_main_rank(
            lambda: rotate_checkpoints(args.output_dir, args.save_total_limit, state.best_model_checkpoint, True)
        )
        self._events.emit_event("on_save")
        return directory

    def _update_best_metric(self, metrics: Mapping[str, float]) -> bool:
        """Return whether `metrics` are the best so far, and record them in the state if so."""
        name, state = get_best_metric_name(self._args), self._events.state
        if not name or math.isnan(value := metrics[name]):
            return False
        if state.best_metric is not None:
            is_better = value > state.best_metric if self._args.greater_is_better else value < state.best_metric
            if not is_better:
                return False
        state.best_metric, state.best_global_step = value, state.global_step
        return True
