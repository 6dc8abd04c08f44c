"""The local engine's request API, on the fast path (llama) and on the fallback path (bloom, lfm2)."""

import pytest
import torch

from rollouts import EngineError, Request, SamplingParams
from rollouts.local import batching
from rollouts.local.engine import LocalEngine
from rollouts.local.kv_cache import MAX_PAGE_SIZE, PAGE_SIZE
from rollouts.local.sampler import Sampler
from rollouts.model.attention import compute_kv_bytes_per_token
from rollouts.model.device import Hardware, select_hardware
from rollouts.model.loading import open_model
from rollouts.model.weights import ModelWeights
from tests.helpers.engines import MIXED_REQUESTS, assert_same_completions, generate_alone, generate_staggered
from tests.helpers.models import load_transformers_model, make_engine

both_paths = pytest.mark.parametrize("architecture", ["llama", "bloom"])
LONG = SamplingParams(1, 30, 1.0)


@pytest.mark.parametrize("max_rows", [None, 1, 5, 64])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom", "lfm2"])
def test_requests_submitted_during_decoding_equal_requests_run_alone(tiny, architecture, max_rows):
    engine = make_engine(tiny(architecture), max_rows=max_rows)
    expected = generate_alone(engine, MIXED_REQUESTS)
    for step_count in (0, 1, 3):
        assert_same_completions(generate_staggered(engine, MIXED_REQUESTS, step_count), expected)


@both_paths
def test_late_short_request_finishes_before_a_running_one(tiny, architecture):
    engine = make_engine(tiny(architecture), max_rows=8)
    long_id = engine.submit_request(Request([5, 6], (0,)), SamplingParams(4, 30, 1.0))
    assert engine.poll_results(block=False) == []
    short_id = engine.submit_request(Request([7] * 40, (1,)), SamplingParams(2, 2, 0.5))
    assert [result.request_id for result in engine.poll_results()] == [short_id]
    assert [result.request_id for result in engine.poll_results()] == [long_id]
    assert (engine.pending_count, engine.poll_results()) == (0, [])


def test_requests_wait_until_their_longest_completions_fit_in_memory(tiny, monkeypatch):
    engine = make_engine(tiny())
    requests = [(Request([5, 6], (index,)), SamplingParams(2, 30, 1.0)) for index in range(5)]
    expected = generate_alone(engine, requests)
    token_bytes = compute_kv_bytes_per_token(engine._model.config, torch.float32)
    request_tokens = 2 + 2 * 30 + 3 * MAX_PAGE_SIZE
    free_bytes = 2 * (2 * request_tokens + 1) * token_bytes - engine._batcher._cache.nbytes
    monkeypatch.setattr(Hardware, "get_free_memory", lambda _: free_bytes)
    request_ids = [engine.submit_request(*request) for request in requests]
    results = dict(engine.poll_results(block=False))
    assert [bool(engine.peek_completions(request_id)) for request_id in request_ids] == [True] * 2 + [False] * 3
    while engine.pending_count:
        results |= engine.poll_results()
    assert_same_completions([results[request_id] for request_id in request_ids], expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_page_size_and_tokens_per_sync_do_not_change_samples(tiny, monkeypatch, architecture):
    expected = generate_alone(make_engine(tiny(architecture)), MIXED_REQUESTS)
    for page_size, step_count in [(1, 2), (4, 8), (5, 3)]:
        monkeypatch.setitem(PAGE_SIZE, "cpu", page_size)
        monkeypatch.setitem(batching.TOKENS_PER_SYNC, "cpu", step_count)
        assert_same_completions(generate_staggered(make_engine(tiny(architecture)), MIXED_REQUESTS, 1), expected)


@both_paths
def test_partial_completion_grows_by_one_token_per_step(tiny, architecture):
    engine, request = make_engine(tiny(architecture)), Request([5, 6], (0, 1, 0))
    ((expected,),) = generate_alone(engine, [(request, LONG)])
    request_id = engine.submit_request(request, LONG)
    assert engine.peek_completions(request_id) == []
    for length in (1, 2, 3):
        assert engine.poll_results(block=False) == []
        (partial,) = engine.peek_completions(request_id)
        assert (partial.token_ids, partial.finished) == (expected.token_ids[:length], False)


@both_paths
def test_abort_removes_running_and_waiting_requests_without_affecting_others(tiny, architecture):
    engine = make_engine(tiny(architecture), max_rows=4)
    requests = [(Request([5, 6 + index], (index,)), SamplingParams(2, 30, 1.0)) for index in range(4)]
    expected = generate_alone(engine, requests)
    request_ids = [engine.submit_request(*request) for request in requests]
    assert engine.poll_results(block=False) == engine.poll_results(block=False) == []
    for request_id in (request_ids[0], request_ids[2], request_ids[0], -1):
        engine.abort_request(request_id)
    results = {}
    while engine.pending_count:
        results |= engine.poll_results()
    assert results.keys() == set(request_ids[1::2])
    assert_same_completions([results[request_id] for request_id in request_ids[1::2]], expected[1::2])


@both_paths
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_exception_in_a_step_aborts_all_requests(tiny, monkeypatch, architecture, error):
    def raise_error(*_):
        raise error

    engine = make_engine(tiny(architecture), max_rows=4)
    expected = generate_alone(engine, MIXED_REQUESTS)
    for request in MIXED_REQUESTS:
        engine.submit_request(*request)
    engine.poll_results(block=False)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Sampler, "append_token", raise_error)
        engine.poll_results()
    assert engine.pending_count == 0
    assert generate_alone(engine, MIXED_REQUESTS) == expected


