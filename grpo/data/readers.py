"""File readers for JSON, JSONL, CSV, TSV, text and Parquet. Cells stay text, and decimals keep their literals."""

import bz2
import gzip
import json
import logging
import lzma
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from grpo.config.limits import MAX_DEPTH
from grpo.data.tables import read_table
from grpo.data.values import ArrowRow, LiteralFloat, NarrowFloat, Row, is_too_deep, normalize_column_name
from grpo.errors import InputError

log = logging.getLogger(__name__)
NumberedRows = Iterator[tuple[int, Row]]
ARROW_BATCH_SIZE = 256  # rows in memory at once; each may contain images
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON = json.JSONDecoder(parse_float=LiteralFloat)
_WRAPPER_KEYS = ("data", "rows", "problems", "questions", "examples", "items")
_STATEMENT_KEYS = ("prompt", "problem", "question", "messages")
_ARROW_JSON = "extension<arrow.json>"  # how `datasets` stores values of mixed types, such as messages with tool calls
_NARROW_TYPES = {"float": np.float32, "halffloat": np.float16}


def get_format(path: Path) -> str:
    """Return the file suffix in lower case, ignoring a compression suffix."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_rows(path: Path, known_columns: Collection[str]) -> NumberedRows:
    """Yield each row of a file with its line or row number. `known_columns` identify a table's header line."""
    suffix, open_file = get_format(path), COMPRESSIONS.get(path.suffix.lower(), open)
    if suffix not in FORMATS:
        raise InputError(
            f"{path} has an unsupported format. Use {', '.join(FORMATS)}, optionally compressed as "
            f"{', '.join(COMPRESSIONS)}. Save a spreadsheet as CSV UTF-8."
        )
    if suffix == ".parquet":
        yield from _read_parquet(path, known_columns)
        return
    with open_file(path, "rt", encoding="utf-8-sig") as file:
        try:
            yield from _TEXT_READERS[suffix](file, path, known_columns)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{path} is truncated or corrupt: {error}") from None


def _read_json_lines(file: TextIO, path: Path, _: object) -> NumberedRows:
    for number, line in enumerate(file, 1):
        if not line.isspace():
            try:
                row = _JSON.decode(line)
            except RecursionError:
                raise _build_depth_error(f"{path} line {number}") from None
            except ValueError as error:
                reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                message = f"{path} line {number} is not valid JSON ({reason})."
                raise InputError(f"{message} Each line should contain one JSON object.") from None
            yield number, _check_object(row, path, "line", number)


def _read_json(file: TextIO, path: Path, _: object) -> NumberedRows:
    """Read a list of objects, optionally under a key such as "data", or concatenated objects."""
    text, index, documents = file.read(), 0, []
    try:
        while index < len(text):
            if text[index].isspace() or text[index] == ",":
                index += 1
            else:
                document, index = _JSON.raw_decode(text, index)
                documents.append(document)
    except RecursionError:
        raise _build_depth_error(str(path)) from None
    except ValueError as error:
        is_truncated = isinstance(error, json.JSONDecodeError) and error.pos >= len(text.rstrip())
        raise InputError(f"{path} is {'truncated' if is_truncated else 'not valid JSON'} ({error}).") from None
    rows = (row for document in documents for row in _unwrap_rows(document, path))
    for number, row in enumerate(rows, 1):
        yield number, _check_object(row, path, "row", number)


def _unwrap_rows(document: Any, path: Path) -> list[Any]:
    if not isinstance(document, dict) or any(normalize_column_name(key) in _STATEMENT_KEYS for key in document):
        return document if isinstance(document, list) else [document]
    list_keys = [
        key for key, value in document.items() if type(value) is list and all(type(item) is dict for item in value)
    ]
    if not (wrappers := [key for key in list_keys if key in _WRAPPER_KEYS]):
        return [document]
    if len(non_empty := [key for key in list_keys if document[key]]) > 1:
        raise InputError(f"{path} has several lists of rows: {', '.join(non_empty)}. Save each in a separate file.")
    key = max(wrappers, key=lambda key: len(document[key]))
    if ignored_keys := [other for other in document if other != key]:
        log.info("%s: reading the rows under `%s`, and ignoring %s.", path, key, ", ".join(ignored_keys))
    return document[key]


def _check_object(row: Any, path: Path, unit: str, number: int) -> Row:
    if type(row) is not dict:
        raise InputError(f"{path} {unit} {number} should be a JSON object, but is a {type(row).__name__}.")
    if is_too_deep(row):
        raise _build_depth_error(f"{path} {unit} {number}")
    return row


def _build_depth_error(origin: str) -> InputError:
    return InputError(f"{origin} contains JSON that is nested over {MAX_DEPTH} levels deep.")


def _read_text(file: TextIO, *_: object) -> NumberedRows:
    yield 1, {"text": file.read()}


def _read_parquet(path: Path, known_columns: Collection[str]) -> NumberedRows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        yield from read_arrow_batches(ParquetFile(path).iter_batches(ARROW_BATCH_SIZE), known_columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def read_arrow_batches(batches: Iterable[Any], known_columns: Collection[str]) -> NumberedRows:
    """Yield numbered rows with Arrow's JSON type parsed. In `known_columns`, a float32 or float16 is a NarrowFloat."""
    number = 0
    for batch in batches:
        types = {field.name: field.type for field in batch.schema}
        json_columns = [name for name in types if _ARROW_JSON in str(types[name])]
        float_columns = [
            name for name in types if normalize_column_name(name) in known_columns and "float" in str(types[name])
        ]
        for row in map(ArrowRow, batch.to_pylist()):
            number += 1
            try:
                row |= {name: _convert_value(row[name], types[name]) for name in {*json_columns, *float_columns}}
            except (ValueError, RecursionError) as error:
                raise InputError(f"Row {number} has invalid JSON in {' or '.join(json_columns)}: {error}") from None
            row.json_columns, row.float_columns = json_columns, float_columns
            yield number, row


def _convert_value(value: Any, arrow_type: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_value(item, arrow_type.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_convert_value(item, arrow_type.value_type) for item in value]
    if isinstance(value, str) and str(arrow_type) == _ARROW_JSON:
        if is_too_deep([parsed := _JSON.decode(value)]):
            raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
        return parsed
    if value is None or not (numpy_type := _NARROW_TYPES.get(str(arrow_type))):
        return value
    return build_narrow_float(value, numpy_type)


def build_narrow_float(value: float, numpy_type: Any) -> NarrowFloat:
    """Return `value`, which was widened from `numpy_type`, with the shortest decimal that rounds to it in that type."""
    number = NarrowFloat(value)  # type: ignore[arg-type]
    number.text, number.bits = str(float(str(numpy_type(value)))), np.finfo(numpy_type).nmant + 1
    return number


_TEXT_READERS: dict[str, Callable[[TextIO, Path, Collection[str]], Iterable[tuple[int, Row]]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": _read_text,
}
FORMATS = (*_TEXT_READERS, ".parquet")
