"""The settings that the vLLM tests share. Triton's interpreter is slow for each token, so runs sample few of them."""

from pathlib import Path

import pytest
import torch

from tests.helpers.models import read_jsonl
from tests.helpers.processes import build_train_command, run_process, write_recipe

MISMATCH_METRIC = "sampling/sampling_logp_difference/mean"
GPU_COUNT = torch.cuda.device_count()
SERVER = f"cuda:{GPU_COUNT - 1}" if GPU_COUNT else "cpu"
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128, "initializer_range": 0.1}
MAX_LENGTH = 320
# On a GPU, vLLM applies an adapter itself only in 16 bits.
ADAPTER_DTYPE, ADAPTER_TOLERANCE = ("float16", 0.01) if GPU_COUNT else ("float32", 1e-3)
# Tests run in parallel, so on a GPU no engine may size its cache by the free memory.
ENGINE_ARGUMENTS = {
    "max_model_len": MAX_LENGTH,
    "max_num_seqs": 16,
    "gpu_memory_utilization": 0.1,
    "kv_cache_memory_bytes": 2**32 if GPU_COUNT else 2**25,
}
if GPU_COUNT:  # CUDA graphs without torch.compile, for a fast start
    ENGINE_ARGUMENTS["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# More sequences are in flight than max_num_seqs, so weight syncs find both running and waiting requests.
STALE_SETTINGS = {"rollout.max_staleness": 2, "train.steps": 5, "train.lr": 6e-4}


def require_gpus(count):
    return pytest.mark.skipif(0 < GPU_COUNT < count, reason=f"needs {count} GPUs, or none")


def write_vllm_recipe(directory, model, **overrides):
    """Write a three-step recipe whose output_dir is `directory`/run, and return its path."""
    directory.mkdir(exist_ok=True)
    settings = {
        "model.device": "auto",
        "rollout": {"engine": "vllm", "temperature": 1.5, "group_size": 2, "max_tokens": 4, "vllm": ENGINE_ARGUMENTS},
        "train": {"steps": 3, "lr": 3e-3},
        "data": {"eval": {"name": "arithmetic", "size": 3}, "system": "a shared start, for the prefix cache " * 5},
    }
    path = write_recipe(directory, model, **settings | overrides)
    path.write_text(f"{path.read_text()}output_dir: {directory / 'run'}\n")
    return path


def train_on_two_ranks(*recipes, **launch_options):
    """Train each recipe in one launch, and return the output."""
    script = Path(__file__).with_name("recipes_worker.py")
    return run_process(build_train_command(*recipes, ranks=2, script=script, **launch_options))


def assert_trained_with_staleness(run, max_staleness, tolerance=1e-3):
    """The first step is on-policy, and later ones have older tokens, whose log-probabilities are outdated."""
    first, *later = read_jsonl(run / "metrics.jsonl")
    assert first["staleness"] == 0 and max(line["staleness"] for line in later) == max_staleness
    assert first[MISMATCH_METRIC] < tolerance
    assert all(line[MISMATCH_METRIC] > 1e-3 for line in later if line["staleness"])


def assert_engine_synced(run, steps=3, tolerance=1e-3):
    """One of these updates moves log-probabilities far beyond `tolerance`, so this detects stale weights or caches."""
    metrics = read_jsonl(run / "metrics.jsonl")
    assert len(metrics) == steps and all(
        line[MISMATCH_METRIC] < tolerance and line["grad_norm"] > 0 for line in metrics
    )
