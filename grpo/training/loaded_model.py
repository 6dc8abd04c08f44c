"""Find or write the files of a model and a tokenizer that the user passes as Python objects.

The learner trains the object itself. Engines, evaluation and export load from files, so those must hold the same model.
"""

import copy
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from grpo.errors import InputError
from grpo.learner.adapters import check_adapter
from rollouts.errors import ModelError
from rollouts.model.hub import is_on_hub
from rollouts.model.loading import ModelSource, build_meta_model, open_model, read_model
from rollouts.model.vision import VISION_ARCHITECTURES
from rollouts.model.weights import BASE_LAYER, ORIGINAL_MODULE, SAVED_MODULE, ModelWeights

# These record how a model was loaded, or affect only padding and caching in transformers' own `generate`.
IGNORED_CONFIG_KEYS = frozenset(
    {"_name_or_path", "architectures", "dtype", "pad_token_id", "quantization_config", "use_cache"}
)
REQUIRED_QUANTIZATION = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# Other initializations, such as PiSSA, modify the base weights again each time that the adapter is loaded.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")
PROBE_TEXT = " What is 12 + 3.5?\n\tÉ 数 Answer: ab"


@dataclass(frozen=True)
class ModelFiles:
    """Values for `model.name`, `model.revision` and `model.adapter` that load the same model as the user's objects."""

    name: str
    revision: str | None
    adapter: str | None = None
    is_snapshot: bool = False  # whether `name` is a directory that was written for this run
    overrides: dict[str, Any] = field(default_factory=dict)  # dotted recipe keys that the objects imply
    adapter_digest: str | None = None  # of the function that the adapter computes, for the run's identity


def resolve_model_files(
    model: str | PreTrainedModel | PeftModel,
    tokenizer: Any | None,
    scratch_directory: Path,
    revision: str | None = None,
) -> ModelFiles:
    """Return the model's own files if they equal the objects, and otherwise a snapshot in `scratch_directory`/base.

    A PeftModel's adapter is saved in `scratch_directory`/adapter. `revision` applies to a Hub id. The same objects
    always give the same files, so that a script resumes its run.
    """
    snapshot = scratch_directory / "base"
    if isinstance(model, str):
        if tokenizer is None:
            return ModelFiles(model, revision)
        named_source = open_model(model, revision=revision)
        _check_tokenizer(tokenizer, named_source.config)
        if _is_same_tokenizer(tokenizer, named_source):
            return ModelFiles(model, revision)
        _write_snapshot(read_model(model, named_source.commit, dtype="auto"), tokenizer, snapshot)
        return ModelFiles(str(snapshot), None, is_snapshot=True)

    base = model.get_base_model() if isinstance(model, PeftModel) else model
    _check_model(base, has_adapter=isinstance(model, PeftModel))
    overrides, adapter, adapter_digest = {}, None, None
    if isinstance(model, PeftModel):
        _enable_adapter_training(model)
    state = _get_base_state(base)
    meta_model = _build_matching_meta_model(base, state)
    source = _open_own_files(base, revision)
    if tokenizer is not None:
        _check_tokenizer(tokenizer, base.config)
    elif source is None:
        raise InputError(f"tokenizer is required, because the model has no files at {base.name_or_path!r}.")
    else:
        tokenizer = source.vision.processor if source.vision else source.tokenizer

    stored = read_model(source.name, source.commit, dtype="auto") if source else None
    difference = _find_difference(base, state, stored, source) if source and stored else "files"
    if getattr(base, "is_quantized", False):
        if difference:
            raise InputError(
                f"The 4-bit model differs from the unquantized model at {base.name_or_path!r} in its {difference}. "
                "Save the edited model before quantizing it, and load it from there."
            )
        overrides["model.quantize"] = "nf4"
    # An engine that loads the files must round them as this model's loading did.
    is_rounded = not difference and stored is not None and stored.dtype != base.dtype
    if base.dtype == torch.float16 or (base.dtype == torch.bfloat16 and is_rounded):
        overrides["model.dtype"] = str(base.dtype).removeprefix("torch.")
    if isinstance(model, PeftModel):
        adapter, adapter_digest = str(scratch_directory / "adapter"), _compute_adapter_digest(model)
        model.save_pretrained(adapter, save_embedding_layers=False)
        overrides |= _get_lora_overrides(model)

    if source and not difference and _is_same_tokenizer(tokenizer, source):
        return ModelFiles(source.name, source.commit, adapter, False, overrides, adapter_digest)
    if difference:
        meta_model.load_state_dict(state, assign=True)
        meta_model.generation_config = copy.deepcopy(base.generation_config)
    _write_snapshot(meta_model if difference else stored, tokenizer, snapshot)
    return ModelFiles(str(snapshot), None, adapter, True, overrides, adapter_digest)


