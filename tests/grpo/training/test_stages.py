"""Multi-stage recipes."""

import signal

import pytest

import grpo
from grpo.cli import main
from grpo.config import dump_recipe_yaml, load_recipe, parse_override
from grpo.errors import InputError, StopRequested, TrainingError
from grpo.learner.learner import Learner
from tests.helpers.models import (
    compute_relative_error,
    load_transformers_model,
    make_recipe_settings,
    read_jsonl,
    write_sevens_dataset,
)
from tests.helpers.processes import assert_same_run, build_train_command, load_final_weights, run_process, write_recipe

STAGES = """
extends: recipe.yaml
stages:
  warm: {algorithm: sft, train: {steps: 3}}
  rl: {algorithm: {name: ppo, beta: 0.1}, train: {steps: 3, lr: 1e-3}}
"""


def write_staged_recipe(directory, model, **overrides):
    write_recipe(directory, model, **overrides)
    (directory / "staged.yaml").write_text(STAGES)
    return directory / "staged.yaml"


@pytest.mark.reports
@pytest.mark.parametrize("loras", [({}, {}), (None, None), ({}, None), (None, {}), ({"rank": 8}, {"rank": 4})], ids=str)
def test_stage_starts_from_the_previous_stages_weights(tiny, tmp_path, loras):
    stages = [
        {"algorithm": "sft", "lora": loras[0], "train": {"steps": 25}},
        {"algorithm": {"name": "grpo", "beta": 0.1}, "lora": loras[1], "train.lr": 1e-5},
    ]
    recipe = make_recipe_settings(tiny()) | {"stages": stages}
    summary = grpo.train(
        recipe, data=write_sevens_dataset(tmp_path), output_dir=tmp_path / "run", **{"rollout.max_tokens": 1}
    )
    first, second = summary["stages"].values()
    assert summary["status"] == "finished" and summary["eval_before"]["accuracy"] < 0.2
    assert second["eval_before"]["accuracy"] == first["eval_after"]["accuracy"] > 0.7
    metrics = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [line["stage"] for line in metrics] == ["1"] * 25 + ["2"] * 2 and metrics[25]["kl"] < 1e-9
    assert "Stage 2" in (tmp_path / "run" / "report.html").read_text()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged")]) == 0
    assert load_transformers_model(tmp_path / "merged").config.model_type == "llama"


def test_stages_resume_at_any_step_and_refuse_changes_to_finished_stages(tiny, tmp_path, monkeypatch):
    recipe, update = write_staged_recipe(tmp_path, tiny()), Learner.update
    grpo.train(recipe, output_dir=tmp_path / "uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(
            Learner, "update", lambda *args, **kwargs: signal.raise_signal(signal.SIGTERM) or update(*args, **kwargs)
        )
        for _ in range(4):
            with pytest.raises(StopRequested):
                grpo.train(recipe, output_dir=tmp_path / "interrupted")
    assert (
        grpo.train(tmp_path / "interrupted" / "recipe.yaml", output_dir=tmp_path / "interrupted")["status"]
        == "finished"
    )
    assert_same_run(tmp_path / "interrupted", tmp_path / "uninterrupted")

    with pytest.raises(InputError, match="an earlier stage has other content"):
        grpo.train(recipe, output_dir=tmp_path / "interrupted", **{"stages.warm.train.steps": 4})
    longer = grpo.train(recipe, output_dir=tmp_path / "interrupted", **{"stages.rl.train.steps": 4})
    assert [stage["steps"] for stage in longer["stages"].values()] == [3, 4]


@pytest.mark.slow
def test_sft_then_ppo_on_two_zero3_ranks_equals_one_process_and_resumes(tiny, tmp_path):
    settings = {"train.save_every": 2, "data.eval": {"name": "arithmetic", "size": 5}}
    recipe = f"recipe={write_staged_recipe(tmp_path, tiny(), **settings)}"
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    assert main(["train", recipe, f"output_dir={one}"]) == 0
    assert "by ppo on cpu in float32 on 2 ranks with ZeRO-3" in run_process(
        build_train_command(recipe, f"output_dir={two}", "train.zero_stage=3", ranks=2)
    )
    assert compute_relative_error(load_final_weights(two), load_final_weights(one)) < 1e-3
    run_process(["cp", "-r", two, resumed])
    run_process(
        ["rm", "-r", resumed / "model", resumed / "stages/rl/model", resumed / "stages/rl/checkpoints/step-000003"]
    )
    assert "after step 2" in run_process(
        build_train_command(recipe, f"output_dir={resumed}", "train.zero_stage=3", ranks=2)
    )
    assert_same_run(resumed, two)


def test_overrides_reach_every_stage_or_the_one_named(tmp_path):
    recipe = write_staged_recipe(tmp_path, "model")

    def load(*arguments):
        return load_recipe(recipe, map(parse_override, arguments))

    loaded = load("stages.rl.train.epochs=1", "train.lr=0.5", "stages.warm.data.system=007")
    assert [(s.train.lr, s.train.steps, s.data.system) for s in loaded.stages.values()] == [
        (0.5, 3, "007"),
        (0.5, None, None),
    ]
    (tmp_path / "saved.yaml").write_text(dump_recipe_yaml(loaded))
    assert load_recipe(tmp_path / "saved.yaml") == loaded
    for argument, message in [
        ("stages.lr.train.lr=1", "no stage lr"),
        ("algorithm.name=grpo", r"stages\.NAME\.algorithm"),
        ("stages.rl.train.stpes=1", "In the stage rl: Unknown key"),
        ("stages.rl.model.name=other", "outside `stages`"),
    ]:
        with pytest.raises(InputError, match=message):
            load(argument)


def test_extended_stage_is_merged_again_if_the_next_has_no_results(tiny, tmp_path):
    def train(steps, reward):
        stages = {"a": {"algorithm": "sft", "train.steps": steps}, "b": {"lora": None, "rewards": [reward]}}
        return grpo.train(make_recipe_settings(tiny()) | {"stages": stages}, data=data, output_dir=tmp_path / "run")

    data = write_sevens_dataset(tmp_path)
    with pytest.raises(TrainingError):
        train(1, lambda completion: 1 / 0)
    first, second = train(25, "accuracy")["stages"].values()
    assert second["eval_before"]["accuracy"] == first["eval_after"]["accuracy"] > 0.7
