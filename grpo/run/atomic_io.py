"""Atomic file writes: after a crash, a file or directory is either complete or absent."""

import csv
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".grpo.partial"  # marks a temporary path, which the toolkit may delete


def to_json(record: dict[str, Any], indent: int | None = None) -> str:
    """Serialize `record` with a trailing newline. NaN and infinity become null, since JSON has neither."""
    return json.dumps(_replace_non_finite(record), ensure_ascii=False, indent=indent, default=str) + "\n"


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def compute_checksum(path: Path) -> int:
    """Return the file's CRC-32, which is fast enough not to slow down disk reads."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the file name of an OS error that lacks one, as a failed write does."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    except Exception as error:
        if match := re.search(r"\(os error (\d+)\)", str(error)):  # as safetensors and tokenizers report it
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise


def fsync_path(path: Path) -> None:
    """Flush a file or a directory entry list to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    """Delete a file or a directory. A directory is renamed first, so that a partly deleted one never looks valid."""
    is_directory = path.is_dir() and not path.is_symlink()
    if is_directory and not path.name.endswith(PARTIAL_SUFFIX):
        renamed = path.with_name(f"{path.name}.old{PARTIAL_SUFFIX}")
        remove_path(renamed)
        path = path.rename(renamed)
    if is_directory:
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, which is renamed to `path` once it is flushed to disk.

    This replaces an existing file, but never a non-empty directory.
    """
    temporary_path = path.with_name(path.name + PARTIAL_SUFFIX)
    remove_path(temporary_path)
    try:
        with add_path_to_errors(path):
            yield temporary_path
        for item in [*temporary_path.rglob("*"), temporary_path]:
            fsync_path(item)
        temporary_path.replace(path)
        fsync_path(path.parent)
    finally:
        remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write `rows` atomically as JSON Lines."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(map(to_json, rows))


def write_csv(path: Path, rows: list[dict[str, Any]], bom: bool = False) -> None:
    """Write `rows` atomically as CSV. `bom` adds the byte-order mark that Excel needs to read UTF-8."""

    def format_cell(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return "'" + value  # a spreadsheet would evaluate it as a formula
        return (
            " | ".join(f"{k}: {v}" for k, v in value.items()) if isinstance(value, dict) else _replace_non_finite(value)
        )

    columns = list(dict.fromkeys(name for row in rows for name in row))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig" if bom else "utf-8", newline="") as file,
    ):
        csv.writer(file).writerows([columns, *([format_cell(row.get(name)) for name in columns] for row in rows)])
