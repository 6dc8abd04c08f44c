"""Digests of rewards that are defined in a notebook or a REPL are equal across kernel restarts."""

import ast
import linecache
import uuid

import pytest
import torch

from grpo.run.function_digests import compute_function_digest
from grpo.run.variable_digests import LARGE_NETWORK_SIZE, VariableDigests


@pytest.fixture
def run_cells(monkeypatch):
    """Return a function that executes cells in a new namespace, as IPython does, and returns its `reward`."""

    def run_cells(*cells, has_source=True, **variables):
        namespace = {"__name__": "__main__", "_ih": ["", "a syntax error"]} | variables
        for cell in cells:
            filename = f"/missing/ipykernel_{uuid.uuid4().int}/1.py" if has_source else "<stdin>"
            if has_source:
                namespace["_ih"].append(cell)
                monkeypatch.setitem(linecache.cache, filename, (len(cell), None, cell.splitlines(True), filename))
            exec(compile(cell, filename, "exec"), namespace)
        return namespace["reward"]

    return run_cells


def compute_digests(reward):
    return {"function": compute_function_digest(reward)} | VariableDigests(reward, "reward", None).compute_digests()


@pytest.mark.parametrize("has_source", [True, False])
def test_digest_depends_only_on_code_and_variables(run_cells, has_source):
    def compute_cell_digests(scale, operator="*"):
        cells = f"SCALE = {scale}", f"def reward(completion): return len(completion) {operator} SCALE"
        return compute_digests(run_cells(*cells, has_source=has_source))

    expected = compute_cell_digests(1)
    assert expected["function"].startswith("sha256:source:") == has_source
    assert compute_cell_digests(1) == expected
    assert compute_cell_digests(2) != expected != compute_cell_digests(1, "+")


def test_volatile_global_of_an_earlier_cell_is_ignored(run_cells):
    cells = "import uuid\nRUN_ID = uuid.uuid4().hex", "LOG = f'{RUN_ID}.log'", "reward = lambda completion: print(LOG)"
    assert compute_digests(run_cells(*cells)) == compute_digests(run_cells(*cells))


@pytest.mark.parametrize("expression", ["trainer.steps", "len([trainer])"])
def test_previous_trainer_is_ignored(run_cells, expression):
    trainer = type("Trainer", (), {"__module__": "grpo.training.trainer"})()
    trainer.steps = 3
    cell = f"def reward(completion): return {expression}"
    assert compute_digests(run_cells(cell, trainer=trainer)) == compute_digests(run_cells(cell))


def test_objects_that_raise_or_have_addresses_give_stable_digests(run_cells):
    cell = (
        "import datasets, numpy\n"
        "class Proxy:\n"
        "    def __getattribute__(self, name): raise RuntimeError(name)\n"
        "STATE = Proxy(), numpy.array([object()]), datasets.Dataset.from_list([{'a': 1}]), SCALE\n"
        "def reward(completion): return len(STATE)"
    )
    rewards = [run_cells(cell, SCALE=scale) for scale in (1, 1, 2)]
    first, same, other = map(compute_digests, rewards)
    assert first == same != other


def test_large_network_has_one_digest_of_its_weights(run_cells):
    network = torch.nn.Linear(LARGE_NETWORK_SIZE // 4, 4, dtype=torch.bfloat16)
    reward = run_cells("def reward(completion): return model(completion)", model=network)
    before = compute_digests(reward)
    assert compute_digests(reward) == before
    network.weight.data += 1
    assert [path for path, _ in compute_digests(reward).items() - before.items()] == ["reward.model.parameter_sample"]


def test_source_is_not_parsed_again_for_each_function(run_cells, monkeypatch):
    helpers = "".join(f"def helper_{index}(): return helper_{index + 1}\n" for index in range(10))
    reward = run_cells(f"{helpers}def reward(completion): return helper_0  # {uuid.uuid4()}")
    sources, parse = [], ast.parse
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", lambda source: sources.append(source) or parse(source))
        assert len(compute_digests(reward)) == 12
    assert sum("helper_0" in source for source in sources) == 2  # once for definitions, once for assignments
