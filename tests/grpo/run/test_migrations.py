"""Resuming runs from before 0.4.0, given new recipe keys, new recorded inputs and changes in how data is read."""

import json
import runpy
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
from pydantic import create_model

import grpo
from grpo.config import Recipe, load_recipe
from grpo.config.schema import DataConfig
from grpo.data import splits
from grpo.data.dataset import ProblemDataset
from grpo.errors import InputError
from grpo.run.config_identity import compute_run_identity, list_differences
from grpo.run.directory import RunDirectory
from grpo.run.migrations import restore_identity
from tests.helpers.chat_models import save_chat_model
from tests.helpers.models import make_recipe_settings, perturb_parameters, read_jsonl, save_model

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
SNAPSHOTS = Path("hub/models--example--tiny/snapshots")
REDACTED = "<withheld>"  # the marker in stored runs
READING_CHANGE = "The column `context` is now part of the prompt."


@pytest.fixture(autouse=True)
def use_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "format1", tmp_path / "moved"))
    shutil.copytree(STORED_DIRECTORY / "format1_python311", "functions")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))


def resume_single_stage(steps):
    return grpo.train("single.yaml", output_dir="single", train={"steps": steps})["steps"]


def patch_data_digest(monkeypatch, suffix, changes):
    original = ProblemDataset.digest.fget
    monkeypatch.setattr(ProblemDataset, "digest", property(lambda problems: original(problems) + suffix))
    monkeypatch.setattr(splits, "list_reading_changes", lambda recipe, sets: list(changes))


def remove_inputs(run):
    """Reduce run.json to the fields that release 0.3.0 wrote."""
    for path in Path(run).rglob("run.json"):
        state = json.loads(path.read_text())
        path.write_text(json.dumps({key: state[key] for key in ("format_version", "identity", "base") if key in state}))


def test_new_key_enters_the_identity_only_when_it_is_set():
    defaults = {"option": None, "switch": False, "names": [], "mapping": {}, "text": ""}
    data_class = create_model(
        "NewData", __base__=DataConfig, **{key: (object, value) for key, value in defaults.items()}
    )
    recipe_class, recipe = create_model("NewRecipe", __base__=Recipe, data=data_class), load_recipe("quickstart")

    def compute_identity(**settings):
        return compute_run_identity(recipe_class.model_construct(**dict(recipe) | {"data": data_class(**settings)}), {})

    expected = compute_run_identity(recipe.model_copy(update={"data": DataConfig()}), {})
    assert compute_identity() == compute_identity(**defaults) == expected
    assert compute_identity(mapping={"thinking": False}) == expected | {"data.mapping.thinking": False}
    assert compute_identity(option=False) == expected | {"data.option": False}


def test_stored_stop_string_with_an_escape_resumes(caplog):
    state = json.loads(Path("single/run.json").read_text())
    state["identity"]["rollout.stop"] = [r"\n"]
    Path("single/run.json").write_text(json.dumps(state))
    for steps in (3, 4):
        summary = grpo.train("single.yaml", output_dir="single", train={"steps": steps}, rollout={"stop": r"\n"})
        assert summary["steps"] == steps
    assert caplog.text.count(r"rollout.stop is now read as ['\n']") == 1


def test_inputs_are_recorded_at_the_first_resume():
    assert resume_single_stage(3) == 3
    Path(SNAPSHOTS, "0" * 40, "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    with pytest.raises(InputError, match=r"tokenizer_config\.json"):
        resume_single_stage(4)


def test_chat_template_is_compared_with_the_checkpoints_copy():
    Path(SNAPSHOTS, "0" * 40, "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(InputError, match="began: its chat template"):
        resume_single_stage(3)
    assert "inputs" not in json.loads(Path("single/run.json").read_text())


def test_commit_is_found_by_the_stored_fingerprint():
    save_model(SNAPSHOTS / ("1" * 40), edit=perturb_parameters)
    Path(SNAPSHOTS.parent, "refs/main").write_text("1" * 40)
    assert grpo.evaluate(model="single", output_dir="again")["status"] == "finished" and resume_single_stage(3) == 3
    assert json.loads(Path("single/model/adapter_config.json").read_text())["revision"] == "0" * 40


def test_first_resume_warns_of_a_new_stop_token(caplog):
    settings = make_recipe_settings(save_chat_model())
    grpo.train(settings, output_dir="run")
    remove_inputs("run")
    for steps in (3, 4):
        grpo.train(settings, output_dir="run", train={"steps": steps})
    assert caplog.text.count("before 0.4.0") == caplog.text.count("also stops at '<end>'") == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rewards": ["length_penalty"]}, []),
        ({"algorithm": "sft"}, []),
        ({"rewards": ["accuracy"]}, ["accuracy has the answer checker's new rules"]),
        ({"rewards": ["length_penalty"], "model.dtype": "bfloat16"}, ["the adapter's full update"]),
        (
            {"rewards": ["boxed_format", {"name": "numeric_closeness", "gate": "boxed_format"}]},
            ["new rules", "relative error", "not called where its gate is 0"],
        ),
        ({"rewards": [lambda completion: len(completion)]}, ["gets no opening <think>"]),
    ],
)
def test_first_resume_lists_the_fixes_that_apply(caplog, overrides, expected):
    settings = make_recipe_settings(save_model("model"))
    grpo.train(settings, output_dir="run", **overrides)
    remove_inputs("run")
    grpo.train(settings, output_dir="run", train={"steps": 3}, **overrides)
    changes = [line for line in caplog.text.splitlines() if line.startswith("  - ")]
    assert len(changes) == len(expected)
    assert all(phrase in change for phrase, change in zip(expected, changes, strict=True))


