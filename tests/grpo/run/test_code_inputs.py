"""A resume compares what a reward reads: its variables, and the local modules that it imports."""

import json
import random
import runpy
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import grpo
from grpo.errors import InputError
from grpo.run.local_imports import compute_module_digests
from grpo.run.variable_digests import VariableDigests
from tests.helpers.models import make_recipe_settings
from tests.helpers.processes import ENVIRONMENT

HEADER = """
import argparse, collections, dataclasses, datetime, enum, functools, logging, os, re, tempfile, threading, time, uuid
import numpy, pandas, torch
from rewards import Reward, accuracy
"""
# Each defines `reward`, which depends on VALUE.
DEFINITIONS = {
    "global": "LIMIT = VALUE\ndef reward(completion): return LIMIT",
    "closure": "def build(limit): return lambda completion: limit\nreward = build(VALUE)",
    "default": "def reward(completion, limit=globals()['VALUE']): return limit",
    "partial keyword": "reward = functools.partial(lambda completion, limit: limit, limit=VALUE)",
    "partial position": "reward = functools.partial(lambda limit, completion: limit, VALUE)",
    "helper": "def get_limit(): return VALUE\ndef reward(completion): return sum(get_limit() for _ in completion)",
    "cached helper": "@functools.cache\ndef get_limit(): return VALUE\ndef reward(completion): return get_limit()",
    "object": "class A:\n def __call__(self, completion): return self.limit\nreward = A(); reward.limit = VALUE",
    "slots": "@dataclasses.dataclass(slots=True)\nclass A:\n limit: int\n def __call__(self, completion): return 1\n"
    "reward = A(VALUE)",
    "class attribute": "class A:\n limit = VALUE\nclass B(A):\n def score(self, completion): return self.limit\n"
    "reward = B().score",
    "function attribute": "def reward(completion): return reward.limit\nreward.limit = VALUE",
    "Reward": "reward = Reward(lambda completion, limit: limit).using(limit=VALUE)",
    "built-in": "reward = accuracy.using(rules={'rounding': VALUE})",
    "item": "CONFIG = {'limit': VALUE}\ndef reward(completion): return CONFIG['limit']",
    "get": "CONFIG = {'limit': VALUE}\ndef reward(completion): return CONFIG.get('limit', 0)",
    "next to a timestamp": "CONFIG = {'limit': VALUE, 'start': time.time()}\nLIMIT = CONFIG['limit']\n"
    "def reward(completion): return LIMIT",
    "nested": "TABLE = {'a': [{'b': {(1, VALUE)}}]}\ndef reward(completion): return len(TABLE)",
    "large table": "TABLE = dict.fromkeys(range(999), 0) | {500: VALUE}\ndef reward(completion): return len(TABLE)",
    "namespace": "args = argparse.Namespace(limit=VALUE)\ndef reward(completion): return args.limit",
    "pattern": "search = re.compile('a' * VALUE).search\ndef reward(completion): return bool(search(completion))",
    "array": "ARRAY = numpy.full(3, VALUE)\ndef reward(completion): return ARRAY.sum()",
    "data frame": "TABLE = pandas.DataFrame({'a': ['x'], 'b': [VALUE]})\ndef reward(completion): return TABLE.b[0]",
    "library mapping": "CONFIG = collections.ChainMap({'a': collections.ChainMap({'limit': VALUE})})\n"
    "def reward(completion): return CONFIG['a']['limit']",
    "network": "NET = torch.nn.Linear(1, 1, bias=False); NET.weight.data.fill_(VALUE)\nreward = lambda completion: NET",
    "tensor": "TENSOR = torch.tensor([0.5, VALUE]).bfloat16()\nreward = lambda completion: TENSOR[1]",
    "enum": "MODE = enum.Enum('Mode', 'a b')(VALUE)\ndef reward(completion): return MODE.value",
    "cycle": "ITEMS = [VALUE]; ITEMS.append(ITEMS)\ndef reward(completion): return len(ITEMS)",
    "no source": "reward = eval('lambda completion: completion in {(\"a\", %d)}' % VALUE)",
}
# In these, the reward does not depend on VALUE.
UNRELATED_DEFINITIONS = {
    "unread setting": "args = argparse.Namespace(steps=VALUE, limit=1)\ndef reward(completion): return args.limit",
    "unread item": "CONFIG = {'steps': VALUE, 'limit': 1}\ndef reward(completion): return CONFIG['limit']",
    "unread by get": "CONFIG = {'steps': VALUE}\ndef reward(completion): return CONFIG.get('limit', 1)",
    "log path": "STAMP = datetime.datetime.now().strftime('%f')\nif True: LOG = f'{STAMP}-{VALUE}.log'\n"
    "START, COUNT = time.perf_counter(), 1\nNAME = uuid.uuid4().hex\n"
    "def reward(completion): return print(LOG, NAME, START)",
    "job": "JOB = os.environ.get('SLURM_JOB_ID', VALUE)\ndef reward(completion): return print(JOB)",
    "port": "JUDGE_HOST, PORT = f'node{VALUE}', VALUE\ndef reward(completion): return print(JUDGE_HOST, PORT)",
    "credential": "API_KEY = f'sk-{VALUE}'\ndef reward(completion): return len(API_KEY)",
    "address": "URL = f'http://node{VALUE}.example:80/v1'\ndef reward(completion): return len(URL)",
    "process state": "STATE = time.time(), datetime.datetime.now(), threading.Lock(), logging.getLogger(), object()\n"
    "DIRECTORY = tempfile.TemporaryDirectory(); NAME = DIRECTORY.name; DIRECTORY.cleanup()\n"
    "def reward(completion): return len(STATE) + len(NAME)",
    "assigned": "MODEL = VALUE\ndef reward(completion):\n global MODEL\n MODEL = MODEL or 1\n return 1",
}
STATEFUL_DEFINITION = """
STATE, CACHE = {"calls": 0, "scale": SCALE}, {}

def reward(completion):
    STATE.update(calls=STATE["calls"] + 1)
    return CACHE.setdefault(completion, STATE["scale"] * len(completion))
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in [name for name in sys.modules if name.startswith("local_")]:
        del sys.modules[name]


def define_reward(source, **variables):
    """Execute `source` and return its `reward`. Each call creates new objects, as a new process would."""
    path = Path(f"script_{uuid.uuid4().hex}.py").resolve()
    path.write_text(HEADER + source)
    namespace = {"__name__": "script"} | variables
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    return namespace["reward"]


def compute_digests(source, value):
    return VariableDigests(define_reward(source, VALUE=value), "reward", None).compute_digests()


def train_with_reward(model, reward, steps, **overrides):
    overrides = {"rewards": [reward], "train.steps": steps, "output_dir": "run"} | overrides
    return grpo.train(make_recipe_settings(model), **overrides)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_digest_depends_on_the_value(name):
    first, same, other = (compute_digests(DEFINITIONS[name], value) for value in (1, 1, 2))
    assert first == same and any(first[path] != other[path] for path in first.keys() & other.keys())


@pytest.mark.parametrize("name", UNRELATED_DEFINITIONS)
def test_digest_ignores_values_that_cannot_affect_the_score(name):
    assert compute_digests(UNRELATED_DEFINITIONS[name], 1) == compute_digests(UNRELATED_DEFINITIONS[name], 2)


@pytest.mark.parametrize("seed", range(20))
def test_digest_depends_on_any_leaf_of_a_random_structure(seed):
    def build_value(leaf):
        generator = random.Random(seed)
        for _ in range(generator.randint(1, 8)):
            items = [generator.random() for _ in range(generator.choice([0, 3, 70]))]
            items.insert(generator.randint(0, len(items)), leaf)
            leaf = generator.choice([list, tuple, lambda values: dict(enumerate(values))])(items)
        return leaf

    first, same, other = (compute_digests(DEFINITIONS["global"], build_value(leaf)) for leaf in (b"a", b"a", b"b"))
    assert first == same and any(first[path] != other[path] for path in first.keys() & other.keys())


def test_deep_and_exponential_structures_are_bounded():
    deep, wide = [], []
    for _ in range(5000):
        deep, wide = [deep], [wide, wide]
    assert compute_digests(DEFINITIONS["global"], deep) != compute_digests(DEFINITIONS["global"], wide)


@pytest.mark.parametrize("name", ["closure", "partial keyword", "object"])
def test_changed_variable_is_rejected_and_never_stored(tiny, name):
    train_with_reward(tiny(), define_reward(DEFINITIONS[name], VALUE=31415926), 1)
    assert "31415926" not in Path("run/run.json").read_text()
    for steps in (1, 2):
        with pytest.raises(InputError, match=r"the variable rewards\.0\.limit has another value"):
            train_with_reward(tiny(), define_reward(DEFINITIONS[name], VALUE=2), steps)
    assert train_with_reward(tiny(), define_reward(DEFINITIONS[name], VALUE=31415926), 2)["steps"] == 2

    state = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(state | {"ignored_variables": ["rewards.0.limit"]}))
    assert train_with_reward(tiny(), define_reward(DEFINITIONS[name], VALUE=2), 3)["steps"] == 3


@pytest.mark.parametrize("overrides", [{}, {"stages": {"first": {"train.steps": 1}, "second": {}}}], ids=str)
def test_only_unmutated_variables_are_compared(tiny, overrides):
    def resume_run(reward, steps):
        length = {"stages.second.train.steps" if overrides else "train.steps": steps}
        return grpo.train(make_recipe_settings(tiny()) | overrides, rewards=[reward], output_dir="run", **length)[
            "status"
        ]

    reward = define_reward(STATEFUL_DEFINITION, SCALE=1)
    assert (
        resume_run(reward, 1)
        == resume_run(reward, 2)
        == resume_run(define_reward(STATEFUL_DEFINITION, SCALE=1), 3)
        == "finished"
    )
    with pytest.raises(InputError, match=r"rewards\.0\.STATE\[\w+\] has another value"):
        resume_run(define_reward(STATEFUL_DEFINITION, SCALE=2), 4)


def test_cache_that_is_reloaded_from_disk_resumes_after_a_kill(tiny):
    Path("cached.py").write_text(
        "import os, pathlib\n"
        "FILE = pathlib.Path('cache.txt')\n"
        "CACHE = FILE.read_text().split() if FILE.exists() else []\n"
        "def reward(completion, trainer_state):\n"
        "    if trainer_state.global_step == 1 and 'KILL_AT_STEP_2' in os.environ:\n"
        "        os.kill(os.getpid(), 9)\n"
        "    CACHE.append('entry')\n"
        "    FILE.write_text(' '.join(CACHE))\n"
        "    return len(completion)\n"
    )
    overrides = {"rewards": ["cached.py:reward"], "train.save_every": 1, "output_dir": "run"}
    program = [sys.executable, "-c", f"import grpo; grpo.train({make_recipe_settings(tiny())}, **{overrides})"]
    assert subprocess.run(program, env=ENVIRONMENT | {"KILL_AT_STEP_2": "1"}).returncode == -signal.SIGKILL
    assert grpo.train(make_recipe_settings(tiny()), **overrides)["steps"] == 2


def test_reward_file_may_move_but_not_read_another_setting(tiny, monkeypatch):
    source = "import os\nHERE, SCALE = os.path.dirname(__file__), os.environ['SCALE']\n"
    for directory in ("first", "moved"):
        Path(directory).mkdir()
        Path(directory, "mine.py").write_text(source + "def reward(completion): return len(HERE) * int(SCALE)")
    monkeypatch.setenv("SCALE", "1")
    train_with_reward(tiny(), "first/mine.py:reward", 1)
    assert train_with_reward(tiny(), "moved/mine.py:reward", 2)["steps"] == 2
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(InputError, match=r"rewards\.0\.SCALE"):
        train_with_reward(tiny(), "moved/mine.py:reward", 3)


def test_reward_with_a_timeout_is_compared_by_its_scalars(tiny, monkeypatch):
    source = "import os\nSCALE, CACHE = os.environ['SCALE'], os.environ['CACHE'].split()\n"
    Path("mine.py").write_text(source + "def reward(completion): return len(CACHE) * int(SCALE)")

    def resume_run(steps, scale, cache):
        monkeypatch.setenv("SCALE", scale)
        monkeypatch.setenv("CACHE", cache)
        return train_with_reward(tiny(), {"name": "mine.py:reward", "timeout": 60}, steps)["steps"]

    assert (resume_run(1, "1", "a"), resume_run(2, "1", "b c")) == (1, 2)
    with pytest.raises(InputError, match=r"rewards\.0\.SCALE"):
        resume_run(3, "2", "a")


def test_later_run_in_the_same_process_uses_the_edited_reward_in_its_workers(tiny):
    for value in (1, 2):
        Path("mine.py").write_text(f"def reward(completion): return {value}")
        train_with_reward(tiny(), {"name": "mine.py:reward", "timeout": 60}, 1, output_dir=f"run{value}")
        assert json.loads(Path(f"run{value}/metrics.jsonl").read_text())["reward"] == value


@pytest.mark.parametrize("importer", ["file", "function", "advantage"])
def test_edited_local_module_is_rejected(tiny, importer):
    Path("local_limits.py").write_text("LIMIT = 1")
    Path("local_helper.py").write_text("def get_limit():\n    from local_limits import LIMIT\n    return LIMIT")
    Path("mine.py").write_text(
        "import local_helper\n"
        "def reward(completion): return local_helper.get_limit()\n"
        "def estimate(rewards): return [local_helper.get_limit() for _ in rewards]\n"
    )
    sys.path.append(str(Path.cwd()))
    reward = runpy.run_path("mine.py")["reward"] if importer == "function" else "mine.py:reward"
    overrides = {"rewards": ["accuracy"], "algorithm.advantage": "mine.py:estimate"} if importer == "advantage" else {}
    train_with_reward(tiny(), reward, 1, **overrides)
    Path("local_unused.py").write_text("LIMIT = 2")
    assert train_with_reward(tiny(), reward, 2, **overrides)["steps"] == 2
    Path("local_limits.py").write_text("LIMIT = 2")
    with pytest.raises(InputError, match="the module local_limits has other content"):
        train_with_reward(tiny(), reward, 3, **overrides)


def test_second_run_in_a_process_executes_the_edited_module(tiny):
    Path("mine.py").write_text("from local_limits import LIMIT\ndef reward(completion): return LIMIT")
    for limit in (1, 2):
        Path("local_limits.py").write_text(f"LIMIT = {limit}")
        train_with_reward(tiny(), "mine.py:reward", 1, output_dir=f"run{limit}")
        assert json.loads(Path(f"run{limit}/metrics.jsonl").read_text())["reward"] == limit


def test_modules_are_found_through_packages_without_executing_them():
    sources = {
        "local_package/__init__.py": "raise SystemExit",
        "local_package/first.py": "import json, numpy, rewards\nfrom . import second\nfrom .inner.third import NAME",
        "local_package/second.py": "import importlib\nimportlib.import_module('local_dynamic')",
        "local_package/inner/third.py": "from ..first import *",
        "local_package/unused.py": "",
        "local_dynamic.py": "not Python",
    }
    for name, source in sources.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)
    sys.path.append(str(Path.cwd()))
    expected = {"local_dynamic", "local_package"} | {f"local_package.{n}" for n in ("first", "second", "inner.third")}
    assert set(compute_module_digests(["local_package.first"])) == expected
