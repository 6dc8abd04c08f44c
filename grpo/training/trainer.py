"""The Trainer and its loop: problems -> groups of episodes -> rewards -> advantages -> update -> weight sync."""

import copy
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import Enum, auto
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase

from grpo.config import Recipe
from grpo.distributed import DistributedContext
from grpo.errors import DivergenceError, GradingError, InputError, StopRequested, TrainingError
from grpo.learner.learner import Learner
from grpo.learner.state import LearnerState
from grpo.orchestration.batch_source import BatchSource
from grpo.report import write_report_on_exit
from grpo.run import manifest
from grpo.run.input_digests import CodeDigests
from grpo.run.migrations import restore_function_digests
from grpo.run.streams import guard_streams
from grpo.training.arguments import LoadedModel, build_recipe, resolve_loaded_model
from grpo.training.callbacks import Callback, convert_callback
from grpo.training.components import TrainerComponents
from grpo.training.generation import encode_generation_inputs, generate_texts
from grpo.training.preflight import Job, check_not_loading_reward
from grpo.training.resuming import prepare_resumable_job, read_code_inputs
from grpo.types import TrainerProgress
from rewards import ChatError
from rewards.timeouts import RewardTimeoutError
from rollouts import EngineError, NonFiniteLogitsError

OUT_OF_MEMORY_HINTS = {
    "rollout": "Lower rollout.max_rows, or for vLLM rollout.vllm.gpu_memory_utilization, or rollout.max_tokens.",
    "update": "Lower train.token_budget, or set train.checkpoint_activations=true or a higher train.zero_stage. "
    "With colocated vLLM, set rollout.vllm.enable_sleep_mode=true.",
    "sync": "Lower rollout.vllm.gpu_memory_utilization, or set train.offload=optimizer.",
}
# Every rank raises these together, and the weights are valid, so the steps so far are saved first.
_RECOVERABLE_ERRORS = (StopRequested, ChatError, GradingError, EngineError, RewardTimeoutError)
_open_trainers: "weakref.WeakValueDictionary[Path, Trainer]" = weakref.WeakValueDictionary()


class _Phase(Enum):
    IDLE = auto()
    CALL = auto()  # in a public method, whose callbacks may call others
    STEP = auto()  # in a step's rollout or weight sync
    UPDATE = auto()  # the weights belong to no step
    INTERRUPTED = auto()  # an exception has left the weights so


