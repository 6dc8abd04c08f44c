"""Lookup of the schema's keys by dotted name."""

from functools import cache
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from grpo.config.algorithms import ALGORITHMS, AlgorithmConfig
from grpo.config.recipe import Recipe


@cache
def get_key_types(section: type[BaseModel] = Recipe, prefix: str = "") -> dict[str, Any]:
    """Return the type of each dotted key, without `Annotated` and `| None`. The keys of all algorithms are included."""
    key_types = {}
    for name, field in section.model_fields.items():
        key_type: Any = field.annotation
        while get_origin(key_type) is Annotated or type(None) in get_args(key_type):
            key_type = get_args(key_type)[0]
        key_types[prefix + name] = key_type
        if get_origin(key_type) is None and isinstance(key_type, type) and issubclass(key_type, BaseModel):
            config_classes = ALGORITHMS.values() if key_type is AlgorithmConfig else [key_type]
            for config_class in config_classes:
                key_types |= get_key_types(config_class, f"{prefix}{name}.")
    return key_types
