"""The real scheduler on simulated engines, with a thread for each rank. As a script, it prints the cost of sampling."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np

from grpo.config.schema import RewardConfig, RolloutConfig, TrainConfig
from grpo.data.problems import Problem
from grpo.data.tokenization import Prompt
from grpo.distributed import DistributedContext
from grpo.orchestration.admission import AdmissionPolicy
from grpo.orchestration.engine_manager import EngineManager
from grpo.orchestration.episode_runner import EpisodeRunner
from grpo.orchestration.reward_monitor import RewardMonitor
from grpo.orchestration.scheduler import RolloutScheduler
from grpo.orchestration.scoring import build_scorer
from grpo.run.signals import StopRequest
from grpo.types import TrainerProgress
from rollouts import Completion, Engine
from rollouts.types import RequestResult
from tests.helpers.models import make_tokenizer

FIXED_STEP_COST = 20  # in units of the cost of one row
CORRECT_TOKEN, INCORRECT_TOKEN = 5, 6


def score_first_token(completion, completion_ids):
    return float(completion_ids[0] == CORRECT_TOKEN)


async def score_remotely(completion, completion_ids):
    return score_first_token(completion, completion_ids)


@dataclass(frozen=True)
class Workload:
    """A sample's length and reward depend only on its seed, and problem i has the prompt [i]."""

    rollout: RolloutConfig
    prompts: int = 4
    max_batches: int = 1
    mean_length: int | None = 128  # of a geometric distribution; None makes every length rollout.max_tokens
    pass_rate: float = 0.5
    max_rows: int = 64
    reward: object = score_first_token

    def draw_samples(self, seed, sample_count):
        rng, limit = np.random.default_rng(seed), self.rollout.max_tokens
        tokens = np.where(rng.random(sample_count) < self.pass_rate, CORRECT_TOKEN, INCORRECT_TOKEN).tolist()
        lengths = rng.geometric(1 / self.mean_length, sample_count) if self.mean_length else [limit] * sample_count
        return [[token] * min(length, limit) for token, length in zip(tokens, lengths, strict=True)]


class SimulatedEngine(Engine):
    """Starts requests in order while their rows fit, and records its calls and each decoding step's row count."""

    def __init__(self, workload):
        self._workload, self._request_ids, self._version = workload, count(), None
        self._waiting, self._running = {}, {}
        self.calls, self.row_counts, self.submitted_problems = [], [], []

    @property
    def pending_count(self):
        return len(self._waiting) + len(self._running)

    def submit_request(self, request, sampling):
        self.calls.append(("submit", request.seed))
        self.submitted_problems += request.prompt_ids
        request_id, samples = next(self._request_ids), self._workload.draw_samples(request.seed, sampling.group_size)
        self._waiting[request_id] = [Completion(ids, [-1.0] * len(ids), True) for ids in samples]
        return request_id

    def poll_results(self, block=True):
        self.calls.append(("poll", block))
        while self.pending_count:
            rows = [row for group in self._running.values() for row in self._list_unfinished(group)]
            for request_id, group in list(self._waiting.items()):
                if len(rows) + len(group) > self._workload.max_rows:
                    break
                rows += self._running.setdefault(request_id, self._waiting.pop(request_id))
            for row in rows:
                row.weight_versions.append(self._version)
            self.row_counts.append(len(rows))
            done_ids = [request_id for request_id, group in self._running.items() if not self._list_unfinished(group)]
            if done_ids or not block:
                return [RequestResult(request_id, self._running.pop(request_id)) for request_id in done_ids]
        return []

    def _list_unfinished(self, group):
        return [row for row in group if len(row.weight_versions) < len(row.token_ids)]

    def abort_request(self, request_id):
        self.calls.append(("abort", request_id))
        self._waiting.pop(request_id, None)
        self._running.pop(request_id, None)

    def update_weights(self, weights, version):
        self._version = version

    def get_weight_versions(self):
        return {self._version}

    def release_memory(self):
        pass

    def close(self):
        pass


@dataclass
class ThreadContext(DistributedContext):
    """Collectives between threads. A mismatched number of calls breaks the barrier."""

    barrier: threading.Barrier = None
    messages: list = field(default_factory=list)

    def all_gather(self, value):
        self.messages[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        values = list(map(pickle.loads, self.messages))
        self.barrier.wait()
        return values


def run_ranks(world_size, function):
    """Return `function(distributed)` of each rank."""
    context = partial(ThreadContext, barrier=threading.Barrier(world_size, timeout=60), messages=[None] * world_size)
    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(function, [context(rank, world_size) for rank in range(world_size)]))


class NumberedPrompts:
    def __len__(self):
        return 10**6

    def __getitem__(self, indices):
        return [Prompt(Problem(str(index), {"problem": "?"}), "?", "?", [index]) for index in indices]


def build_scheduler(workload, distributed=None):
    size = workload.prompts
    sampler = SimpleNamespace(
        get_batch_indices=lambda batch: list(range((batch - 1) * size, batch * size)),
        update_sampling_weight=lambda *_: None,
        sampling_weights=np.zeros(0),
    )
    engine = SimulatedEngine(workload)
    manager = EngineManager(engine, workload.rollout, distributed or DistributedContext(), StopRequest())
    return RolloutScheduler(
        workload.rollout,
        TrainConfig(prompts=size),
        NumberedPrompts(),
        sampler,
        EpisodeRunner(manager, make_tokenizer()),
        build_scorer([RewardConfig.model_validate(workload.reward)], abort_timeout=None),
        RewardMonitor(0.1),
        AdmissionPolicy(size, size * workload.max_batches),
        logged_group_count=0,
    )


def run_steps(scheduler, progress, step_limit=None):
    """Run steps until the end of the run or `step_limit`, and return their batches and the progress."""
    batches = []
    scheduler.finish_update(None, progress)
    while not progress.is_finished and progress.steps != step_limit:
        batches.append(scheduler.get_next_batch(progress))
        progress = progress.advance_step(batches[-1])
        scheduler.prepare_update(None, progress)
        scheduler.finish_update(None, progress)
    return batches, progress


def get_engine(scheduler):
    return scheduler.runner.engine_manager.engine


def measure_workload(workload, step_count):
    """Return the engine's cost per step, its mean row count, and the mean staleness."""
    scheduler = build_scheduler(workload)
    batches, _ = run_steps(scheduler, TrainerProgress(step_count, counts_steps=True))
    row_counts = np.array(get_engine(scheduler).row_counts)
    staleness = np.mean([batch.metrics["staleness_mean"] for batch in batches])
    return (FIXED_STEP_COST + row_counts).sum() / step_count, row_counts.mean(), staleness


if __name__ == "__main__":
    print("| lengths | S | cost of a step's samples | mean rows | `staleness_mean` |\n|---|---|---|---|---|")
    workloads = [("geometric", Workload(RolloutConfig(max_staleness=each))) for each in (0, 1, 2, 4, 8)]
    for label, workload in [*workloads, ("all 126", Workload(RolloutConfig(max_tokens=126), mean_length=None))]:
        cost, row_count, staleness = measure_workload(workload, 100)
        print(f"| {label} | {workload.rollout.max_staleness} | {cost:,.0f} | {row_count:.0f} | {staleness:.1f} |")
