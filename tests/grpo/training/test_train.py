"""End-to-end runs on tiny models, through each entry point."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import grpo
from grpo.errors import InputError, TrainingError
from grpo.learner.learner import Learner
from rewards import RewardError
from rewards.workers import count_available_cores
from tests.helpers.models import (
    EOS,
    VOCABULARY,
    make_fixed_logits_options,
    make_recipe_settings,
    read_jsonl,
    save_model,
    write_jsonl,
    write_sevens_dataset,
)
from tests.helpers.processes import BIN_DIRECTORY, ROOT, read_deterministic_metrics


def compute_token_sum(completion, completion_ids):
    return sum(completion_ids) % 7


@pytest.mark.parametrize(("architecture", "lora"), [("llama", {}), ("llama", None), ("bloom", None)])
def test_training_raises_accuracy_and_transformers_loads_the_result(tiny, tmp_path, architecture, lora, caplog):
    data = write_sevens_dataset(tmp_path)
    settings = {
        "rollout": {"group_size": 16, "max_tokens": 1},
        "train": {"steps": 30, "prompts": 4},
        "eval": {"every": 20},
    }
    summary = grpo.train(
        make_recipe_settings(tiny(architecture)), lora=lora, data=data, output_dir=tmp_path / "run", **settings
    )
    assert summary["eval_before"]["accuracy"] < 0.2 and summary["eval_after"]["accuracy"] > 0.8
    assert [result["step"] for result in summary["evals"]] == [0, 20, 30]
    assert ("has no fast path" in caplog.text) == (architecture == "bloom")
    directory = tmp_path / "run" / "model"
    model = (AutoModelForCausalLM if lora is None else AutoPeftModelForCausalLM).from_pretrained(directory)
    ids = AutoTokenizer.from_pretrained(directory).apply_chat_template(
        [{"role": "user", "content": "what is 3?"}], add_generation_prompt=True
    )
    assert VOCABULARY[model(torch.tensor([ids["input_ids"]])).logits[0, -1].argmax()] == "7"


def test_accelerate_launch_stores_a_recipe_that_reproduces_the_run(tiny, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "import torch\n"
        "def varied(completion_ids, trainer_state, log_metric, log_extra, **_):\n"
        "    log_metric('seen_step', trainer_state.global_step)\n"
        "    log_metric('threads', torch.get_num_threads())\n"
        "    log_extra('first', [ids[0] for ids in completion_ids])\n"
        "    return [sum(ids) % 7 for ids in completion_ids]\n"
    )
    command = [Path(sys.executable).parent / "accelerate", "launch", ROOT / "launch" / "grpo.py", "recipe=quickstart"]
    settings = [f"model.name={tiny()}", "train.steps=3", "data.eval.size=5", "rewards=[accuracy, rewards.py:varied]"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    result = subprocess.run([*command, *settings], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "step 3/3" in result.stdout and "\x1b" not in result.stdout

    (run,) = (tmp_path / "runs").iterdir()
    metrics, samples = read_jsonl(run / "metrics.jsonl"), read_jsonl(run / "samples.jsonl")
    assert [(line["step"], line["seen_step"]) for line in metrics] == [(1, 0), (2, 1), (3, 2)]
    assert metrics[0]["threads"] >= min(
        2, psutil.cpu_count(logical=False), count_available_cores()
    )  # not the one thread that accelerate asks for
    assert {"reward", "loss", "grad_norm", "step_time", "completions/mean_length", "rewards/varied/std"} < set(
        metrics[0]
    )
    assert [episode["step"] for episode in samples] == [1] * 8 + [2] * 8 + [3] * 8
    assert all(s["reward"] == sum(s["rewards"].values()) and s["verdicts"]["accuracy"]["status"] for s in samples)
    assert "first" in samples[0]["extra"]
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["eval_after"]["n"]) == ("finished", 5)

    again = [BIN_DIRECTORY / "grpo", "train", f"recipe={run / 'recipe.yaml'}", f"output_dir={tmp_path / 'again'}"]
    subprocess.run(again, env=environment, check=True, capture_output=True)  # with as many threads
    assert read_deterministic_metrics(tmp_path / "again") == read_deterministic_metrics(run)


def test_rewards_py_that_shadows_the_package_is_reported(tmp_path):
    (tmp_path / "rewards.py").touch()
    result = subprocess.run([sys.executable, "-c", "import grpo"], cwd=tmp_path, capture_output=True, text=True)
    assert "rewards.py hides grpo-toolkit's package" in result.stderr


def test_learner_receives_sampled_token_ids_and_group_relative_advantages(tmp_path, monkeypatch):
    a, b, ab = (VOCABULARY.index(piece) for piece in ("a", "b", "ab"))
    path, seen, update = (
        save_model(tmp_path / "m", **make_fixed_logits_options({a: 0, b: 0, EOS: -1})),
        [],
        Learner.update,
    )
    monkeypatch.setattr(
        Learner,
        "update",
        lambda self, groups, *args, **kwargs: update(self, seen.extend(groups) or groups, *args, **kwargs),
    )
    grpo.train(
        make_recipe_settings(path), rewards=[compute_token_sum], output_dir=tmp_path / "run", **{"rollout.max_rows": 8}
    )
    tokens = [episode.token_ids.tolist() for group in seen for episode in group.episodes]
    assert any(ids[:2] == [a, b] for ids in tokens) and not any(ab in ids for ids in tokens)
    for group in seen:
        rewards = torch.tensor(
            [compute_token_sum("", episode.token_ids.tolist()) for episode in group.episodes]
        ).double()
        expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        assert [episode.advantage for episode in group.episodes] == pytest.approx(expected.tolist())


def test_evaluation_counts_each_problem_once(tmp_path):
    path = save_model(tmp_path / "m", **make_fixed_logits_options({VOCABULARY.index("3"): 0}))
    data = {"eval": write_jsonl(tmp_path / "e.jsonl", [{"problem": "x", "answer": n} for n in range(5)])}
    summary = grpo.train(
        make_recipe_settings(path),
        data=data,
        eval={"max_tokens": 1},
        rollout={"max_rows": 4},
        output_dir=tmp_path / "r",
    )
    assert (summary["eval_before"]["n"], summary["eval_before"]["accuracy"]) == (5, 0.2)


def test_constant_reward_logs_a_warning_and_zero_gradients(tiny, tmp_path, caplog):
    grpo.train(make_recipe_settings(tiny()), rewards=[lambda completion: 0.7], train={"steps": 6}, output_dir=tmp_path)
    assert "Nothing to learn from for 5 steps" in caplog.text
    assert all(line["loss"] == line["grad_norm"] == 0 for line in read_jsonl(tmp_path / "metrics.jsonl"))


def test_rare_reward_failures_are_counted_and_frequent_ones_stop_the_run(tiny, tmp_path, caplog):
    def flaky(completions, trainer_state):
        return [math.nan if trainer_state.global_step > 1 or index == 0 else index for index in range(len(completions))]

    with pytest.raises(TrainingError, match=r"Step 3: .* flaky, on the completion .* arithmetic problem"):
        grpo.train(make_recipe_settings(tiny()), rewards=[flaky], train={"steps": 9}, output_dir=tmp_path)
    assert [(line["reward_failures"], line["reward"]) for line in read_jsonl(tmp_path / "metrics.jsonl")] == [
        (3, 2)
    ] * 2
    assert "failed on 3 of 12 samples" in caplog.text
    assert json.loads((tmp_path / "summary.json").read_text())["status"].startswith("stopped: Step 3")


def test_missing_column_is_refused_before_the_model_loads():
    with pytest.raises(RewardError, match="needs `level`"):
        grpo.train(make_recipe_settings("no such model"), rewards=[lambda completion, level: 1])


def test_existing_files_in_output_dir_are_not_overwritten(tiny, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(InputError, match=r"contains metrics\.jsonl"):
        grpo.train(make_recipe_settings(tiny()), output_dir=tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_wandb_receives_metrics_and_config_offline(tiny, tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    grpo.train(
        make_recipe_settings(tiny()), data={"eval": "arithmetic"}, log={"wandb": "tests"}, output_dir=tmp_path / "run"
    )
    wandb.teardown()
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert all(name in record.read_bytes() for name in (b"grad_norm", b"eval/accuracy", b"group_size"))


def test_terminal_shows_a_progress_bar(tiny, tmp_path, monkeypatch):
    import rich
    from rich.console import Console

    with (tmp_path / "screen").open("w") as screen:
        monkeypatch.setattr(rich, "_console", Console(file=screen, force_terminal=True, width=120, _environ={}))
        grpo.train(make_recipe_settings(tiny()), output_dir=tmp_path / "run")
    output = (tmp_path / "screen").read_text()
    assert all(part in output for part in ("━", "2/2", "reward ", " left")) and "step 1/2" not in output
