"""Field types, validators and base classes of the recipe schema."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from grpo.errors import InputError
from rewards.redaction import MARKER, redact_settings, register_secrets


def check_secrets_restored(settings: Any, key: str = "") -> None:
    """Raise InputError if `settings`, at the dotted `key`, still contains a stored recipe's redaction marker."""
    if isinstance(settings, str) and (marker := MARKER.search(settings)):
        raise InputError(f"A saved recipe holds no secrets. Put back the value that {key} gives as {marker[0]}.")
    if isinstance(settings, BaseModel | dict | list):
        items = enumerate(settings) if isinstance(settings, list) else dict(settings).items()
        for name, value in items:
            if not (name == "rows" and isinstance(settings, BaseModel)):  # an in-memory dataset
                check_secrets_restored(value, f"{key}.{name}".lstrip("."))


def describe_yaml_error(error: Exception) -> str:
    """Return the error and its position, without the quoted source lines and values, which may be credentials."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return str(error)
    problem = str(getattr(error, "problem", "")).partition(" with value")[0]
    return f"{problem}, at line {mark.line + 1}, column {mark.column + 1}."


def reject_boolean(value: Any) -> Any:
    """Raise ValueError for a boolean, which pydantic would coerce to a number."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def ensure_list(value: Any) -> Any:
    """Wrap `value` in a list, unless it is a list or a tuple."""
    return value if isinstance(value, list | tuple) else [value]


def split_at_commas(value: Any) -> Any:
    """Split a comma-separated string into a list, unless it is an existing path."""
    return value.split(",") if isinstance(value, str) and "," in value and not os.path.exists(value) else value


def resolve_local_path(name: str) -> str:
    """Make a local path absolute, so that a stored recipe runs from any directory.

    A possible Hub id, which has at most two components and no leading dot, is kept unless that path exists.
    """
    path = Path(name).expanduser()
    return str(path.resolve()) if os.path.exists(path) or path.parts[2:] or name.startswith(".") else name


def resolve_function_path(name: str) -> str:
    """Make the file in `file.py:function` absolute. Any other name is returned unchanged."""
    file, _, function = name.rpartition(":")
    return f"{resolve_local_path(file)}:{function}" if file.endswith(".py") else name


def define_key(default: Any, description: str) -> Any:
    """Declare a recipe key. A `default` of `...` makes it required."""
    return Field(default, description=description)


PositiveInt = Annotated[int, BeforeValidator(reject_boolean), Field(gt=0)]
NonNegativeInt = Annotated[int, BeforeValidator(reject_boolean), Field(ge=0)]
PositiveFloat = Annotated[float, BeforeValidator(reject_boolean), Field(gt=0)]
NonNegativeFloat = Annotated[float, BeforeValidator(reject_boolean), Field(ge=0)]
UnitInterval = Annotated[NonNegativeFloat, Field(le=1)]
NonEmptyString = Annotated[str, Field(min_length=1)]
StringList = Annotated[list[NonEmptyString], BeforeValidator(ensure_list)]
LocalPath = Annotated[
    NonEmptyString, BeforeValidator(str), AfterValidator(lambda name: str(Path(name).expanduser().resolve()))
]
ModelName = Annotated[NonEmptyString, AfterValidator(resolve_local_path)]


def _omit_dataset_rows(settings: Any) -> Any:
    """Return `settings` without the `rows` of its data sources, which are large and are not settings."""
    if isinstance(settings, list | tuple):
        return list(map(_omit_dataset_rows, settings))
    if not isinstance(settings, Mapping):
        return settings
    return {
        key: _omit_dataset_rows(value) if key in ("data", "train", "eval") else value
        for key, value in settings.items()
        if key != "rows"
    }


class ConfigSection(BaseModel):
    """Base class of recipe sections: immutable, without unknown keys, and redacted when serialized as JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _register_secrets(cls, value: Any) -> Any:
        """Register credentials before validation, whose errors quote values."""
        register_secrets(_omit_dataset_rows(value))
        return value

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """Serialize the section. With mode="json", which is stored, printed and compared, credentials are redacted."""
        settings = super().model_dump(**options)
        return redact_settings(settings) if options.get("mode") == "json" else settings

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        """Serialize the section as JSON, with credentials redacted."""
        return json.dumps(self.model_dump(mode="json", **options), indent=indent)


class NamedSection(ConfigSection):
    """A section that can be written as a string, which sets its `name`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return {"name": str(value)} if isinstance(value, str | Path) else value
