"""Checkpoints: resuming, pruning, and the directories that a resume refuses."""

import errno
import json
import os
import signal
import threading
from itertools import count
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import grpo
from benchmarks.crashes import run_with_kills
from grpo.cli import main
from grpo.errors import InputError, StopRequested, TrainingError
from grpo.learner.learner import Learner
from grpo.learner.state import LearnerState
from grpo.run import atomic_io
from grpo.training.evaluator import Evaluator
from tests.helpers.models import load_transformers_model, make_learner, perturb_parameters, save_model, write_jsonl
from tests.helpers.processes import assert_same_run, count_logged_steps, load_final_weights, write_recipe


def list_saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize("kind", ["full", "lora", "from an adapter", "fp16", "nf4"])
def test_resumed_run_equals_uninterrupted_run(tiny, tmp_path, kind):
    start = make_learner(tiny()).policy
    perturb_parameters(start)
    start.trained.save_pretrained(tmp_path / "adapter")
    settings = {
        "full": {"lora": None},
        "from an adapter": {"model.adapter": str(tmp_path / "adapter")},
        "fp16": {"model.dtype": "float16"},
        "nf4": {"model": {"quantize": "nf4", "dtype": "bfloat16"}},
    }.get(kind, {})
    noisy = [{"name": f"{tmp_path}/varied.py:varied", "noise": 1}]
    recipe = write_recipe(tmp_path, tiny(), rewards=noisy, **{"algorithm.beta": 0.1, "data.train.size": 8}, **settings)
    grpo.train(recipe, train={"steps": 6}, output_dir=tmp_path / "uninterrupted")
    for first in (2, 3):  # an epoch ends inside step 3
        for steps in (first, 6):
            grpo.train(recipe, train={"steps": steps}, output_dir=tmp_path / f"{first}")
        assert_same_run(tmp_path / f"{first}", tmp_path / "uninterrupted")


@pytest.mark.slow
def test_sigkill_at_random_times_leaves_the_result_unchanged(tiny, tmp_path):
    recipe = write_recipe(tmp_path, tiny(), lora=None, train={"steps": 30, "save_every": 3})
    report = run_with_kills([f"recipe={recipe}"], tmp_path, kills=4, save_every=3)
    assert report["kills"] == 4 and report["max repeated steps"] <= 3
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_a_checkpoint_and_the_same_command_resumes(tiny, tmp_path, monkeypatch, signal_number):
    evaluated = {"data.eval": {"name": "arithmetic", "size": 3}, "eval.every": 2}
    recipe, update = write_recipe(tmp_path, tiny(), train={"steps": 4}, **evaluated), Learner.update
    arguments = ["train", f"recipe={recipe}", f"output_dir={tmp_path / 'run'}"]
    with monkeypatch.context() as patch:
        patch.setattr(
            Learner, "update", lambda *args, **kwargs: signal.raise_signal(signal_number) or update(*args, **kwargs)
        )
        assert main(arguments) == 128 + signal_number
        with pytest.raises(StopRequested):
            grpo.train(recipe, output_dir=tmp_path / "run")
    assert list_saved_steps(tmp_path / "run") == [1, 2]
    assert main(arguments) == 0
    grpo.train(recipe, output_dir=tmp_path / "uninterrupted")
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_write_failure_during_a_save_keeps_earlier_checkpoints(tiny, tmp_path, monkeypatch):
    recipe, run = write_recipe(tmp_path, tiny(), train={"steps": 1, "keep_last": 1}), tmp_path / "run"
    grpo.train(recipe, output_dir=run)
    first, flush = load_final_weights(run), atomic_io.fsync_path
    for failing in count():
        writes = count()

        def fsync_on_full_disk(path, failing=failing, writes=writes):
            if "step-000002" in str(path) and next(writes) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            flush(path)

        monkeypatch.setattr(atomic_io, "fsync_path", fsync_on_full_disk)
        try:
            grpo.train(recipe, train={"steps": 2}, output_dir=run)
            break
        except TrainingError as error:
            assert "No space left" in str(error) and list_saved_steps(run) == [1]
            assert torch.equal(load_final_weights(run / "checkpoints" / "step-000001"), first)
    assert failing > 5 and list_saved_steps(run) == [2] and count_logged_steps(run) == 2


def test_checkpoint_without_another_hosts_file_is_not_committed(tiny, tmp_path, monkeypatch):
    save = LearnerState.save
    monkeypatch.setattr(LearnerState, "save", lambda self, path: save(self, path) | {path / "00001.safetensors": 1})
    with pytest.raises(TrainingError, match="the hosts do not share output_dir"):
        grpo.train(write_recipe(tmp_path, tiny(), train={"steps": 1}), output_dir=tmp_path / "run")
    assert list_saved_steps(tmp_path / "run") == []


def test_pruning_keeps_the_last_and_best_checkpoints(tiny, tmp_path, monkeypatch):
    accuracies = iter([0.9, 0.1, 0.5, 0.2, 0.3, 0.1, 0.1])
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: ({"accuracy": next(accuracies), "n": 1, "cut_off": 0}, []))
    settings = {"train": {"steps": 6, "save_every": 5, "keep_last": 2}, "eval.every": 1, "data.eval": "arithmetic"}
    grpo.train(write_recipe(tmp_path, tiny(), **settings), output_dir=tmp_path / "run")
    assert list_saved_steps(tmp_path / "run") == [2, 5, 6]


