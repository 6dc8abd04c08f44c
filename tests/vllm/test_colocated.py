"""The engine contract on a real colocated vLLM engine."""

from contextlib import closing, contextmanager

import pytest

from grpo.distributed import initialize_distributed
from rollouts import EngineError
from rollouts.model.weights import ModelWeights
from rollouts.vllm.colocated import ColocatedEngine
from rollouts.vllm.worker import verify_adapter
from tests.helpers.engines import assert_same_completions, generate_alone
from tests.helpers.models import compute_policy_logprobs, perturb_parameters
from tests.vllm import engine_checks
from tests.vllm.engine_checks import LONG_PROMPT_IDS, REQUESTS, build_policy_and_config
from tests.vllm.recipes import GPU_COUNT

pytestmark = pytest.mark.vllm


@contextmanager
def start_colocated_engine(model, lora_rank=None, sleeps=False):
    policy, config = build_policy_and_config(model, lora_rank)
    config.user_arguments["enable_sleep_mode"] = sleeps and GPU_COUNT > 0
    device = policy.hardware.device
    with initialize_distributed(device, 120, True), closing(ColocatedEngine(config, device, 1)) as engine:
        engine._sleeps = sleeps  # on a CPU, vLLM's sleep preempts the requests and clears the caches, and frees nothing
        yield engine, policy


def test_colocated_requests_are_handled_individually_and_reproducibly(model):
    groups = []
    for is_first in (True, False):  # a later stage starts a second engine in the process
        with start_colocated_engine(model) as (engine, policy):
            groups.append(generate_alone(engine, REQUESTS[:1]))
            if is_first:
                engine_checks.check_request_api(engine, policy)
    assert_same_completions(*groups)
    assert set(groups[0][0][0].weight_versions) == {None}


@pytest.mark.parametrize("sleeps", [False, True], ids=["awake", "sleeping"])
@pytest.mark.parametrize("lora_rank", [None, 4], ids=["full", "lora"])
def test_colocated_requests_continue_across_weight_syncs(model, lora_rank, sleeps):
    with start_colocated_engine(model, lora_rank, sleeps) as (engine, policy):
        assert engine._llm.llm_engine.vllm_config.scheduler_config.async_scheduling  # so syncs find steps in flight
        engine_checks.check_sync_preserves_samples(engine, policy)
        engine_checks.check_token_versions(engine, policy)
        continued = engine_checks.check_prefix_cache(engine, policy)
        recomputed = compute_policy_logprobs(policy, LONG_PROMPT_IDS, continued.token_ids)
        assert (abs(continued.logprobs[-1] - recomputed[-1]) < 0.02) == sleeps  # awake, it keeps its KV cache

        engine.submit_request(*REQUESTS[0])
        engine.release_memory()
        if sleeps:
            with pytest.raises(EngineError, match="Call update_weights before polling"):
                engine.poll_results()
        else:
            assert len(engine.poll_results()) == 1
        assert engine.pending_count == 0


def test_adapter_verification_reads_the_kernel_buffers(model):
    with start_colocated_engine(model, lora_rank=4) as (engine, policy):
        weights = ModelWeights(policy.model)
        request_id = engine.submit_request(*REQUESTS[0])
        with pytest.raises(EngineError, match="The first update_weights needs an idle engine"):
            engine.update_weights(weights, "1")
        engine.abort_request(request_id)
        # B is still 0 here, as at the start of a run.
        renamed = [(name.replace(".layers.", ".blocks."), each) for name, each in weights.iterate_adapter_weights()]
        with pytest.raises(EngineError, match=r"only 0 of the adapter's \d+ B weights match"):
            engine._call_workers("grpo_load_adapter", "1", renamed)
        assert engine.get_weight_versions() == {None}

        perturb_parameters(policy)
        engine.update_weights(weights, "2")
        (manager,) = engine._llm.collective_rpc(lambda worker: worker.model_runner.lora_manager._adapter_manager)
        for layer in manager.modules.values():
            layer.reset_lora(0)
        with pytest.raises(RuntimeError, match="does not hold the adapter that was sent"):
            verify_adapter(manager, dict(weights.iterate_adapter_weights()), policy.hardware.dtype)
