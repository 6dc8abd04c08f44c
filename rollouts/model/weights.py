"""The learner's weights as streams for weight sync: one tensor at a time, so that no rank ever holds them all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.integrations import dequantize_module_weight
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollouts.errors import EngineError, ModelError
from rollouts.model.rounding import round_stochastically

NamedTensors = Iterator[tuple[str, Tensor]]
FILE_BYTES = 2**29
# peft's wrappers add these components to a parameter's name.
BASE_LAYER, ORIGINAL_MODULE, SAVED_MODULE = ".base_layer.", ".original_module.", ".modules_to_save.default."


@dataclass(frozen=True)
class ModelWeights:
    """A view of a model's weights under the names that they have in the model without an adapter."""

    model: PreTrainedModel  # with any adapter layers inside it
    # A context in which sharded parameters hold their full values.
    gather_parameters: Callable[[list[nn.Parameter]], AbstractContextManager] = nullcontext

    @property
    def lora_layers(self) -> dict[str, LoraLayer]:
        return {name: module for name, module in self.model.named_modules() if isinstance(module, LoraLayer)}

    @property
    def saved_modules(self) -> dict[str, ModulesToSaveWrapper]:
        """The adapter's `modules_to_save`. Each holds the original module and a trained copy."""
        modules = self.model.named_modules()
        return {name: module for name, module in modules if isinstance(module, ModulesToSaveWrapper)}

    @property
    def is_quantized(self) -> bool:
        return getattr(self.model, "is_quantized", False)

    @property
    def has_untied_head(self) -> bool:
        """Whether the configuration ties the output head to the embedding, but they are separate parameters here."""
        return getattr(self.model.config, "tie_word_embeddings", False) and not _is_head_tied(self.model)

    def match_weight_tying(self, model: PreTrainedModel) -> None:
        """Untie the output head of `model`, another copy of this model, if it is untied here."""
        if self.has_untied_head and _is_head_tied(model):
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False

    def select_streams(
        self, sends_base: bool, sends_adapter: bool, dtype: torch.dtype
    ) -> tuple[NamedTensors, NamedTensors]:
        """Return vLLM's base and adapter streams, each empty if it is not sent. An unsent adapter is merged."""
        if self.has_untied_head:
            raise ModelError(
                "vLLM ties this model's lm_head to its embedding, but they are trained separately. Set "
                "rollout.engine=local, or lora.ensure_weight_tying=true if lora.modules_to_save includes either."
            )
        base = self.iterate_base_weights() if sends_adapter else self.iterate_merged_weights(dtype)
        return base if sends_base else iter(()), self.iterate_adapter_weights() if sends_adapter else iter(())

    @torch.no_grad()
    def iterate_trained_weights(self, dtype: torch.dtype) -> NamedTensors:
        """Yield each weight that training changes. An adapter's weights are merged and rounded to `dtype`.

        The merge uses a copy of the base weight, because merging and unmerging in place accumulates rounding error.
        """
        if not self.lora_layers:
            yield from self.iterate_base_weights()
            return
        for name, layer in self.lora_layers.items():
            with self.gather_parameters(list(layer.parameters())):
                base = dequantize_module_weight(layer.get_base_layer())
                yield f"{name}.weight", _merge_adapter(layer, base, dtype)
        for module_name, wrapper in self.saved_modules.items():
            for name, parameter in wrapper.modules_to_save["default"].named_parameters(module_name):
                with self.gather_parameters([parameter]):
                    yield name, round_stochastically(parameter.detach().clone(), dtype)

    @torch.no_grad()
    def iterate_base_weights(self) -> NamedTensors:
        """Yield every weight except the LoRA matrices, with 4-bit ones dequantized. A tied head is included."""
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if ".lora_" not in name and ORIGINAL_MODULE not in name:
                with self.gather_parameters([parameter]):
                    is_4bit = hasattr(parameter, "quant_state")
                    module = self.model.get_submodule(name.rpartition(".")[0])
                    value = dequantize_module_weight(module) if is_4bit else parameter.detach()
                    yield name.replace(BASE_LAYER, ".").replace(SAVED_MODULE, "."), value

    @torch.no_grad()
    def iterate_merged_weights(self, dtype: torch.dtype) -> NamedTensors:
        """Yield every weight. An adapter's weights are merged and rounded to `dtype`."""
        lora_layers, saved_prefixes = self.lora_layers, tuple(f"{name}." for name in self.saved_modules)
        for name, value in self.iterate_base_weights():
            if layer := lora_layers.get(name.removesuffix(".weight")):
                with self.gather_parameters([*layer.lora_A.parameters(), *layer.lora_B.parameters()]):
                    yield name, _merge_adapter(layer, value, dtype)
            elif name.startswith(saved_prefixes):
                yield name, round_stochastically(value.clone(), dtype)
            else:
                yield name, value

    @torch.no_grad()
    def iterate_adapter_weights(self) -> NamedTensors:
        """Yield the LoRA matrices under peft's names, with the scale multiplied into B."""
        for name, layer in self.lora_layers.items():
            lora_a, lora_b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            with self.gather_parameters([lora_a, lora_b]):
                yield f"base_model.model.{name}.lora_A.weight", lora_a.detach()
                yield f"base_model.model.{name}.lora_B.weight", lora_b * layer.scaling["default"]


def _is_head_tied(model: PreTrainedModel) -> bool:
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def _merge_adapter(layer: LoraLayer, base: Tensor, dtype: torch.dtype) -> Tensor:
    return round_stochastically(layer.get_delta_weight("default").float().add_(base), dtype)


def write_tensors(tensors: Iterable[tuple[str, Tensor]], directory: Path, dtype: torch.dtype | None = None) -> None:
    """Write numbered safetensors files, holding about FILE_BYTES in memory at a time."""
    directory.mkdir(parents=True)
    pending: dict[str, Tensor] = {}
    pending_bytes = file_index = 0
    for name, tensor in tensors:
        pending[name] = tensor.to("cpu", dtype, copy=True).contiguous()
        pending_bytes += pending[name].nbytes
        if pending_bytes >= FILE_BYTES:
            save_file(pending, directory / f"{file_index:05}.safetensors")
            pending, pending_bytes, file_index = {}, 0, file_index + 1
    save_file(pending, directory / f"{file_index:05}.safetensors")


def read_tensors(directory: Path) -> NamedTensors:
    """Yield the tensors in file order, and sorted by name within each file."""
    for path in sorted(directory.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                yield name, file.get_tensor(name)


@contextmanager
def drain_on_error(*streams: NamedTensors) -> Iterator[None]:
    """Consume `streams` if this rank fails to deliver them, because the other ranks wait in their all-gathers."""
    try:
        yield
    except (EngineError, OSError):
        drain_tensors(chain(*streams))
        raise


def drain_tensors(tensors: Iterable[object]) -> None:
    """Consume a stream. A rank that does not need the weights must still take part in gathering them."""
    for _ in tensors:
        pass