def _check_model(model: Any, has_adapter: bool) -> None:
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"model must be a name, a transformers PreTrainedModel or a PeftModel, but is a {type(model).__name__}."
        )
    if not has_adapter and any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise InputError(
            "The model already contains adapter layers, which peft or an earlier Trainer added in place. To continue "
            "training them, pass the PeftModel (trainer.model). To start again, pass trainer.model.unload()."
        )
    if any(hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping") for parameter in model.parameters()):
        raise InputError("The model's parameters belong to a DeepSpeed engine. Load a new copy of the model.")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise InputError(
            f"The model's parameters are on {', '.join(sorted(devices))}, but must all be in memory on one device. "
            "Load it without device_map, and set train.zero_stage=3 to shard it."
        )
    if quantization := getattr(model.config, "quantization_config", None):
        for name, required in REQUIRED_QUANTIZATION.items():
            if (value := getattr(quantization, name, None)) != required:
                raise InputError(
                    f"The model's quantization_config has {name}={value!r}, which is not supported. Load it with "
                    f"BitsAndBytesConfig({', '.join(f'{k}={v!r}' for k, v in REQUIRED_QUANTIZATION.items())})."
                )


def _enable_adapter_training(model: PeftModel) -> None:
    """Validate the adapter, and unfreeze it if it was loaded for inference."""
    if list(model.peft_config) != ["default"]:
        raise InputError(f"The model must have one adapter named 'default', but has {list(model.peft_config)}.")
    config = model.peft_config["default"]
    if config.peft_type != "LORA":
        raise InputError(f"Only plain LoRA is supported, but the model's adapter has a {type(config).__name__}.")
    if config.init_lora_weights not in SUPPORTED_INITIALIZATIONS or config.layer_replication:
        name = "layer_replication" if config.layer_replication else "init_lora_weights"
        raise InputError(f"The adapter's {name}={getattr(config, name)!r} is not supported.")
    if any(
        layer.merged or layer.disable_adapters for layer in ModelWeights(model.get_base_model()).lora_layers.values()
    ):
        raise InputError(
            "The model's adapter is merged or disabled. Call unmerge_adapter() or enable_adapter_layers()."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.set_requires_grad("default", True)
    config.inference_mode = False
    check_adapter(model)


def _check_tokenizer(tokenizer: Any, config: PretrainedConfig) -> None:
    if config.model_type in VISION_ARCHITECTURES:
        if not hasattr(tokenizer, "image_processor"):
            raise InputError(f"tokenizer must be the processor of a vision model, but is a {type(tokenizer).__name__}.")
    elif not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"tokenizer must be a transformers tokenizer, but is a {type(tokenizer).__name__}.")


def _get_base_state(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the state dict without the adapter. A 4-bit weight keeps its `quant_state` attribute."""
    tensors = model.state_dict(keep_vars=True)
    if getattr(model, "is_quantized", False):
        tensors = {name: value for name, value in tensors.items() if ".weight." not in name}
        tensors |= dict(model.named_parameters(remove_duplicate=False))
    return {
        name.replace(BASE_LAYER, ".").replace(ORIGINAL_MODULE, "."): value
        if hasattr(value, "quant_state")
        else value.detach()
        for name, value in tensors.items()
        if ".lora_" not in name and SAVED_MODULE not in name
    }


def _build_matching_meta_model(model: PreTrainedModel, state: dict[str, Tensor]) -> PreTrainedModel:
    """Return what an engine builds from the model's config, or raise InputError if its modules or shapes differ."""
    try:
        meta_model = build_meta_model(copy.deepcopy(model.config))
    except ValueError as error:
        raise InputError(f"The model, a {type(model).__name__}, is not a built-in causal language model.") from error
    modules = {
        name.replace(BASE_LAYER, ".").replace(ORIGINAL_MODULE, "."): module for name, module in model.named_modules()
    }
    for name, expected in meta_model.named_modules():
        module = modules.get(name)
        module = getattr(module, "base_layer", None) or getattr(module, "original_module", module)
        is_quantized_linear = type(expected) is nn.Linear and type(module).__name__ == "Linear4bit"
        if type(module) is not type(expected) and not is_quantized_linear:
            raise InputError(
                f"{name or 'The model'} is a {type(module).__name__}, but an engine builds a {type(expected).__name__} "
                "from the model's config. Custom modules are not supported."
            )
    shapes = {name: list(getattr(value, "quant_state", value).shape) for name, value in state.items()}
    expected_shapes = {name: list(value.shape) for name, value in meta_model.state_dict().items()}
    for name in shapes | expected_shapes:
        if shapes.get(name) != expected_shapes.get(name):
            raise InputError(
                f"The model's {name} has the shape {shapes.get(name)}, but its config gives "
                f"{expected_shapes.get(name)}. Update model.config to match."
            )
    return meta_model


def _open_own_files(model: PreTrainedModel, revision: str | None) -> ModelSource | None:
    if not (name := model.name_or_path):
        return None
    try:
        if is_on_hub(name):
            return open_model(name, revision=getattr(model.config, "_commit_hash", None) or revision)
        return open_model(str(Path(name).resolve()))
    except ModelError:
        return None


def _find_difference(
    model: PreTrainedModel, state: dict[str, Tensor], stored: PreTrainedModel, source: ModelSource
) -> str | None:
    """Return the name of the first part in which `model` differs from `stored`, the model in its files."""
    if _filter_config(model.config.to_dict()) != _filter_config(stored.config.to_dict()):
        return "config"
    declared = model.generation_config.eos_token_id
    eos_ids = {source.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None}
    if declared != stored.generation_config.eos_token_id and eos_ids not in (source.eos_ids, source.stop_ids):
        return "generation_config.eos_token_id"
    return next((name for name, value in stored.state_dict().items() if not _is_loaded_from(state[name], value)), None)


def _filter_config(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _filter_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in IGNORED_CONFIG_KEYS
    }


def _is_loaded_from(value: Any, stored: Tensor) -> bool:
    if (state := getattr(value, "quant_state", None)) is None:
        return torch.equal(value, stored.to(value.device, value.dtype))
    from bitsandbytes.functional import quantize_4bit

    expected, _ = quantize_4bit(stored.to(value.device, state.dtype), blocksize=state.blocksize, quant_type="nf4")
    return torch.equal(value.data.flatten().view(torch.uint8), expected.flatten())


def _is_same_tokenizer(tokenizer: Any, source: ModelSource) -> bool:
    stored = source.vision.processor if source.vision else source.tokenizer
    return _describe_tokenizer(tokenizer) == _describe_tokenizer(stored)


def _describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Return the settings that determine a prompt's token ids, which is never padded or truncated."""
    description = {"chat_template": tokenizer.chat_template}
    if hasattr(tokenizer, "image_processor"):
        description["processor"], tokenizer = tokenizer.to_dict(), tokenizer.tokenizer
    special_tokens = dict(tokenizer.special_tokens_map)
    if "pad_token" not in str(description["chat_template"]):
        special_tokens.pop("pad_token", None)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        description["backend"] = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    return description | {
        "special_tokens": special_tokens,
        "vocabulary": tokenizer.get_vocab(),
        "probe": tokenizer.encode(PROBE_TEXT),
    }


def _write_snapshot(model: Any, tokenizer: Any, directory: Path) -> None:
    tokenizer = copy.deepcopy(tokenizer)
    text_tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    probe_ids = text_tokenizer.encode(PROBE_TEXT)  # this also clears the padding and truncation of the last call
    try:
        model.save_pretrained(directory)
    except ValueError as error:
        raise InputError(f"Cannot save a snapshot of the model: {error}") from error
    tokenizer.save_pretrained(directory)
    if open_model(str(directory)).tokenizer.encode(PROBE_TEXT) != probe_ids:
        raise InputError(
            f"The tokenizer, a {type(tokenizer).__name__}, encodes text differently after save_pretrained and "
            "from_pretrained, so a run could not reproduce it. Pass a tokenizer without custom code."
        )


def _compute_adapter_digest(model: PeftModel) -> str:
    """Hash the adapter, except each A whose B is zero: it has no effect yet, and an unseeded script draws another."""
    digest = hashlib.sha256()
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    for name, value in sorted(state.items()):
        digest.update(f"{name} {list(value.shape)}".encode())
        if ".lora_A." not in name or state[name.replace(".lora_A.", ".lora_B.")].any():
            digest.update(value.detach().float().cpu().contiguous().numpy())
    scales = [layer.scaling["default"] for layer in ModelWeights(model.get_base_model()).lora_layers.values()]
    digest.update(json.dumps(scales).encode())
    return "sha256:" + digest.hexdigest()


def _get_lora_overrides(model: PeftModel) -> dict[str, Any]:
    """Return the keys that checks and warnings read. The adapter's own config selects its layers."""
    config = model.peft_config["default"]
    return {
        "lora.rank": config.r,
        "lora.alpha": config.lora_alpha,
        "lora.dropout": config.lora_dropout,
        "lora.use_rslora": config.use_rslora,
        "lora.modules_to_save": sorted(config.modules_to_save or []),
        "lora.ensure_weight_tying": config.ensure_weight_tying,
    }
