"""Requests with different sampling parameters, and ways to run them on any engine."""

from itertools import chain

import pytest

from rollouts import Completion, Request, SamplingParams
from rollouts.local.engine import LocalEngine

# Each of the prompt length, the group size and max_tokens exceeds that of all earlier requests at least once.
MIXED_REQUESTS = [
    (Request([5, 6, 7], (0,)), SamplingParams(2, 12, 1.0)),
    (Request([8], (1,)), SamplingParams(1, 24, 0.0)),
    (Request(list(range(4, 39)), (2,)), SamplingParams(1, 6, 1.5, top_k=5)),
    (Request([9, 5], (3,)), SamplingParams(4, 18, 0.7, top_p=0.9, repetition_penalty=1.3)),
    (Request([5, 6, 7, 8], (4,)), SamplingParams(2, 12, 1.0)),
    (Request([6] * 17, (5,)), SamplingParams(3, 20, 1.2, stop=("a",))),
]


def stub_completions(monkeypatch, token_ids, eos_id):
    """Make the local engine answer every request with one completion for each list in `token_ids`."""

    def poll_fixed(engine, block=True):
        versions = list(engine.get_weight_versions())
        completions = [Completion(ids, [-1.0] * len(ids), ids[-1] == eos_id, versions * len(ids)) for ids in token_ids]
        request_ids = list(pending_ids)
        pending_ids.clear()
        return [(request_id, completions) for request_id in request_ids]

    pending_ids = []
    monkeypatch.setattr(LocalEngine, "submit_request", lambda *_: pending_ids.append(object()) or pending_ids[-1])
    monkeypatch.setattr(LocalEngine, "poll_results", poll_fixed)


def generate_alone(engine, requests):
    """Return the completions of each (request, sampling), with one request in the engine at a time."""
    return [dict(engine.generate([request], sampling))[0] for request, sampling in requests]


def generate_staggered(engine, requests, step_count):
    """Return the completions of each (request, sampling), with `step_count` steps after each submission."""
    request_ids, results = [], {}
    for request, sampling in requests:
        request_ids.append(engine.submit_request(request, sampling))
        for _ in range(step_count):
            results |= engine.poll_results(block=False)
    while engine.pending_count:
        results |= engine.poll_results()
    return [results[request_id] for request_id in request_ids]


def assert_same_completions(groups, expected_groups):
    """Compare lists of groups. Log-probabilities may differ by rounding, which depends on the batch."""
    assert list(map(len, groups)) == list(map(len, expected_groups))
    for completion, expected in zip(chain(*groups), chain(*expected_groups), strict=True):
        assert (completion.token_ids, completion.finished) == (expected.token_ids, expected.finished)
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
