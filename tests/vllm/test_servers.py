"""Real vLLM servers. Tests share them where they can, and those that kill a server come last."""

import json
import math
import signal
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import psutil
import pytest

import grpo
from grpo.errors import TrainingError
from rollouts import EngineError, Request, SamplingParams
from rollouts.vllm.client import ServerClient
from rollouts.vllm.server_engine import ServerEngine
from tests.helpers.models import read_jsonl, write_jsonl
from tests.helpers.processes import (
    build_train_command,
    count_logged_steps,
    have_exited,
    run_process,
    wait_until,
)
from tests.helpers.vision import make_image_rows, save_vision_model
from tests.vllm import engine_checks
from tests.vllm.engine_checks import build_policy_and_config
from tests.vllm.recipes import (
    ADAPTER_TOLERANCE,
    GPU_COUNT,
    MISMATCH_METRIC,
    SERVER,
    SIZES,
    STALE_SETTINGS,
    assert_engine_synced,
    assert_trained_with_staleness,
    require_gpus,
    train_on_two_ranks,
    write_vllm_recipe,
)

pytestmark = pytest.mark.vllm


def drop_weight_sync(monkeypatch, step):
    """Make the weight sync after `step` do nothing. The first weight sync is before step 1."""
    update_weights, sync_indices = ServerEngine.update_weights, count()
    monkeypatch.setattr(
        ServerEngine, "update_weights", lambda *args: next(sync_indices) == step or update_weights(*args)
    )


@require_gpus(2)
def test_vision_model_trains_until_a_lost_sync_stops_the_run_and_its_server(tmp_path, monkeypatch):
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", make_image_rows())}
    settings = {"data": data, "lora": {"rank": 4}, "rollout.servers": SERVER, "train.steps": 5}
    recipe = write_vllm_recipe(tmp_path, save_vision_model(tmp_path / "model", **SIZES), **settings)
    drop_weight_sync(monkeypatch, 4)
    earlier_children = psutil.Process().children()
    with pytest.raises(TrainingError, match=r"stale: it should hold the weights of step 4 .* reports step 3"):
        grpo.train(recipe)
    assert_engine_synced(tmp_path / "run", steps=count_logged_steps(tmp_path / "run"))
    assert count_logged_steps(tmp_path / "run") >= 3
    new_children = set(psutil.Process().children()) - set(earlier_children)
    assert not [child for child in new_children if "vllm.entrypoints" in " ".join(child.cmdline())]


@require_gpus(4)
def test_two_servers_generate_during_the_updates_of_two_qlora_ranks(model, tmp_path):
    servers = [SERVER, f"cuda:{GPU_COUNT - 2}" if GPU_COUNT else "cpu"]
    settings = {"rollout.servers": servers, "rollout.max_staleness": 1, "model.quantize": "nf4", "train.lr": 3e-4}
    train_on_two_ranks(write_vllm_recipe(tmp_path, model, **settings), launcher=["--multi_gpu"])
    metrics = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert [line["staleness"] for line in metrics] == [0, 1, 1] and metrics[0][MISMATCH_METRIC] < 1e-3


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_lost_sync_is_detected_below_the_mismatch_of_bf16(model, get_server, tmp_path, monkeypatch, lora):
    drop_weight_sync(monkeypatch, 2)
    recipe = write_vllm_recipe(tmp_path, model, **get_server("bfloat16").settings | {"lora": lora, "train.lr": 1e-6})
    with pytest.raises(TrainingError, match=r"stale: it should hold the weights of step 2 .* reports step 1"):
        grpo.train(recipe)
    assert math.isfinite(read_jsonl(tmp_path / "run" / "metrics.jsonl")[0][MISMATCH_METRIC])


@pytest.mark.parametrize(("name", "lora_rank"), [("full", None), ("lora", 4)], ids=["full", "lora"])
def test_server_requests_continue_across_weight_syncs(model, get_server, tmp_path, name, lora_rank):
    policy, config = build_policy_and_config(model, lora_rank)
    with closing(ServerEngine(config, [get_server(name).url], tmp_path, 600, True)) as engine:
        assert engine.connect(policy.hardware.device, "auto" if lora_rank else "broadcast") == bool(lora_rank)
        if not lora_rank:
            engine_checks.check_request_api(engine, policy)
        for check in engine_checks.SYNC_CHECKS:
            check(engine, policy)

        request_id = engine.submit_request(Request([5], (0,)), SamplingParams(1, 3, 1.0))
        engine.release_memory()
        wait_until(engine._requests.pending[request_id].future.done)  # with no poll, as during an update
        assert [result.request_id for result in engine.poll_results(block=False)] == [request_id]


