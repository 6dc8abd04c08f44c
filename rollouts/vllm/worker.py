"""The receiving side of the weight sync: methods that vLLM adds to its workers. Over HTTP, all arguments are strings.

A worker reports a new version only after checking that its model holds the weights that were sent. A small update in
bf16 is below the usual log-probability mismatch, so that mismatch cannot detect a stale engine.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollouts.model.weights import NamedTensors, drain_tensors, read_tensors
from rollouts.vllm.weight_broadcast import WeightBroadcastGroup

# The adapter of a colocated engine. vLLM also requires a path, which it never reads while the adapter is loaded.
ADAPTER_NAME, ADAPTER_ID = "grpo-adapter", 1


def build_adapter_config(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return peft's configuration of the adapter. Its B matrices include the scale, so lora_alpha=r makes vLLM's 1."""
    rank = max(len(tensor) for name, tensor in tensors.items() if ".lora_A." in name)
    targets = sorted({name.split(".")[-3] for name in tensors})  # MODULE.lora_A.weight
    return {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}


def compute_checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """Return the sum of the bit patterns, which is invariant to splitting and transposing the tensor."""
    bits = tensor.detach().to(dtype).flatten().view(torch.int32 if dtype.itemsize == 4 else torch.int16)
    return int(sum(chunk.sum(dtype=torch.int64) for chunk in bits.split(2**24)))


def _return_errors(method: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """Return exceptions as values, since the learner would otherwise see only HTTP status 500."""

    @wraps(method)
    def wrapper(*arguments: Any) -> dict[str, Any]:
        try:
            return {"result": method(*arguments)}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    return wrapper


def unwrap_results(replies: list[dict[str, Any]], method: str, build_error: Callable[[str], Exception]) -> list[Any]:
    """Return each worker's result of `method`, or raise the first error that `_return_errors` captured."""
    if errors := [reply["error"] for reply in replies if "error" in reply]:
        raise build_error(f"failed in {method}: {errors[0]}")
    return [reply["result"] for reply in replies]


class WeightReceiver:
    """The worker extension class. Its names have a prefix, since they share a namespace with vLLM's worker."""

    grpo_weight_version: str | None = None

    @_return_errors
    def grpo_prepare(self: Any, vocab_size: str, banned_id: str) -> dict[str, Any]:
        """Mask the LM head's padding rows and any banned token, as the learner does. Returns the worker's settings."""
        model, config = self.get_model(), self.vllm_config.model_config
        compute_logits = type(model).compute_logits

        def compute_masked_logits(*arguments: Any, **keywords: Any) -> Tensor | None:
            logits = compute_logits(model, *arguments, **keywords)
            if logits is not None:
                logits[..., int(vocab_size) :] = -torch.inf
                if banned_id:
                    logits[..., int(banned_id)] = -torch.inf
            return logits

        model.compute_logits = compute_masked_logits
        self.grpo_weight_version = None
        lora = self.vllm_config.lora_config
        return {
            "dtype": str(config.dtype),
            "logprobs_mode": config.logprobs_mode,
            "generation_config": config.generation_config,
            "takes_adapters": lora is not None,
            "device": self.device.type,
        }

    @_return_errors
    def grpo_version(self: Any) -> str | None:
        """Return the version of the last verified weight sync."""
        return self.grpo_weight_version

    @_return_errors
    def grpo_release(self: Any) -> None:
        """Delete the LoRA manager, whose reference to the model survives vLLM's shutdown."""
        vars(self.model_runner).pop("lora_manager", None)

    @_return_errors
    def grpo_join(self: Any, host: str, port: str, first_rank: str, world_size: str, timeout: str) -> None:
        """Join the learner's broadcast group. `first_rank` is the rank of this server's worker 0 in it."""
        rank = int(first_rank) + self.rank
        self.grpo_broadcast_group = WeightBroadcastGroup.join_group(
            host, int(port), rank, int(world_size), self.device, float(timeout)
        )

    @_return_errors
    def grpo_load(self: Any, version: str, source: str | Iterable[tuple[str, Tensor]]) -> None:
        """Load and verify full weights. `source` is the tensors, a directory of them, or "" for the broadcast group."""
        self.grpo_weight_version = None
        dtype = self.vllm_config.model_config.dtype
        is_borrowed = not isinstance(source, str)  # vLLM may hold a tensor after the learner has freed it
        if isinstance(source, str):
            source = (
                read_tensors(_require_directory(source)) if source else self.grpo_broadcast_group.receive_tensors(dtype)
            )
        sent = {}

        def record_checksums(tensors: Iterable[tuple[str, Tensor]]) -> NamedTensors:
            for name, tensor in tensors:
                tensor = tensor.to(dtype, copy=is_borrowed)
                sent[name] = (tensor.shape, compute_checksum(tensor, dtype))
                yield name, tensor

        try:
            self.reload_weights(weights_iterator=record_checksums(source))
        finally:
            drain_tensors(source)  # or the sender and the other ranks of a gather would block
        # Fused and sharded layers have different names or shapes in vLLM. Compare all the others.
        loaded = {name.replace(".base_layer.", "."): p for name, p in self.get_model().named_parameters()}
        comparable = [name for name, (shape, _) in sent.items() if name in loaded and loaded[name].shape == shape]
        mismatched = [name for name in comparable if compute_checksum(loaded[name], dtype) != sent[name][1]]
        if mismatched or not comparable:
            raise RuntimeError(
                f"after loading, the engine does not hold the sent values of {mismatched[:3] or 'any weight'}"
            )
        self.grpo_weight_version = version

    @_return_errors
    def grpo_load_adapter(self: Any, version: str, source: str | Iterable[tuple[str, Tensor]]) -> None:
        """Replace the active adapter under its id, which pending requests hold. `source` is tensors or a directory."""
        from vllm.lora.request import _TensorLoRARequest

        self.grpo_weight_version = None
        dtype, manager = self.vllm_config.model_config.dtype, self.model_runner.lora_manager
        if isinstance(source, str):
            source = read_tensors(_require_directory(source))
        tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in source}
        (active_id,) = manager._adapter_manager.lora_index_to_id  # max_loras is 1
        content = {"_lora_tensors": tensors, "_peft_config": build_adapter_config(tensors)}
        manager.add_adapter(
            _TensorLoRARequest(ADAPTER_NAME, active_id or ADAPTER_ID, ADAPTER_NAME, load_inplace=True, **content)
        )
        verify_adapter(manager._adapter_manager, tensors, dtype)
        self.grpo_weight_version = version


