"""The rollout scheduler: keeps a queue of problems in the engine, and gives each step the groups at its head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo.config.schema import RolloutConfig, TrainConfig
from grpo.data.sampler import PromptSampler
from grpo.data.tokenization import Prompt, PromptDataset
from grpo.orchestration.admission import AdmissionPolicy
from grpo.orchestration.engine_manager import RolloutTask, TaskStatus
from grpo.orchestration.episode_runner import EpisodeRunner, build_episode_group
from grpo.orchestration.reward_monitor import RewardMonitor
from grpo.orchestration.scoring import (
    build_trainer_state,
    has_remote_reward,
    rank_timeouts_across_groups,
    start_scoring,
)
from grpo.run.metrics import build_sample_records, compute_rollout_metrics, compute_staleness_metrics
from grpo.types import EpisodeGroup, RolloutBatch, TrainerProgress
from rewards import Scorer
from rollouts import SamplingParams
from rollouts.model.weights import ModelWeights


@dataclass(eq=False)
class _Rollout:
    """The sampling of one problem's group."""

    prompt: Prompt
    seed: tuple[int, ...]
    version: int  # of the weights at its admission
    group: EpisodeGroup  # with the episodes that have been scored
    task: RolloutTask[EpisodeGroup] | None = None  # None once the group is complete
    has_variance: bool | None = None  # None until the first episodes have been scored


