"""Row and value types that the readers produce, and helpers for nested values."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from grpo.config.limits import MAX_DEPTH

Row = dict[str, Any]
_CONTAINERS = {list, dict}


class InvalidRowError(ValueError):
    """A row is invalid. The caller adds its origin to the message."""


class TableRow(Row):
    """A row of a CSV or TSV file. Each value is a string without leading spaces, or None for a blank cell."""

    verbatim: Row  # the unstripped text of each cell that differs from its value
    delimiter: str
    is_summary = False  # whether this is a spreadsheet's trailing row of totals


class ArrowRow(Row):
    """A row of a Parquet file or a Hub dataset. A struct has all fields of its column, with None for missing ones."""

    json_columns: list[str]  # columns that are stored as JSON text, and have been parsed
    float_columns: list[str]  # columns that may contain a NarrowFloat


class InMemoryRow(Row):
    """A copy of a row of an in-memory dataset, converted to the types that the file readers produce."""

    snapshots: dict[str, bytes]  # by column, the serialized original of each value that the conversion changed
    object_digest: bytes  # of those original values
    is_from_arrow: bool  # whether its structs have null fields, as in an ArrowRow


@dataclass(frozen=True, repr=False)
class PythonObject:
    """The placeholder for a value in an InMemoryRow that has no JSON equivalent."""

    type_name: str
    text: str  # str() of the value, for templates and `when`; not digested, because it may hold a memory address

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<{self.type_name} object>"


class LiteralFloat(float):
    """A JSON float that keeps its source literal in `text`, so that an answer of 0.10 does not become 0.1."""

    def __init__(self, text: str) -> None:
        self.text = text


class NarrowFloat(LiteralFloat):
    """A float32 or float16. `text` is the shortest decimal that rounds to it, and `bits` is its mantissa width."""

    bits: int


def normalize_column_name(text: str) -> str:
    """Return `text` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def map_leaves(value: Any, leaf_type: type, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of nested lists and dicts, with `transform` applied to each instance of `leaf_type`."""
    if isinstance(value, dict):
        return {key: map_leaves(item, leaf_type, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, leaf_type, transform) for item in value]
    return transform(value) if isinstance(value, leaf_type) else value


def strip_float_literals(value: Any) -> Any:
    """Return a copy in which each LiteralFloat is a built-in float."""
    return map_leaves(value, LiteralFloat, float)


def has_null_fields(row: Row) -> bool:
    """Return whether Arrow may have added fields with the value None to the structs of `row`."""
    return isinstance(row, ArrowRow) or (isinstance(row, InMemoryRow) and row.is_from_arrow)


def remove_null_fields(value: Any) -> Any:
    """Return a copy without the dict entries whose value is None."""
    if isinstance(value, dict):
        return {key: remove_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(remove_null_fields, value)) if isinstance(value, list) else value


def is_too_deep(container: list[Any] | dict[str, Any]) -> bool:
    """Return whether `container` is nested over MAX_DEPTH levels deep."""
    if _CONTAINERS.isdisjoint(map(type, container.values() if isinstance(container, dict) else container)):
        return False
    level = [container]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in _CONTAINERS
        ]
        if not level:
            return False
    return True


def parse_json_cell(value: Any) -> Any:
    """Return the list or dict that `value` contains as JSON text, or else `value` itself."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value)
        if not is_too_deep(parsed):
            return parsed
    except RecursionError:
        pass
    except ValueError:
        return value
    raise InvalidRowError(f"the JSON text {value:.20}... is nested over {MAX_DEPTH} levels deep")


def parse_literal_cell(value: Any) -> Any:
    """Parse JSON, or the Python literal that pandas writes for a dict, a list or a NumPy array of dicts."""
    if (parsed := parse_json_cell(value)) is not value or not isinstance(value, str):
        return parsed
    if value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # NumPy separates items by a line break, which the repr of a string never contains.
            parsed = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
            return value if is_too_deep(parsed) else json.loads(json.dumps(parsed))
    return value
