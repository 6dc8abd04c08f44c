"""Split selection among the files of a directory. A data file is skipped only because of its path or `split`."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from grpo.data.readers import COMPRESSIONS, FORMATS, get_format
from grpo.errors import InputError

log = logging.getLogger(__name__)
DatasetRole = Literal["train", "eval"]
SPLIT_NAMES = {"train": ("train",), "eval": ("test", "validation", "valid", "val", "dev", "eval")}
_NO_SPLIT = "unnamed"
_DOCUMENTATION = re.compile(r"(^|/)(\.|licen[sc]es?/|(licen[sc]e|readme)[^/]*\.txt$|dataset_infos?\.json$)")
_METADATA_FILE = re.compile(r"(meta(data)?|config|stats|statistics|manifest|schema|info|licen[sc]es?|readme)\.json")
_UNREADABLE_FORMATS = (".zst", ".zstd", ".lz4", ".arrow", ".feather", ".xlsx", ".xls", ".ods")


def choose_split(available: Collection[str], requested: str | None, role: DatasetRole, name: object) -> str:
    """Return the `requested` split, or else the default for `role`. `name` identifies the dataset in errors."""
    fallback = available if role == "eval" and len(available) == 1 else ()
    candidates = [requested] if requested else [*SPLIT_NAMES[role], *fallback]
    for split in candidates:
        if split in available:
            return split
    raise InputError(f"{name} has no {candidates[0]} split. Set `split` to one of: {', '.join(available)}.")


def list_data_files(directory: Path, prefix: str = "", formats: Collection[str] = FORMATS) -> list[Path]:
    """List the data files under `directory` whose names start with `prefix`, excluding documentation."""
    return [
        file
        for file in sorted(directory.rglob(f"{prefix}*"))
        if get_format(file) in formats
        and not _DOCUMENTATION.search(file.relative_to(directory).as_posix().lower())
        and not file.is_dir()
    ]


def select_files(directory: Path, split: str | None, role: DatasetRole, prefix: str = "") -> list[Path]:
    """Return the files of one split. A file belongs to the split whose name is a word of its path."""
    path_words = {
        file: re.findall("[a-z]+", str(file.relative_to(directory)).lower())
        for file in list_data_files(directory, prefix, (*FORMATS, *_UNREADABLE_FORMATS))
    }
    by_split: dict[str, list[Path]] = {}
    for file in path_words:
        name = next(
            (name for name in (split, *SPLIT_NAMES["train"], *SPLIT_NAMES["eval"]) if name in path_words[file]), None
        )
        by_split.setdefault(name or _NO_SPLIT, []).append(file)
    if not by_split:
        raise InputError(f"{directory} contains no data files.")
    selected_split = (
        _NO_SPLIT if list(by_split) == [_NO_SPLIT] and not split else choose_split(by_split, split, role, directory)
    )
    files = _remove_copies(by_split[selected_split])
    skipped = by_split.get(_NO_SPLIT, []) if selected_split != _NO_SPLIT else []
    if not split:
        ambiguous = [file for file in skipped if not _is_metadata_file(file, files)] + [
            file
            for file, names in path_words.items()
            if selected_split in names and all(set(splits) & set(names) for splits in SPLIT_NAMES.values())
        ]
        if ambiguous:
            raise InputError(
                f"{directory}: it is unclear whether the {selected_split} split includes "
                f"{_format_paths(ambiguous, directory)}. Set `split: {selected_split}` to read only "
                f"{_format_paths(files, directory)}, or list the files in data.{role}."
            )
    if skipped:
        log.warning("%s: skipping files whose paths name no split: %s.", directory, _format_paths(skipped, directory))
    if len({(file.parent, get_format(file)) for file in files}) > 1:
        raise InputError(
            f"{directory} contains several datasets: {_format_paths(files, directory)}. "
            f"List the files to read in data.{role}."
        )
    return files


def _remove_copies(files: list[Path]) -> list[Path]:
    """Remove each archive or spreadsheet that has a readable file with the same stem in its directory."""
    readable = {file for file in files if file.suffix.lower() in FORMATS}
    stems = readable | {file.with_suffix("") for file in readable}
    copies = {file for file in files if file not in readable and file.with_suffix("") in stems}
    for file in sorted(copies):
        log.warning("%s is skipped as a copy of the file with the same stem in its directory.", file)
    return [file for file in files if file not in copies]


def _is_metadata_file(file: Path, data_files: list[Path]) -> bool:
    is_note = get_format(file) == ".txt" != get_format(data_files[0]) and file.suffix not in COMPRESSIONS
    return is_note or bool(_METADATA_FILE.fullmatch(file.name.lower()))


def _format_paths(files: list[Path], directory: Path) -> str:
    names = ", ".join(str(file.relative_to(directory)) for file in files[:8])
    return f"{names} and {len(files) - 8} more" if len(files) > 8 else names