class Trainer:
    """Trains a model by a recipe, one step at a time or to the end. See docs/python-api.md.

    Args:
        recipe: A recipe's name, path or content. Without one, the run lasts one epoch and other keys have defaults.
        model: A Hub id, a directory, a loaded transformers or peft model, or the `model` section as a mapping.
        tokenizer: A tokenizer or processor to use in place of the model's own.
        train_dataset: A `datasets.Dataset`, a list of rows, or the name or path of a source.
        eval_dataset: Likewise, or a mapping of labels to datasets.
        rewards: Reward functions, or items as in a recipe's `rewards`.
        peft_config: A peft `LoraConfig`. Pass `lora=None` instead to train all weights.
        callbacks: Instances of `grpo.Callback`, or functions of `(trainer, metrics)` to call after each step.
        **overrides: Recipe sections, `train={"steps": 10}`, or dotted keys, `**{"train.steps": 10}`.

    With several processes, every rank must make the same calls in the same order.
    """

    def __init__(
        self,
        recipe: str | Path | Mapping[str, Any] | None = None,
        *,
        model: Any = None,
        tokenizer: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        rewards: Any = None,
        peft_config: Any = None,
        callbacks: Iterable[Any] = (),
        **overrides: Any,
    ) -> None:
        check_not_loading_reward()
        converted_callbacks = list(map(convert_callback, callbacks))
        with ExitStack() as resources:
            loaded = resolve_loaded_model(model, tokenizer, overrides, resources)
            datasets = {"train": train_dataset, "eval": eval_dataset}
            resolved = build_recipe(recipe, loaded or model, datasets, rewards, peft_config, overrides)
            if resolved.output_dir and (other := _open_trainers.get(Path(resolved.output_dir).expanduser().resolve())):
                other.close()  # a notebook cell that runs again creates this trainer before it drops the other
            job = prepare_resumable_job(restore_function_digests(resolved))
            self._start(job, read_code_inputs(job), resources, loaded)
        self.callbacks += converted_callbacks

    @classmethod
    def from_job(cls, job: Job, code: CodeDigests) -> Self:
        """Create a trainer for a recipe whose preflight checks have been run already."""
        trainer = cls.__new__(cls)
        with ExitStack() as resources:
            trainer._start(job, code, resources)
        return trainer

    def _start(self, job: Job, code: CodeDigests, resources: ExitStack, loaded: LoadedModel | None = None) -> None:
        with guard_streams():
            self._components = TrainerComponents(job, code, resources, loaded)
        self._logger = self._components.logger
        self.callbacks: list[Callback] = []
        self.evaluates_at_start = True
        self.reward_state: Any = None  # if set, rewards receive it as `trainer_state`
        self._is_evaluation_due = self._components.resumed_state.get("owes_evaluation", False)
        self._has_unpublished_steps = self.progress.steps > 0 and self.summary["status"] != "finished"
        self._has_begun = self._has_diverged = self._has_edited_weights = self._is_stop_requested = False
        self._phase = _Phase.IDLE
        self._forced_interrupt: BaseException | None = None  # a second Ctrl-C, after which nothing is saved
        self._generation_count = 0
        self._resources = resources.pop_all()
        self._finalizer = weakref.finalize(self, self._resources.close)
        _open_trainers[self.output_dir.resolve()] = self

    @property
    def model(self) -> Any:
        """The transformers or peft model that is being trained."""
        return self.learner.policy.trained

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._components.source.tokenizer

    @property
    def recipe(self) -> Recipe:
        return self._components.recipe

    @property
    def progress(self) -> TrainerProgress:
        return self._logger.progress

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return self._logger.summary

    @property
    def output_dir(self) -> Path:
        return self._components.directory.path

    @property
    def train_size(self) -> int:
        """The number of prompts or examples in an epoch."""
        return len(self._components.train_data)

    @property
    def learner(self) -> Learner:
        return self._components.learner

    @property
    def batch_source(self) -> BatchSource:
        return self._components.batch_source

    @property
    def distributed(self) -> DistributedContext:
        return self._components.distributed

    def train(self) -> dict[str, Any]:
        """Run steps until the end of the run or `request_stop`, write `model/`, and return the summary."""
        with write_report_on_exit(self.output_dir, self.distributed.is_main_rank), self._guard_call():
            self._begin_training()
            while not (self.progress.is_finished or any(self.distributed.all_gather(self._is_stop_requested))):
                self.step()
            self._is_stop_requested = False
            self._evaluate_once()
            self._publish_model()
            self._logger.record_end()
        return copy.deepcopy(self.summary)

    def step(self) -> dict[str, float]:
        """Train on one batch and return its metrics. Any evaluation and checkpoint that is due follows the update."""
        if self.progress.is_finished and self.recipe.train.schedule != "constant":
            raise InputError(
                f"The run has reached its length, where train.schedule={self.recipe.train.schedule} lowers the "
                "learning rate to 0. For more steps, raise train.steps or use train.schedule=constant."
            )
        is_outermost_call = self._phase is _Phase.IDLE
        with self._guard_call():
            self._begin_training()
            self._call_callbacks("on_step_begin")
            previous = self.progress
            metrics = self._run_step()
            self._call_callbacks("on_step_end", metrics)
            if self._is_evaluation_due:
                self._evaluate_once()
            if self.progress.has_crossed_interval(self.recipe.train.save_every, previous) or self._logger.is_among_best:
                self._save_checkpoint()
            if is_outermost_call:  # the caller's own code may run for long before the next step would notice a signal
                self.distributed.run_on_all_ranks(self._components.stop_request.raise_if_requested)
        return metrics

    def evaluate(self) -> dict[str, Any]:
        """Return the held-out metrics of the current weights, which also count for the best checkpoint."""
        if self._components.evaluator is None:
            raise InputError("There is no evaluation data. Give eval_dataset, data.eval or data.holdout.")
        with self._guard_call():
            if self._has_edited_weights:  # they belong to no step, so the result is not logged
                return self._components.evaluator.evaluate(self.progress, self._logger.display, self.reward_state)[0]
            self._evaluate_once()
            if self._logger.is_among_best:
                self._save_checkpoint()
        return copy.deepcopy(self._logger.find_evaluation(self.progress.steps) or {})

    def generate(self, prompts: Any, *, seed: int | None = None, **sampling: Any) -> list[str]:
        """Return one completion for each prompt, sampled from the current weights by the rollout engine.

        A prompt is a text, a list of messages or a row, and is formatted as a training row is. `sampling` overrides
        `max_tokens`, `temperature`, `top_k`, `top_p` and `repetition_penalty` of the `eval` section. Each call draws
        new samples, unless `seed` is given.
        """
        if seed is not None and not (isinstance(seed, int) and seed >= 0):
            raise InputError(f"generate got seed={seed!r}, but it must be a non-negative integer.")
        encoded, params = encode_generation_inputs(self._components, prompts, sampling)
        self._generation_count += 1
        seeds = (self.recipe.train.seed, 0, self._generation_count) if seed is None else (seed,)
        with self._guard_call(), _time_phase("rollout", {}):
            return generate_texts(self._components, self.progress.steps, encoded, params, seeds)

    def sync_weights(self) -> None:
        """Send the weights to the engine again. Call this after changing the parameters of `model` between steps."""
        with self._guard_call():
            self._has_edited_weights = True
            self.batch_source.discard_samples()  # no version tells their tokens from those of the edited weights
            if runner := self._components.runner:
                runner.engine_manager.update_weights(self.learner.weights, self.progress.steps, force=True)

    def save_checkpoint(self) -> Path:
        """Write a checkpoint of the current step, from which the run can resume, and return its directory."""
        if not self.progress.steps:
            raise InputError("There is no checkpoint before the first step. save_model writes the current weights.")
        if self._has_edited_weights:
            raise InputError("The weights were edited after the last step, so use save_model, or run a step first.")
        with self._guard_call():
            self._save_checkpoint()
        return self._components.checkpoints.last_path

    def save_model(self, directory: str | Path) -> None:
        """Write the current adapter or weights, with the tokenizer, for peft or transformers to load."""
        destination = Path(directory).expanduser()
        with self._guard_call(), ExitStack() as stack:
            draft = self.distributed.run_on_main_rank(
                lambda: Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=self.output_dir)))
            )
            LearnerState(self.learner).save_model(draft)
            self.distributed.run_on_main_rank(lambda: manifest.update_directory(draft, destination))

    def request_stop(self) -> None:
        """Make `train` end after the current step, as if the run had reached its length. Any one rank may call it."""
        self._is_stop_requested = True

    def close(self) -> None:
        """Save any steps since the last `train`, write `model/`, and release the engine and the run directory."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        if not self._finalizer.alive:
            return
        if self._phase not in (_Phase.IDLE, _Phase.INTERRUPTED):
            raise InputError("A callback cannot close the trainer. Call request_stop instead.")
        with ExitStack() as stack:
            stack.push(self._resources)  # `initialize_distributed` explains the error of a lost rank
            stack.callback(self._finalizer.detach)
            can_save = self._has_unpublished_steps and self._phase is _Phase.IDLE and not self._has_diverged
            if error is None and can_save:
                with write_report_on_exit(self.output_dir, self.distributed.is_main_rank), self._guard_call():
                    self._publish_model()
                    if self.progress.is_finished:
                        self._logger.record_end()
                    else:
                        self._logger.record_interruption()
            elif can_save and self._should_save_after(error):
                with suppress(TrainingError):  # a full disk must not hide the first error
                    self._save_checkpoint()
            if error:
                raise error

    def _should_save_after(self, error: BaseException | None) -> bool:
        if self.distributed.world_size > 1:  # the error may be this rank's alone, and saving would wait for the others
            return False
        # A TrainingError comes after a save, or says why there could be none.
        return error is not self._forced_interrupt and not isinstance(error, TrainingError)

    def _run_step(self) -> dict[str, float]:
        source, learner, previous = self._components.batch_source, self.learner, self.progress
        times: dict[str, float] = {}
        source_state = source.state_dict()
        self._phase = _Phase.STEP
        with _time_phase("rollout", times):
            batch = source.get_next_batch(previous, self.reward_state)
        progress = previous.advance_step(batch)
        try:
            self._call_callbacks("on_batch", batch)
            with _time_phase("sync", times):
                source.prepare_update(learner.weights, progress)
        except BaseException:
            source.load_state_dict(source_state)  # it has counted a batch that will be sampled again
            raise

        self._phase = _Phase.UPDATE
        # vLLM's arithmetic is not the learner's.
        needs_importance_correction = self._components.engine_kind != "local" or batch.staleness > 0
        with _time_phase("update", times):
            metrics = learner.assign_advantages(batch.groups)
            metrics |= learner.update(
                batch.groups,
                previous.position,
                needs_importance_correction,
                batch.staleness,
                on_update=lambda update_metrics: self._call_callbacks("on_update", update_metrics),
            )
        self._is_evaluation_due = progress.has_crossed_interval(self.recipe.eval.every, previous)

        def record_step(phase: _Phase) -> dict[str, float]:
            self._phase, self._has_edited_weights, self._has_unpublished_steps = phase, False, True
            timing = {"step_time": sum(times.values())} | times
            return self._logger.log_step(progress, batch.metrics | metrics | timing, batch.records)

        with _time_phase("sync", times):
            try:
                source.finish_update(learner.weights, progress)
            except (TrainingError, EngineError):
                record_step(_Phase.STEP)  # its weights are valid, and are saved
                raise
        return record_step(_Phase.CALL)

    def _begin_training(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._is_evaluation_due |= self.evaluates_at_start and not self.progress.steps
            self._call_callbacks("on_train_begin")
        if self._is_evaluation_due:
            self._evaluate_once()

    def _evaluate_once(self) -> None:
        """Evaluate the current step, unless that has been done."""
        evaluator, progress = self._components.evaluator, self.progress
        if evaluator is None or self._logger.find_evaluation(progress.steps):
            self._is_evaluation_due = False
            return
        self._is_evaluation_due = True  # so that a resume repeats an evaluation that is interrupted
        with _time_phase("rollout", {}):
            metrics, samples = evaluator.evaluate(progress, self._logger.display, self.reward_state)
        result = self._logger.log_evaluation(metrics, samples)
        self._is_evaluation_due = False
        if progress.steps and progress.steps == self._components.checkpoints.last_step:
            self._components.checkpoints.update_last_state({"summary": self.summary, "owes_evaluation": False})
        self._call_callbacks("on_evaluate", copy.deepcopy(result))

    def _save_checkpoint(self) -> None:
        checkpoints, step = self._components.checkpoints, self.progress.steps
        if step == checkpoints.last_step:
            return
        state = {
            "summary": self.summary,
            "feed": self._components.batch_source.state_dict(),
            "owes_evaluation": self._is_evaluation_due,
        }
        checkpoints.save(step, LearnerState(self.learner), state, self._logger.rank_evaluated_steps())
        self._call_callbacks("on_save", checkpoints.last_path)

    def _publish_model(self) -> None:
        if not self.progress.steps:
            return
        self._save_checkpoint()
        checkpoints, ranking = self._components.checkpoints, self._logger.rank_evaluated_steps()
        checkpoint = self.distributed.run_on_main_rank(lambda: checkpoints.select_final_checkpoint(ranking))
        self.summary["model_from"] = checkpoint.name
        self.distributed.run_on_main_rank(lambda: self._components.directory.publish_model(checkpoint / "model"))
        self._has_unpublished_steps = False
        self._call_callbacks("on_train_end")

    def _call_callbacks(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(convert_callback(callback), event)(self, *arguments)

    @contextmanager
    def _guard_call(self) -> Iterator[None]:
        """Check the state and, for the outermost public call, own the signals, the streams and the progress bar."""
        if not self._finalizer.alive:
            raise InputError(f"This trainer is closed. A new one with output_dir={self.output_dir} resumes the run.")
        if self._phase in (_Phase.STEP, _Phase.UPDATE):
            raise InputError("A step is in progress, so call this from on_step_end, not on_batch or on_update.")
        if self._phase is _Phase.INTERRUPTED:
            raise TrainingError(
                f"The update of step {self.progress.steps + 1} was interrupted, so the weights belong to no step. "
                f"A new Trainer with output_dir={self.output_dir} resumes from the last checkpoint."
            )
        outer_phase, self._phase = self._phase, _Phase.CALL
        try:
            with self._own_process() if outer_phase is _Phase.IDLE else nullcontext(), self._save_on_failure():
                yield
        finally:
            if self._phase is not _Phase.INTERRUPTED:
                self._phase = outer_phase

    @contextmanager
    def _own_process(self) -> Iterator[None]:
        self.learner.policy.eval()  # in case the caller has switched on the dropout of `model`
        with guard_streams(), self._logger.track_call(), self._components.stop_request.handle_signals():
            try:
                yield
            except _RECOVERABLE_ERRORS:
                self._components.stop_request.clear()
                raise
            except KeyboardInterrupt as interrupt:
                self._forced_interrupt = interrupt
                raise
            except NonFiniteLogitsError as error:
                self._has_diverged = True
                raise DivergenceError(str(error)) if self.progress.steps else error from None

    @contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """Save the steps so far after an error that every rank raises, if the weights belong to a step."""
        try:
            yield
        except BaseException as error:
            if self._phase in (_Phase.UPDATE, _Phase.INTERRUPTED):
                self._phase = _Phase.INTERRUPTED
                raise
            # Within a step, a TrainingError comes from a reward or an engine. Only one rank may run out of memory.
            has_step_failed = self._phase is _Phase.STEP and not isinstance(error.__cause__, torch.OutOfMemoryError)
            self._phase = _Phase.CALL
            if isinstance(error, _RECOVERABLE_ERRORS) or (has_step_failed and isinstance(error, TrainingError)):
                self._save_checkpoint()
            raise


@contextmanager
def _time_phase(name: str, times: dict[str, float]) -> Iterator[None]:
    """Add the elapsed seconds to `times`, and give an out-of-memory error the hint for this phase."""
    start_time = perf_counter()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(f"Out of memory in the {name}. {OUT_OF_MEMORY_HINTS[name]} ({str(error)[:200]})") from error
    times[f"time/{name}"] = times.get(f"time/{name}", 0.0) + perf_counter() - start_time
