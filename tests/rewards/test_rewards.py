"""The built-in rewards, custom reward signatures, composition, and worker processes."""

import asyncio
import math
import signal
import sys
from functools import partial

import numpy as np
import pytest

import rewards
from rewards import (
    IsolatedRunner,
    Reward,
    RewardError,
    RewardTerm,
    Scorer,
    Status,
    build_group_batch,
    load_reward,
    workers,
)

CHAT = [{"role": "user", "content": "What is 5 + 7?"}]


def make_batch(*texts, prompt=CHAT, token_ids=None, **columns):
    return build_group_batch(
        {"answer": "12"} | columns, prompt, texts, token_ids or [[1]] * len(texts), [True] * len(texts)
    )


def compute_scores(terms, *texts, **columns):
    return Scorer(terms).start_scoring(make_batch(*texts, **columns))()


@pytest.mark.parametrize(
    ("reward", "texts", "expected"),
    [
        (rewards.accuracy, [r"\boxed{12}", "13", ""], [1, 0, 0]),
        (rewards.accuracy.using(rules={"modulus": 10}), ["22", "23"], [1, 0]),
        (rewards.symbolic_equivalence, [r"\sqrt{144}", "12.01"], [1, 0]),
        (rewards.numeric_tolerance.using(rel_tol=0.01), ["12.1", "12.2", "twelve"], [1, 0, 1]),
        (rewards.numeric_closeness, ["12", "13.2", "x = 0", "no idea", "11 or 13", "5 + 7"], [1, 0.5, 1 / 11, 0, 0, 0]),
        (rewards.digit_distance, ["12", "13", "1234", "99"], [1, 0.5, 0.5, 0]),
        (rewards.format_regex.using(pattern=r"^Answer: \d+$"), ["Answer: 3", "Answer: 3 apples"], [1, 0]),
        (rewards.boxed_format, [r"\boxed{\frac{1}{2}}", r"\boxed{}", r"\boxed{1", r"<think>\boxed{1}"], [1, 0, 0, 0]),
        (rewards.think_format, ["<think>a</think>b", "<think></think>b", "<think>a", "a</think>b"], [1, 0, 0, 0]),
    ],
)
def test_builtin_rewards_accept_trl_arguments(reward, texts, expected):
    assert reward(**make_batch(*texts)) == pytest.approx(expected)
    assert reward(**make_batch(*texts, prompt="plain")) == pytest.approx(expected)


def test_length_and_repetition_penalties():
    batch = make_batch("", "", "", token_ids=[[7] * 6, [1, 2, 3, 4, 5, 6, 7, 8], list(range(12))])
    assert rewards.length_penalty.using(tokens=4)(**batch) == [-1.5, -2, -3]
    assert rewards.overlong_penalty.using(max_tokens=10, buffer=4)(**batch) == [0, -0.5, -1]
    assert rewards.repetition_penalty(**batch) == [-0.75, 0, 0]


