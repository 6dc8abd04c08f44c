"""Checks of the engine contract, for any vLLM engine. Tensor-parallel ranks run them in lockstep."""

from copy import deepcopy
from dataclasses import replace
from itertools import chain

import pytest
import torch

from rollouts import Completion, Request, SamplingParams
from rollouts.model.weights import ModelWeights
from rollouts.vllm.config import VllmConfig
from tests.helpers.engines import MIXED_REQUESTS, assert_same_completions, generate_alone, generate_staggered
from tests.helpers.models import compute_policy_logprobs, make_learner, perturb_parameters
from tests.vllm.recipes import ADAPTER_DTYPE, ENGINE_ARGUMENTS, GPU_COUNT, MAX_LENGTH

REQUESTS = [(request, replace(params, max_tokens=params.max_tokens // 3)) for request, params in MIXED_REQUESTS[:4]]
LONG_PROMPT_IDS = [5 + index % 30 for index in range(140)]  # longer than a cache block, which is 128 tokens on a CPU
TOKEN_COUNT = 64 if GPU_COUNT else 8  # enough that a server is still generating at the next weight sync
FP32_TOLERANCE = 5e-3 if GPU_COUNT else 1e-4  # Triton's attention uses TF32 on a GPU


def build_policy_and_config(model, lora_rank=None):
    """Return a policy, and the configuration of an engine that takes its adapter unmerged, or its full weights."""
    settings = {"model.dtype": ADAPTER_DTYPE if lora_rank else "float32", "model.device": "auto"}
    policy = make_learner(model, lora=lora_rank and {"rank": lora_rank}, **settings).policy
    return policy, VllmConfig(policy.source, policy.hardware.dtype, MAX_LENGTH, lora_rank, dict(ENGINE_ARGUMENTS))


def approximate_logprobs(policy, prompt_ids, token_ids):
    tolerance = FP32_TOLERANCE if policy.hardware.dtype == torch.float32 else 0.02
    return pytest.approx(compute_policy_logprobs(policy, prompt_ids, token_ids), abs=tolerance)


def generate_with_syncs(engine, requests, sync_weights):
    """Return the completions of each (request, sampling). `sync_weights(version)` runs between all polls."""
    sync_weights("0")
    request_ids, results, version = [engine.submit_request(*each) for each in requests], {}, 0
    while engine.pending_count:
        results |= engine.poll_results(block=False)
        engine.release_memory()
        sync_weights(str(version := version + 1))
    assert len(results) == len(requests)
    return [results[request_id] for request_id in request_ids]


def check_request_api(engine, policy):
    """Requests are submitted, polled and aborted individually."""
    weights = ModelWeights(policy.model)
    engine.update_weights(weights, "1")
    expected = generate_alone(engine, REQUESTS)
    assert list(map(len, expected)) == [sampling.group_size for _, sampling in REQUESTS]
    assert all(each.weight_versions == ["1"] * len(each.token_ids) for each in chain(*expected))
    assert_same_completions(generate_staggered(engine, REQUESTS, 2), expected)

    long_ids = [engine.submit_request(Request([5] * 20, (size,)), SamplingParams(size, 40, 1.0)) for size in (1, 3)]
    short_id = engine.submit_request(Request([6], (0,)), SamplingParams(2, 1, 1.0))
    assert [result.request_id for result in engine.poll_results()] == [short_id]
    for request_id in long_ids:
        engine.abort_request(request_id)
    assert (engine.pending_count, engine.poll_results()) == (0, [])
    engine.release_memory()
    engine.release_memory()
    engine.update_weights(weights, "2")
    assert_same_completions(generate_alone(engine, REQUESTS[:1]), expected[:1])


def check_sync_preserves_samples(engine, policy):
    """Syncs of the same weights change no token, so none is lost or repeated, and no random number is reused."""
    if policy.hardware.dtype != torch.float32:  # rounding depends on the batch, and could change a token
        return
    weights, request = ModelWeights(policy.model), Request([5, 6, 7], (1,))
    sampling = SamplingParams(2, TOKEN_COUNT, 1.5)
    engine.update_weights(weights, "0")
    ((first, second),) = generate_alone(engine, [(request, sampling)])
    stop_length = len(first.token_ids) - 2
    assert stop_length > 3
    stop_text = policy.source.tokenizer.decode(first.token_ids[1:stop_length])  # spans several syncs
    requests = [(request, sampling), (request, replace(sampling, group_size=1, stop=(stop_text,)))]
    groups = generate_with_syncs(engine, requests, lambda version: engine.update_weights(weights, version))
    stopped = Completion(first.token_ids[:stop_length], first.logprobs[:stop_length], finished=True)
    for completion, expected in zip(chain(*groups), (first, second, stopped), strict=True):
        assert (completion.token_ids, completion.finished) == (expected.token_ids, expected.finished)
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=FP32_TOLERANCE)
        assert len(set(completion.weight_versions)) > 1


def check_token_versions(engine, policy):
    """Each token has the log-probability of its version. Only the last MLP changes, which no cached key depends on."""
    mlp, states = policy.model.model.layers[-1].mlp, {}

    def sync_weights(version):
        perturb_parameters(mlp, seed=int(version), scale=0.1)
        states[version] = deepcopy(mlp.state_dict())
        engine.update_weights(ModelWeights(policy.model), version)

    initial_state = deepcopy(mlp.state_dict())
    requests = [(Request([7, 8], (2,)), SamplingParams(2, TOKEN_COUNT, 1.0))]
    (completions,) = generate_with_syncs(engine, requests, sync_weights)
    assert any(len(set(completion.weight_versions)) > 1 for completion in completions)
    for completion in completions:
        assert completion.weight_versions == sorted(completion.weight_versions, key=int)
        for version in set(completion.weight_versions):
            mlp.load_state_dict(states[version])
            expected = compute_policy_logprobs(policy, [7, 8], completion.token_ids)
            labelled = zip(completion.logprobs, expected, completion.weight_versions, strict=True)
            mixed = [logprob if label == version else other for logprob, other, label in labelled]
            assert mixed == approximate_logprobs(policy, [7, 8], completion.token_ids)
    mlp.load_state_dict(initial_state)


def check_prefix_cache(engine, policy):
    """A new request does not use the cached prompt of a pending one, even if the version is the same.

    Returns the completion of the pending request, and leaves `policy` with the weights of its last tokens.
    """
    weights, request = ModelWeights(policy.model), Request(LONG_PROMPT_IDS, (3,))
    engine.update_weights(weights, "1")
    old_id = engine.submit_request(request, SamplingParams(1, TOKEN_COUNT, 1.0))
    engine.submit_request(request, SamplingParams(1, 1, 1.0))
    results = dict(engine.poll_results())  # the prompt is now cached
    engine.release_memory()
    perturb_parameters(policy, seed=5, scale=0.1)
    engine.update_weights(weights, "1")
    new_id = engine.submit_request(request, SamplingParams(1, 2, 1.0))
    while engine.pending_count:
        results |= engine.poll_results()
    (completion,) = results[new_id]
    assert completion.logprobs == approximate_logprobs(policy, LONG_PROMPT_IDS, completion.token_ids)
    return results[old_id][0]


SYNC_CHECKS = [check_sync_preserves_samples, check_token_versions, check_prefix_cache]
