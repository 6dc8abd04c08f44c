"""Create, load and validate LoRA adapters. Only those that the engines reproduce exactly are accepted."""

import copy
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from grpo.config.lora import ALL_LINEAR, DEFAULT_TARGETS, PEFT_KEYS, AdapterConfig
from grpo.errors import InputError
from grpo.learner.lora import is_supported_layer, replace_forward, replace_wrapper_forward
from rollouts.model.adapter_files import ADAPTER_CONFIG_FILE, read_adapter_config
from rollouts.model.hub import resolve_model_path
from rollouts.model.loading import build_meta_model
from rollouts.model.vision import ENCODER_MODULES, VISION_ARCHITECTURES, is_in_encoder
from rollouts.model.weights import ModelWeights


def add_adapter(model: PreTrainedModel, lora: AdapterConfig, saved: str | None, is_sharded: bool = False) -> PeftModel:
    """Add a new adapter to `model`, or the one at the path or Hub id `saved`, whose own configuration then applies."""
    if not saved:
        return prepare_adapter(_create_adapter(model, lora), lora.dropout, is_sharded)
    read_adapter_config(saved)
    with _convert_peft_errors(f"the adapter {saved}"):
        path = resolve_model_path(saved, ADAPTER_CONFIG_FILE)
        # On the CPU, because every rank would otherwise load it on the first GPU.
        peft_model = PeftModel.from_pretrained(model, path, is_trainable=True, torch_device="cpu")
        prepare_adapter(peft_model, lora.dropout, is_sharded)
        if ModelWeights(model).saved_modules:  # peft loaded them in the base model's dtype, and they are now fp32
            set_peft_model_state_dict(peft_model, load_peft_weights(path, device="cpu"))
    return peft_model


def prepare_adapter(peft_model: PeftModel, dropout: float, is_sharded: bool) -> PeftModel:
    """Validate the adapter, cast its weights to fp32 and install our forward passes, all in place."""
    check_adapter(peft_model)
    weights = ModelWeights(peft_model.get_base_model())
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for layer in weights.lora_layers.values():
        if dropout:
            layer.lora_dropout["default"] = nn.Dropout(dropout)
        replace_forward(layer, is_sharded)
    for wrapper in weights.saved_modules.values():
        replace_wrapper_forward(wrapper)
    return peft_model


def check_adapter(peft_model: PeftModel) -> None:
    """Raise InputError unless the adapter trains only standard LoRA layers and `modules_to_save`."""
    model = peft_model.get_base_model()
    weights, supported = ModelWeights(model), set()
    for name, layer in weights.lora_layers.items():
        if is_supported_layer(layer) and not is_in_encoder(name) and layer is not model.get_output_embeddings():
            supported |= {f"{name}.lora_{factor}.default.weight" for factor in "AB"}
    for name, wrapper in weights.saved_modules.items():
        parameters = dict(wrapper.modules_to_save.named_parameters(f"{name}.modules_to_save"))
        if any(is_in_encoder(key) or ".base_layer." in key for key in parameters):
            raise InputError(f"modules_to_save cannot include {name}, which is in a vision encoder or a LoRA layer.")
        if any(hasattr(parameter, "quant_state") for parameter in wrapper.parameters()):
            raise InputError(f"modules_to_save cannot include {name}, because its weights are quantized to 4 bits.")
        supported |= parameters.keys()
    trainable = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    if unsupported := trainable - supported:
        raise InputError(
            "Only plain LoRA on the language model's linear layers before the output head, and modules_to_save, are "
            f"supported, but this adapter trains {min(unsupported)}."
        )
    if frozen := supported - trainable:  # a checkpoint holds only the trainable parameters
        raise InputError(f"Every weight of the adapter must be trainable, but {min(frozen)} is frozen.")
    if not weights.lora_layers:
        raise InputError("The adapter has no LoRA layer.")
    config = peft_model.peft_config["default"]
    # peft recognizes a tied embedding by its name, also when it loads the saved adapter.
    is_tying_lost = weights.has_untied_head or (
        getattr(config, "modules_to_tie", None) and not any(n.endswith("embed_tokens") for n in config.modules_to_save)
    )
    if config.ensure_weight_tying and is_tying_lost:
        raise InputError(
            f"ensure_weight_tying=true is not supported for {model.config.model_type}, because peft ties only an "
            "embedding that is named embed_tokens. Set it to false."
        )


def build_meta_adapter(config: PretrainedConfig, lora: AdapterConfig) -> PeftModel:
    """Apply `lora` to a model without weights, which validates it and gives the adapter's shapes."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        peft_model = _create_adapter(build_meta_model(copy.deepcopy(config)), lora)
    check_adapter(peft_model)
    return peft_model


def _create_adapter(model: PreTrainedModel, lora: AdapterConfig) -> PeftModel:
    module_names = [name for name, _ in model.named_modules()]
    linear_names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and not is_in_encoder(name)
        and module is not model.get_output_embeddings()
    ]
    _check_module_names("modules_to_save", lora.modules_to_save, module_names, "module")
    _check_module_names("exclude_modules", lora.exclude_modules, module_names, "module")
    targets: str | list[str] | None
    if lora.target_regex:
        targets = lora.target_regex
    elif lora.targets == [DEFAULT_TARGETS]:
        targets = None
    elif lora.targets != [ALL_LINEAR]:
        targets = lora.targets
        _check_module_names("targets", targets, linear_names, "linear layer before the output head")
    elif lora.layers_to_transform:  # peft accepts this option only with a list of names
        targets = sorted({name.rpartition(".")[2] for name in linear_names})
    else:
        targets = ALL_LINEAR

    options = {field: value for field, key in PEFT_KEYS.items() if (value := copy.copy(getattr(lora, key))) != []}
    options |= {"lora_alpha": lora.alpha or 2 * lora.rank, "exclude_modules": _build_exclusion(model, lora)}
    with _convert_peft_errors("lora.target_regex" if lora.target_regex else "lora.targets"):
        peft_model = get_peft_model(model, LoraConfig(**options, target_modules=targets, task_type="CAUSAL_LM"))
    for index in lora.layers_to_transform:
        if not any(f".{index}." in name for name in ModelWeights(model).lora_layers):
            raise InputError(f"lora.layers_to_transform includes {index}, but no target has that layer index.")
    return peft_model


def _check_module_names(key: str, requested: list[str], available: Collection[str], description: str) -> None:
    """peft silently ignores a name that matches nothing."""
    for suffix in requested:
        if not any(f".{name}".endswith(f".{suffix}") for name in available):
            raise InputError(f"lora.{key}: the model has no {description} called {suffix}.")


def _build_exclusion(model: PreTrainedModel, lora: AdapterConfig) -> str | list[str] | None:
    """Return peft's `exclude_modules`, which is either a list of names or one regular expression."""
    patterns = [lora.exclude_regex] if lora.exclude_regex else []
    if model.config.model_type in VISION_ARCHITECTURES:
        patterns.append(rf".*\.({'|'.join(ENCODER_MODULES)})\..*")
    if not patterns:
        return lora.exclude_modules or None
    return "|".join(patterns + [rf"(.*\.)?{re.escape(name)}" for name in lora.exclude_modules])


@contextmanager
def _convert_peft_errors(subject: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this itself for GPT-2
            warnings.filterwarnings("error", ".*missing adapter keys")
            yield
    except InputError:
        raise
    except (KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError, UserWarning) as error:
        raise InputError(f"Cannot apply {subject}: {error}") from error