@dataclass
class RolloutScheduler:
    """Implements `BatchSource` for the algorithms that train on the policy's own samples.

    Problems are drawn a batch at a time. A problem's position in that stream fixes its seed.
    """

    rollout_config: RolloutConfig
    train_config: TrainConfig
    prompts: PromptDataset
    sampler: PromptSampler
    runner: EpisodeRunner
    scorer: Scorer
    reward_monitor: RewardMonitor
    admission: AdmissionPolicy
    logged_group_count: int
    _queue: list[int] = field(default_factory=list)  # the indices of the problems that are drawn but not consumed
    _rollouts: dict[int, _Rollout] = field(default_factory=dict)  # of the admitted problems, by position in the stream
    _trainer_state: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "failures": list(self.reward_monitor.failure_counts),
            "promise": self.sampler.sampling_weights.tolist(),
            "outstanding": list(self._queue),
            "variance_rate": self.admission.variance_rate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discard_samples()
        self.reward_monitor.failure_counts.clear()
        self.reward_monitor.failure_counts.extend(state["failures"])
        self.sampler.sampling_weights[:] = state["promise"]
        self._queue, self.admission.variance_rate = list(state.get("outstanding", ())), state.get("variance_rate", 1.0)

    def discard_samples(self) -> None:
        self._remove_rollouts(list(self._rollouts))

    def get_next_batch(self, progress: TrainerProgress, trainer_state: Any = None) -> RolloutBatch:
        """Sample and score the step's groups, while the engine also works on those of later steps."""
        group_count, step = self.train_config.prompts, progress.steps + 1
        self._trainer_state = trainer_state or build_trainer_state(progress, group_count / len(self.prompts))
        if any(each.task and each.task.status is TaskStatus.ABORTED for each in self._rollouts.values()):
            self.discard_samples()  # after an error in another call, such as an evaluation
        # `progress.batches` counts a batch that dynamic sampling has partly consumed.
        start = progress.batches * group_count - len(self._queue) % group_count
        try:
            positions = self._generate_step(start, progress)
            sampled = [self._rollouts[position].group for position in positions]
            rank_timeouts_across_groups(sampled)
            self.reward_monitor.check_step(step, progress.length, sampled)
        except BaseException:
            self.discard_samples()  # so that another attempt calls the rewards again
            raise
        self._consume_problems(sampled)
        oldest_version = min(self._rollouts[position].version for position in positions)
        expired_version = progress.steps - self.rollout_config.max_staleness
        # Only groups that dynamic sampling has over-submitted can be left at their deadline. They are sampled again.
        self._remove_rollouts([p for p, r in self._rollouts.items() if p in positions or r.version <= expired_version])

        groups = sampled
        if len(sampled) > group_count:
            groups = sorted(sampled, key=lambda group: group.has_zero_variance)[:group_count]
        metrics = compute_rollout_metrics(sampled) | compute_staleness_metrics(groups, progress.steps)
        return RolloutBatch(
            groups,
            metrics | {"epoch": positions.stop / len(self.prompts)},
            list(build_sample_records(step, sampled, self.logged_group_count)),
            token_count=sum(len(group.prompt_ids) + each.length for group in sampled for each in group.episodes),
            completion_count=sum(len(group.episodes) for group in sampled),
            batch_count=math.ceil(positions.stop / group_count) - progress.batches,
            staleness=progress.steps - oldest_version,  # a cached prompt can be older than any sampled token
        )

    def prepare_update(self, weights: ModelWeights, progress: TrainerProgress) -> None:
        self.runner.engine_manager.release_memory()

    def finish_update(self, weights: ModelWeights, progress: TrainerProgress) -> None:
        self.runner.engine_manager.update_weights(weights, progress.steps)

    def _generate_step(self, start: int, progress: TrainerProgress) -> range:
        """Admit problems and generate until the step that begins at position `start` is complete. Return its range."""
        manager, admission = self.runner.engine_manager, self.admission
        step_count, problem_count = self._compute_horizon(start, progress)
        has_refills = admission.max_group_count > admission.group_count or self.rollout_config.initial_group_size
        # Waiting for each group's scores would serialize the latencies of a remote reward.
        refills_eagerly = bool(has_refills) and not has_remote_reward(self.scorer)
        tasks: list[RolloutTask[EpisodeGroup]] = []
        while True:
            queued = (self._rollouts.get(position) for position in range(start, start + len(self._queue)))
            outcomes = [rollout.has_variance if rollout else None for rollout in queued]
            admitted_count = min(admission.count_admitted_groups(outcomes, step_count), problem_count)
            manager.submit_tasks(tasks + self._admit_problems(start, admitted_count, progress))
            positions = range(start, start + min(admission.find_step_end(outcomes), problem_count))
            due = [task for position in positions if (task := self._rollouts[position].task)]
            if not due:
                manager.check_version()
                return positions
            pending = [rollout.task for rollout in self._rollouts.values() if rollout.task]
            manager.wait_for_tasks(pending if refills_eagerly else due, pending, first_only=refills_eagerly)
            tasks = [task for rollout in self._rollouts.values() if (task := self._advance_rollout(rollout))]

    def _compute_horizon(self, start: int, progress: TrainerProgress) -> tuple[int, int]:
        """Return the most steps, and the most problems, to admit for: what the staleness and the run's length allow."""
        step_count = max(1, min(self.rollout_config.max_staleness + 1, progress.length - progress.position))
        if progress.counts_steps or progress.is_finished:
            return step_count, step_count * self.admission.max_group_count
        return step_count, progress.length * self.train_config.prompts - start

    def _admit_problems(self, start: int, count: int, progress: TrainerProgress) -> list[RolloutTask[EpisodeGroup]]:
        """Return the first task of each of the queue's first `count` problems that has not been admitted."""
        config, batch_size = self.rollout_config, self.train_config.prompts
        while len(self._queue) < count:
            self._queue += self.sampler.get_batch_indices((start + len(self._queue)) // batch_size + 1)
        positions = [position for position in range(start, start + count) if position not in self._rollouts]
        prompts = self.prompts[[self._queue[position - start] for position in positions]] if positions else []
        tasks = []
        for position, prompt in zip(positions, prompts, strict=True):
            seed = (self.train_config.seed, position // batch_size + 1, position % batch_size)
            group = build_episode_group(prompt, [], self.runner.tokenizer)
            tasks.append(self._build_task(prompt, seed, config.initial_group_size or config.group_size))
            self._rollouts[position] = _Rollout(prompt, seed, progress.steps, group, tasks[-1])
        return tasks

    def _advance_rollout(self, rollout: _Rollout) -> RolloutTask[EpisodeGroup] | None:
        """Store the result of a task that is done. If the group needs its remaining samples, return their task."""
        if rollout.task is None or rollout.task.result is None:
            return None
        group, group_size = rollout.group, self.rollout_config.group_size
        group.add_episodes(rollout.task.result)
        rollout.task, rollout.has_variance = None, not group.has_zero_variance
        if rollout.has_variance and (count := group_size - len(group.episodes)):
            # An engine appends the sample index to the seed, and no index equals group_size.
            rollout.task = self._build_task(rollout.prompt, (*rollout.seed, group_size), count)
        return rollout.task

    def _build_task(self, prompt: Prompt, seed: tuple[int, ...], sample_count: int) -> RolloutTask[EpisodeGroup]:
        config = self.rollout_config
        sampling = SamplingParams(sample_count, config.max_tokens, config.temperature, tuple(config.stop))
        return self.runner.build_task(prompt, prompt.build_request(*seed), sampling, self._start_scoring)

    def _start_scoring(self, prompt: Prompt, group: EpisodeGroup) -> Callable[[], EpisodeGroup]:
        scored = EpisodeGroup([], group.episodes)  # it is sent to all ranks, which have the prompt and its images
        tokenizer = self.runner.tokenizer
        return start_scoring(self.scorer, scored, prompt.problem, prompt.content, tokenizer, self._trainer_state)

    def _consume_problems(self, groups: Sequence[EpisodeGroup]) -> None:
        """Remove the problems of `groups` from the head of the queue, and record their outcomes."""
        for index, group in zip(self._queue, groups, strict=False):
            if (pass_rate := group.pass_rate) is not None:
                self.sampler.update_sampling_weight(index, pass_rate)
        self.admission.update_variance_rate([not group.has_zero_variance for group in groups])
        del self._queue[: len(groups)]

    def _remove_rollouts(self, positions: Sequence[int]) -> None:
        tasks = [task for position in positions if (task := self._rollouts.pop(position).task)]
        self.runner.engine_manager.abort_tasks(tasks)
