"""The order of weight syncs, memory releases and generations, and the engine's state after an error."""

from itertools import product

import pytest

from grpo.config.schema import RolloutConfig
from grpo.distributed import DistributedContext
from grpo.errors import StopRequested, TrainingError
from grpo.orchestration.engine_manager import EngineManager, RolloutTask
from grpo.run.signals import StopRequest
from rollouts import EngineError, Request, SamplingParams
from rollouts.model.weights import ModelWeights
from tests.helpers.models import load_transformers_model, make_engine

REQUESTS = [Request([5, 6 + index], (index,)) for index in range(6)]
SAMPLING = SamplingParams(2, 12, 1.0)


@pytest.fixture
def weights(tiny):
    return ModelWeights(load_transformers_model(tiny()))


@pytest.fixture
def stop():
    return StopRequest()


@pytest.fixture
def manager(tiny, weights, stop):
    manager = EngineManager(make_engine(tiny(), max_rows=2), RolloutConfig(), DistributedContext(), stop)
    manager.update_weights(weights, 0)
    return manager


def list_token_ids(episodes):
    return lambda: [episode.token_ids.tolist() for episode in episodes]


def submit_tasks(manager, start_processing=list_token_ids):
    tasks = [RolloutTask(request, SAMPLING, start_processing) for request in REQUESTS]
    manager.submit_tasks(tasks)
    return tasks


def generate_groups(manager, start_processing=list_token_ids):
    tasks = submit_tasks(manager, start_processing)
    manager.wait_for_tasks(tasks)
    return [task.result for task in tasks]


def test_weight_sync_and_memory_release_work_in_any_order(manager, weights, monkeypatch):
    expected, engine = generate_groups(manager), manager.engine
    monkeypatch.setattr(engine, "release_memory", lambda: setattr(engine, "_version", None))  # as vLLM's sleep does
    calls = [
        manager.release_memory,
        lambda: manager.update_weights(weights, manager.version),
        lambda: manager.update_weights(weights, manager.version + 1),
    ]
    for first, second in product(calls, repeat=2):
        first()
        second()
        assert generate_groups(manager) == expected


def test_weight_sync_is_skipped_only_after_it_has_succeeded(manager, weights, monkeypatch):
    def fail_sync(*_):
        raise EngineError("unreachable")

    with monkeypatch.context() as patch:
        patch.setattr(manager.engine, "update_weights", fail_sync)
        manager.update_weights(weights, 0)
        with pytest.raises(EngineError):
            manager.update_weights(weights, 1)
    manager.update_weights(weights, 1)
    assert manager.engine.get_weight_versions().pop().startswith("step 1 ")


def test_lost_weight_sync_is_detected(manager, weights, monkeypatch):
    monkeypatch.setattr(manager.engine, "update_weights", lambda *_: None)
    with pytest.raises(TrainingError, match=r"should hold the weights of step 1 .* reports step 0"):
        manager.update_weights(weights, 1)


def test_pending_tasks_survive_other_calls(manager, weights):
    expected = generate_groups(manager)
    for call in (manager.release_memory, lambda: manager.update_weights(weights, 1), lambda: generate_groups(manager)):
        tasks = submit_tasks(manager)
        manager.wait_for_tasks(tasks[:1])
        call()
        manager.wait_for_tasks(tasks[1:])
        assert [task.result for task in tasks] == expected


def test_forced_weight_sync_repeats_the_same_version(manager, weights):
    expected = generate_groups(manager)
    weights.model.get_output_embeddings().weight.data.neg_()
    manager.update_weights(weights, 0)
    assert generate_groups(manager) == expected
    manager.update_weights(weights, 0, force=True)
    assert generate_groups(manager) != expected


@pytest.mark.parametrize("label", ["step 0 of run other", None, "missing", "before the submission"])
def test_token_with_an_unexpected_version_is_an_error(manager, weights, monkeypatch, label):
    (previous_label,), poll_results = manager.engine.get_weight_versions(), manager.engine.poll_results
    manager.update_weights(weights, 1)

    def poll_mislabelled(block):
        results = poll_results(block)
        labels = {"missing": [], "before the submission": [previous_label]}.get(label, [label])
        results[0].completions[-1].weight_versions[-1:] = labels
        return results

    monkeypatch.setattr(manager.engine, "poll_results", poll_mislabelled)
    with pytest.raises(TrainingError, match="should hold the weights of step 1"):
        generate_groups(manager)
    assert manager.engine.pending_count == 0


def test_reward_error_leaves_no_request_in_the_engine(manager):
    expected = generate_groups(manager)
    with pytest.raises(ZeroDivisionError) as error:  # its traceback keeps the generator's frame alive
        generate_groups(manager, lambda *_: 1 / 0)
    assert error.traceback and manager.engine.pending_count == 0
    assert generate_groups(manager) == expected


def test_stop_request_leaves_no_request_in_the_engine(manager, stop):
    with pytest.raises(StopRequested):
        generate_groups(manager, lambda *_: stop._record_signal(15, None))
    assert manager.engine.pending_count == 0


def test_tensor_parallel_rank_finishes_all_requests_before_any_reward(tiny, weights, stop, monkeypatch):
    distributed = DistributedContext(0, 2)
    monkeypatch.setattr(distributed, "all_gather", lambda value: [value])
    rollout = RolloutConfig(engine="vllm", tensor_parallel=2)
    manager = EngineManager(make_engine(tiny(), max_rows=2), rollout, distributed, stop)
    manager.update_weights(weights, 0)

    def record_pending_count(*_):
        pending_count = manager.engine.pending_count
        return lambda: pending_count

    assert generate_groups(manager, record_pending_count) == [0] * len(REQUESTS)
