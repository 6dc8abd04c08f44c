"""Values that only a recipe from Python can hold: reward callables and in-memory datasets."""

import linecache
from functools import partial

import pytest

import rewards
from grpo.config import dump_recipe_yaml, load_recipe
from grpo.config.fields import check_secrets_restored
from grpo.config.loader import parse_yaml
from grpo.errors import InputError
from grpo.orchestration.scoring import build_scorer
from grpo.run.config_identity import compute_run_identity
from grpo.run.input_digests import CodeDigests
from rewards import RewardError, build_group_batch

CELL = """
def score_length(completion, scale=1):
    return scale * len(completion)

async def score_async(completions, **kwargs):
    return [len(completion) for completion in completions]

class LengthReward:
    is_builtin = True  # an attribute of this name has no meaning

    def __call__(self, completions, **kwargs):
        return [len(completion) for completion in completions]

    def score(self, completion):
        return len(completion)

score_lambda = lambda completion: len(completion)
"""


def load_with_rewards(*functions):
    return load_recipe("quickstart", [("rewards", list(functions))])


def score_completion(recipe, text):
    batch = build_group_batch({}, "Question", [text], [[1] * len(text)], [True])
    (score,) = build_scorer(recipe.rewards).start_scoring(batch)()
    return {label: outcome.value for label, outcome in score.outcomes.items()}


def run_cell(source, filename, has_source, monkeypatch):
    """Execute `source` as IPython does: no file exists, and the source is in linecache only."""
    if has_source:
        monkeypatch.setitem(linecache.cache, filename, (len(source), None, source.splitlines(True), filename))
    namespace = {"__name__": "__main__"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("has_source", [False, True])
@pytest.mark.parametrize("filename", ["<ipython-input-1-0a1b2c3d4e5f>", "/tmp/ipykernel_7/123.py", "<string>"])
def test_callables_from_a_notebook_cell_are_scored_and_hashed(filename, has_source, monkeypatch):
    cell = run_cell(CELL, filename, has_source, monkeypatch)
    recipe = load_with_rewards(
        *(cell[name] for name in ("score_length", "score_async", "score_lambda")),
        partial(cell["score_length"], scale=2),
        cell["LengthReward"](),
        {"name": cell["LengthReward"]().score, "weight": 0.5},
    )
    expected = {"score_length": 3, "score_async": 3, "<lambda>": 3, "partial": 6, "LengthReward": 3, "score": 3}
    assert score_completion(recipe, "abc") == expected
    stored_names = [item["name"] for item in parse_yaml(dump_recipe_yaml(recipe), "")["rewards"]]
    assert [name.rpartition(":")[2] for name in stored_names] == list(expected)
    assert compute_run_identity(recipe, {})["rewards.0.file"].startswith("sha256:")
    CodeDigests(recipe, build_scorer(recipe.rewards))  # a run also hashes the variables that they read


@pytest.mark.parametrize("has_source", [False, True])
def test_rerunning_a_cell_keeps_the_identity_and_editing_it_changes_it(has_source, monkeypatch):
    identities = []
    for index, source in enumerate([CELL, CELL, CELL.replace("scale * len", "scale + len")]):
        cell = run_cell(source, f"<ipython-input-{index}>", has_source, monkeypatch)
        identities.append(compute_run_identity(load_with_rewards(cell["score_length"]), {}))
    assert identities[0] == identities[1] != identities[2]


def test_callables_with_the_same_name_get_numbered_labels():
    functions = [lambda completion: 1, lambda completion: 2, {"name": lambda completion: 3, "label": "<lambda>_2"}]
    recipe = load_with_rewards(*functions, lambda completion: 4)
    assert score_completion(recipe, "a") == {"<lambda>": 1, "<lambda>_3": 2, "<lambda>_2": 3, "<lambda>_4": 4}
    with pytest.raises(RewardError, match="Two rewards"):
        build_scorer(load_with_rewards(rewards.length_penalty, rewards.length_penalty).rewards)


def test_partial_of_a_builtin_reward_sets_its_options():
    recipe = load_with_rewards(partial(rewards.length_penalty, tokens=2))
    assert score_completion(recipe, "abcd") == {"length_penalty": -2}


@pytest.mark.parametrize("function", [lambda completion: 1, partial(lambda completion, value: value, value=1)])
def test_stored_recipe_asks_for_its_callable_again(function):
    stored = parse_yaml(dump_recipe_yaml(load_with_rewards(function)), "")
    with pytest.raises(RewardError, match="was passed as a Python callable"):
        build_scorer(load_recipe(stored).rewards)


@pytest.mark.parametrize("container", [list, dict])
@pytest.mark.parametrize("stages", [{}, {"first": {}, "second": {"data.train.limit": 2}}])
def test_loading_never_reads_copies_or_prints_in_memory_rows(container, stages):
    def fail(*_):
        pytest.fail("The rows were accessed.")

    rows = type("Rows", (container,), dict.fromkeys(["__iter__", "__repr__", "__eq__", "items"], fail))()
    source = {"name": "<dataset>", "rows": rows}
    overrides = [("data.train", source), ("data.eval", [source]), ("data.train.limit", 3)]
    recipe = load_recipe({"extends": "quickstart", "stages": stages}, overrides)
    for stage in recipe.stages.values() or [recipe]:
        assert stage.data.train.rows is rows and stage.data.eval[0].rows is rows
        check_secrets_restored(stage.data)
    assert " rows" not in dump_recipe_yaml(recipe) + repr(recipe)
    with pytest.raises(InputError, match=r"data\.train\.limit=0"):
        load_recipe("quickstart", [("data.train", source | {"limit": 0})])
