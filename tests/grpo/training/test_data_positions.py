"""A stage, or a run that starts from another's weights, continues from its position in the data."""

from pathlib import Path

import pytest

import grpo
from tests.helpers.models import make_recipe_settings, read_jsonl, write_jsonl


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    """It returns the number of each problem that the run drew, two a step."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in [("rows.jsonl", range(100, 120)), ("other.jsonl", range(200, 220))]:
        write_jsonl(Path(name), [{"problem": str(n), "answer": "1", "completion": "1"} for n in numbers])
    defaults = {"data.train": "rows.jsonl", "train.prompts": 2, "train.save_every": 1, "log.groups": 2}

    def train_and_list_problems(output_dir, **overrides):
        grpo.train(make_recipe_settings(tiny()) | defaults, output_dir=output_dir, **overrides)
        lines = read_jsonl(Path(output_dir, "samples.jsonl"))
        prompts = {(line.get("stage"), line["step"], line["group"]): line["prompt"] for line in lines}
        return [int("".join(filter(str.isdigit, prompt))) for prompt in prompts.values()]

    return train_and_list_problems


def test_stages_sample_the_same_problems_as_one_long_run(train):
    stages = {"a": {"algorithm": "sft", "lora": None}, "b": {}, "c": {"lora": {"rank": 2}}}
    expected = train("long", train={"steps": 7})
    assert sorted(train("run", stages=stages)) == sorted(expected[:12])
    assert sorted(train("run", stages=stages, **{"stages.c.train.steps": 3})) == sorted(expected)


def test_each_data_set_has_its_own_position(train):
    stages = {"a": {}, "b": {"data.train": "other.jsonl"}, "c": {}}
    drawn = train("run", stages=stages, train={"shuffle": False, "steps": 1})
    assert [set(drawn[start : start + 2]) for start in (0, 2, 4)] == [{100, 101}, {200, 201}, {102, 103}]


@pytest.mark.parametrize(("key", "lora"), [("model.adapter", {}), ("model.name", None)])
def test_continued_run_starts_where_its_checkpoint_stopped(train, key, lora):
    train("first", lora=lora, train={"shuffle": False})
    settings = {"lora": lora, "train": {"shuffle": False, "steps": 1, "prompts": 1}}
    assert train("second", **settings, **{key: "first/checkpoints/step-000001/model"}) == [102]
    assert train("third", **settings, **{key: "second/model"}) == [103]
    assert train("fourth", **settings, **{key: "first/model"}) == [104]


def test_stages_with_by_pass_rate_sample_different_problems(train):
    drawn = train("run", stages={"a": {}, "b": {}}, **{"data.by_pass_rate": "problem", "train.steps": 1})
    assert set(drawn[:2]) != set(drawn[2:])
