"""Checks of vLLM's start, sleep, wake and weight sync, through the same calls as training."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from grpo.config import Recipe
from grpo.config.extras import list_required_extras
from grpo.distributed import initialize_distributed
from grpo.doctor.results import CheckFailure, CheckResult, CheckSkipped, run_check
from grpo.doctor.tiny_model import perturb_weights
from grpo.learner.logprobs import compute_mismatch_limit
from grpo.learner.packing import PackedSequence
from grpo.orchestration.engine_factory import (
    ENGINE_DESCRIPTIONS,
    check_server_devices,
    has_vllm_temperatures,
    start_engine,
)
from grpo.orchestration.engine_manager import EngineManager
from grpo.run.signals import StopRequest
from grpo.training.factory import build_engine_requirements, build_policy
from grpo.types import Episode, EpisodeGroup
from rollouts import Request, SamplingParams
from rollouts.model.device import Hardware
from rollouts.model.loading import ModelSource
from rollouts.model.weights import ModelWeights
from rollouts.vllm.server_addresses import is_url
from rollouts.vllm.support import find_device_incompatibility

PROMPT_IDS = list(range(1, 41))  # longer than a cache block on a GPU, to detect a stale prefix cache
MAX_LENGTH, TIMEOUT_SECONDS = 64, 100
# Few CUDA graphs and no torch.compile, whose first run could take most of the command's time limit.
FAST_START_ARGUMENTS = {"max_num_seqs": 4, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
START_FIX = (
    "Reinstall the `vllm` extra in a new environment, so that it gets its pinned torch, or set rollout.engine=local."
)
SLEEP_FIX = "Stop other processes on this GPU, and unset PYTORCH_ALLOC_CONF; or use rollout.servers."
SYNC_FIX = "Report this output as a bug. Until then, set rollout.fold_adapter=true or rollout.engine=local."


class VllmCheck:
    """The vLLM checks, which share one engine."""

    def __init__(self, recipe: Recipe, source: ModelSource, hardware: Hardware, directory: Path) -> None:
        self._source, self._hardware, self._directory = source, hardware, directory
        self._is_required = "vllm" in list_required_extras(recipe)
        servers = [server for server in recipe.rollout.servers if not is_url(server)][:1]
        self._sleeps = not servers and hardware.device.type == "cuda"  # training sleeps only if memory is short
        arguments = FAST_START_ARGUMENTS | recipe.rollout.vllm | {"enable_sleep_mode": self._sleeps}
        rollout = recipe.rollout.model_copy(update={"servers": servers, "vllm": arguments})
        self._recipe = recipe.model_copy(update={"rollout": rollout})
        self._engine_type = "servers" if servers else "vllm"

    def run_checks(self) -> Iterator[CheckResult]:
        """Check the start and, if it succeeds, the sleep and the weight sync."""
        with ExitStack() as stack:
            yield (result := run_check("vLLM start", lambda: self._start_engine(stack), START_FIX))
            if result.status == "ok":
                yield run_check("vLLM sleep", self._sleep_engine, SLEEP_FIX)
                yield run_check("vLLM wake and sync", self._sync_new_weights, SYNC_FIX)

    def _start_engine(self, stack: ExitStack) -> str:
        recipe, device = self._recipe, self._hardware.device
        requirements = build_engine_requirements(recipe)
        if device.type == "cpu" and not self._is_required and (incompatibility := find_device_incompatibility("cpu")):
            raise CheckSkipped(incompatibility)
        if device.type == "cuda" and not self._is_required and not has_vllm_temperatures(requirements):
            raise CheckSkipped("vLLM does not accept the recipe's temperature, so training uses the local engine")
        started = time.monotonic()
        check_server_devices(recipe.rollout.servers, device)
        distributed = stack.enter_context(initialize_distributed(device, TIMEOUT_SECONDS, True))
        unsharded = recipe.model_copy(update={"train": recipe.train.model_copy(update={"zero_stage": None})})
        self._policy = build_policy(unsharded, self._source, self._hardware, None)
        engine = start_engine(
            self._engine_type, requirements, self._policy, MAX_LENGTH, distributed, self._directory, stack
        )
        self._engine_manager = EngineManager(engine, recipe.rollout, distributed, StopRequest())
        self._engine_manager.update_weights(ModelWeights(self._policy.model), 0)
        self._initial_group = self._sample_group()
        mismatch = self._check_mismatch(self._initial_group)
        return f"{ENGINE_DESCRIPTIONS[self._engine_type]}, after {time.monotonic() - started:.0f} s; {mismatch}"

    def _sleep_engine(self) -> str:
        device = self._hardware.device
        if not self._sleeps:
            raise CheckSkipped("only a colocated engine on a GPU sleeps")
        free_before, _ = torch.cuda.mem_get_info(device)
        self._engine_manager.release_memory()
        freed = torch.cuda.mem_get_info(device)[0] - free_before
        if freed <= 0:
            raise CheckFailure("it freed no memory")
        return f"freed {freed / 2**30:.1f} GiB"

    def _sync_new_weights(self) -> str:
        perturb_weights(self._policy, seed=1)
        self._engine_manager.update_weights(ModelWeights(self._policy.model), 1)
        group = self._sample_group()
        mismatch, stale_mismatch = self._measure_mismatch(group), self._measure_mismatch(self._initial_group)
        if not mismatch < stale_mismatch / 2:
            raise CheckFailure(f"log-probability mismatch {mismatch:.1e}, and {stale_mismatch:.1e} before the sync")
        return f"{self._check_mismatch(group)}; old weights would give {stale_mismatch:.1e}"

    def _sample_group(self) -> EpisodeGroup:
        sampling = SamplingParams(group_size=4, max_tokens=8, temperature=self._recipe.rollout.temperature)
        ((_, completions),) = self._engine_manager.engine.generate([Request(PROMPT_IDS, (0,))], sampling)
        return EpisodeGroup(PROMPT_IDS, list(map(Episode.from_completion, completions)))

    @torch.no_grad()
    def _measure_mismatch(self, group: EpisodeGroup) -> float:
        """Return the mean absolute difference between the sampler's and the policy's current log-probabilities."""
        learner_logprobs = self._policy(PackedSequence([group])).logprobs
        engine_logprobs = np.concatenate(
            [episode.sampler_logprobs for episode in group.episodes if episode.sampler_logprobs is not None]
        )
        return (learner_logprobs - learner_logprobs.new_tensor(engine_logprobs)).abs().mean().item()

    def _check_mismatch(self, group: EpisodeGroup) -> str:
        mismatch = self._measure_mismatch(group)
        limit = compute_mismatch_limit(self._policy)
        detail = f"log-probability mismatch {mismatch:.1e}, limit {limit:.2g}"
        if not mismatch <= limit:
            raise CheckFailure(detail)
        return detail
