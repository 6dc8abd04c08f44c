"""Divides a GPU between the learner and a colocated vLLM engine: the size of the KV cache, and whether vLLM sleeps."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig

from rollouts.errors import ModelError
from rollouts.model.attention import compute_kv_bytes_per_token, get_kv_shape

USABLE_FRACTION = 0.95  # of the GPU; the rest is a margin for fragmentation
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 256, 1024  # vLLM's default max_num_seqs on small and on large GPUs
GRAPH_BYTES = 2**30
PREFILL_BYTES_PER_HIDDEN_UNIT = 16384 * 32  # vLLM's largest batch of tokens, in the MLP of one layer
SAMPLER_BYTES_PER_LOGIT = 12  # three fp32 copies
# Sequences end at different times, so a batch seldom fills more than this fraction of its maximum KV cache.
EXPECTED_OCCUPANCY = 0.5


@dataclass(frozen=True)
class MemoryDemand:
    """The workload of one engine, and the learner's needs on one GPU. The default is an evaluation, with no learner."""

    sequence_count: int = MAX_BATCH_SIZE  # in flight at once
    resident_bytes: float = 0  # held between updates, including the optimizer state that the first update allocates
    update_bytes: float = 0  # needed in addition during an update with activation checkpointing
    uncheckpointed_update_bytes: float = 0  # likewise, without it


@dataclass(frozen=True)
class EngineMemory:
    """The bytes that an awake engine needs on one GPU."""

    weight_bytes: float
    workspace_bytes: float  # CUDA graphs, activations and logits
    token_bytes: float  # the KV cache of one token


def estimate_engine_memory(
    config: PretrainedConfig, parameter_count: int, dtype: torch.dtype, tensor_parallel: int, sequence_count: int
) -> EngineMemory:
    """Estimate the memory of an engine that has `sequence_count` sequences in flight."""
    text_config, (_, kv_head_count, _) = config.get_text_config(), get_kv_shape(config)
    sampler_bytes = _choose_batch_size(sequence_count) * text_config.vocab_size * SAMPLER_BYTES_PER_LOGIT
    return EngineMemory(
        parameter_count * dtype.itemsize / tensor_parallel,
        GRAPH_BYTES + text_config.hidden_size * PREFILL_BYTES_PER_HIDDEN_UNIT + sampler_bytes,
        compute_kv_bytes_per_token(config, dtype) / min(tensor_parallel, kv_head_count),  # a head is never split
    )


def plan_memory(
    engine: EngineMemory,
    demand: MemoryDemand,
    max_length: int,
    total_bytes: int,
    foreign_bytes: int,
    user_arguments: dict[str, Any],
) -> dict[str, Any]:
    """Return `user_arguments`, completed by the arguments of `vllm.LLM` that determine its memory use.

    `foreign_bytes` of the GPU's `total_bytes` are outside torch's allocator. The cache has a fixed size, because vLLM
    would otherwise take the memory that is free at its start, which the optimizer state needs after the first update.
    """
    learner_limit = total_bytes * USABLE_FRACTION - foreign_bytes - demand.resident_bytes
    fixed_bytes = engine.weight_bytes + engine.workspace_bytes
    cache_limit = learner_limit - fixed_bytes
    # Activation checkpointing costs more time than a sleep, so the engine never stays awake at that price.
    avoids_checkpointing = demand.uncheckpointed_update_bytes <= learner_limit
    update_bytes = max(demand.update_bytes, demand.uncheckpointed_update_bytes if avoids_checkpointing else 0)
    sequence_bytes = user_arguments.get("max_model_len", max_length) * engine.token_bytes
    batch_size = user_arguments.get("max_num_seqs") or _choose_batch_size(demand.sequence_count)
    min_cache_bytes = 2 * sequence_bytes  # vLLM needs one sequence, rounded up to blocks, and a reserved block

    user_cache_bytes = user_arguments.get("kv_cache_memory_bytes")
    if not user_cache_bytes and (fraction := user_arguments.get("gpu_memory_utilization")):
        user_cache_bytes = max(fraction * total_bytes - fixed_bytes, min_cache_bytes)
    expected_bytes = min(demand.sequence_count, batch_size) * sequence_bytes * EXPECTED_OCCUPANCY
    awake_cache_bytes = user_cache_bytes or max(expected_bytes, min_cache_bytes)
    needs_sleep = update_bytes > 0 and awake_cache_bytes + update_bytes > cache_limit
    sleeps = user_arguments.get("enable_sleep_mode", needs_sleep)
    arguments = {"enable_sleep_mode": sleeps, "enable_extensible_kv_cache": False, "max_num_seqs": batch_size}

    cache_bytes = user_cache_bytes
    if not cache_bytes:
        if cache_limit < min_cache_bytes:
            raise ModelError(
                f"vLLM needs about {(fixed_bytes + min_cache_bytes) / 2**30:.1f} GiB of the GPU, but the learner and "
                f"other processes leave {max(learner_limit, 0) / 2**30:.1f} GiB. Use lora, train.zero_stage, "
                "train.offload=optimizer, rollout.tensor_parallel or rollout.servers. To skip this estimate, set "
                "rollout.vllm.kv_cache_memory_bytes."
            )
        available_bytes = cache_limit if sleeps else cache_limit - update_bytes
        cache_bytes = max(min(batch_size * sequence_bytes, available_bytes), min_cache_bytes)
        arguments["kv_cache_memory_bytes"] = int(cache_bytes)
    # Beside kv_cache_memory_bytes, this is only the memory that must be free at vLLM's start.
    arguments["gpu_memory_utilization"] = min((engine.weight_bytes + cache_bytes) / total_bytes, 1.0)
    return arguments | user_arguments


def _choose_batch_size(sequence_count: int) -> int:
    return min(max(sequence_count, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
