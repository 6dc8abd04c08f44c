"""The dry run's memory estimate, and the free memory that the learner plans with."""

import re

import pytest
import torch
from transformers import Qwen2Config

from grpo.cli import main
from grpo.config import load_recipe
from grpo.training.memory_estimate import MemoryEstimate
from rollouts.model.device import select_hardware
from tests.helpers.processes import ROOT

SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN_SIZES = {"7B": (3584, 18944, 28, 28, 4), "32B": (5120, 27648, 64, 40, 8)}


def build_estimate(size, world_size, **overrides):
    config = Qwen2Config(vocab_size=152064, **dict(zip(SIZE_KEYS, QWEN_SIZES[size], strict=True)))
    recipe = load_recipe("wireless_7b", ({"train.zero_stage": 3} | overrides).items())
    return MemoryEstimate(recipe, config, world_size, "vllm")


@pytest.mark.parametrize(("column", "size", "world_size", "tensor_parallel"), [(0, "7B", 8, 1), (1, "32B", 64, 4)])
def test_documented_memory_equals_the_estimate(column, size, world_size, tensor_parallel):
    estimate = build_estimate(size, world_size, **{"rollout.tensor_parallel": tensor_parallel})
    totals = {"peak": estimate.estimate_peak_bytes(), "host": sum(estimate.estimate_host_bytes().values())}
    expected = {use: f"{size / 2**30:.1f}" for use, size in (estimate.estimate_device_bytes() | totals).items()}
    rows = re.findall(r"^\| (\w+).* \| (\d+\.\d) \| (\d+\.\d) \|$", (ROOT / "docs" / "scaling.md").read_text(), re.M)
    assert {use: sizes[column] for use, *sizes in rows} == expected


def test_offloading_moves_state_to_the_host():
    resident, offloaded = (build_estimate("7B", 8, **{"train.offload": offload}) for offload in (None, "all"))
    freed_bytes = resident.build_memory_demand().resident_bytes - offloaded.build_memory_demand().resident_bytes
    master_copy_bytes = 4 * 7.62e9 / 8
    assert offloaded.estimate_host_bytes()["offloaded"] == pytest.approx(freed_bytes + master_copy_bytes, rel=0.01)


def test_estimate_counts_autocast_copies_without_checkpointing():
    estimate = build_estimate("7B", 8, train={"zero_stage": 2, "checkpoint_activations": False})
    assert estimate.estimate_device_bytes()["temporaries"] == pytest.approx(2 * 7.62e9 + 4 * 0.545e9, rel=0.01)


def test_7b_adapter_needs_no_activation_checkpointing_on_80_gb():
    demand = build_estimate("7B", 1, lora={}, train={"zero_stage": None}).build_memory_demand()
    assert demand.resident_bytes + demand.uncheckpointed_update_bytes < 75e9


def test_dry_run_reports_device_and_host_memory(tiny, capsys):
    assert main(["train", "recipe=quickstart", f"model.name={tiny()}", "dry_run=true"]) == 0
    assert re.search(
        r"Each of 1 GPUs needs .* GiB.*\n# In host memory, each rank needs .* GiB", capsys.readouterr().out
    )


@pytest.mark.gpu
def test_free_memory_excludes_private_pools():
    hardware, pool = select_hardware("cuda"), torch.cuda.MemPool()
    torch.cuda.empty_cache()
    expected = hardware.get_free_memory() - 2**31
    with torch.cuda.use_mem_pool(pool):
        torch.empty(2**31, dtype=torch.uint8, device="cuda")
    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    assert hardware.get_free_memory() == pytest.approx(expected, abs=2**28)
