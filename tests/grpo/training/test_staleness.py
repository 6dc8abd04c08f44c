"""Asynchronous training and two-stage sampling, with the local engine."""

import json
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest

import grpo
from grpo.errors import InputError
from grpo.learner.logprobs import ImportanceCorrection
from tests.helpers.models import read_jsonl, write_jsonl
from tests.helpers.processes import ENVIRONMENT, assert_same_run, build_train_command, write_recipe

ROWS = [{"prompt": f"what is {number}?", "level": number % 3} for number in range(30)]
# With these stop strings, lengths are about geometric.
SETTINGS = {
    "rollout": {"group_size": 4, "max_tokens": 32, "stop": list("0123456789abc"), "max_staleness": 2},
    "train": {"steps": 6, "prompts": 3, "lr": 1e-3},
}


@pytest.fixture
def create_recipe(tiny, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return lambda **overrides: write_recipe(tmp_path, tiny(), **{"data.train": rows} | SETTINGS | overrides)


class BatchRecorder(grpo.Callback):
    def __init__(self):
        self.batches = []

    def on_batch(self, trainer, batch):
        self.batches.append(batch)


def test_stale_tokens_have_their_versions_and_get_the_importance_correction(create_recipe, tmp_path, monkeypatch):
    recorder, corrected_steps, compute_weights = BatchRecorder(), set(), ImportanceCorrection.compute_importance_weights
    recipe = create_recipe(**{"rollout.max_rows": 12})  # so that later groups are running when a step ends
    monkeypatch.setattr(
        ImportanceCorrection,
        "compute_importance_weights",
        lambda *arguments: corrected_steps.add(trainer.progress.steps) or compute_weights(*arguments),
    )
    with grpo.Trainer(recipe, output_dir=tmp_path / "run", callbacks=[recorder]) as trainer:
        lines = [trainer.step() for _ in range(6)]
        assert trainer.batch_source.runner.engine_manager.engine.pending_count == 0
    version_counts = []
    for version, (line, batch) in enumerate(zip(lines, recorder.batches, strict=True)):
        versions = [episode.weight_versions for group in batch.groups for episode in group.episodes]
        assert all((np.diff(each) >= 0).all() for each in versions)
        staleness = version - np.concatenate(versions)
        assert 0 <= staleness.min() <= staleness.max() == line["staleness"] <= 2
        assert line["staleness_mean"] == pytest.approx(staleness.mean())
        version_counts += [len(set(each)) for each in versions]
    assert max(version_counts) > 1
    assert corrected_steps == {1, 2, 3, 4, 5}


def test_staleness_changes_no_sample_while_the_weights_are_constant(create_recipe, tmp_path):
    recipe = create_recipe(**{"train.lr": 0.0})
    grpo.train(recipe, output_dir=tmp_path / "stale")
    grpo.train(recipe, output_dir=tmp_path / "fresh", rollout={"max_staleness": 0})
    assert read_jsonl(tmp_path / "stale" / "samples.jsonl") == read_jsonl(tmp_path / "fresh" / "samples.jsonl")


def test_evaluation_and_generation_use_only_current_weights_and_keep_pending_requests(create_recipe, tmp_path):
    evaluation = {"data.eval": write_jsonl(tmp_path / "eval.jsonl", [{"prompt": f"is {n}?"} for n in range(3)])}
    settings = {"train.lr": 0.02, "train.max_logprob_gap": 1e9, "rollout.max_rows": 12}
    recipe, prompts = create_recipe(**evaluation, **settings), ["what is 7?"] * 3
    with grpo.Trainer(recipe, output_dir=tmp_path / "run") as trainer:
        engine = trainer.batch_source.runner.engine_manager.engine
        trainer.step()
        trainer.step()
        assert engine.pending_count
        evaluated, texts = trainer.evaluate(), trainer.generate(prompts, seed=0)
        model = tmp_path / "model"
        trainer.save_model(model)
        assert trainer.step()["staleness"] == 2  # so its groups were not sampled again
    with grpo.Trainer(recipe, output_dir=tmp_path / "idle", **{"model.adapter": str(model)}) as idle:
        assert idle.generate(prompts, seed=0) == texts
        assert idle.evaluate() == evaluated | {"step": 0}


def test_editing_the_weights_discards_earlier_samples(create_recipe, tmp_path):
    with grpo.Trainer(create_recipe(), output_dir=tmp_path / "run") as trainer:
        trainer.step()
        trainer.sync_weights()
        assert trainer.step()["staleness"] == 0


@pytest.mark.parametrize("by_pass_rate", [None, "level"])
def test_run_resumes_after_an_exception_with_the_outstanding_problems(create_recipe, tmp_path, by_pass_rate):
    class Failure(grpo.Callback):
        def on_batch(self, trainer, batch):
            if trainer.progress.steps == 3:
                raise ZeroDivisionError

    recipe, run = create_recipe(**{"train.lr": 0.0, "data.by_pass_rate": by_pass_rate}), tmp_path / "run"
    with pytest.raises(ZeroDivisionError), grpo.Trainer(recipe, output_dir=run, callbacks=[Failure()]) as trainer:
        trainer.train()
    assert len(json.loads((run / "checkpoints" / "step-000003" / "state.json").read_text())["feed"]["outstanding"]) == 6
    with pytest.raises(InputError, match=r"rollout\.max_staleness was 2, and is 1"):
        grpo.train(recipe, output_dir=run, rollout={"max_staleness": 1})
    grpo.train(recipe, output_dir=run)
    grpo.train(recipe, output_dir=tmp_path / "uninterrupted")
    assert read_jsonl(run / "samples.jsonl") == read_jsonl(tmp_path / "uninterrupted" / "samples.jsonl")


@pytest.mark.slow
def test_killed_run_resumes_on_another_rank_count_and_trains_each_problem_once(create_recipe, tmp_path):
    (tmp_path / "killing.py").write_text(
        "import os, signal\n"
        "def score(completion, completion_ids, trainer_state):\n"
        "    if trainer_state.global_step >= int(os.environ.get('KILL_STEP', 99)):\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return sum(completion_ids) % 97 / 97\n"
    )
    settings = {"train.steps": 10, "train.save_every": 2, "train.zero_options": {}, "log.groups": 3}
    recipe, run = create_recipe(rewards=[f"{tmp_path}/killing.py:score"], **settings), tmp_path / "run"
    arguments = [f"recipe={recipe}", f"output_dir={run}"]
    killed = subprocess.run(build_train_command(*arguments), env=ENVIRONMENT | {"KILL_STEP": "3"}, check=False)
    assert killed.returncode == -signal.SIGKILL and (run / "checkpoints" / "step-000002").exists()
    subprocess.run(build_train_command(*arguments, ranks=2), env=ENVIRONMENT, check=True)
    counts = Counter(record["prompt"] for record in read_jsonl(run / "samples.jsonl"))
    assert list(counts.values()) == [4] * len(ROWS)
    assert max(line["staleness"] for line in read_jsonl(run / "metrics.jsonl")[2:]) == 2


def test_dynamic_and_two_stage_sampling_resume_identically_without_staleness(create_recipe, tmp_path):
    (tmp_path / "binary.py").write_text("def score(completion):\n    return float(completion[-1:].isdigit())\n")
    settings = {"algorithm.max_batches": 3, "rollout.initial_group_size": 2, "rollout.max_staleness": 0}
    recipe = create_recipe(rewards=[f"{tmp_path}/binary.py:score"], **settings, **{"log.groups": 9})
    summary = grpo.train(recipe, output_dir=tmp_path / "uninterrupted")
    for steps in (1, 3, 6):
        grpo.train(recipe, train={"steps": steps}, output_dir=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")
    records = read_jsonl(tmp_path / "run" / "samples.jsonl")
    assert set(Counter((record["step"], record["group"]) for record in records).values()) == {2, 4}
    assert (
        summary["completions"] == len(records) == read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["num_completions"]
    )
