"""Selects and starts the rollout engine, and decides whether its weight sync merges the LoRA adapter."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import torch
from transformers import PreTrainedModel

from grpo.config.extras import find_vllm_install_error
from grpo.config.schema import RolloutConfig
from grpo.distributed import DistributedContext
from grpo.errors import InputError
from rewards.redaction import redact_message
from rollouts import Engine
from rollouts.local.engine import LocalEngine
from rollouts.model.device import Hardware
from rollouts.model.loading import ModelSource
from rollouts.vllm.colocated import ColocatedEngine
from rollouts.vllm.config import TEMPERATURE_RANGE, VllmConfig
from rollouts.vllm.memory import MemoryDemand, estimate_engine_memory, plan_memory
from rollouts.vllm.server_addresses import is_url
from rollouts.vllm.server_engine import ServerEngine
from rollouts.vllm.server_process import get_visible_gpu_indices
from rollouts.vllm.support import find_device_incompatibility, find_dtype_incompatibility, find_model_incompatibility

log = logging.getLogger(__name__)
ENGINE_DESCRIPTIONS = {"local": "the local engine", "vllm": "vLLM in each process", "servers": "vLLM servers"}


@dataclass(frozen=True)
class EngineRequirements:
    """The `rollout` section, and the values of other sections that affect the choice and the start of the engine."""

    rollout: RolloutConfig
    has_lora: bool
    is_quantized: bool
    eval_temperature: float | None
    timeout: float  # seconds that a server may be unresponsive
    unties_head: bool = False  # whether the adapter trains the LM head or the embeddings separately


class EnginePolicy(Protocol):
    """The attributes of the learner's policy that `start_engine` reads."""

    source: ModelSource
    hardware: Hardware

    @property
    def model(self) -> PreTrainedModel: ...

    @property
    def adapter_rank(self) -> int | None: ...


def choose_engine(
    requirements: EngineRequirements, device_type: str, is_sampling_heavy: bool, source: ModelSource | None = None
) -> str:
    """Resolve `rollout.engine` to a key of ENGINE_DESCRIPTIONS.

    `is_sampling_heavy` is whether the job samples enough to justify vLLM's start-up time.
    Without `source`, vLLM is not imported, and is assumed to support the model.
    """
    rollout = requirements.rollout
    if rollout.servers:
        return "servers"
    if rollout.engine != "auto":
        return rollout.engine
    if rollout.tensor_parallel > 1:
        return "vllm"
    # A 4-bit model samples from the learner's weights, since vLLM's 16-bit copy would not fit in memory.
    if device_type != "cuda" or not is_sampling_heavy or requirements.is_quantized or not find_spec("vllm"):
        return "local"
    if source is None:
        return "vllm"
    if requirements.unties_head and source.config.tie_word_embeddings:
        log.info("rollout.engine=auto selects the local engine, as vLLM cannot untie the LM head from the embeddings.")
        return "local"
    if install_error := find_vllm_install_error():
        log.warning("rollout.engine=auto selects the local engine, as %s", install_error)
        return "local"
    with_lora = requirements.has_lora and rollout.fold_adapter is False
    incompatibility = find_device_incompatibility(device_type) or find_model_incompatibility(
        source, device_type, with_lora, rollout.vllm
    )
    if incompatibility is None and not has_vllm_temperatures(requirements):
        incompatibility = "vLLM does not accept this temperature"
    if incompatibility:
        log.info("rollout.engine=auto selects the local engine, as %s.", incompatibility)
    return "local" if incompatibility else "vllm"


def choose_lora_rank(
    adapter_rank: int | None,
    rollout: RolloutConfig,
    source: ModelSource,
    dtype: torch.dtype,
    device_type: str | None,
    is_colocated: bool = False,
) -> int | None:
    """Decide what the weight sync sends to vLLM: return the rank of its LoRA layers, or None for merged weights.

    `adapter_rank` is None without an adapter, and for one that LoRA layers cannot express, as with `modules_to_save`.
    `device_type` is None for servers given by URL. They have checked compatibility, so vLLM need not be installed here.
    """
    if adapter_rank is None or rollout.fold_adapter:
        return None
    # vLLM's LoRA layers add to an output that is already rounded. In 16 bits, that loses part of a small adapter.
    # They are also slow in a colocated engine on a CPU.
    if rollout.fold_adapter is None and (dtype != torch.float32 or (is_colocated and device_type == "cpu")):
        return None
    if device_type is None:
        return adapter_rank
    incompatibility = find_dtype_incompatibility(dtype, device_type) or find_model_incompatibility(
        source, device_type, with_lora=True, engine_arguments=rollout.vllm
    )
    if incompatibility is None:
        return adapter_rank
    if rollout.fold_adapter is False:
        raise InputError(f"rollout.fold_adapter=false cannot be honoured, as {incompatibility}. Remove that setting.")
    log.info("vLLM receives merged weights instead of the adapter, as %s.", incompatibility)
    return None