def test_successive_runs_use_a_server_given_by_url(model, get_server, tmp_path):
    recipe = write_vllm_recipe(tmp_path, model, **get_server("full").settings)

    def train_run(name, **overrides):
        return grpo.train(recipe, output_dir=tmp_path / name, **overrides)

    train_run("broadcast", **{"rollout.sync": "broadcast"})
    assert_engine_synced(tmp_path / "broadcast")
    train_run("broadcast", **{"train.steps": 5, "rollout.sync": "files"})
    assert_engine_synced(tmp_path / "broadcast", steps=5)

    train_run("merged-adapter", lora={"rank": 4})  # as the server has no LoRA layers
    assert_engine_synced(tmp_path / "merged-adapter")

    train_run("stale", **STALE_SETTINGS | {"eval.every": 2})
    assert_trained_with_staleness(tmp_path / "stale", 2)

    with pytest.raises(EngineError, match=r"dtype=torch\.float32, but this run needs torch\.bfloat16"):
        train_run("mismatch", **{"model.dtype": "bfloat16"})


@require_gpus(3)
def test_two_zero3_ranks_train_with_servers(model, get_server, tmp_path):
    tolerances = {"full": 1e-3, "lora": ADAPTER_TOLERANCE}
    recipes = [
        write_vllm_recipe(tmp_path / name, model, **get_server(name).settings | {"train.zero_stage": 3})
        for name in tolerances
    ]
    assert "on 2 ranks with ZeRO-3" in train_on_two_ranks(*recipes)
    for name, tolerance in tolerances.items():
        assert_engine_synced(tmp_path / name / "run", tolerance=tolerance)
        assert json.loads((tmp_path / name / "run" / "summary.json").read_text())["eval_after"]["n"] == 3


def test_stopped_or_killed_server_ends_the_run_with_a_checkpoint(model, get_server, tmp_path, monkeypatch):
    server, update_weights = get_server("lora"), ServerEngine.update_weights
    ServerClient(server.url, 600).wait_until_ready()
    # train.timeout must be well above a batch's time in Triton's interpreter, which is about 2 s.
    recipe = write_vllm_recipe(tmp_path, model, **server.settings | {"train.timeout": 15, "train.save_every": None})
    descendants = server.process.children(recursive=True)
    for signal_number, message in [
        (signal.SIGSTOP, "did not respond within train.timeout=15 s"),
        (signal.SIGKILL, "is unreachable"),
    ]:
        sync_indices = count()

        def signal_server(*arguments, signal_number=signal_number, sync_indices=sync_indices):
            if next(sync_indices) == 3:  # after the last step
                for process in [server.process] if signal_number == signal.SIGKILL else descendants:
                    process.send_signal(signal_number)
                wait_until(lambda: signal_number == signal.SIGSTOP or have_exited(descendants), seconds=30)
            update_weights(*arguments)

        monkeypatch.setattr(ServerEngine, "update_weights", signal_server)
        try:
            with pytest.raises(EngineError, match=message):
                grpo.train(recipe, output_dir=tmp_path / signal_number.name)
        finally:
            if signal_number == signal.SIGSTOP:
                for process in descendants:
                    process.resume()
        assert (tmp_path / signal_number.name / "checkpoints" / "step-000003" / "state.json").exists()


@pytest.mark.parametrize(
    "rank_count",
    [
        pytest.param(1, marks=pytest.mark.skipif(not GPU_COUNT, reason="for NCCL")),
        pytest.param(2, marks=require_gpus(3)),
    ],
)
def test_server_crash_during_a_broadcast_saves_a_checkpoint_before_the_timeout(model, get_server, tmp_path, rank_count):
    server, script = get_server("full"), Path(__file__).with_name("server_death_worker.py")
    settings = {"rollout.sync": "broadcast", "train.zero_stage": 3, "train.timeout": 500}
    arguments = [str(server.process.pid), f"recipe={write_vllm_recipe(tmp_path, model, **server.settings | settings)}"]
    command = (
        build_train_command(*arguments, ranks=2, script=script)
        if rank_count == 2
        else [sys.executable, script, *arguments]
    )
    output = run_process(command, status=1, timeout=400)
    assert f"The vLLM server at {server.url}" in output and count_logged_steps(tmp_path / "run") == 2
    assert (tmp_path / "run" / "checkpoints" / "step-000002" / "state.json").exists()