@both_paths
def test_closing_the_generator_aborts_its_requests(tiny, architecture):
    engine = make_engine(tiny(architecture), max_rows=2)
    requests = [Request([5, 6], (index,)) for index in range(6)]
    expected = list(engine.generate(requests, LONG))
    groups = engine.generate(requests, LONG)
    next(groups)
    assert engine.pending_count > 0
    groups.close()
    assert list(engine.generate(requests, LONG)) == expected


def test_generate_needs_an_idle_engine(tiny):
    engine = make_engine(tiny())
    engine.submit_request(Request([5], (0,)), LONG)
    with pytest.raises(EngineError, match="needs an idle engine, but pending_count=1"):
        next(engine.generate([], LONG))


@both_paths
def test_pending_request_continues_under_new_weights(tiny, monkeypatch, architecture):
    """Only the final norm changes, so the cached keys and values are also those of the new weights."""
    monkeypatch.setattr(batching, "MAX_RETAINED_CACHE_FRACTION", 0)
    engine, prompt = make_engine(tiny(architecture)), [5, 6]
    models = {version: load_transformers_model(tiny(architecture)) for version in ("old", "new")}
    list(models["new"].base_model.named_parameters())[-1][1].data.add_(0.3)
    engine.update_weights(ModelWeights(models["old"]), "old")
    engine.submit_request(Request(prompt, (0, 1, 0)), LONG)
    for _ in range(3):
        engine.poll_results(block=False)
    engine.release_memory()
    engine.update_weights(ModelWeights(models["new"]), "new")
    ((_, (completion,)),) = engine.poll_results()
    token_ids = completion.token_ids
    assert completion.weight_versions == ["old"] * 3 + ["new"] * (len(token_ids) - 3) and len(token_ids) > 3
    logits = {version: model(torch.tensor([prompt + token_ids])).logits[0, 1:] for version, model in models.items()}
    expected = [
        logits[each][i].log_softmax(-1)[token_ids[i]].item() for i, each in enumerate(completion.weight_versions)
    ]
    assert completion.logprobs == pytest.approx(expected, abs=1e-4)
    before = generate_alone(engine, MIXED_REQUESTS[:2])
    engine.release_memory()
    assert generate_alone(engine, MIXED_REQUESTS[:2]) == before


@pytest.mark.parametrize(("prompt", "group_size", "max_tokens"), [([], 1, 1), ([5], 0, 1), ([5], 1, 0)])
def test_empty_request_is_rejected(tiny, prompt, group_size, max_tokens):
    with pytest.raises(ValueError, match="must each be at least 1"):
        make_engine(tiny()).submit_request(Request(prompt, (0,)), SamplingParams(group_size, max_tokens, 1.0))


def test_fallback_leaves_the_generation_config_of_a_shared_model_unchanged(tiny):
    model = load_transformers_model(tiny("bloom"))
    model.generation_config.num_beams = 3
    engine = LocalEngine(open_model(tiny("bloom")), select_hardware("cpu", "float32"), shared=model)
    assert_same_completions(*(generate_alone(each, MIXED_REQUESTS) for each in (engine, make_engine(tiny("bloom")))))
    assert model.generation_config.num_beams == 3 and not torch.is_inference_mode_enabled()