def start_engine(
    engine_type: str,
    requirements: EngineRequirements,
    policy: EnginePolicy,
    max_length: int,
    distributed: DistributedContext,
    directory: Path,
    stack: ExitStack,
    demand: MemoryDemand | None = None,
) -> Engine:
    """Start the engine that `choose_engine` returned, on every rank. `stack` closes it.

    `demand` determines the memory of a colocated vLLM engine on a GPU. None leaves none for an update.
    """
    rollout, source, hardware = requirements.rollout, policy.source, policy.hardware
    if engine_type == "local":
        local = LocalEngine(source, hardware, rollout.max_rows, policy.model if requirements.is_quantized else None)
        return stack.enter_context(closing(local))
    if not has_vllm_temperatures(requirements):
        raise InputError(
            f"vLLM accepts a temperature of 0, or from {TEMPERATURE_RANGE[0]} to {TEMPERATURE_RANGE[1]}, but "
            f"rollout.temperature={rollout.temperature} and eval.temperature={requirements.eval_temperature}. "
            "Change the temperature, or set rollout.engine=local."
        )
    is_colocated = engine_type == "vllm"
    if is_colocated and (incompatibility := find_device_incompatibility(hardware.device.type)):
        raise InputError(
            f"rollout.engine is vllm, but {incompatibility}. Set rollout.engine=local, or run `grpo doctor`."
        )

    def choose_rank() -> int | None:
        device_type = hardware.device.type if is_colocated else _find_server_device_type(rollout.servers)
        return choose_lora_rank(policy.adapter_rank, rollout, source, hardware.dtype, device_type, is_colocated)

    if requirements.has_lora and policy.adapter_rank is None and rollout.fold_adapter is False:
        log.warning("vLLM receives merged weights despite rollout.fold_adapter=false, as lora.modules_to_save is set.")
    lora_rank = distributed.run_on_main_rank(choose_rank)
    config = VllmConfig(source, hardware.dtype, max_length, lora_rank, rollout.vllm, redact_message)
    if is_colocated:
        if hardware.device.type == "cuda":
            config = _plan_gpu_memory(config, demand or MemoryDemand(), rollout.tensor_parallel, distributed)
        return stack.enter_context(closing(ColocatedEngine(config, hardware.device, rollout.tensor_parallel)))
    engine = ServerEngine(config, rollout.servers, directory, requirements.timeout, distributed.is_main_rank)
    stack.callback(engine.close)
    engine.sends_adapter = distributed.run_on_main_rank(lambda: engine.connect(hardware.device, rollout.sync))
    return engine


def _plan_gpu_memory(
    config: VllmConfig, demand: MemoryDemand, tensor_parallel: int, distributed: DistributedContext
) -> VllmConfig:
    """Add the planned memory arguments to `config`. They are equal on all ranks, as tensor parallelism requires."""
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    reserved_bytes = torch.cuda.memory_reserved()
    measurements = distributed.all_gather((total_bytes, total_bytes - free_bytes - reserved_bytes, reserved_bytes))
    totals, foreign_sizes, reserved_sizes = zip(*measurements, strict=True)
    demand = replace(demand, resident_bytes=max(demand.resident_bytes, *reserved_sizes))
    source = config.source
    engine = estimate_engine_memory(
        source.config, source.count_parameters(), config.dtype, tensor_parallel, demand.sequence_count
    )
    arguments = plan_memory(engine, demand, config.max_length, min(totals), max(foreign_sizes), config.user_arguments)
    cache_bytes = arguments.get("kv_cache_memory_bytes")
    log.info(
        "vLLM %s during updates%s.",
        "sleeps" if arguments["enable_sleep_mode"] else "stays awake",
        f", and has a KV cache of {cache_bytes / 2**30:.1f} GiB" if cache_bytes else "",
    )
    return replace(config, user_arguments=arguments)


def has_vllm_temperatures(requirements: EngineRequirements) -> bool:
    """Return whether vLLM accepts the temperatures of both training and evaluation."""
    minimum, maximum = TEMPERATURE_RANGE
    temperatures = (requirements.rollout.temperature, requirements.eval_temperature)
    return all(not temperature or minimum <= temperature <= maximum for temperature in temperatures)


def _find_server_device_type(servers: Sequence[str]) -> str | None:
    """Return the device type of the servers that this run starts, or None if all are given by URL."""
    devices = [server for server in servers if not is_url(server)]
    if not devices:
        return None
    return "cuda" if any(map(get_visible_gpu_indices, devices)) else "cpu"


def check_server_devices(servers: Sequence[str], device: torch.device) -> None:
    """Raise `InputError` if a server would share a GPU with a learner rank or another server."""
    used_indices = set(range(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))) if device.type == "cuda" else set()
    for server in servers:
        for index in get_visible_gpu_indices(server):
            if index in used_indices:
                raise InputError(
                    f"rollout.servers: cuda:{index} is in use by the learner or by another server. Choose a free GPU."
                )
            used_indices.add(index)