def test_resume_accepts_only_settings_that_do_not_affect_results(tiny, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"problem": "1"}, {"problem": "2"}])
    recipe, run = write_recipe(tmp_path, tiny(), **{"data.train": data}), tmp_path / "run"
    grpo.train(recipe, output_dir=run)
    moved = Path(data).rename(tmp_path / "moved.jsonl")
    allowed = {
        "data.train": moved,
        "train": {"steps": 3, "token_budget": 9, "save_every": 1},
        "log.groups": 2,
        "output_dir": run,
    }
    assert grpo.train(recipe, **allowed)["steps"] == 3
    before = (run / "metrics.jsonl").read_bytes()

    for change, message in [
        ({"train.lr": 0.5}, r"train\.lr was 0\.01, and is 0\.5.*model\.adapter=.*step-000003/model"),
        ({"train.steps": 2}, "already at step 3"),
        ({"data.train": write_jsonl(tmp_path / "other.jsonl", [{"problem": "3"}])}, r"data\.train has other content"),
    ]:
        with pytest.raises(InputError, match=message):
            grpo.train(recipe, **allowed | change)
    (tmp_path / "varied.py").write_text("def varied(completion): return 1")
    with pytest.raises(InputError, match=r"rewards\.0\.file has other content"):
        grpo.train(recipe, **allowed)
    assert (run / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("deleted_pattern", "change", "message"),
    [
        ("checkpoints/*/*", {}, "state.json is corrupt"),
        ("checkpoints", {}, "trained model but no checkpoint"),
        ("checkpoints/*/optimizer/*", {}, "is corrupt .*optimizer/00000"),
        ("checkpoints/*/random.pt", {}, "is corrupt"),
        ("*.jsonl", {"train.seed": 1}, "other settings"),
    ],
)
def test_directory_with_missing_files_is_refused_and_unmodified(tiny, tmp_path, deleted_pattern, change, message):
    recipe, run = write_recipe(tmp_path, tiny()), tmp_path / "run"
    grpo.train(recipe, output_dir=run)
    trained = load_final_weights(run)
    for path in list(run.glob(deleted_pattern)):
        atomic_io.remove_path(path)
    with pytest.raises(InputError, match=message):
        grpo.train(recipe, output_dir=run, **{"train.steps": 3} | change)
    assert torch.equal(load_final_weights(run), trained)


def test_modified_base_model_is_detected(tmp_path, capsys):
    recipe, run = write_recipe(tmp_path, save_model(tmp_path / "base")), tmp_path / "run"
    grpo.train(recipe, output_dir=run)
    save_model(tmp_path / "base", edit=perturb_parameters)
    assert main(["train", f"recipe={recipe}", f"output_dir={run}", "train.steps=3"]) == 2
    assert main(["export", str(run), str(tmp_path / "merged")]) == 2
    assert capsys.readouterr().err.count("have changed since") == 2


def test_run_resumes_after_its_initial_adapter_is_deleted(tiny, tmp_path):
    recipe = write_recipe(tmp_path, tiny())
    grpo.train(recipe, output_dir=tmp_path / "old")
    settings = {"model.adapter": str(tmp_path / "old" / "model"), "output_dir": tmp_path / "new"}
    grpo.train(recipe, **settings)
    atomic_io.remove_path(tmp_path / "old")
    assert grpo.train(recipe, train={"steps": 3}, **settings)["steps"] == 3


def test_checkpoint_with_newer_format_version_is_refused(tiny, tmp_path):
    recipe, run = write_recipe(tmp_path, tiny()), tmp_path / "run"
    grpo.train(recipe, output_dir=run)
    state = run / "checkpoints" / "step-000002" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        grpo.train(recipe, output_dir=run)


def test_directory_lock_refuses_a_concurrent_run(tiny, tmp_path, monkeypatch):
    recipe, update, statuses = write_recipe(tmp_path, tiny(), train={"steps": 1}), Learner.update, []

    def start_second_run():
        statuses.append(main(["train", f"recipe={recipe}", f"output_dir={tmp_path / 'run'}"]))

    def update_after_a_second_run(*args, **kwargs):
        (thread := threading.Thread(target=start_second_run)).start()
        thread.join()
        return update(*args, **kwargs)

    monkeypatch.setattr(Learner, "update", update_after_a_second_run)
    grpo.train(recipe, output_dir=tmp_path / "run")
    assert statuses == [2] and count_logged_steps(tmp_path / "run") == 1


def test_out_of_memory_error_names_the_setting_to_lower(tiny, tmp_path, monkeypatch):
    def raise_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Learner, "update", raise_out_of_memory)
    with pytest.raises(TrainingError, match=r"Lower train\.token_budget"):
        grpo.train(write_recipe(tmp_path, tiny()), output_dir=tmp_path / "run")


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_exported_model_matches_the_peft_model(tiny, tmp_path, architecture):
    grpo.train(write_recipe(tmp_path, tiny(architecture)), output_dir=tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged")]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged")]) == 2
    ids = torch.tensor([[4, 5, 6]])
    expected = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "model").eval()(ids).logits
    assert torch.allclose(load_transformers_model(tmp_path / "merged")(ids).logits, expected, atol=1e-4)
    assert not torch.allclose(load_transformers_model(tiny(architecture))(ids).logits, expected, atol=1e-2)
