"""A recipe.yaml from an earlier release loads everywhere, and a renamed key in a user's recipe is an error."""

import copy
import re
import shutil
from pathlib import Path

import pytest

from grpo.compare.grid import expand_grid
from grpo.compare.grouping import group_runs, list_differing_keys
from grpo.config import dump_recipe_yaml, load_recipe, parse_override
from grpo.config.loader import parse_yaml
from grpo.errors import InputError
from grpo.report.history import read_history
from grpo.run.config_identity import compute_run_identity
from grpo.run.directory import read_recipe
from tests.helpers.runs import write_fake_run

OLD_NAME, NEW_NAME = "reward_patience", "reward_abort_timeout"
STORED_RECIPES = sorted((Path(__file__).parents[2] / "stored").glob("*/*/**/recipe.yaml"))
STAGES = {"stages": {"first": {}, "second": {"train.reward_abort_timeout": None}}}


def write_old_recipe(path, recipe):
    """Store `recipe` with the key name that releases up to 0.4.0 used."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dump_recipe_yaml(recipe).replace(NEW_NAME, OLD_NAME))
    return path


def load_quickstart(timeout, **overrides):
    return load_recipe({"extends": "quickstart", f"train.{NEW_NAME}": timeout}, overrides.items())


@pytest.mark.parametrize("path", STORED_RECIPES, ids=lambda path: str(path).rpartition("stored/")[2])
def test_recipes_of_earlier_releases_load(path):
    recipe = load_recipe(path)
    assert {stage.train.reward_abort_timeout for stage in recipe.stages.values() or [recipe]} == {120}
    settings = repr(read_recipe(path.parent))
    assert OLD_NAME not in settings and settings.count(NEW_NAME) == path.read_text().count(OLD_NAME)


@pytest.mark.parametrize("overrides", [{}, STAGES], ids=["single", "stages"])
@pytest.mark.parametrize("timeout", [7, None])
def test_stored_recipe_keeps_its_value_as_a_file_a_copy_or_a_mapping(tmp_path, timeout, overrides):
    expected = load_quickstart(timeout, **overrides)
    path = write_old_recipe(tmp_path / "run" / "recipe.yaml", expected)
    assert load_recipe(path) == load_recipe(shutil.copy(path, tmp_path / "copy.yaml")) == expected
    assert read_recipe(path.parent) == parse_yaml(dump_recipe_yaml(expected), "")
    mapping = parse_yaml(path.read_text(), "")
    original = copy.deepcopy(mapping)
    assert load_recipe(mapping) == expected and mapping == original


def test_stored_recipe_is_a_base_that_later_layers_override(tmp_path):
    write_old_recipe(tmp_path / "run" / "recipe.yaml", load_quickstart(7, **STAGES))
    (tmp_path / "mine.yaml").write_text(f"extends: run/recipe.yaml\nstages.second.train.{NEW_NAME}: 9")

    def list_timeouts(*overrides):
        return [
            stage.train.reward_abort_timeout for stage in load_recipe(tmp_path / "mine.yaml", overrides).stages.values()
        ]

    assert list_timeouts() == [7, 9]
    assert list_timeouts((f"train.{NEW_NAME}", 11)) == [11, 11]


@pytest.mark.parametrize(
    "text",
    [
        f"extends: quickstart\ntrain: {{{OLD_NAME}: 5}}",
        f"extends: quickstart\ntrain.{OLD_NAME}: null",
        f"extends: quickstart\nstages: {{first: {{train: {{{OLD_NAME}: 5}}}}}}",
        f"extends: quickstart\nstages: [{{train: {{{OLD_NAME}: 5}}}}]",
        f"extends: run/recipe.yaml\ntrain: {{{OLD_NAME}: 5}}",
        f"model: example/tiny\ntrain: {{steps: 1, {OLD_NAME}: 5}}",
    ],
)
def test_old_key_in_a_user_recipe_names_the_new_key(tmp_path, text):
    write_old_recipe(tmp_path / "run" / "recipe.yaml", load_quickstart(7))
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=f"train.{OLD_NAME} was renamed. Use train.{NEW_NAME}"):
        load_recipe(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("key", [f"train.{OLD_NAME}", f"stages.first.train.{OLD_NAME}"])
def test_old_key_in_an_override_names_the_new_key(tmp_path, key):
    for recipe in ("quickstart", write_old_recipe(tmp_path / "recipe.yaml", load_quickstart(7))):
        with pytest.raises(InputError, match=f"Use train.{NEW_NAME}"):
            load_recipe(recipe, [parse_override(f"{key}=5")])


@pytest.mark.parametrize("overlap", [False, True])
def test_overlap_becomes_max_staleness_with_the_same_identity(tmp_path, overlap):
    expected, path = load_quickstart(7, **{"rollout.max_staleness": int(overlap)}), tmp_path / "recipe.yaml"
    path.write_text(re.sub(r"max_staleness: \d", f"overlap: {str(overlap).lower()}", dump_recipe_yaml(expected)))
    assert "overlap" in path.read_text() and load_recipe(path) == expected
    identity = compute_run_identity(expected, {})
    assert identity["rollout.overlap"] is overlap and "rollout.max_staleness" not in identity
    with pytest.raises(InputError, match=r"Use rollout\.max_staleness, which is 1 for true and 0 for false"):
        load_recipe("quickstart", [("rollout.overlap", overlap)])


def test_stored_recipe_with_both_keys_is_rejected(tmp_path):
    path = write_old_recipe(tmp_path / "recipe.yaml", load_quickstart(7))
    path.write_text(path.read_text().replace(f"  {OLD_NAME}:", f"  {NEW_NAME}: 9\n  {OLD_NAME}:"))
    with pytest.raises(InputError, match="was renamed"):
        load_recipe(path)


def test_comparison_groups_an_old_run_with_a_new_seed(tmp_path):
    paths = [write_fake_run(tmp_path / str(seed), [0.1, 0.2], {"train.seed": seed}) for seed in (0, 1)]
    write_old_recipe(paths[0] / "recipe.yaml", load_recipe(paths[0] / "recipe.yaml"))
    old_text = (paths[0] / "recipe.yaml").read_text()
    (paths[0] / "recipe.yaml").write_text(re.sub(r"  (revision|use_rslora|modules_to_save):.*\n", "", old_text))
    runs = [read_history(path) for path in paths]
    assert list_differing_keys(runs) == []
    assert list(group_runs(runs, split_by_rewards=True).values()) == [runs]


def test_grid_over_the_new_key_reuses_runs_named_after_the_old_key(tmp_path):
    arguments = ["recipe=quickstart", f"train.{NEW_NAME}=7,9"]
    for index, spec in enumerate(expand_grid(arguments, tmp_path)):
        write_old_recipe(tmp_path / "runs" / f"old{index}" / "recipe.yaml", spec.recipe)
    assert [spec.directory.name for spec in expand_grid(arguments, tmp_path)] == ["old0", "old1"]
