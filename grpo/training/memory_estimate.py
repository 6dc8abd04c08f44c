"""Estimate the memory that a recipe needs on each device and host, from the model's configuration alone."""

import torch
from transformers import PretrainedConfig

from grpo.config import Recipe
from grpo.learner import memory, tensor_files
from grpo.learner.adapters import build_meta_adapter
from rollouts.model.attention import compute_kv_bytes_per_token, get_kv_shape
from rollouts.model.loading import FAST_ARCHITECTURES, build_meta_model
from rollouts.vllm.memory import MemoryDemand, estimate_engine_memory

PROMPT_TOKENS = 512  # assumed, unless data.max_prompt_tokens is set
OVERHEAD_BYTES = 1.5 * 2**30  # the CUDA context, kernel workspaces and one chunk of logits
HOST_OVERHEAD_BYTES = 3 * 2**30  # Python, its libraries and the data
NF4_BYTES = 0.516  # per weight, including the block scales
LIVE_PARAMETERS = 10**9  # that ZeRO-3 keeps gathered: DeepSpeed's default stage3_max_reuse_distance


class MemoryEstimate:
    """Lower bounds in bytes for one of `world_size` ranks, with one group in the engine. See docs/scaling.md."""

    def __init__(
        self, recipe: Recipe, config: PretrainedConfig, world_size: int, engine: str, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is the compute dtype, if it has been resolved. Otherwise "auto" counts as 16 bits."""
        self._recipe, self._world_size, self._engine = recipe, world_size, engine
        self._model = build_meta_model(config)
        self._linears = memory.find_linear_layers(self._model).values()
        self._dtype = dtype or (torch.float32 if recipe.model.dtype == "float32" else torch.bfloat16)
        self._parameter_count = self._trainable_count = self._model.num_parameters()
        if recipe.lora:
            adapted_model = build_meta_adapter(config, recipe.lora).get_base_model()
            self._trainable_count = adapted_model.num_parameters(only_trainable=True)
        self._prompt_tokens = recipe.data.max_prompt_tokens or PROMPT_TOKENS
        group_size = recipe.completions_per_batch // recipe.train.prompts
        self._group_tokens = self._prompt_tokens + group_size * recipe.rollout.max_tokens

    def estimate_device_bytes(self) -> dict[str, float]:
        """Return the bytes on the device for each use."""
        update = self._estimate_update_bytes(checkpoints=self._recipe.train.checkpoint_activations is not False)
        return self._estimate_resident_bytes() | update | {"engine": self._estimate_engine_bytes()}

    def estimate_peak_bytes(self) -> float:
        """Return the peak on the device. A colocated vLLM sleeps during the update if the two do not fit together."""
        sizes = self.estimate_device_bytes()
        overlap_bytes = min(sizes["engine"], sizes["activations"] + sizes["temporaries"])
        return sum(sizes.values()) - (overlap_bytes if self._engine == "vllm" else 0)

    def estimate_host_bytes(self) -> dict[str, float]:
        """Return the bytes in host memory for each use, without the page cache, which the ranks of a host share."""
        recipe, parameters = self._recipe, list(self._model.parameters())
        largest_bytes = 4 * max(parameter.numel() for parameter in parameters)
        file_bytes = min(4 * self._trainable_count, tensor_files.FILE_BYTES + (0 if recipe.lora else largest_bytes))
        # transformers stacks the experts of a mixture while it loads them, so they cannot stay in their files.
        expert_bytes = 2 * sum(parameter.numel() for parameter in parameters if parameter.ndim == 3)
        loading_bytes = largest_bytes + (expert_bytes if recipe.train.zero_stage == 3 else 0)
        offloads_engine = self._engine == "vllm" and recipe.lora and recipe.rollout.fold_adapter is False
        return {
            "loading or saving": max(loading_bytes, 3 * file_bytes),  # serializing a file copies it twice
            "offloaded": sum(size for use, size in self._estimate_state_bytes().items() if self._is_offloaded(use)),
            "sleeping engine": self._engine_weight_bytes if offloads_engine else 0,
            "overhead": HOST_OVERHEAD_BYTES,
        }

    def build_memory_demand(self) -> MemoryDemand:
        """Return what a colocated vLLM engine must leave to the learner."""
        requested = self._recipe.train.checkpoint_activations
        update_bytes = sum(self._estimate_update_bytes(checkpoints=requested is not False).values())
        uncheckpointed_bytes = sum(self._estimate_update_bytes(checkpoints=False).values())
        return MemoryDemand(
            self._sequence_count,
            sum(self._estimate_resident_bytes().values()),
            update_bytes,
            uncheckpointed_bytes / memory.MAX_ACTIVATION_FRACTION if requested is None else update_bytes,
        )

    @property
    def _sequence_count(self) -> int:
        rollout = self._recipe.rollout
        sequence_count = -(-self._recipe.completions_per_batch * rollout.tensor_parallel // self._world_size)
        return 2 * sequence_count if rollout.max_staleness else sequence_count

    @property
    def _engine_weight_bytes(self) -> float:
        return self._parameter_count * self._dtype.itemsize / self._recipe.rollout.tensor_parallel

    def _is_offloaded(self, use: str) -> bool:
        train = self._recipe.train
        if use == "weights":
            return train.offload == "all"
        return bool(train.offload) and (use == "optimiser" or train.zero_stage != 1)

    def _estimate_resident_bytes(self) -> dict[str, float]:
        sizes = {use: 0 if self._is_offloaded(use) else size for use, size in self._estimate_state_bytes().items()}
        return sizes | {"overhead": OVERHEAD_BYTES}

    def _estimate_state_bytes(self) -> dict[str, float]:
        """Return this rank's share of the weights, gradients and optimizer state of all networks."""
        recipe, itemsize, trainable_count = self._recipe, self._dtype.itemsize, self._trainable_count
        stage, linear_count = recipe.train.zero_stage or 0, sum(linear.weight.numel() for linear in self._linears)

        def get_shard_fraction(sharding_stage: int) -> float:
            return 1 / self._world_size if stage >= sharding_stage else 1

        frozen_bytes, reference_bytes = 0.0, 4 * trainable_count
        if recipe.lora:
            quantized_count = linear_count if recipe.model.quantize else 0
            frozen_bytes = (self._parameter_count - quantized_count) * itemsize + quantized_count * NF4_BYTES
        else:
            reference_bytes -= (4 - itemsize) * linear_count
        if not (recipe.algorithm.get_option("beta") or recipe.eval.kl):
            reference_bytes = 0
        if recipe.algorithm.get_option("critic") == "separate":
            trainable_count *= 2
            if stage == 3:  # otherwise the critic shares the frozen weights
                frozen_bytes *= 2
        has_master_copy = stage in (1, 2) or recipe.train.offload  # ZeRO-3 otherwise updates its fp32 shard in place
        return {
            "weights": (frozen_bytes + 4 * trainable_count + reference_bytes) * get_shard_fraction(3),
            "gradients": 4 * trainable_count * get_shard_fraction(2),
            "optimiser": (12 if has_master_copy else 8) * trainable_count * get_shard_fraction(1),
        }

    def _estimate_update_bytes(self, checkpoints: bool) -> dict[str, float]:
        """Return what only an update needs, with activation checkpointing if `checkpoints` is set."""
        recipe, train, itemsize = self._recipe, self._recipe.train, self._dtype.itemsize
        config = self._model.config
        base_budget = memory.get_base_token_budget(config, "cuda", train.zero_stage == 3)
        token_budget = train.token_budget or base_budget + 2 * self._prompt_tokens
        rank_tokens = train.prompts * self._group_tokens // self._world_size
        token_count = max(self._prompt_tokens + recipe.rollout.max_tokens, min(token_budget, rank_tokens))
        layer_count, *_ = get_kv_shape(config)
        token_bytes: float = memory.count_activation_elements(self._linears) * itemsize
        if checkpoints:  # one layer's activations, and every layer's fp32 input
            token_bytes = token_bytes / layer_count + layer_count * config.get_text_config().hidden_size * 4
        else:
            has_fused_attention = itemsize < 4 and config.model_type in FAST_ARCHITECTURES
            has_dropout = bool(recipe.lora and recipe.lora.dropout)
            token_bytes *= memory.get_activation_fraction(config, has_fused_attention, has_dropout)

        head_count = 0 if recipe.lora else self._model.get_output_embeddings().weight.numel()
        temporary_bytes = 4 * head_count  # the head's gradient, before it is accumulated
        if itemsize < 4:  # autocast's copies of trained weights, which a backward pass keeps unless it can cast again
            casts_again = checkpoints or train.zero_stage == 3
            temporary_bytes += itemsize * (head_count if casts_again else self._trainable_count)
        if train.zero_stage == 3:
            temporary_bytes += (itemsize if recipe.lora else 4) * min(self._parameter_count, LIVE_PARAMETERS)
        if memory.should_reduce_once(train, self._trainable_count):
            temporary_bytes += 4 * self._trainable_count
        return {"activations": token_count * token_bytes, "temporaries": temporary_bytes}

    def _estimate_engine_bytes(self) -> float:
        config, dtype = self._model.config, self._dtype
        if self._engine == "servers":
            return 0
        if self._engine == "vllm":
            tensor_parallel = self._recipe.rollout.tensor_parallel
            vllm = estimate_engine_memory(config, self._parameter_count, dtype, tensor_parallel, self._sequence_count)
            return vllm.weight_bytes + vllm.workspace_bytes + self._group_tokens * vllm.token_bytes
        weight_bytes = 0 if self._recipe.model.quantize else self._engine_weight_bytes  # 4-bit weights are shared
        return weight_bytes + self._group_tokens * compute_kv_bytes_per_token(config, dtype)
