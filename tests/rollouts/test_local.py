"""The local engine's samples and log-probabilities, against transformers."""

import math
import random
from collections import Counter

import pytest
import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rollouts import ModelError, Request, SamplingParams
from rollouts.local.batching import PREFILL_TOKENS
from rollouts.model.loading import FAST_ARCHITECTURES, open_model
from tests.helpers.models import (
    ARCHITECTURES,
    EOS,
    VOCABULARY,
    compute_policy_logprobs,
    generate_completions,
    load_transformers_model,
    make_engine,
    make_fixed_logits_options,
    make_learner,
    make_random_ids,
    save_model,
)


def make_prompts(*lengths):
    return [make_random_ids(random.Random(length), length) for length in lengths]


def list_token_ids(groups):
    return [tuple(completion.token_ids) for group in groups for completion in group]


def test_every_fast_architecture_is_tested():
    assert set(ARCHITECTURES) > FAST_ARCHITECTURES


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_output_equals_generate(tiny, architecture):
    prompts = make_prompts(1, 3, 9, 40, 6)
    groups = generate_completions(make_engine(tiny(architecture), max_rows=4), prompts, 2, max_tokens=20, temperature=0)
    model = load_transformers_model(tiny(architecture))
    for prompt, group in zip(prompts, groups, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
        assert [completion.token_ids for completion in group] == [expected] * 2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_match_transformers_under_continuous_batching(tiny, architecture):
    prompts = make_prompts(2, 17, 5, 9, 30, 4, 11)
    groups = generate_completions(
        make_engine(tiny(architecture), max_rows=7), prompts, 3, max_tokens=40, temperature=1.5
    )
    assert len({len(tokens) for tokens in list_token_ids(groups)}) > 3
    model = load_transformers_model(tiny(architecture))
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            logits = model(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1] / 1.5
            expected = logits.log_softmax(-1)[range(len(logits)), completion.token_ids]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_samples_follow_the_model_distribution(tiny):
    """Chi-square test of the first two tokens jointly, which also checks that a sequence's draws are independent."""
    prompt, model, count = [5, 9, 20], load_transformers_model(tiny()), 6000
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, token] for token in range(len(VOCABULARY))])).logits / 0.7
    probs = logits[0, -2].softmax(-1)[:, None] * logits[:, -1].softmax(-1)
    counts = Counter(
        list_token_ids(generate_completions(make_engine(tiny()), [prompt] * 60, 100, max_tokens=2, temperature=0.7))
    )
    cells = [(a, b) for a, b in (probs * count >= 10).nonzero().tolist() if a != EOS]
    expected = [probs[cell].item() * count for cell in cells]
    observed = [counts[cell] for cell in cells]
    pairs = [*zip(observed, expected, strict=True), (count - sum(observed), count - sum(expected))]
    assert len(cells) > 50
    assert sum((actual - mean) ** 2 / mean for actual, mean in pairs) < len(cells) + 4 * math.sqrt(2 * len(cells))


def test_batching_changes_neither_samples_nor_logprobs(tiny, monkeypatch):
    prompts = make_prompts(3, 40, 7, 12)
    (alone,) = generate_completions(make_engine(tiny()), prompts[:1], 4, 30)
    together = generate_completions(make_engine(tiny()), prompts, 4, 30)
    assert list_token_ids([alone]) == list_token_ids(together[:1])
    assert alone[0].logprobs == pytest.approx(together[0][0].logprobs, abs=1e-5)
    monkeypatch.setitem(PREFILL_TOKENS, "cpu", 5)
    for max_rows in (4, 9, 64):
        assert list_token_ids(
            generate_completions(make_engine(tiny(), max_rows=max_rows), prompts, 4, 30)
        ) == list_token_ids(together)


def test_no_two_samples_share_a_seed(tmp_path):
    engine = make_engine(save_model(tmp_path, **make_fixed_logits_options(dict.fromkeys(range(3, 40), 0.0))))

    def sample_token_ids(seed):
        requests = [Request([5], (seed, step, prompt)) for step in (1, 2) for prompt in (0, 1)]
        return set(list_token_ids(group for _, group in engine.generate(requests, SamplingParams(4, 8, 1.0))))

    assert len(sample_token_ids(0)) == 16
    assert not sample_token_ids(0) & sample_token_ids(1)


