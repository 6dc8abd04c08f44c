"""The policy's forward pass: from a packed sequence to the log-probabilities and values of its completion tokens."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.config.lora import AdapterConfig
from grpo.errors import InputError
from grpo.learner.adapters import add_adapter, build_meta_adapter, prepare_adapter
from grpo.learner.packing import PackedSequence
from rollouts.model.attention import (
    compute_hidden_states,
    concatenate_ranges,
    get_language_model,
    use_layout_attention,
)
from rollouts.model.deferred import alias_parameter, defer_value, get_stored_value, load_deferred
from rollouts.model.device import Hardware, copy_to_device
from rollouts.model.fused_layers import install_fused_layers
from rollouts.model.kernel_dispatch import has_fused_attention, has_fused_head
from rollouts.model.lm_head import compute_token_logprobs, gather_token_values
from rollouts.model.loading import ModelSource
from rollouts.model.packed_layout import PackedLayout
from rollouts.model.weights import ModelWeights


class _ChunkedHead(nn.Module):
    """Registers the output layer's parameters as its own, so that ZeRO-3 gathers them once for all chunks."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, hidden: Tensor, *arguments: Any) -> Tensor:
        return compute_token_logprobs(hidden, self.weight, self.bias, *arguments)


class PolicyOutputs(NamedTuple):
    """Each field is a tensor [completion tokens] in packing order, or None if the network has no such head."""

    logprobs: Any
    values: Any

    def compute_zero_loss(self) -> Tensor:
        """Return a loss of 0 that depends on every output, for a rank that must run backward without data."""
        return torch.stack([output.sum() for output in self if output is not None]).sum() * 0


