"""The scheduler's guarantees on simulated engines, for random settings and on each topology of ranks and engines."""

import json
import random
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import pytest

from grpo.algorithms.advantages import center_rewards, normalize_rewards
from grpo.config import load_recipe
from grpo.config.schema import RolloutConfig
from grpo.errors import InputError
from grpo.types import TrainerProgress
from rollouts import EngineError, Request, SamplingParams
from tests.helpers.simulation import (
    NumberedPrompts,
    Workload,
    build_scheduler,
    get_engine,
    measure_workload,
    run_ranks,
    run_steps,
    score_first_token,
    score_remotely,
)

TOPOLOGIES = {  # the world size, and the keys of `rollout`
    "one rank": (1, {}),
    "colocated": (3, {}),
    "tensor-parallel": (4, {"tensor_parallel": 2}),
    "servers": (2, {"servers": ["cpu"]}),
}


def make_workload(max_staleness, **settings):
    rollout = RolloutConfig(group_size=4, max_tokens=60, max_staleness=max_staleness)
    return Workload(rollout, **{"prompts": 3, "mean_length": 15, "max_rows": 16} | settings)


def make_random_workload(rng, **settings):
    rollout = RolloutConfig(
        group_size=4, initial_group_size=rng.choice([None, 2]), max_tokens=40, max_staleness=rng.choice([0, 1, 3])
    )
    return Workload(
        rollout.model_copy(update=settings),
        prompts=rng.randint(1, 4),
        max_batches=rng.choice([1, 2, 4]),
        mean_length=10,
        pass_rate=rng.choice([0.05, 0.2, 0.5]),
        max_rows=rng.choice([4, 12, 64]),
        reward=rng.choice([score_first_token, score_first_token, score_remotely]),
    )


