"""A hangup or a closed output saves the run, and a reward's child process keeps default signal handling."""

import json
import multiprocessing
import os
import pty
import signal
import sys
import time
from contextlib import contextmanager, redirect_stdout

import pytest

import grpo
from grpo.errors import StopRequested
from grpo.learner.learner import Learner
from grpo.run.signals import StopRequest
from rewards.timeouts import enforce_timeout
from tests.helpers.models import make_recipe_settings, read_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@contextmanager
def set_handler(signal_number, handler):
    previous = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous)


def call_in_updates(monkeypatch, function):
    update = Learner.update

    def call_and_update(*arguments, **keywords):
        function()
        return update(*arguments, **keywords)

    monkeypatch.setattr(Learner, "update", call_and_update)


def assert_saved_at_step(directory, step):
    assert [path.name for path in directory.glob("checkpoints/*")] == [f"step-{step:06}"]
    assert len(read_jsonl(directory / "metrics.jsonl")) == step
    assert json.loads((directory / "summary.json").read_text())["status"] == "stopped: on a signal"


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_hangup_signal_saves_a_checkpoint(tiny, tmp_path, monkeypatch, signal_number):
    call_in_updates(monkeypatch, lambda: signal.raise_signal(signal_number))
    with set_handler(signal_number, signal.SIG_DFL):
        with pytest.raises(StopRequested) as raised:
            grpo.train(make_recipe_settings(tiny()), output_dir=tmp_path)
        assert raised.value.args == (signal_number,) and signal.getsignal(signal_number) == signal.SIG_DFL
    assert_saved_at_step(tmp_path, 1)


@pytest.mark.parametrize("open_output", [os.pipe, pty.openpty])
@pytest.mark.parametrize("is_nohup", [False, True])
def test_closed_output_saves_a_checkpoint_or_continues_under_nohup(tiny, tmp_path, monkeypatch, open_output, is_nohup):
    reader_descriptor, writer_descriptor = open_output()
    with (
        os.fdopen(reader_descriptor) as reader,
        os.fdopen(writer_descriptor, "w") as writer,
        redirect_stdout(writer),
        set_handler(signal.SIGHUP, signal.SIG_IGN if is_nohup else signal.SIG_DFL),
    ):
        call_in_updates(monkeypatch, reader.close)
        if is_nohup:
            call_in_updates(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
            rewards = [lambda completion: print(completion, flush=True) or 1]
            assert (
                grpo.train(make_recipe_settings(tiny()), rewards=rewards, output_dir=tmp_path)["status"] == "finished"
            )
            assert [line["reward_failures"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 0]
        else:
            with pytest.raises(StopRequested):
                grpo.train(make_recipe_settings(tiny()), output_dir=tmp_path)
            assert_saved_at_step(tmp_path, 1)
        assert sys.stdout is writer


def test_callers_signal_handler_is_not_replaced():
    received, stop_request = [], StopRequest()
    with (
        set_handler(signal.SIGUSR1, lambda signal_number, _: received.append(signal_number)),
        stop_request.handle_signals(),
    ):
        signal.raise_signal(signal.SIGUSR1)
        stop_request.raise_if_requested()
    assert received == [signal.SIGUSR1]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGALRM])
def test_forked_child_is_terminated_by_a_signal_right_after_the_fork(signal_number):
    stop_request = StopRequest()
    with set_handler(signal_number, signal.SIG_DFL), stop_request.handle_signals(), enforce_timeout("reward", 100):
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
            child.start()
            if signal_number == signal.SIGALRM:
                time.sleep(0.5)  # a process sends this signal to itself, so only a running child can receive it
            os.kill(child.pid, signal_number)
            child.join()
            assert child.exitcode == -signal_number
        stop_request.raise_if_requested()


def test_scores_that_a_signal_may_have_changed_are_not_trained_on(tiny, tmp_path):
    group_count = 0

    def score_group(completions):
        nonlocal group_count
        group_count += 1
        if group_count == 2:
            signal.raise_signal(signal.SIGTERM)
        return list(range(len(completions)))

    with pytest.raises(StopRequested):
        grpo.train(make_recipe_settings(tiny()), rewards=[score_group], train={"prompts": 1}, output_dir=tmp_path)
    assert_saved_at_step(tmp_path, 1)
