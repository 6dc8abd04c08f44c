"""The division of a GPU between the learner and a colocated vLLM engine. This needs neither vLLM nor a GPU."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import Qwen2Config

from grpo.distributed import DistributedContext
from grpo.orchestration.engine_factory import _plan_gpu_memory
from rollouts.errors import ModelError
from rollouts.model.loading import open_model
from rollouts.vllm.config import VllmConfig
from rollouts.vllm.memory import USABLE_FRACTION, EngineMemory, MemoryDemand, estimate_engine_memory, plan_memory

GIB, MAX_LENGTH = 2**30, 2048
ENGINE = EngineMemory(weight_bytes=3 * GIB, workspace_bytes=2 * GIB, token_bytes=2**15)  # 16 sequences per GiB


def plan_80_gib(resident, update, uncheckpointed_update, **user_arguments):
    """Return whether the engine sleeps and its KV cache, for 256 sequences. All sizes are in GiB."""
    demand = MemoryDemand(256, resident * GIB, update * GIB, uncheckpointed_update * GIB)
    arguments = plan_memory(ENGINE, demand, MAX_LENGTH, 80 * GIB, 0, user_arguments)
    assert arguments.items() >= user_arguments.items() and arguments["enable_extensible_kv_cache"] is False
    return arguments["enable_sleep_mode"], arguments.get("kv_cache_memory_bytes", 0) / GIB


@pytest.mark.parametrize(
    ("learner_sizes", "expected"),
    [
        pytest.param((5, 5, 30), (False, 16), id="everything fits"),
        pytest.param((5, 5, 56), (False, 10), id="a smaller cache avoids the sleep"),
        pytest.param((5, 5, 65), (True, 16), id="the sleep avoids activation checkpointing"),
        pytest.param((5, 5, 100), (False, 16), id="activation checkpointing is unavoidable"),
        pytest.param((68, 7, 100), (True, 3), id="the optimizer state limits the cache"),
        pytest.param((68, 0, 0), (False, 3), id="no update"),
    ],
)
def test_engine_sleeps_only_if_the_update_needs_its_memory(learner_sizes, expected):
    assert plan_80_gib(*learner_sizes) == expected


def test_user_arguments_override_the_plan():
    assert plan_80_gib(5, 5, 30, enable_sleep_mode=True) == (True, 16)
    assert plan_80_gib(5, 5, 65, enable_sleep_mode=False) == (False, 1)
    assert plan_80_gib(5, 5, 30, kv_cache_memory_bytes=40 * GIB) == (True, 40)
    assert plan_80_gib(5, 5, 30, gpu_memory_utilization=0.3) == (False, 0)
    assert plan_80_gib(5, 5, 30, gpu_memory_utilization=0.6) == (True, 0)
    assert plan_80_gib(5, 5, 30, max_num_seqs=32, max_model_len=2 * MAX_LENGTH) == (False, 4)
    assert plan_80_gib(75, 1, 1, kv_cache_memory_bytes=GIB) == (True, 1)
    with pytest.raises(ModelError, match=r"vLLM needs about 5\.1 GiB of the GPU, but .* leave 1\.0 GiB"):
        plan_80_gib(75, 1, 1)


def test_random_plans_fit_after_the_first_update():
    generator, outcomes = random.Random(0), set()
    for _ in range(2000):
        total, foreign = generator.choice([16, 24, 80, 141]) * GIB, generator.uniform(0, 2) * GIB
        resident, update, extra = (generator.uniform(0, 0.6) * total for _ in range(3))
        demand = MemoryDemand(generator.randint(1, 2000), resident, update, update + extra)
        engine = replace(ENGINE, weight_bytes=generator.uniform(0, 0.4) * total)
        limit = total * USABLE_FRACTION - foreign - resident - engine.weight_bytes - engine.workspace_bytes
        try:
            arguments = plan_memory(engine, demand, MAX_LENGTH, total, foreign, {})
        except ModelError:
            assert limit < GIB / 8
            outcomes.add("error")
            continue
        cache, sleeps = arguments["kv_cache_memory_bytes"], arguments["enable_sleep_mode"]
        assert MAX_LENGTH * engine.token_bytes < cache <= limit - (0 if sleeps else update) + 1
        assert arguments["gpu_memory_utilization"] * total <= total - foreign - resident  # vLLM requires this
        outcomes.add(sleeps)
    assert outcomes == {False, True, "error"}


def test_tensor_parallelism_splits_the_weights_but_no_kv_head():
    config = Qwen2Config(hidden_size=1536, num_hidden_layers=28, num_attention_heads=12, num_key_value_heads=2)
    estimates = [estimate_engine_memory(config, 10**9, torch.bfloat16, size, 256) for size in (1, 2, 4)]
    assert [each.weight_bytes for each in estimates] == [2e9, 1e9, 5e8]
    assert [each.token_bytes for each in estimates] == [28672, 14336, 14336]


def test_all_ranks_plan_for_the_fullest_gpu(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (78 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: GIB)
    config, demand = VllmConfig(open_model(tiny()), torch.bfloat16, 64, None), MemoryDemand(8, 0, 30 * GIB, 30 * GIB)
    distributed = DistributedContext()
    assert not _plan_gpu_memory(config, demand, 1, distributed).user_arguments["enable_sleep_mode"]
    monkeypatch.setattr(distributed, "all_gather", lambda value: [value, (80 * GIB, 25 * GIB, 25 * GIB)])
    assert _plan_gpu_memory(config, demand, 1, distributed).user_arguments["enable_sleep_mode"]