def verify_adapter(manager: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Check that each B matrix in `tensors` belongs to a layer, and is in that layer's kernel buffer."""
    adapter, matched = manager.get_adapter(manager.lora_index_to_id[0]), list[Tensor]()
    for name, layer in manager.modules.items():
        if not (weights := manager._get_lora_layer_weights(adapter, name)):
            continue
        matched += _list_matrices(weights.lora_b)
        if _sum_checksums(layer.lora_b_stacked, dtype) != _sum_checksums(_select_shard(layer, weights), dtype):
            raise RuntimeError(f"after loading, {name} does not hold the adapter that was sent")
    sent = [tensor for name, tensor in tensors.items() if ".lora_B." in name]
    # A new adapter's B is 0, so checksums alone would accept an adapter that matches no layer.
    matched_count, sent_count = (sum(matrix.numel() for matrix in matrices) for matrices in (matched, sent))
    if matched_count != sent_count:
        raise RuntimeError(
            f"only {matched_count} of the adapter's {sent_count} B weights match a layer of vLLM's model. "
            "Set rollout.fold_adapter=true"
        )
    if _sum_checksums(matched, dtype) != _sum_checksums(sent, dtype):
        raise RuntimeError("after loading, the engine does not hold the adapter that was sent")


def _select_shard(layer: Any, weights: Any) -> list[Tensor]:
    """Return this worker's shard of a layer's B matrices. vLLM needs one matrix per slice to shard a fused layer."""
    matrices = weights.lora_b
    if layer.tp_size == 1:
        return _list_matrices(matrices)
    if isinstance(matrices, list) and len(matrices) != layer.n_slices:
        _, matrices = layer.expand_packed_lora(weights.lora_a, matrices)
    elif isinstance(matrices, Tensor) and layer.n_slices > 1:
        matrices = list(matrices.split(layer.base_layer.output_sizes))
    return _list_matrices(layer.slice_lora_b(matrices))


def _list_matrices(weights: Tensor | list[Tensor | None]) -> list[Tensor]:
    """A fused layer has one matrix for each projection, or None where that is not adapted."""
    return [matrix for matrix in (weights if isinstance(weights, list) else [weights]) if matrix is not None]


def _sum_checksums(tensors: Iterable[Tensor], dtype: torch.dtype) -> int:
    return sum(compute_checksum(tensor, dtype) for tensor in tensors)


def _require_directory(directory: str) -> Path:
    if not Path(directory).is_dir():
        raise FileNotFoundError(f"the server cannot read {directory}; put output_dir on a shared file system")
    return Path(directory)
