"""Failure handling: one error message with the cause and the fix, a nonzero exit status, and no lost steps."""

import json
import shutil
import signal
import socket
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from tokenizers import Tokenizer
from tokenizers.models import BPE

import grpo
from grpo.cli import main
from grpo.config import extras
from grpo.run import atomic_io
from rewards import Status, Verdict
from rewards.timeouts import enforce_timeout
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import save_model, write_jsonl
from tests.helpers.processes import (
    ROOT,
    assert_same_run,
    count_logged_steps,
    load_final_weights,
    wait_until,
    write_recipe,
)

FAULTY_PLUGINS = """
import asyncio, os, re, time

def _should_fail(trainer_state):
    return trainer_state.global_step == 2 and os.environ.get("INJECT_FAILURE")

def sleep_forever(completion, trainer_state, completion_ids):
    while _should_fail(trainer_state):
        try:
            time.sleep(9)
        except Exception:
            pass
    return sum(completion_ids) % 5

def backtrack_regex(completion, trainer_state, completion_ids):
    if _should_fail(trainer_state):
        re.fullmatch("(a+)+", "a" * 99 + "b")
    return sum(completion_ids) % 5

async def sleep_async(completion, trainer_state, completion_ids):
    await asyncio.sleep(5 * bool(_should_fail(trainer_state)))
    return sum(completion_ids) % 5

def divide_by_zero(completion, trainer_state, completion_ids):
    return sum(completion_ids) % 5 / (not _should_fail(trainer_state))

def return_text(completion, trainer_state, completion_ids):
    return "1.0" if _should_fail(trainer_state) else sum(completion_ids) % 5

def return_none(completion):
    len(completion)

def compute_nan_loss(tokens):
    return tokens.logprobs + float("nan")
"""


@pytest.fixture
def run_train(tiny, tmp_path, monkeypatch, capsys):
    """A function that runs `grpo train` with output_dir=run, asserts the exit status, and returns stderr."""
    monkeypatch.chdir(tmp_path)
    Path("bad.py").write_text(FAULTY_PLUGINS)
    recipe = write_recipe(tmp_path, tiny())

    def run_command(*settings, status=0):
        capsys.readouterr()
        assert main(["train", f"recipe={recipe}", "output_dir=run", *settings]) == status
        stderr = capsys.readouterr().err
        assert stderr.count("error: ") == bool(status)
        return stderr

    return run_command


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.name=./missing/model"], "There is no model directory"),
        (["model.name=truncated"], "Cannot load the model"),
        (["model.name=no_template", "data.chat=true"], "has no chat template. Use an instruct model, or"),
        (["data.train=missing.jsonl"], "missing.jsonl is not a file"),
        (["data.train=empty.jsonl"], "holds no problems"),
        (["data.train=long.jsonl"], "line 2, with 1106. To leave them out"),
        (["data.train=" + ",".join(["a-long-name.jsonl"] * 20)], "a-long-name.jsonl is not a file"),
        (["data.train={name: some/set, path: empty.jsonl}"], "`path` is for a named set"),
        (["num_generations=4"], "Did you mean rollout.group_size?"),
        (["rewards=script.py:reward"], 'Put that under `if __name__ == "__main__":`'),
        (["model.adapter=missing/adapter/here"], "Cannot apply the adapter"),
    ],
)
def test_invalid_input_exits_before_training(run_train, settings, message):
    Path("empty.jsonl").touch()
    Path("script.py").write_text("import grpo; grpo.train('recipe.yaml', output_dir='run')")
    write_jsonl(Path("long.jsonl"), [{"problem": "1"}, {"problem": "1" * 1100}])
    weights = Path(save_model(Path("truncated"))) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:999])
    Path(save_model(Path("no_template")), "chat_template.jinja").unlink()
    assert message in run_train(*settings, status=2)
    assert not count_logged_steps(Path("run"))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("sleep_forever", "sleep_forever has not returned in 1 s, and was stopped at"),
        ("backtrack_regex", "give it a `timeout`"),
        ("sleep_async", "raise train.reward_abort_timeout"),
        ("divide_by_zero", "ZeroDivisionError"),
        ("return_text", "it returned '1.0', which is not a finite number"),
    ],
)
def test_failing_reward_saves_completed_steps_and_resumes(run_train, monkeypatch, reward, message):
    settings = [f"rewards=bad.py:{reward}", "train.steps=4", "train.reward_abort_timeout=1"]
    with monkeypatch.context() as patch:
        patch.setenv("INJECT_FAILURE", "1")
        assert message in run_train(*settings, status=1)
    assert Path("run/checkpoints/step-000002").is_dir()
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0) and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    run_train(*settings)
    run_train(*settings, "output_dir=uninterrupted")
    assert_same_run(Path("run"), Path("uninterrupted"))


def test_reward_that_always_returns_none_is_reported(run_train, capsys):
    assert "In 3 steps every reward returned None" in run_train("rewards=bad.py:return_none", "train.steps=9", status=2)
    assert "return_none gives no number" in run_train(
        "rewards=accuracy,bad.py:return_none", "train.steps=5", "output_dir=b"
    )
    assert main(["reward", "accuracy", "bad.py:return_none", "--audit", "arithmetic"]) == 1
    assert "return_none returns only None" in capsys.readouterr().out


def test_reward_timeout_can_be_added_on_resume_in_any_stage(run_train):
    run_train("rewards=bad.py:sleep_forever", "stages={one: {}, two: {}}")
    run_train("rewards=[{name: bad.py:sleep_forever, timeout: 60}]", "stages={one: {}, two: {train: {steps: 3}}}")
    assert count_logged_steps(Path("run")) == 5


