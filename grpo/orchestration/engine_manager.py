"""The engine manager: runs the weight sync, checks weight versions, and distributes requests over the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any
from uuid import uuid4

from grpo.config.schema import RolloutConfig
from grpo.distributed import DistributedContext
from grpo.errors import TrainingError
from grpo.run.signals import StopRequest
from grpo.types import Episode
from rollouts import Completion, Engine, Request, SamplingParams
from rollouts.model.weights import ModelWeights

ROUND_STEP_COUNT = 16  # decoding steps between two collectives, while colocated engines keep pace with each other


class TaskStatus(Enum):
    PENDING = auto()
    DONE = auto()
    ABORTED = auto()


@dataclass(eq=False)
class RolloutTask[Result]:
    """A request and the processing of its episodes. Every rank holds a copy, with the same status and result."""

    request: Request
    sampling: SamplingParams
    # Called on the rank that generated the episodes. It returns a function that waits for the result.
    start_processing: Callable[[list[Episode]], Callable[[], Result]]
    status: TaskStatus = TaskStatus.PENDING
    result: Result | None = None


@dataclass
class _LocalRequest:
    """The state of a pending task on a rank that has submitted it to its engine."""

    request_id: int
    version: int  # of the weights at submission
    completions: list[Completion] | None = None


class EngineManager:
    """The only caller of the engine in training and evaluation. All ranks must call its methods in the same order.

    Tasks stay pending across weight syncs and across waits for other tasks. An exception aborts all of them.
    """

    def __init__(self, engine: Engine, rollout: RolloutConfig, ranks: DistributedContext, stop: StopRequest) -> None:
        self.engine, self._distributed, self._stop = engine, ranks, stop
        # All ranks share the servers, and tensor-parallel ranks share a colocated engine. The first is its leader.
        ranks_per_engine = ranks.world_size if rollout.servers else rollout.tensor_parallel
        self._engine_index, self._engine_count = ranks.rank // ranks_per_engine, ranks.world_size // ranks_per_engine
        self._is_leader = ranks.rank % ranks_per_engine == 0
        self._submits_requests = self._is_leader or not rollout.servers
        self._is_tensor_parallel = not rollout.servers and rollout.tensor_parallel > 1
        self._run_id = ranks.all_gather(uuid4().hex[:8])[0]  # distinguishes this run's weights from another run's
        self._pending: dict[RolloutTask[Any], None] = {}  # of all ranks; ordered, so that ranks abort in the same order
        self._local: dict[RolloutTask[Any], _LocalRequest] = {}
        self._generating: dict[int, RolloutTask[Any]] = {}  # by request id
        self._waiters: dict[RolloutTask[Any], Callable[[], Any]] = {}  # from `start_processing`
        self._submission_count = 0  # since no task was pending
        self._weights: ModelWeights | None = None
        self._is_synced = False
        self.version = -1  # the training step of the latest weight sync

    def update_weights(self, weights: ModelWeights, version: int, force: bool = False) -> None:
        """Run the weight sync, unless the engine already holds `version`. Use `force` after editing the weights."""
        if self._is_synced and version == self.version and not force:
            return
        self._weights, self.version, self._is_synced = weights, version, False
        with self._abort_on_error():
            label = self._format_version(version)
            self._distributed.run_on_all_ranks(lambda: self.engine.update_weights(weights, label))
            self.check_version()
        self._is_synced = True

    def release_memory(self) -> None:
        """Let the engine free its memory. The next `update_weights` or generation repeats the weight sync."""
        self._is_synced = False
        self.engine.release_memory()

    def check_version(self) -> None:
        """Raise `TrainingError` unless every engine reports the weights of the latest weight sync."""

        def check_engine() -> None:
            if other_versions := self.engine.get_weight_versions() - {self._format_version(self.version)}:
                raise self._build_version_error(other_versions.pop())

        self._distributed.run_on_all_ranks(check_engine)

    def submit_tasks(self, tasks: Sequence[RolloutTask[Any]]) -> None:
        """Assign `tasks` to the engines in turn. Servers start at once, and a colocated engine at the next wait."""
        if not self._pending:
            self._submission_count = 0
        own_tasks = tasks[(self._engine_index - self._submission_count) % self._engine_count :: self._engine_count]
        self._submission_count += len(tasks)
        self._pending |= dict.fromkeys(tasks)

        def submit_own_tasks() -> None:
            for task in own_tasks if self._submits_requests else ():
                request_id = self.engine.submit_request(task.request, task.sampling)
                self._local[task], self._generating[request_id] = _LocalRequest(request_id, self.version), task
            self._stop.raise_if_requested()

        with self._abort_on_error():
            self._restore_weights()
            self._distributed.run_on_all_ranks(submit_own_tasks)

    def wait_for_tasks(
        self, tasks: Sequence[RolloutTask[Any]], background: Sequence[RolloutTask[Any]] = (), first_only: bool = False
    ) -> None:
        """Generate until all of the pending `tasks` are done or, with `first_only`, at least one is.

        Processing starts as each request finishes, also for the tasks of `background`, whose results are not awaited.
        """
        run_on_all_ranks, combine = self._distributed.run_on_all_ranks, any if first_only else all
        # If an engine could have work left while it waits for another, they all generate in rounds.
        uses_rounds = self._engine_count > 1 and (first_only or len(tasks) < len(self._pending))
        own_requests = [self._local[task] for task in tasks if task in self._local]
        run_round = partial(self._run_round, own_requests, {*tasks, *background}, combine, uses_rounds)

        def collect_results() -> dict[int, Any]:
            indices = {task: index for index, task in enumerate(tasks)}
            results = {indices[task]: wait() for task, wait in self._waiters.items() if task in indices}
            self._stop.raise_if_requested()  # the signal may have killed a reward's subprocess, and changed its score
            return results

        with self._abort_on_error():
            self._restore_weights()
            while not combine(run_on_all_ranks(run_round)):
                pass
            for results in run_on_all_ranks(collect_results):
                for index, result in results.items():
                    tasks[index].result = result
                    self._remove_task(tasks[index], TaskStatus.DONE)

    def abort_tasks(self, tasks: Iterable[RolloutTask[Any]]) -> None:
        """Stop generating those of `tasks` that are pending, and discard their episodes."""
        for task in [task for task in tasks if task in self._pending]:
            self._remove_task(task, TaskStatus.ABORTED)

    def _run_round(
        self,
        requests: Iterable[_LocalRequest],
        processed_tasks: set[RolloutTask[Any]],
        combine: Callable[[Iterable[bool]], bool],
        is_limited: bool,
    ) -> bool:
        """Poll the engine, and return whether any or all (`combine`) of `requests` have finished.

        Polling ends when they have or, if `is_limited`, after ROUND_STEP_COUNT decoding steps.
        """

        def has_finished() -> bool:
            return combine(request.completions is not None for request in requests)

        finished = [task for task, request in self._local.items() if request.completions is not None]
        poll_count = 0
        while self._generating and (poll_count < ROUND_STEP_COUNT if is_limited else not has_finished()):
            # Tensor-parallel ranks must step in lockstep, so no stop or reward may interrupt one within a round.
            if not self._is_tensor_parallel:
                self._start_processing(finished, processed_tasks)
                finished = []
            for request_id, completions in self.engine.poll_results(block=not is_limited):
                finished.append(self._generating.pop(request_id))
                self._local[finished[-1]].completions = completions
            poll_count += 1
        self._start_processing(finished, processed_tasks)
        return has_finished()

    def _start_processing(self, finished: list[RolloutTask[Any]], processed_tasks: set[RolloutTask[Any]]) -> None:
        self._stop.raise_if_requested()
        for task in finished:
            request = self._local[task]
            if self._is_leader and task in processed_tasks and task not in self._waiters:
                self._waiters[task] = task.start_processing(self._build_episodes(request))
                request.completions = []  # the episodes are more compact

    def _build_episodes(self, request: _LocalRequest) -> list[Episode]:
        """Convert the completions. Each token must come from weights that the engine has held since the submission."""
        steps: dict[str | None, int] = {self._format_version(s): s for s in range(request.version, self.version + 1)}
        episodes = []
        for completion in request.completions or ():
            labels = (
                completion.weight_versions if len(completion.weight_versions) == len(completion.token_ids) else [None]
            )
            if unknown := set(labels) - steps.keys():
                raise self._build_version_error(unknown.pop())
            episodes.append(Episode.from_completion(completion, [steps[label] for label in labels]))
        return episodes

    def _remove_task(self, task: RolloutTask[Any], status: TaskStatus) -> None:
        del self._pending[task]
        self._waiters.pop(task, None)
        task.status = status
        if (request := self._local.pop(task, None)) and self._generating.pop(request.request_id, None):
            self.engine.abort_request(request.request_id)

    def _restore_weights(self) -> None:
        """Repeat the latest weight sync if the engine has released its memory since."""
        if self._weights is not None:
            self.update_weights(self._weights, self.version)

    @contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort_tasks(self._pending)
            raise

    def _format_version(self, step: int) -> str:
        return f"step {step} of run {self._run_id}"

    def _build_version_error(self, reported: str | None) -> TrainingError:
        return TrainingError(
            f"The engine is stale: it should hold the weights of {self._format_version(self.version)}, but reports "
            f"{reported or 'no version'}. A weight sync was lost, the server was restarted, or another run is using "
            "it. Nothing was trained on its samples."
        )
