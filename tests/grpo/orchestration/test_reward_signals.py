"""How a run handles reward timeouts, pass rates, and thinking that must not be graded."""

import pytest

import grpo
from grpo.data.sampler import PromptSampler
from grpo.errors import TrainingError
from tests.helpers.engines import stub_completions
from tests.helpers.models import VOCABULARY, make_recipe_settings, make_tokenizer, read_jsonl, save_model, write_jsonl

SLOW_REWARD = """
import time

def score(completion):
    time.sleep(60 * ("7" in completion))
    return -1.0 - len(completion)
"""


@pytest.fixture
def train_on_replies(tmp_path, monkeypatch):
    """Trains with each group set to `replies`, for the gold 7, and returns the metrics."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    model = save_model(tmp_path / "model", vocab_size=len(VOCABULARY) + 2)
    tokenizer.save_pretrained(model)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "what is 3+4?", "answer": "7", "level": "easy"}])
    (tmp_path / "slow.py").write_text(SLOW_REWARD)
    monkeypatch.chdir(tmp_path)

    def train(replies, rewards, **data):
        token_ids = [tokenizer.encode(f"{reply}</s>", add_special_tokens=False) for reply in replies]
        stub_completions(monkeypatch, token_ids, tokenizer.eos_token_id)
        grpo.train(
            make_recipe_settings(model) | {"data": {"train": rows} | data},
            rewards=rewards,
            rollout={"group_size": len(replies)},
            train={"prompts": 1, "max_logprob_gap": 1e9},
            output_dir="run",
        )
        return read_jsonl(tmp_path / "run" / "metrics.jsonl")

    return train


def test_timeouts_rank_last_and_are_counted_and_reported_once(train_on_replies, caplog):
    metrics = train_on_replies(["7", "1", "123"], [{"name": "slow.py:score", "timeout": 0.5}])
    assert [record["reward_timeouts"] for record in metrics] == [1, 1]
    assert metrics[0]["reward"] == pytest.approx((-4 - 2 - 4) / 3)
    assert caplog.text.count("timed out on 1 of 3 samples") == 1


def test_reward_that_always_times_out_stops_the_run(train_on_replies):
    with pytest.raises(TrainingError, match="score timed out on every sample"):
        train_on_replies(["7", "77"], [{"name": "slow.py:score", "timeout": 0.2}])


@pytest.mark.parametrize(("reply", "expected"), [("[THINK]7[/THINK]no", 0), ("[THINK]7", 0), ("[THINK]5[/THINK]7", 1)])
def test_thinking_between_special_tokens_is_not_graded(train_on_replies, reply, expected):
    assert train_on_replies([reply, reply], ["accuracy"])[0]["reward"] == expected


def test_pass_rate_uses_accuracy_rather_than_the_format_reward(train_on_replies, monkeypatch):
    pass_rates = []
    monkeypatch.setattr(
        PromptSampler, "update_sampling_weight", lambda order, index, pass_rate: pass_rates.append(pass_rate)
    )
    rewards = [{"name": "format_regex", "pattern": "[0-9]", "weight": 2}, "accuracy"]
    train_on_replies(["7", "1", "2", "3"], rewards, by_pass_rate="level")
    assert pass_rates == [0.25, 0.25]