def test_reward_timeout_forwards_a_user_alarm():
    alarms, previous_handler = [], signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
    try:
        with enforce_timeout("mine", 60):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            wait_until(lambda: alarms)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert alarms == [1]


def test_checker_error_in_final_evaluation_saves_a_checkpoint(run_train, monkeypatch):
    def grade_with_error(*_, **__):
        return Verdict(
            Status.ERROR if count_logged_steps(Path("run")) else Status.NO_ANSWER, reason="its judge is down"
        )

    monkeypatch.setattr("grpo.evaluation.grading.grade", grade_with_error)
    assert "its judge is down" in run_train("data.eval={name: arithmetic, size: 2}", status=1)
    assert Path("run/checkpoints/step-000002").is_dir()


def test_judge_error_in_final_evaluation_saves_a_checkpoint(run_train):
    with start_chat_server(lambda body: "{}" if count_logged_steps(Path("run")) < 2 else None) as (url, _):
        judge_settings = [f"eval.judge={{url: '{url}', model: j}}", "eval.rubric={clear: It is.}"]
        assert "status 400" in run_train("data.eval={name: arithmetic, size: 2}", *judge_settings, status=1)
    assert Path("run/checkpoints/step-000002").is_dir()


def test_nan_loss_with_finite_gradient_stops_the_run(run_train):
    assert "The loss is nan, and was not applied. Check" in run_train(
        "algorithm.loss=bad.py:compute_nan_loss", status=1
    )
    assert json.loads(Path("run/summary.json").read_text())["status"].startswith("diverged")


@pytest.mark.parametrize(
    "name", ["model/adapter_model.safetensors", "optimizer/00000.safetensors", "random.pt", "state.json"]
)
def test_single_corrupted_checkpoint_byte_is_detected(run_train, name):
    run_train("train.save_every=1")
    expected_weights, corrupted_path = load_final_weights(Path("run")), Path("run/checkpoints/step-000002") / name
    content = bytearray(corrupted_path.read_bytes())
    content[-2] ^= 1
    corrupted_path.write_bytes(content)
    assert "Move it away to resume from the one before" in run_train("train.steps=3", status=2)
    assert count_logged_steps(Path("run")) == 2
    shutil.move("run/checkpoints/step-000002", "corrupted")
    run_train()
    assert load_final_weights(Path("run")).equal(expected_weights)


def test_full_disk_error_names_the_file(run_train):
    run_train()
    Path("run/samples.jsonl").unlink()
    Path("run/samples.jsonl").symlink_to("/dev/full")
    assert "No space left on device: run/samples.jsonl. Free some space" in run_train("train.steps=3", status=1)


def test_full_disk_error_from_a_rust_library_names_the_file(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space left on device: .*weights"),
        atomic_io.write_atomically(tmp_path / "weights"),
    ):
        Tokenizer(BPE()).save("/dev/full")


def test_missing_extra_error_includes_the_install_command(run_train, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert f"Run: {sys.executable} -m pip install 'deepspeed>=0.20' ninja\n" in run_train(
        "train.zero_stage=2", status=2
    )


@pytest.mark.parametrize(
    ("python", "installed", "message"),
    [
        ((3, 15, 1), None, "vLLM needs Python 3.14, and this is Python 3.15"),
        ((3, 14, 8), None, "-m pip install 'vllm<0.37,>=0.36'"),
        ((3, 14, 8), "0.34.0", "vLLM 0.34.0 is installed, and this release works with vllm<0.37,>=0.36"),
    ],
)
def test_unusable_vllm_is_refused_with_its_fix(run_train, monkeypatch, python, installed, message):
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=python, executable="python"))
    monkeypatch.setattr(extras, "find_spec", lambda name: installed)
    monkeypatch.setattr(extras, "distributions", lambda name: [SimpleNamespace(version=installed)])
    assert message in run_train("rollout.engine=vllm", status=2)


def test_vllm_constants_match_the_project_files():
    (requirement,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    assert Requirement(requirement) == extras.VLLM_REQUIREMENT
    assert (ROOT / ".python-version").read_text().strip() == ".".join(map(str, extras.VLLM_PYTHON))


def test_port_in_use_is_refused_before_vllm_starts(tiny, monkeypatch, capsys):
    monkeypatch.setattr("grpo.config.extras.find_spec", lambda name: True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, settings = str(listener.getsockname()[1]), ["recipe=quickstart", f"model.name={tiny()}", "lora=null"]
        assert main(["vllm", *settings, "--devices", "cpu", "--port", port]) == 2
    assert "Choose another --port" in capsys.readouterr().err


def test_resume_preserves_stored_checkpoint_retention(tiny, tmp_path):
    settings = {"model.name": tiny(), "data.eval": None, "train.save_every": 1, "output_dir": tmp_path}
    grpo.train("quickstart", train={"steps": 3, "keep_last": None}, **settings)
    grpo.train("quickstart", train={"steps": 4}, **settings)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 4
    grpo.train("quickstart", train={"steps": 5, "keep_last": 1}, **settings)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1


def test_atomic_write_preserves_an_unrelated_partial_file(tmp_path):
    (tmp_path / "out.partial").write_text("mine")
    atomic_io.write_text(tmp_path / "out", "ours")
    assert (tmp_path / "out.partial").read_text() == "mine"
