"""The `lora` section of a recipe, and its conversion from peft's LoraConfig."""

import dataclasses
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from grpo.config.fields import (
    ConfigSection,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringList,
    define_key,
    ensure_list,
    split_at_commas,
)
from grpo.errors import InputError

ALL_LINEAR, DEFAULT_TARGETS = "all-linear", "default"
# Fields of LoraConfig that become a recipe key with the same value.
PEFT_KEYS = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_rslora": "use_rslora",
    "layers_to_transform": "layers_to_transform",
    "layers_pattern": "layers_pattern",
    "modules_to_save": "modules_to_save",
    "ensure_weight_tying": "ensure_weight_tying",
}
# Fields that peft overwrites from the model or its own version, so no value of theirs affects training.
_DERIVED_FIELDS = ("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "fan_in_fan_out")
_APPLY_FIRST = "Remove it, or apply the config with peft.get_peft_model and pass the PeftModel as the model."
_HINTS = {
    "rank_pattern": _APPLY_FIRST,
    "alpha_pattern": _APPLY_FIRST,
    "revision": "Set model.revision instead.",
    "task_type": "Set it to CAUSAL_LM.",
}


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


Regex = Annotated[str, Field(min_length=1), AfterValidator(_check_regex)]
ModuleNames = Annotated[StringList, BeforeValidator(split_at_commas)]


class AdapterConfig(ConfigSection):
    """Settings of a new LoRA adapter. A module name matches the last components of a module's dotted name."""

    rank: PositiveInt = define_key(16, "This is the rank of each LoRA matrix (peft's `r`).")
    alpha: PositiveFloat | None = define_key(
        None, "The adapter's output is scaled by alpha / rank (peft's `lora_alpha`). If null, it is twice the rank."
    )
    use_rslora: bool = define_key(False, "If true, rank-stabilized LoRA (rsLoRA) scales by alpha / sqrt(rank).")
    targets: Annotated[StringList, Field(min_length=1), BeforeValidator(split_at_commas)] = define_key(
        [ALL_LINEAR],
        "These linear layers get an adapter (peft's `target_modules`): names such as `[q_proj, v_proj]`, `all-linear`, "
        "or `default` for peft's choice for the architecture. Train embeddings or the head with `modules_to_save`.",
    )
    target_regex: Regex | None = define_key(
        None, "Linear layers whose full name matches this regular expression get an adapter, in place of `targets`."
    )
    exclude_modules: ModuleNames = define_key([], "Layers with these names get no adapter.")
    exclude_regex: Regex | None = define_key(
        None, "Layers whose full name matches this regular expression get no adapter."
    )
    layers_to_transform: Annotated[list[NonNegativeInt], BeforeValidator(ensure_list)] = define_key(
        [], "Only the decoder layers with these indices, from 0, get an adapter. An empty list means all layers."
    )
    layers_pattern: ModuleNames = define_key(
        [], "`layers_to_transform` indexes the module list with this name. By default it is the outermost list."
    )
    modules_to_save: ModuleNames = define_key(
        [],
        "Modules with these names, such as `[norm, embed_tokens, lm_head]`, are fully trained and saved with the "
        "adapter. vLLM then receives merged weights.",
    )
    ensure_weight_tying: bool = define_key(
        False,
        "If true, tied input and output embeddings stay tied when `modules_to_save` names either. If false, they are "
        "untied as in peft, which only the local engine supports.",
    )
    dropout: Annotated[NonNegativeFloat, Field(lt=1)] = define_key(
        0.0, "This is LoRA's dropout probability in SFT and pretraining. Other algorithms turn it off, with a warning."
    )

    @property
    def unties_head(self) -> bool:
        """Whether this adapter would untie the output head of a model whose embeddings are tied."""
        names = {name.rpartition(".")[2] for name in self.modules_to_save}
        return not self.ensure_weight_tying and not names.isdisjoint({"lm_head", "embed_tokens", "wte"})

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if self.target_regex and self.targets != [ALL_LINEAR]:
            raise ValueError("should set either targets or target_regex, not both")
        if self.target_regex and self.layers_to_transform:
            raise ValueError("should select layers in target_regex, which cannot be combined with layers_to_transform")
        if self.layers_pattern and not self.layers_to_transform:
            raise ValueError("should set layers_to_transform, which layers_pattern needs")
        return self


def convert_peft_config(config: Any) -> dict[str, Any]:
    """Return the `lora` section that equals peft's LoraConfig `config`, or raise InputError naming the field."""
    if not dataclasses.is_dataclass(config) or getattr(config, "peft_type", None) != "LORA":
        raise InputError(f"peft_config must be a peft.LoraConfig, but is a {type(config).__name__}.")
    if getattr(config, "_custom_modules", None):
        raise InputError("peft_config has custom LoRA layers (_register_custom_module), which are not supported.")
    section: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if name == "target_modules":
            section |= _convert_targets(value)
        elif name == "exclude_modules":
            if value:
                section |= {"exclude_regex": value} if isinstance(value, str) else {name: sorted(value)}
        elif name in PEFT_KEYS:
            if value is not None:
                section[PEFT_KEYS[name]] = sorted(value) if isinstance(value, list | tuple | set) else value
        elif value != default and name not in _DERIVED_FIELDS and (name, value) != ("task_type", "CAUSAL_LM"):
            hint = _HINTS.get(name, f"Leave it at its default, {default!r}.")
            raise InputError(f"peft_config.{name}={value!r} is not supported. {hint}")
    return section


def _convert_targets(targets: Any) -> dict[str, Any]:
    if targets is None:
        return {"targets": [DEFAULT_TARGETS]}
    if not isinstance(targets, str):
        return {"targets": sorted(targets)}  # peft holds a set, whose order differs between processes
    return {"targets": [ALL_LINEAR]} if targets.lower() == ALL_LINEAR else {"target_regex": targets}
