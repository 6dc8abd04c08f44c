"""Distributed training in two processes, with data parallelism and DeepSpeed ZeRO."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from grpo.cli import main
from grpo.config import load_recipe
from grpo.errors import InputError
from grpo.learner.packing import pack_for_ranks
from tests.helpers.distributed_worker import CASES, LAYOUTS
from tests.helpers.models import compute_relative_error, make_random_groups, read_jsonl
from tests.helpers.processes import (
    BIN_DIRECTORY,
    ROOT,
    assert_same_run,
    build_train_command,
    count_logged_steps,
    find_free_port,
    have_exited,
    load_final_weights,
    run_process,
    start_process,
    wait_until,
    write_recipe,
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_parallel_layout_matches_single_process_gradient(tiny, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    models = json.dumps({model: tiny(model) for model, _, _ in CASES.values()})
    script = Path(__file__).parents[2] / "helpers" / "distributed_worker.py"
    run_process(
        build_train_command(models, tmp_path / "errors.json", device, ranks=2, launcher=["--multi_gpu"], script=script)
    )
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert len(errors) == len(LAYOUTS) * len(CASES)
    for name, error in errors.items():
        assert all(value < (0.05 if "16" in name else 1e-4) for value in error.values()), (name, error)


@pytest.mark.parametrize("lora", [None, pytest.param({}, marks=pytest.mark.slow)], ids=["full", "lora"])
def test_zero3_matches_single_process_and_resumes_in_any_layout(tiny, tmp_path, lora):
    train = {"steps": 4, "schedule": "linear", "lr": 1e-3, "save_every": 2}
    settings = {
        "lora": lora,
        "train": train,
        "algorithm.beta": 0.1,
        "data.eval": {"name": "arithmetic", "size": 5},
        "log.groups": 3,
    }
    recipe = f"recipe={write_recipe(tmp_path, tiny(), **settings)}"
    single_rank, two_ranks, resumed, resharded = (
        tmp_path / name for name in ("single_rank", "two_ranks", "resumed", "resharded")
    )
    assert main(["train", recipe, f"output_dir={single_rank}"]) == 0
    zero3 = {"ranks": 2, "launcher": ["--config_file", ROOT / "launch" / "zero3.yaml"]}
    assert "on 2 ranks with ZeRO-3" in run_process(build_train_command(recipe, f"output_dir={two_ranks}", **zero3))
    assert read_jsonl(two_ranks / "samples.jsonl")[:12] == read_jsonl(single_rank / "samples.jsonl")[:12]
    assert [line["learning_rate"] for line in read_jsonl(two_ranks / "metrics.jsonl")] == pytest.approx(
        [1e-3, 7.5e-4, 5e-4, 2.5e-4]
    )
    assert compute_relative_error(load_final_weights(two_ranks), load_final_weights(single_rank)) < 1e-3
    summaries = [json.loads((run / "summary.json").read_text()) for run in (single_rank, two_ranks)]
    assert summaries[0]["eval_before"] == summaries[1]["eval_before"] and summaries[1]["eval_after"]["n"] == 5

    for run_copy in (resumed, resharded):  # as if killed before its last save
        run_process(["cp", "-r", two_ranks, run_copy])
        run_process(["rm", "-r", run_copy / "model", run_copy / "checkpoints" / "step-000004"])
    assert "after step 2" in run_process(build_train_command(recipe, f"output_dir={resumed}", **zero3))
    assert_same_run(resumed, two_ranks)
    assert main(["train", recipe, f"output_dir={resharded}"]) == 0
    assert compute_relative_error(load_final_weights(resharded), load_final_weights(two_ranks)) < 1e-3


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "unresponsive"])
@pytest.mark.slow
def test_failed_rank_ends_run_with_intact_checkpoint(tiny, tmp_path, signal_number):
    recipe, run = (
        write_recipe(tmp_path, tiny(), train={"steps": 10**5, "save_every": 2, "timeout": 15}),
        tmp_path / "run",
    )
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    arguments = build_train_command(f"recipe={recipe}", f"output_dir={run}")
    ranks = [start_process(arguments, tmp_path / f"{rank}.log", RANK=rank, LOCAL_RANK=rank, **group) for rank in "01"]
    try:
        wait_until(lambda: count_logged_steps(run) > 3, ranks[0])
        ranks[1].send_signal(signal_number)
        assert ranks[0].wait(120) == 1
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert "Another rank died, or was silent" in (tmp_path / "0.log").read_text()
    assert main(["train", f"recipe={recipe}", f"output_dir={run}", f"train.steps={count_logged_steps(run) + 1}"]) == 0


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_sigterm_to_launcher_saves_and_terminates_every_rank(tiny, tmp_path, ranks):
    recipe, run = write_recipe(tmp_path, tiny(), train={"steps": 10**5, "save_every": None}), tmp_path / "run"
    arguments = build_train_command(
        f"recipe={recipe}", f"output_dir={run}", ranks=2, launcher=["--multi_gpu"] * (ranks - 1)
    )
    arguments[arguments.index("--num_processes") + 1] = str(ranks)
    launcher = start_process(arguments, tmp_path / "log")
    wait_until(lambda: count_logged_steps(run) > 1, launcher)
    children = psutil.Process(launcher.pid).children()
    launcher.terminate()
    launcher.wait(60)
    wait_until(lambda: have_exited(children), seconds=60)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step-{count_logged_steps(run):06}"]


@pytest.mark.parametrize("seed", range(10))
def test_packing_assigns_all_episodes_with_balanced_token_counts(seed):
    groups = make_random_groups(seed, 12, 8, 40)
    packs_by_rank = pack_for_ranks(groups, 300, 4)
    packed = [id(episode) for packs in packs_by_rank for pack in packs for episode in pack.episodes]
    assert sorted(packed) == sorted(id(episode) for group in groups for episode in group.episodes)
    token_counts = [sum(pack.size for pack in packs) for packs in packs_by_rank]
    assert max(token_counts) < 1.25 * min(token_counts)


def test_accelerate_settings_are_applied_and_conflicts_rejected(monkeypatch, tmp_path):
    launcher_settings = {
        "USE_DEEPSPEED": "true",
        "DEEPSPEED_ZERO_STAGE": "3",
        "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
    }
    monkeypatch.setattr(
        os, "environ", os.environ | {f"ACCELERATE_{name}": value for name, value in launcher_settings.items()}
    )
    train = load_recipe("quickstart").train
    assert (train.zero_stage, train.offload) == (3, "optimizer")
    with pytest.raises(InputError, match=r"train\.zero_stage is 2, but accelerate sets 3"):
        load_recipe("quickstart", [("train.zero_stage", 2)])

    os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(tmp_path / "ds.json")
    config = {
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 9},
        "gradient_clipping": "auto",
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    recipe = load_recipe("quickstart")
    assert (recipe.model.dtype, recipe.train.zero_stage, recipe.train.zero_options) == (
        "bfloat16",
        1,
        {"reduce_bucket_size": 9},
    )
    (tmp_path / "ds.json").write_text(json.dumps(config | {"optimizer": {"type": "Adam"}}))
    with pytest.raises(InputError, match="sets optimizer"):
        load_recipe("quickstart")


def test_destroying_process_group_stops_its_threads():
    """A thread that outlives the interpreter intermittently aborts a finished run."""
    script = (
        "import psutil, torch; from grpo.distributed import initialize_distributed\n"
        "threads = []\n"
        "for _ in range(3):\n"
        "    with initialize_distributed(torch.device('cpu'), 20, True) as context:\n"
        "        torch.distributed.all_gather_object([None], 1, group=context.group)\n"
        "    threads.append(psutil.Process().num_threads())\n"
        "assert len(set(threads)) == 1, threads"
    )
    run_process([BIN_DIRECTORY / "python", "-c", script])