class Policy(nn.Module):
    """The model that is trained. `trained` is the transformers or peft model, and remains usable as one."""

    def __init__(
        self,
        source: ModelSource,
        hardware: Hardware,
        lora: AdapterConfig | None,
        adapter: str | None = None,
        *,
        temperature: float | None = None,
        quantize: bool = False,
        is_sharded: bool = False,
        is_trainable: bool = True,
        loaded_model: PreTrainedModel | PeftModel | None = None,
    ) -> None:
        """Load the model, or take over `loaded_model` in place. `source` must describe that model's files.

        Log-probabilities are those of the sampling distribution at `temperature`, or with None the model's own.
        With `is_sharded`, the weights stay in their files, as deferred parameters, until ZeRO-3 shards them.
        """
        super().__init__()
        self.source, self.hardware = source, hardware
        self.logits_processor = source.build_logits_processor(temperature)
        self.fused_attention = has_fused_attention(source, hardware)
        self.fused_head = has_fused_head(source, hardware, temperature)
        self.has_adapter, self.is_sharded = lora is not None, is_sharded
        device = torch.device("cpu") if is_sharded else hardware.device  # ZeRO-3 moves only this rank's shard
        # Trainable weights are fp32, because bf16 rounds a small update to zero.
        dtype = torch.float32 if is_trainable and not lora else hardware.dtype
        if loaded_model is None:
            load_model = partial(source.load_model, device, dtype, quantize, layout_only=False)
            model = load_deferred(load_model, dtype) if is_sharded else load_model()
        else:
            _check_loaded_model(loaded_model, source, lora, adapter, quantize)
            model = loaded_model.get_base_model() if isinstance(loaded_model, PeftModel) else loaded_model
            source.adopt_model(model, device, dtype)
        if lora and isinstance(loaded_model, PeftModel):
            self.trained = prepare_adapter(loaded_model, lora.dropout, is_sharded)
            loaded_model.peft_config["default"].base_model_name_or_path = source.name
        else:
            self.trained = add_adapter(model, lora, adapter, is_sharded) if lora else model
        if loaded_model is not None and not is_sharded and dist.is_initialized():
            for parameter in model.parameters():  # each rank's script may have drawn other initial weights
                dist.broadcast(parameter.data, 0)
        install_fused_layers(model, source, hardware)
        self.head: _ChunkedHead | None = _ChunkedHead(model.get_output_embeddings())
        self.value_head: nn.Linear | None = None
        self.values_train_backbone = True  # whether the value head's gradient flows into the transformer
        self.eval()

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model, with any adapter layers inside it."""
        return self.trained.get_base_model() if self.has_adapter else self.trained

    @property
    def adapter_rank(self) -> int | None:
        """The largest LoRA rank, or None if there is no adapter that vLLM's LoRA layers can express."""
        weights = ModelWeights(self.model)
        if weights.saved_modules:
            return None
        return max((layer.r["default"] for layer in weights.lora_layers.values()), default=None)

    @contextmanager
    def use_raw_logits(self) -> Iterator[None]:
        """Compute the model's own distribution, without the compiled head, which was not verified for it."""
        previous = self.logits_processor, self.fused_head
        self.logits_processor, self.fused_head = self.source.build_logits_processor(None), False
        try:
            yield
        finally:
            self.logits_processor, self.fused_head = previous

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require gradients, by the names that checkpoints use."""
        parameters = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        if self.value_head:
            parameters |= dict(self.value_head.named_parameters("value_head"))
        return parameters

    def find_autocast_layers(self) -> list[nn.Linear]:
        """Return the linear layers of a full fine-tune whose weight is only ever used in the compute dtype."""
        if self.has_adapter or not self.source.has_fast_path:
            return []
        modules = [*get_language_model(self.model).modules(), self.model.get_output_embeddings()]
        embedding = self.model.get_input_embeddings().weight
        return [module for module in modules if type(module) is nn.Linear and module.weight is not embedding]

    def clone_policy(self, share_frozen: bool = True) -> "Policy":
        """Return a deep copy. With `share_frozen`, it shares the frozen parameters with this policy.

        Under ZeRO-3 only an adapter is copied now. The other weights are aliases until they are sharded.
        """
        memo: dict[int, Any] = {id(self.source): self.source}
        for parameter in self.parameters():
            if share_frozen and not parameter.requires_grad:
                memo[id(parameter)] = parameter
            elif self.is_sharded and not (self.has_adapter and parameter.requires_grad):
                memo[id(parameter)] = alias_parameter(parameter)
        return copy.deepcopy(self, memo)

    def create_reference_model(self) -> "Policy":
        """Return a frozen copy. Its own linear layers are stored in the compute dtype, as autocast would cast them."""
        reference = self.clone_policy()
        for parameter in nn.ModuleList(reference.find_autocast_layers()).parameters():
            if parameter.requires_grad and self.is_sharded:
                defer_value(parameter, get_stored_value(parameter), self.hardware.dtype)
            elif parameter.requires_grad:
                parameter.data = parameter.data.to(self.hardware.dtype)
        return reference.requires_grad_(False)

    def add_value_head(self, keep_logits: bool) -> None:
        """Add a value head. It is initialized to 0, so that the first advantages are the rewards and not noise."""
        weight = self.model.get_output_embeddings().weight
        self.value_head = nn.Linear(weight.shape[1], 1, device=weight.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)
        if not keep_logits:
            self.head = None
            self.model.set_output_embeddings(nn.Identity())

    def forward(self, pack: PackedSequence, recompute: bool = False) -> PolicyOutputs:
        """Compute the outputs for `pack`. `recompute` turns on activation checkpointing."""
        if self.model.training != self.training:  # the user called train() on the model, which enables dropout
            self.train(self.training)
        if self.training and self.model.is_activation_checkpointing:  # it would recompute without the layout attention
            self.model.activation_checkpointing_disable()
        with self.hardware.autocast(), self._checkpoint_activations() if recompute else nullcontext():
            logprobs, hidden = self._forward_packed(pack) if self.source.has_fast_path else self._forward_unpacked(pack)
        if self.value_head is None:
            return PolicyOutputs(logprobs, None)
        features = hidden if self.values_train_backbone else hidden.detach()
        return PolicyOutputs(logprobs, self.value_head(features.float())[:, 0])

    def _forward_packed(self, pack: PackedSequence) -> tuple[Tensor | None, Tensor]:
        """Return the completion tokens' log-probabilities [N] and the hidden states [N, hidden] that predict them."""
        device = self.hardware.device
        inputs = [
            (group.prompt_ids, [episode.token_ids[:-1].tolist() for episode in group.episodes]) for group in pack.groups
        ]
        images = [self.source.embed_images(group.prompt_ids, group.images, self.hardware) for group in pack.groups]
        layout = PackedLayout(inputs, device, self.fused_attention, images)
        indices = concatenate_ranges(part for span in layout.completions for part in (span.prompt[-1:], span.queries))
        hidden = compute_hidden_states(self.model, layout).index_select(0, copy_to_device(indices, device))
        if self.head is None:
            return None, hidden
        targets = [token_id for episode in pack.episodes for token_id in episode.token_ids.tolist()]
        return self.head(hidden, self._create_id_tensor(targets), self.logits_processor, self.fused_head), hidden

    def _forward_unpacked(self, pack: PackedSequence) -> tuple[Tensor | None, Tensor]:
        """Like `_forward_packed`, with one call of the model's own forward pass for each episode."""
        processor, logprobs, hidden = self.logits_processor, [], []
        for group in pack.groups:
            for episode in group.episodes:
                targets = episode.token_ids.tolist()
                inputs = self._create_id_tensor(group.prompt_ids + targets[:-1])[None]
                output = self.model(inputs, use_cache=False, output_hidden_states=True)
                hidden.append(output.hidden_states[-1][0, -len(targets) :])
                if self.head:
                    logits = processor.apply_temperature(processor.compute_logits(output.logits[0, -len(targets) :]))
                    logprobs.append(gather_token_values(logits.log_softmax(-1), self._create_id_tensor(targets)))
        return torch.cat(logprobs) if logprobs else None, torch.cat(hidden)

    def _create_id_tensor(self, token_ids: list[int]) -> Tensor:
        return copy_to_device(torch.tensor(token_ids), self.hardware.device)

    @contextmanager
    def _checkpoint_activations(self) -> Iterator[None]:
        """transformers' gradient checkpointing works only in train mode, which would also enable dropout."""

        def run_layer(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            with use_layout_attention(self.model) if self.source.has_fast_path else nullcontext():  # also in backward
                return forward(*arguments, **options)

        layers = [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            # The determinism check compares shapes, and under ZeRO-3 a weight is empty between its uses.
            layer.forward = partial(
                checkpoint, partial(run_layer, layer.forward), use_reentrant=False, determinism_check="none"
            )
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward


def _check_loaded_model(
    model: PreTrainedModel | PeftModel,
    source: ModelSource,
    lora: AdapterConfig | None,
    adapter: str | None,
    quantize: bool,
) -> None:
    """Raise InputError if the settings do not fit `model`, before anything in it is modified."""
    if quantize != bool(getattr(model, "is_quantized", False)):
        raise InputError(
            f"model.quantize is {'nf4' if quantize else 'null'}, which does not match the loaded model. Remove "
            "model.quantize, or pass the model's name in place of the object."
        )
    if isinstance(model, PeftModel) and not lora:
        raise InputError("lora is null, but the model is a PeftModel. Pass model.merge_and_unload(), or keep lora.")
    if not lora and not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("lora is null, and every parameter of the model is frozen. Call model.requires_grad_(True).")
    if lora and not adapter and not isinstance(model, PeftModel):
        build_meta_adapter(source.config, lora)


class PolicyAndReference(nn.Module):
    """The policy and its frozen reference model as one module, which DeepSpeed shards."""

    def __init__(self, policy: Policy, reference: Policy | None) -> None:
        super().__init__()
        self.policy, self.reference = policy, reference

    def forward(self, pack: PackedSequence, frozen: bool = False, recompute: bool = False) -> PolicyOutputs:
        """Run the reference model if `frozen` is set and there is one, and otherwise the policy."""
        return (self.reference if frozen and self.reference else self.policy)(pack, recompute)