def list_expected_steps(workload, progress):
    """Return each step's (problem, token ids) pairs, by sampling one group at a time."""
    rollout, size, steps, positions = workload.rollout, workload.prompts, [], count()

    def has_variance(group):
        return len({ids[0] for ids in group[1]}) > 1

    def sample_group(position):
        seed = (0, position // size + 1, position % size)
        group = position, workload.draw_samples(seed, rollout.initial_group_size or 4)
        if rollout.initial_group_size and has_variance(group):
            group[1].extend(workload.draw_samples((*seed, 4), 2))
        return group

    end = 0
    while (len(steps) if progress.counts_steps else -(-end // size)) < progress.length:
        limit = size * workload.max_batches
        limit = limit if progress.counts_steps else min(limit, progress.length * size - end)
        groups = []
        while len(groups) < limit and sum(map(has_variance, groups)) < size:
            groups.append(sample_group(next(positions)))
        end += len(groups)
        steps.append(groups if len(groups) == size else sorted(groups, key=lambda g: not has_variance(g))[:size])
    return steps


def list_steps(batches):
    return [
        [(group.prompt_ids[0], [episode.token_ids.tolist() for episode in group.episodes]) for group in batch.groups]
        for batch in batches
    ]


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("seed", range(12))
def test_steps_equal_sequential_sampling_within_the_staleness_bound_and_across_a_resume(topology, seed):
    (world_size, settings), rng = TOPOLOGIES[topology], random.Random(f"{topology} {seed}")
    workload, start = make_random_workload(rng, **settings), TrainerProgress(9, counts_steps=rng.random() < 0.5)
    resume_step = rng.randint(1, 5)

    def run_first_part(distributed):
        scheduler = build_scheduler(workload, distributed)
        return *run_steps(scheduler, start, resume_step), json.dumps(scheduler.state_dict()), get_engine(scheduler)

    results = run_ranks(world_size, run_first_part)
    batches, progress, state, _ = results[0]
    assert all((list_steps(each[0]), *each[1:3]) == (list_steps(batches), progress, state) for each in results)
    if topology == "tensor-parallel":
        assert results[0][3].calls == results[1][3].calls and results[2][3].calls == results[3][3].calls
    if topology == "servers":
        assert results[1][3].calls == []

    resumed = build_scheduler(replace(workload, rollout=workload.rollout.model_copy(update={"tensor_parallel": 1})))
    resumed.load_state_dict(json.loads(state))
    batches += run_steps(resumed, progress)[0]
    assert list_steps(batches) == list_expected_steps(workload, start)
    for version, batch in enumerate(batches):
        versions = {v for group in batch.groups for episode in group.episodes for v in episode.weight_versions}
        assert version - workload.rollout.max_staleness <= version - batch.staleness <= min(versions)
        assert batch.metrics["staleness"] == version - min(versions)
        assert max(versions) <= version


@pytest.mark.parametrize("counts_steps", [True, False])
def test_each_problem_is_submitted_once_and_none_that_the_run_cannot_train(counts_steps):
    scheduler, progress = build_scheduler(make_workload(2)), TrainerProgress(6, counts_steps)
    for step in range(1, 7):
        progress = run_steps(scheduler, progress, step)[1]
        assert get_engine(scheduler).submitted_problems == list(range(3 * min(step + 2, 6)))
    scheduler.get_next_batch(progress)  # `Trainer.step` may continue past the end
    assert get_engine(scheduler).submitted_problems == list(range(21)) and not get_engine(scheduler).pending_count


def test_staleness_makes_uneven_lengths_as_cheap_as_equal_ones():
    costs = [measure_workload(Workload(RolloutConfig(max_staleness=each)), 15)[0] for each in (0, 4)]
    equal_cost = measure_workload(Workload(RolloutConfig(max_tokens=126), mean_length=None), 1)[0]
    assert costs[1] < 0.55 * costs[0] and costs[1] < 1.05 * equal_cost


def test_colocated_engines_work_ahead_while_they_wait_for_each_other():
    def measure_ranks(max_staleness):
        def count_decoding_steps(distributed):
            scheduler = build_scheduler(make_workload(max_staleness, mean_length=30), distributed)
            progress, totals = TrainerProgress(12, True), []
            for step in range(1, 13):
                before = len(get_engine(scheduler).row_counts)
                progress = run_steps(scheduler, progress, step)[1]
                totals.append(max(distributed.all_gather(len(get_engine(scheduler).row_counts) - before)))
            return sum(totals)

        return run_ranks(3, count_decoding_steps)[0]

    assert measure_ranks(3) < 0.35 * measure_ranks(0)


def test_dynamic_sampling_is_cheaper_by_over_submitting_and_rarely_restarts_under_staleness(monkeypatch):
    workload = make_workload(0, max_batches=6, pass_rate=0.15, max_rows=64)
    cost = measure_workload(workload, 20)[0]
    scheduler = build_scheduler(replace(workload, rollout=make_workload(4).rollout))
    run_steps(scheduler, TrainerProgress(20, True))
    submitted = get_engine(scheduler).submitted_problems
    assert len(submitted) == len(set(submitted))
    monkeypatch.setattr("grpo.orchestration.admission.VARIANCE_RATE_EMA_RATE", 0.0)
    assert cost < 0.85 * measure_workload(workload, 20)[0]


def test_engine_error_in_an_evaluation_loses_no_problem(monkeypatch):
    workload, start = make_workload(2), TrainerProgress(5, True)
    scheduler = build_scheduler(workload)
    batches, progress = run_steps(scheduler, start, 2)

    def fail_poll(block):
        raise EngineError("unreachable")

    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(get_engine(scheduler), "poll_results", fail_poll)
        scheduler.runner.run_prompts(NumberedPrompts()[[0]], [Request([0], (0,))], SamplingParams(1, 5, 1.0), None)
    assert list_steps(batches + run_steps(scheduler, progress)[0]) == list_expected_steps(workload, start)


def compute_expected_gradient(compute_advantages, pass_rate, group_size, initial_size):
    """Enumerate the rewards of a policy that succeeds at `pass_rate`. Return the gradient and the sample count."""
    gradient = sample_count = 0.0
    for rewards in product([0.0, 1.0], repeat=group_size):
        probability = pass_rate ** sum(rewards) * (1 - pass_rate) ** (group_size - sum(rewards))
        drawn = list(rewards if len(set(rewards[:initial_size])) > 1 else rewards[:initial_size])
        scores = [1 / pass_rate if reward else -1 / (1 - pass_rate) for reward in drawn]  # d log probability / dp
        gradient += probability * sum(a * score for a, score in zip(compute_advantages(drawn), scores, strict=True))
        sample_count += probability * len(drawn)
    return gradient, sample_count


@pytest.mark.parametrize("p", [0.02, 0.1, 0.25, 0.5])
def test_documented_bias_of_two_stage_sampling_equals_an_enumeration(p):
    page, n, q, cells = (Path(__file__).parents[3] / "docs" / "rollouts.md").read_text(), 8, 1 - p, []
    assert "w(p) = 1 - m [k (p^(k-1) + q^(k-1)) + (m - 1) (p^k + q^k)] / (n (n - 1))" in page
    for k in (2, 4, 6):
        m = n - k
        weight = 1 - m * (k * (p ** (k - 1) + q ** (k - 1)) + (m - 1) * (p**k + q**k)) / (n * (n - 1))
        gradient, sample_count = compute_expected_gradient(center_rewards, p, n, k)
        assert gradient == pytest.approx(weight * compute_expected_gradient(center_rewards, p, n, n)[0])
        assert sample_count == pytest.approx(k + m * (1 - p**k - q**k))
        assert compute_expected_gradient(normalize_rewards, p, n, k)[0] > 0
        cells.append(f"{weight:.2f}, {sample_count:.1f}")
    assert f"| {p} | {' | '.join(cells)} |" in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.initial_group_size": 1}, "greater than or equal to 2"),
        ({"rollout.initial_group_size": 8}, "must be less than rollout.group_size=8"),
        ({"rollout.initial_group_size": 2, "algorithm.name": "ppo"}, "needs a group-relative advantage"),
        ({"rollout.max_staleness": -1}, "rollout.max_staleness"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe("quickstart", ({"rollout.group_size": 8} | settings).items())