def test_column_cannot_override_a_builtin_option():
    assert rewards.numeric_tolerance(**make_batch("13", rel_tol=1.0)) == [0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("accuracy", {"rules": {"modulo": 3}}, "rules.modulo"),
        ("accuracy", {"tolerance": 3}, "rules, judge"),
        ("format_regex", {"pattern": "("}, "regular expression"),
        ("numeric_tolerance", {"rel_tol": -1}, "rel_tol"),
        ("acuracy", {}, "Did you mean accuracy"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(RewardError, match=message):
        load_reward(name).using(**options)


def test_per_sample_trl_and_verl_signatures_are_supported():
    def score_sample(completion, level, bonus=0):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # allowed only on the main thread
        return len(completion) * level + bonus

    async def score_sample_async(completion, answer):
        await asyncio.sleep(0)
        return completion == answer

    def score_batch(prompts, completions, level, **_):
        assert prompts == [CHAT] * 2
        return np.array([len(messages[0]["content"]) * n for messages, n in zip(completions, level, strict=True)])

    async def score_batch_async(completions, **_):
        return [None, 1]

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": float(solution_str == ground_truth and data_source == "sums")}

    batch = make_batch("12", "abc", level=2, data_source="sums")
    results = [
        Reward(function)(**batch)
        for function in (score_sample, score_sample_async, score_batch, score_batch_async, compute_score)
    ]
    assert results == [[4, 6], [1, 0], [4, 6], [None, 1], [1, 0]]
    assert Reward(score_sample, {"bonus": 1})(**batch) == [5, 7]
    verl_columns = {"answer": [None] * 2, "reward_model": [{"ground_truth": "abc"}] * 2}
    assert Reward(compute_score)(**batch | verl_columns) == [0, 1]


@pytest.mark.parametrize(
    ("function", "expected_failed", "message"),
    [
        (lambda completion: 1 / len(completion), [False, True], "ZeroDivisionError"),
        (lambda completion: 1.0 if completion else math.nan, [False, True], "nan"),
        (lambda completion: 1 if completion else sys.exit(0), [False, True], "SystemExit"),
        (lambda completion: "1", [True, True], "not a finite number"),
        (lambda completions: [1.0], [True, True], "1 values for 2 completions"),
        (lambda completions: 1.0, [True, True], "1.0 for 2 completions"),
    ],
)
def test_failure_is_reported_and_never_scores_zero(function, expected_failed, message):
    scores = compute_scores([RewardTerm("accuracy", rewards.accuracy), RewardTerm("mine", Reward(function))], "12", "")
    assert [score.failed for score in scores] == expected_failed
    assert scores[1].total is None and message in scores[1].outcomes["mine"].failure
    with pytest.raises(RewardError, match=f"<lambda> failed on sample {expected_failed.index(True)}"):
        Reward(function)(**make_batch("12", ""))


def test_total_applies_weights_gates_and_when():
    terms = [
        RewardTerm("accuracy", rewards.accuracy, 0.9),
        RewardTerm("box", rewards.boxed_format, 0.1, gate="accuracy"),
        RewardTerm("silent", Reward(lambda completion: None), 5),
        RewardTerm("code", Reward(lambda completion: 1), 2, when={"task": ["code"]}),
    ]
    texts = (r"\boxed{12}", "12", r"\boxed{13}")
    assert [score.total for score in compute_scores(terms, *texts, task="sums")] == [1, 0.9, 0]
    assert [score.total for score in compute_scores(terms, *texts, task="code")] == [3, 2.9, 2]
    assert compute_scores(terms[2:], "12")[0].total is None
    with pytest.raises(RewardError, match="no reward before it"):
        Scorer(terms[1:])


def test_reward_file_named_rewards_py_can_import_the_package(tmp_path):
    (tmp_path / "sibling_of_rewards.py").write_text("BONUS = 2")
    code = "from sibling_of_rewards import BONUS\nfrom rewards import grade\n"
    (tmp_path / "rewards.py").write_text(
        code + "def mine(completion, answer): return BONUS * grade(completion, answer).correct"
    )
    assert load_reward(f"{tmp_path}/rewards.py:mine")(**make_batch("12", "1")) == [2, 0]


def test_timed_out_sample_scores_zero_and_others_are_scored(tmp_path):
    (tmp_path / "slow.py").write_text("def slow(completion):\n    while completion == 'hang': pass\n    return 1")
    name = f"{tmp_path}/slow.py:slow"
    scores = compute_scores([RewardTerm("slow", load_reward(name), runner=IsolatedRunner(name, 1.0))], "a", "hang", "b")
    assert [score.total for score in scores] == [1, 0, 1]
    assert scores[1].outcomes["slow"].verdict.status is Status.TIMEOUT


def test_worker_pool_limits_memory_and_recovers_from_a_crash():
    with pytest.raises(workers.ResourceLimitError, match="GiB"):
        workers.run_in_worker(partial(bytearray, 2**31), timeout=10)
    with pytest.raises(RuntimeError, match="died"):
        workers.run_in_worker(partial(signal.raise_signal, signal.SIGKILL), timeout=10)
    assert workers.run_in_worker(partial(pow, 2, 5), timeout=10) == 32


def test_reward_model_returns_the_classifier_logit(tiny, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification

    from tests.helpers.models import make_tokenizer

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1), make_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    conversation = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": "12"}])["input_ids"]
    expected = model(torch.tensor([conversation])).logits.item()
    assert rewards.reward_model.using(model=str(tmp_path), device="cpu")(**make_batch("12")) == pytest.approx(
        [expected]
    )
    with pytest.raises(RewardError, match="not a reward model"):
        rewards.reward_model.using(model=tiny())(**make_batch("12"))


def test_builtin_rewards_train_in_trl(tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6, "max_steps": 1}
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, logging_steps=1, report_to="none", **sizes)
    data = Dataset.from_list([{"prompt": CHAT, "solution": "12"}] * 2)
    trainer = GRPOTrainer(tiny(), [rewards.accuracy, rewards.length_penalty.using(tokens=2)], config, data)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["rewards/accuracy/mean"] == 0
    assert log["rewards/length_penalty/mean"] == -log["completions/mean_length"] / 2
