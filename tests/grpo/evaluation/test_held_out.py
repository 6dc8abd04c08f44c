"""Held-out metrics never include a problem that is in the training data."""

import json

import pytest

import grpo
from grpo.cli import main
from grpo.errors import InputError
from tests.helpers.models import (
    VOCABULARY,
    make_fixed_logits_options,
    make_recipe_settings,
    perturb_parameters,
    save_model,
    write_jsonl,
)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """A model that always says 7, which is right on the first four problems."""
    monkeypatch.chdir(tmp_path)
    rows = [{"problem": f"what is {n}?", "answer": "7" if n < 4 else "8"} for n in range(9)]
    for name, part in {"a": rows[:3], "b": rows[7:], "test": rows[:7], "all": rows}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", part)
    model = save_model(tmp_path / "m", **make_fixed_logits_options({VOCABULARY.index("7"): 0}))
    return make_recipe_settings(model) | {"rollout": {"group_size": 2, "max_tokens": 1}}


@pytest.mark.parametrize("staged", [False, True])
def test_problems_that_any_stage_trained_on_are_not_held_out(settings, staged, capsys):
    stages = {"stages": {"one": {}, "two": {"data": {"train": "b.jsonl"}}}} if staged else {}
    summary = grpo.train(settings | stages | {"data": {"train": "a.jsonl", "eval": "test.jsonl"}}, output_dir="run")
    scope = "the 4 problems that are not in the training data"
    last_line = [line for line in capsys.readouterr().out.splitlines() if "before" in line][-1]
    assert last_line == f"Held-out accuracy, on {scope}: 25.0% before, 25.0% after"
    for result in (summary["eval_after"], grpo.evaluate(model={"name": "run"})["eval"]):
        assert [result[key] for key in ("n", "accuracy", "unseen_n", "unseen_accuracy")] == [7, 4 / 7, 4, 0.25]


def test_accuracy_on_training_data_is_not_labelled_held_out(settings, capsys):
    grpo.train(settings | {"data": {"train": "a.jsonl", "eval": "a.jsonl"}})
    assert "Accuracy on problems that are all in the training data: 100.0% before" in capsys.readouterr().out


def test_eval_refuses_a_different_holdout_split(settings):
    grpo.train(settings | {"data": {"train": "all.jsonl", "holdout": 2}}, output_dir="run")
    assert grpo.evaluate(model={"name": "run"})["eval"]["n"] == 2
    with pytest.raises(InputError, match="may have trained on them"):
        grpo.evaluate(model={"name": "run"}, data={"holdout": 6})


def test_paired_comparison_lists_differing_settings(settings, capsys):
    common = ["eval", "model.name=m", "data.eval=test.jsonl", "rollout.max_tokens=1"]
    assert main([*common, "output_dir=one"]) == main([*common, "eval.temperature=0", "--against", "one"]) == 0
    assert "The two also differ in temperature," in capsys.readouterr().out


@pytest.mark.parametrize("data", ["data.eval=test.jsonl", "eval.text=text.txt"])
def test_refused_resume_keeps_the_finished_summary(settings, tmp_path, data):
    (tmp_path / "text.txt").write_text("7777")
    command = ["eval", "model.name=m", data, "rollout.max_tokens=1", "output_dir=out"]
    assert main(command) == 0
    finished = json.loads((tmp_path / "out" / "summary.json").read_text())
    save_model(tmp_path / "m", edit=perturb_parameters)
    assert main(command) == 2
    assert json.loads((tmp_path / "out" / "summary.json").read_text()) == finished


def test_open_ended_problems_can_be_the_only_evaluation_set(settings, tmp_path):
    write_jsonl(tmp_path / "write.jsonl", [{"prompt": "write one", "task": "controlled"}])
    assert grpo.train(settings, data={"eval": "write.jsonl"})["eval_after"]["complete"] == 0
