"""vLLM's engine arguments and sampling arguments, chosen so that it samples from exactly the learner's distribution."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from rollouts.errors import EngineError, ModelError
from rollouts.model.loading import ModelSource
from rollouts.model.weights import NamedTensors
from rollouts.types import Completion, Request, SamplingParams
from rollouts.vllm.worker import build_adapter_config

INITIAL_VERSION = "default"  # vLLM's label for its weights before the first weight sync
TEMPERATURE_RANGE = (0.01, 2.0)  # vLLM clamps a lower nonzero temperature, and rejects a higher one
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the ranks that vLLM has kernels for


@dataclass(frozen=True)
class VllmConfig:
    """The configuration that colocated engines and servers share."""

    source: ModelSource
    dtype: torch.dtype
    max_length: int
    lora_rank: int | None  # None if vLLM receives full or merged weights
    user_arguments: dict[str, Any] = field(default_factory=dict)  # rollout.vllm
    redact: Callable[[str], str] = str  # applied to each line of a server's output, which may contain secrets

    def build_engine_arguments(self, device_type: str, tensor_parallel: int) -> dict[str, Any]:
        """Return the keyword arguments of `vllm.LLM`. Raises `ModelError` if `user_arguments` conflict with them."""
        required: dict[str, Any] = {
            "model": self.source.path,
            "dtype": str(self.dtype).removeprefix("torch."),
            "tensor_parallel_size": tensor_parallel,
            "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
            "generation_config": "vllm",  # ignore the checkpoint's top-p and penalties
            "worker_extension_cls": "rollouts.vllm.worker.WeightReceiver",
        }
        if self.source.commit and self.source.path == self.source.name:  # vLLM downloads it
            required |= dict.fromkeys(("revision", "tokenizer_revision"), self.source.commit)
        if self.lora_rank:
            rank = next((rank for rank in LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
            required |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 1}
        if vision := self.source.vision:
            required["mm_processor_kwargs"] = vision.options
        if conflicts := sorted(required.keys() & self.user_arguments.keys()):
            raise ModelError(f"rollout.vllm.{conflicts[0]} is derived from other recipe keys, and cannot be set.")
        if self.user_arguments.get("enable_batch_sharded_sampling"):
            raise ModelError("rollout.vllm.enable_batch_sharded_sampling would sample tokens outside the vocabulary.")
        defaults: dict[str, Any] = {"max_model_len": self.max_length}
        if device_type == "cpu":
            defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30}
        return defaults | self.user_arguments | required

    @property
    def vocabulary_arguments(self) -> tuple[str, str]:
        """The arguments of `WeightReceiver.grpo_prepare`: the vocabulary size and any banned token id."""
        banned_id = self.source.build_logits_processor(1.0).banned_token_id
        return str(self.source.vocab_size), "" if banned_id is None else str(banned_id)

    def collapse_image_tokens(self, request: Request) -> list[int]:
        """Return the prompt with a single placeholder token for each image, which vLLM expands itself."""
        token_ids = list(request.prompt_ids)
        for image in reversed(request.images):
            assert self.source.vision is not None
            token_ids[image.token_range.start : image.token_range.stop] = [self.source.vision.placeholder_id]
        return token_ids

    def check_prompt(self, request: Request, token_ids: Sequence[int]) -> None:
        """Raise `EngineError` unless `token_ids`, the prompt as vLLM expanded it, equals the learner's prompt."""
        if list(token_ids) != request.prompt_ids:
            raise EngineError(
                f"vLLM expanded a prompt's images differently from the learner: {len(token_ids)} tokens instead of "
                f"{len(request.prompt_ids)}. Use the same model.image_size on its server, or set rollout.engine=local."
            )

    def build_sampling_arguments(self, request: Request, sampling: SamplingParams) -> dict[str, Any]:
        """Return the arguments of `vllm.SamplingParams`.

        vLLM gives sample i the seed `seed + i`, and derives each token's random numbers from that and its position.
        """
        seed = int(np.random.SeedSequence(request.seed).generate_state(1, np.uint64)[0]) >> 2
        stop_texts = [*sampling.stop, *self.source.stop_texts]
        return sampling.filters | {
            "n": sampling.group_size,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "stop": stop_texts,
            "detokenize": bool(stop_texts),
            "stop_token_ids": sorted(self.source.stop_ids),
            "seed": seed,
            "logprobs": 0,
            "skip_special_tokens": False,
        }

    def build_completion(
        self, token_ids: Sequence[int], logprobs: Sequence[float], reason: str | None, spans: Sequence[dict[str, Any]]
    ) -> Completion:
        """Validate and convert one sample of vLLM, with its finish reason and its spans of one weight version each."""
        versions: list[str | None] = []
        for span in spans:
            versions += [None if span["version"] == INITIAL_VERSION else span["version"]] * (
                span["end"] - span["start"]
            )
        if reason not in ("stop", "length") or not token_ids or not len(token_ids) == len(logprobs) == len(versions):
            raise EngineError(
                f"vLLM returned {len(token_ids)} tokens, {len(logprobs)} log-probabilities, {len(versions)} weight "
                f"versions and finish_reason={reason}."
            )
        if max(token_ids) >= self.source.vocab_size:
            raise EngineError(f"vLLM sampled token {max(token_ids)}, which is outside the tokenizer's vocabulary.")
        return Completion(list(token_ids), list(logprobs), reason == "stop", versions)

    def write_adapter(self, adapter: NamedTensors, directory: Path) -> None:
        """Write `adapter` in peft's format, for a server to load."""
        tensors = {name: tensor.to("cpu", self.dtype, copy=True).contiguous() for name, tensor in adapter}
        directory.mkdir(parents=True)
        save_file(tensors, directory / "adapter_model.safetensors")
        (directory / "adapter_config.json").write_text(json.dumps(build_adapter_config(tensors)))


def get_environment_defaults(device_type: str) -> dict[str, str]:
    """Return the environment variables for a process that runs vLLM, except those that the user has set."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_HOST_IP": "127.0.0.1"}
    defaults["VLLM_MAX_STOP_STRINGS"] = "1024"  # vLLM's default is 4
    if device_type == "cpu":
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    return {name: value for name, value in defaults.items() if name not in os.environ}