def test_unstarted_stage_warns_that_its_data_order_differs(caplog):
    shutil.rmtree("staged/stages/rl")
    grpo.train("staged.yaml", output_dir="staged")
    assert "continues from the data position" in caplog.text
    positions = json.loads(Path("staged/stages/rl/run.json").read_text())["data_positions"]
    assert list(positions.values()) == [4]


def test_changed_data_is_accepted_once_and_only_with_a_reading_change(monkeypatch, caplog):
    patch_data_digest(monkeypatch, "1", [])
    with pytest.raises(InputError, match=r"data\.train has other content"):
        resume_single_stage(3)
    patch_data_digest(monkeypatch, "", [READING_CHANGE])
    assert (resume_single_stage(3), resume_single_stage(4), caplog.text.count(READING_CHANGE)) == (3, 4, 1)
    patch_data_digest(monkeypatch, "2", [READING_CHANGE])
    with pytest.raises(InputError, match=r"data\.train has other content"):
        resume_single_stage(5)


def test_only_new_data_keys_are_accepted_with_a_reading_change():
    stored = json.loads(Path("single/run.json").read_text())["identity"]
    current = stored | {"data.new_key": True, "data.system": "be brief", "train.new_key": True}
    changes = list_differences(stored, restore_identity(RunDirectory(Path("single")), current, [READING_CHANGE]))
    assert [change.split()[0] for change in changes] == ["data.system", "train.new_key"]


def test_derived_rows_and_later_stages_survive_a_reading_change(monkeypatch, caplog):
    monkeypatch.chdir("functions")
    script = runpy.run_path("script.py")
    patch_data_digest(monkeypatch, "1", [READING_CHANGE])
    for change in ({"derive.attempted": 3}, {"train.steps": 3}, {"train.lr": 0.5}):
        with pytest.raises(InputError, match="other settings"):
            grpo.train(script["SETTINGS"] | {"stages": script["STAGES"]}, output_dir="staged", stages={"warm": change})
    for steps in (3, 4):
        script["train_staged"](steps)
    expected = json.loads(Path("next_steps.json").read_text())["staged"][-1]
    assert read_jsonl(Path("staged/metrics.jsonl"))[-1]["reward"] == pytest.approx(expected["reward"])
    assert READING_CHANGE in caplog.text and len(list(Path("staged/derived").iterdir())) == 1


def test_stages_that_stored_a_credential_resume_to_the_expected_steps(monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "format1_credential", "credential"))
    for steps in (3, 4):
        grpo.train("staged.yaml", output_dir="staged", **{"stages.rl.train.steps": steps})
    expected_lines = json.loads(Path("next_steps.json").read_text())
    for line, expected in zip(read_jsonl(Path("staged/metrics.jsonl"))[-2:], expected_lines, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("stored", "current", "is_same"),
    [
        ({"a.url": "https://me:plain@host/v1"}, {"a.url": f"https://me:{REDACTED}@host/v1"}, True),
        ({"a.url": "https://me:plain@host/v1"}, {"a.url": f"https://me:{REDACTED}@host/v2"}, False),
        ({"a.list": [{"key": "plain", "n": 1}]}, {"a.list": [{"key": REDACTED, "n": 1}]}, True),
        ({"a.list": [{"key": "plain", "n": 1}]}, {"a.list": [{"key": REDACTED, "n": 2}]}, False),
        ({"a.headers.X-Key": "plain"}, {"a.headers.X-Key": REDACTED}, True),
        ({"a.api_key": "plain"}, {}, False),
    ],
)
def test_redacted_value_matches_the_stored_one_and_is_never_shown(stored, current, is_same):
    changes = list_differences(stored, current)
    assert (not changes) == is_same and "plain" not in str(changes)
