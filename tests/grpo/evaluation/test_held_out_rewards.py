"""Held-out evaluation runs the training rewards, and uses the maths checker only on maths."""

import json
from pathlib import Path

import pytest

import grpo
from grpo.config import load_recipe
from grpo.errors import InputError
from grpo.training.resuming import prepare_resumable_job
from tests.helpers.models import make_recipe_settings, read_jsonl, write_jsonl

REWARDS = """
def parity(completion, target):
    return float(target % 2)

def fails_on_21(completion, target):
    return 1 / (target - 21)
"""


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARDS)
    rows = [{"problem": f"make {number}", "target": number} for number in range(24)]
    data = {"train": write_jsonl(Path("t.jsonl"), rows[:6]), "eval": write_jsonl(Path("e.jsonl"), rows[20:])}
    return make_recipe_settings(tiny()) | {"data": data, "rewards": ["mine.py:parity"], "output_dir": "run"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ("reward",)),
        ({"eval.accuracy": True}, ("accuracy", "reward")),
        ({"eval.best": "accuracy"}, ("accuracy", "reward")),
        ({"eval.best": "parity"}, ("rewards/parity/mean", "reward")),
        ({"rewards": ["accuracy", "mine.py:parity"]}, ("accuracy", "reward")),
        ({"rewards": ["accuracy"], "eval.best": "reward"}, ("reward", "accuracy")),
        ({"rewards": ["accuracy"], "eval.accuracy": False}, ("reward",)),
        ({"data.eval": {"name": "arithmetic", "size": 2}}, ("accuracy",)),  # its rows have no `target`
    ],
)
def test_metrics_depend_on_the_task(settings, overrides, expected):
    assert prepare_resumable_job(load_recipe(settings, overrides.items())).eval_plan.metrics == expected


def test_run_reports_weighted_and_individual_rewards_without_failed_samples(settings, caplog):
    rewards = [{"name": "mine.py:parity", "weight": 2}, {"name": "mine.py:fails_on_21", "weight": 0}]
    result = grpo.train(settings, rewards=rewards)["eval_after"]
    assert result["reward"] == pytest.approx(2 / 3)  # the targets 20, 22 and 23
    assert (result["rewards/parity/mean"], result["reward_failures"]) == (0.5, 1)
    assert "accuracy" not in result and "A reward failed on 1 of 4 evaluation samples" in caplog.text
    assert [line["reward"] for line in read_jsonl(Path("run/eval_samples.jsonl"))[:4]] == [0, None, 0, 2]


def test_reward_on_unseen_problems_leaves_out_training_rows(settings):
    rows = [{"problem": f"make {number}", "target": number} for number in (1, 3, 20, 22)]
    result = grpo.train(settings, **{"data.eval": write_jsonl(Path("overlap.jsonl"), rows)})["eval_after"]
    assert (result["reward"], result["unseen_n"], result["unseen_reward"]) == (0.5, 2, 0)


def test_resumed_run_keeps_the_accuracy_that_it_has_reported(settings):
    grpo.train(settings, **{"eval.best": "accuracy"})
    assert "accuracy" in grpo.train(settings, **{"train.steps": 3})["eval_after"]


def test_eval_command_runs_custom_rewards_only_when_they_are_named(settings):
    expected = grpo.train(settings)["eval_after"]
    with pytest.raises(InputError, match=r"add rewards=.*mine.py:parity .* eval.accuracy=true"):
        grpo.evaluate(model="run")
    result = grpo.evaluate(model="run", rewards="mine.py:parity", output_dir="scored")["eval"]
    assert result["reward"] == expected["reward"] == 0.5 and "accuracy" not in result
    assert json.loads(Path("scored/run.json").read_text())["identity"]["rewards.0.name"] == "parity"
    assert "accuracy" in grpo.evaluate(model="run", eval={"accuracy": True})["eval"]
