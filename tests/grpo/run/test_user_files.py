"""A run deletes none of the user's files, and depends on none that another run may delete."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import grpo
from grpo.cli import main
from grpo.errors import InputError, TrainingError
from grpo.run import manifest
from grpo.solver.model_specs import resolve_model_specs
from grpo.solver.models import load_solvers
from tests.helpers.models import load_transformers_model, read_jsonl
from tests.helpers.processes import assert_same_run, load_final_weights, write_recipe

TOKEN_IDS = torch.tensor([[4, 5, 6]])


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = write_recipe(tmp_path, tiny(), train={"save_every": 1, "keep_last": 1, "steps": 1})
    return lambda output_dir="run", **overrides: grpo.train(recipe, output_dir=output_dir, **overrides)


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def read_files(names):
    return {name: Path(name).read_text() for name in names}


def list_checkpoints(run="run"):
    return sorted(path.name for path in Path(run).glob("checkpoints/step-*"))


@pytest.mark.parametrize("has_manifest", [True, False])
def test_rerun_and_extension_keep_user_files_in_the_model_directory(train, has_manifest):
    train()
    if not has_manifest:
        Path("run/model", manifest.MANIFEST_NAME).unlink()
    contents = {f"run/{name}": name for name in ("model/README.md", "model/gguf/q4.gguf", "checkpoints/a.partial")}
    write_files(contents)
    for steps in (1, 3):
        train(train={"steps": steps})
        assert read_files(contents) == contents
    assert torch.equal(load_final_weights(Path("run")), load_final_weights(Path("run/checkpoints/step-000003")))
    assert not list(Path("run").rglob("*.kept-*"))


def test_edited_file_is_renamed_if_the_run_has_a_new_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files({"old/weights": "1", "old/obsolete": "1", "old/edited": "1", "new/weights": "2", "new/added": "2"})
    manifest.update_directory(Path("old"), Path("model"))
    write_files({"model/weights": "mine", "model/edited": "mine", "model/added": "mine"})
    manifest.update_directory(Path("new"), Path("model"))
    expected = {"weights": "2", "added": "2"} | {f"{name}.kept-1": "mine" for name in ("weights", "edited", "added")}
    assert {name: Path("model", name).read_text() for name in manifest.list_files(Path("model"))} == expected


@pytest.mark.parametrize("name", ["notes.txt", "model/export/q4.gguf", "model/README.md"])
def test_checkpoint_with_a_user_file_is_not_pruned(train, name):
    train(train={"steps": 2, "keep_last": 2})
    write_files(contents := {f"run/checkpoints/step-000001/{name}": "mine"})
    os.utime("run/checkpoints/step-000002/random.pt")  # as copying the run does
    train(train={"steps": 3})
    assert read_files(contents) == contents and list_checkpoints() == ["step-000001", "step-000003"]


def test_stages_keep_user_files(train):
    def train_stages(steps, reward):
        train(stages={"a": {"algorithm": "sft", "train.steps": steps}, "b": {"lora": None, "rewards": [reward]}})

    with pytest.raises(TrainingError):
        train_stages(1, lambda completion: 1 / 0)
    write_files({"run/stages/a/merged/mine.txt": "mine"} | (contents := {"run/stages/a/model/mine.txt": "mine"}))
    train_stages(2, "accuracy")
    write_files(contents := contents | {"run/model/mine.txt": "mine"})
    train_stages(2, "accuracy")
    assert read_files(contents) == contents and Path("run/stages/a/merged.kept-1/mine.txt").exists()


@pytest.mark.parametrize(("is_finished", "target"), [(True, "elsewhere"), (True, "missing"), (False, "missing")])
def test_symbolic_link_at_model_is_rejected_before_training(train, is_finished, target):
    if is_finished:
        train()
        shutil.move("run/model", "elsewhere")
    Path("run").mkdir(exist_ok=True)
    Path("run/model").symlink_to(Path(target).resolve())
    with pytest.raises(InputError, match="run/model is a symbolic link"):
        train(train={"steps": 2})
    assert "step-000002" not in list_checkpoints() and Path("run/model").is_symlink()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_does_not_keep_the_lock(train):
    child_ids = []

    def fork_child(completion):
        if not child_ids:
            child_ids.append(os.fork())
            if not child_ids[0]:
                time.sleep(60)
                os._exit(0)
        return len(completion)

    try:
        assert [train(rewards=[fork_child], train={"steps": steps})["steps"] for steps in (1, 2)] == [1, 2]
    finally:
        os.kill(child_ids[0], signal.SIGKILL)
        os.waitpid(child_ids[0], 0)


@pytest.mark.parametrize("base", ["first/checkpoints/step-000001/model", "first/model"])
def test_run_works_after_its_source_run_is_deleted(train, base):
    settings = {"model.name": base, "algorithm.beta": 0.1, "data.eval": {"name": "arithmetic", "size": 2}}
    train("first", lora=None)
    train("uninterrupted", train={"steps": 3}, **settings)
    train("second", **settings)
    train("first", lora=None, train={"steps": 2})
    train("second", train={"steps": 2}, **settings)
    shutil.rmtree("first")
    train("second", train={"steps": 3}, **settings)
    assert torch.equal(load_final_weights(Path("second")), load_final_weights(Path("uninterrupted")))
    expected = AutoPeftModelForCausalLM.from_pretrained("second/model").eval()(TOKEN_IDS).logits

    shutil.move("second", "moved")
    assert main(["export", "moved", "exported"]) == 0
    assert torch.allclose(load_transformers_model("exported")(TOKEN_IDS).logits, expected, atol=1e-4)
    assert grpo.evaluate(model="moved", output_dir="evaluation")["status"] == "finished"
    assert list(load_solvers(resolve_model_specs(["moved"], None, [], trust_rewards=False))) == [
        "moved",
        "moved (start)",
    ]
    assert train("third", **settings | {"model.adapter": "moved/model"})["status"] == "finished"


def test_stages_resume_after_their_initial_checkpoint_is_deleted(train):
    train("first", lora=None)
    settings = {"model.name": "first/checkpoints/step-000001/model", "stages": {"a": {}, "b": {}}}
    train("uninterrupted", **settings, **{"stages.b.train.steps": 2})
    train("second", **settings)
    shutil.rmtree("first")
    train("second", **settings, **{"stages.b.train.steps": 2})
    assert_same_run(Path("second"), Path("uninterrupted"))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("first_lora", [None, {"rank": 4}], ids=str)
def test_peft_loads_the_adapter_of_a_moved_multi_stage_run(train, first_lora):
    train(stages={"warm": {"algorithm": "sft", "lora": first_lora}, "rl": {}})
    expected = AutoPeftModelForCausalLM.from_pretrained("run/stages/rl/model").eval()(TOKEN_IDS).logits
    shutil.move("run", "moved")
    for model in (
        AutoPeftModelForCausalLM.from_pretrained("moved/model").eval(),
        load_transformers_model("moved/model"),
    ):
        assert torch.allclose(model(TOKEN_IDS).logits, expected, atol=1e-5)
    assert train("continued", **{"model.adapter": "moved/model"})["status"] == "finished"
    bases = [json.loads(Path(run, "run.json").read_text())["base"] for run in ("continued", "moved/stages/rl")]
    assert bases[0] == bases[1]


def test_export_is_evaluated_as_its_run_was_trained(train):
    data = {"template": "w {problem} ?", "system": "be brief", "eval": {"name": "arithmetic", "size": 2}}
    Path("shots.csv").write_text("passage,question,A,B,answer\nthe cat sat,who?,cat,dog,A\n")
    data["shots"] = "shots.csv"
    train(
        data=data,
        rollout={"max_tokens": 3, "temperature": 0.7},
        rewards=[{"name": "accuracy", "rules": {"rel_tol": 1}}],
    )
    assert main(["export", "run", "exported"]) == 0
    grpo.evaluate(model="run", output_dir="of_run")
    shutil.rmtree("run")
    Path("shots.csv").unlink()
    settings = {"model": {"name": "exported", "dtype": "float32"}, "data.eval": data["eval"]}
    grpo.evaluate(output_dir="of_export", **settings)
    assert read_jsonl(Path("of_export/samples.jsonl")) == read_jsonl(Path("of_run/samples.jsonl"))
    assert "rel_tol: 1.0" in Path("of_export/recipe.yaml").read_text()
    grpo.evaluate(output_dir="overridden", **settings, **{"data.system": None})
    assert "be brief" not in Path("overridden/samples.jsonl").read_text()
