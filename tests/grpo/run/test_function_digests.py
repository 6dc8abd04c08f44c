"""Resuming a run whose rewards were passed as Python functions."""

import json
import runpy
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest

from grpo.errors import InputError
from grpo.run import config_identity, function_digests
from grpo.run.function_digests import compute_function_digest, hash_bytecode
from tests.helpers.models import read_jsonl

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
DEFINITIONS = """
import functools

def scaled(function):
    @functools.wraps(function)
    def wrapper(completion):
        return 2 * function(completion)
    return wrapper

@scaled
def decorated(completion):
    return sum(character > "a" for character in f"{completion!r:>4}")

first, second, steps = lambda completion: completion < "b", lambda completion: 0.5, 10
"""


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "format1_python311", tmp_path / "moved"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(STORED_DIRECTORY / "format1" / "hub"))


def run_script(run, steps, old="", new=""):
    Path("script.py").write_text((STORED_DIRECTORY / "format1_python311" / "script.py").read_text().replace(old, new))
    return runpy.run_path("script.py")[f"train_{run}"](steps)


def compute_digests(path, source):
    path.write_text(source)
    namespace = runpy.run_path(str(path))
    return {name: compute_function_digest(namespace[name]) for name in ("decorated", "first", "second")}


@pytest.mark.parametrize("run", ["single", "staged"])
def test_run_stored_under_python_311_resumes_to_the_expected_steps(stored_runs, caplog, run):
    run_script(run, 3)
    assert "reward varied by its Python 3.11 bytecode" in caplog.text
    caplog.clear()
    run_script(run, 4)
    assert "bytecode" not in caplog.text
    expected_steps = json.loads(Path("next_steps.json").read_text())[run]
    for record, expected in zip(read_jsonl(Path(run, "metrics.jsonl"))[-2:], expected_steps, strict=True):
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    with pytest.raises(InputError, match=r"rewards\.0\.file has other content"):
        run_script(run, 5, "% 97", "% 89")


def test_rejected_resume_records_no_digest(stored_runs):
    with pytest.raises(InputError, match=r"train\.lr was"):
        run_script("single", 3, '"lr": 0.01', '"lr": 0.02')
    assert "function_digests" not in json.loads(Path("single/run.json").read_text())


def test_bytecode_digest_from_this_interpreter_is_still_compared(stored_runs, monkeypatch, caplog):
    shutil.rmtree("single")
    with monkeypatch.context() as patch:
        patch.setattr(config_identity, "compute_function_digest", lambda function: f"sha256:{hash_bytecode(function)}")
        run_script("single", 1)
    with pytest.raises(InputError, match=r"rewards\.0\.file has other content"):
        run_script("single", 2, "% 97", "% 89")
    assert run_script("single", 2)["steps"] == 2 and "bytecode" not in caplog.text


def test_digests_are_the_same_under_every_interpreter(tmp_path):
    """These values were computed under Python 3.14 and 3.15."""
    digests = compute_digests(tmp_path / "rewards_file.py", DEFINITIONS)
    assert {name: digest[:26] for name, digest in digests.items()} == {
        "decorated": "sha256:source:55f5263cfc80",
        "first": "sha256:source:40f2fbe81bdc",
        "second": "sha256:source:bfe59b325b0e",
    }


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("import functools", "# a comment\n\nimport os, functools", set()),
        ('> "a" for', ">  'a'  # a comment\n for", set()),
        (", 10", ", 20", set()),
        ('> "a"', '>= "a"', {"decorated"}),
        ("2 * function", "3 * function", {"decorated"}),
        ('< "b"', '> "b"', {"first"}),
        ("0.5", "0.25", {"second"}),
    ],
)
def test_digest_changes_only_with_the_function(tmp_path, old, new, changed):
    before = compute_digests(tmp_path / "before.py", DEFINITIONS)
    after = compute_digests(tmp_path / "after.py", DEFINITIONS.replace(old, new))
    assert {name for name in before if before[name] != after[name]} == changed


def test_function_without_source_is_digested_by_bytecode():
    first, second = (compute_function_digest(eval(f"lambda completion: {value}")) for value in (1, 2))
    assert first != second and first.startswith(f"sha256:{function_digests.PYTHON_VERSION}:")