def test_temperature_is_the_same_in_engine_policy_and_reference(tmp_path):
    path = save_model(tmp_path, **make_fixed_logits_options({4: 0.0, 5: math.log(3)}))
    (group,) = generate_completions(make_engine(path), [[7]], 8, max_tokens=1, temperature=0.5)
    learner = make_learner(path, **{"rollout.temperature": 0.5, "algorithm.beta": 0.1})
    from_engine = next(completion.logprobs for completion in group if completion.token_ids == [5])
    for logprobs in (
        from_engine,
        compute_policy_logprobs(learner.policy, [7], [5]),
        compute_policy_logprobs(learner.reference, [7], [5]),
    ):
        assert logprobs == pytest.approx([-0.10536], abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_checkpoint_generation_config_is_ignored(tiny, tmp_path, architecture):
    path = save_model(tmp_path, architecture)
    GenerationConfig(do_sample=True, top_p=0.1, top_k=2, repetition_penalty=5.0, eos_token_id=EOS).save_pretrained(path)
    samples = [
        list_token_ids(generate_completions(make_engine(model), [[4, 5]], 4, 20))
        for model in (path, tiny(architecture))
    ]
    assert samples[0] == samples[1]


def test_every_stop_id_finishes_and_max_tokens_truncates(tmp_path):
    path = save_model(tmp_path, eos_token_id=[2, 7], **make_fixed_logits_options(dict.fromkeys([2, 5, 6, 7, 8], 0.0)))
    assert open_model(path).stop_ids == {EOS, 2, 7}
    groups = generate_completions(make_engine(path), [[4]] * 20, 50, max_tokens=3)
    finished = {tuple(completion.token_ids): completion.finished for group in groups for completion in group}
    assert finished[5, 6, 7] and finished[2,] and not finished[5, 6, 8]
    assert not any({2, 7} & set(tokens[:-1]) for tokens in finished)


def test_stop_text_may_span_tokens(tmp_path):
    path = save_model(tmp_path, **make_fixed_logits_options({VOCABULARY.index(piece): 0.0 for piece in "xyz"}))
    (group,) = generate_completions(make_engine(path), [[4]], 20, max_tokens=12, stop=("xy",))
    assert {completion.finished for completion in group} == {True, False}
    for completion in group:
        text = "".join(VOCABULARY[token] for token in completion.token_ids)
        assert completion.finished == text.endswith("xy") and "xy" not in text[:-1]


def test_lm_head_padding_rows_are_masked_in_engine_and_learner(tmp_path):
    padding_id = len(VOCABULARY) + 2
    path = save_model(
        tmp_path, vocab_size=padding_id + 1, **make_fixed_logits_options({padding_id: 50.0, 4: 0.0, 5: 0.0})
    )
    (group,) = generate_completions(make_engine(path), [[7]], 4)
    assert {token for tokens in list_token_ids([group]) for token in tokens} == {4, 5}
    assert compute_policy_logprobs(make_learner(path).policy, [7], [4]) == pytest.approx([math.log(0.5)])
    assert group[0].logprobs[0] == pytest.approx(math.log(0.5))


def test_non_finite_logits_raise(tmp_path):
    with pytest.raises(ModelError, match="not finite"):
        generate_completions(make_engine(save_model(tmp_path, **make_fixed_logits_options({4: math.nan}))), [[7]])


def test_checkpoint_without_lm_head_is_rejected(tmp_path):
    path = save_model(tmp_path, "qwen3")
    load_transformers_model(path).model.save_pretrained(path)
    with pytest.raises(ModelError, match=r"lm_head\.weight"):
        make_engine(path)


def test_model_directory_without_tokenizer_is_rejected(tiny, tmp_path):
    load_transformers_model(tiny("gpt2")).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        open_model(str(tmp_path))


@pytest.mark.parametrize(
    "filters", [{"top_k": 3}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.7}]
)
def test_top_k_top_p_and_repetition_penalty_match_transformers(tiny, filters):
    prompt, model = [4, 5, 6], load_transformers_model(tiny())
    ((_, group),) = make_engine(tiny()).generate([Request(prompt, (0,))], SamplingParams(6, 10, 0.8, **filters))
    processors = [
        RepetitionPenaltyLogitsProcessor(filters.get("repetition_penalty", 1.0)),
        TemperatureLogitsWarper(0.8),
        TopKLogitsWarper(filters.get("top_k", 1000)),
        TopPLogitsWarper(filters.get("top_p", 1.0)),
    ]
    for completion in group:
        for position, (token, logprob) in enumerate(zip(completion.token_ids, completion.logprobs, strict=True)):
            ids = torch.tensor([prompt + completion.token_ids[:position]])
            expected = LogitsProcessorList(processors)(ids, model(ids).logits[:, -1]).log_softmax(-1)[0, token]
            assert logprob == pytest.approx(expected.item(), abs=1e-4)
