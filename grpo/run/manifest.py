"""File manifests, by which a weights directory is replaced or deleted without losing the user's files.

A manifest in the directory contains the checksum of each file as the toolkit wrote it. Any other file is the user's.
"""

import fnmatch
import json
import logging
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from grpo.run import atomic_io

log = logging.getLogger(__name__)
MANIFEST_NAME = ".grpo-manifest.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")


def list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files and symbolic links in `directory`, except manifests and partial files."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(
        str(p.relative_to(directory)) for p in paths if not p.name.endswith((MANIFEST_NAME, atomic_io.PARTIAL_SUFFIX))
    )


def compute_checksums(directory: Path) -> dict[str, int]:
    """Return the CRC-32 of each file under `directory`, by relative path."""
    return {
        name: atomic_io.compute_checksum(directory / name)
        for name in list_files(directory)
        if (directory / name).is_file()
    }


def write_manifest(directory: Path, checksums: dict[str, int]) -> None:
    """Record `checksums` as the files that the toolkit wrote in `directory`."""
    atomic_io.write_text(directory / MANIFEST_NAME, atomic_io.to_json(checksums, indent=2))


def _read_manifest(directory: Path) -> dict[str, int]:
    """Return the stored checksums. Without a readable manifest, every file counts as the user's."""
    try:
        return dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def copy_files(source: Path, destination: Path, pattern: str = "*") -> None:
    """Create `destination` with the files of `source` that match `pattern`. Weights are hard-linked if possible."""
    with atomic_io.write_atomically(destination) as temporary_path:
        temporary_path.mkdir()
        for name in fnmatch.filter(list_files(source), pattern):
            (temporary_path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(WEIGHT_SUFFIXES):
                with suppress(OSError):
                    (temporary_path / name).hardlink_to((source / name).resolve())
            if (source / name).is_file() and not (temporary_path / name).exists():
                shutil.copyfile(source / name, temporary_path / name)
        write_manifest(temporary_path, compute_checksums(temporary_path))


def update_directory(source: Path, destination: Path) -> None:
    """Copy the files of `source` into `destination`, replacing those that the previous call wrote.

    A file that the user edited stays if its source is unchanged, and is otherwise renamed.
    """
    checksums = compute_checksums(source)
    if not destination.exists():
        with atomic_io.write_atomically(destination) as temporary_path:
            shutil.copytree(source, temporary_path, ignore_dangling_symlinks=True)
            write_manifest(temporary_path, checksums)
        return
    written, present = _read_manifest(destination), set(list_files(destination))
    for name in sorted(checksums.keys() | (written.keys() & present)):
        path = destination / name
        if os.path.lexists(path):
            if checksums.get(name) == written.get(name):
                continue
            if not _has_checksum(path, written.get(name), checksums.get(name)):
                _rename_user_path(path)
        if name in checksums:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_io.write_atomically(path) as temporary_path:
                shutil.copyfile(source / name, temporary_path)
        else:
            path.unlink(missing_ok=True)
    write_manifest(destination, checksums)


def discard_directory(directory: Path) -> None:
    """Delete `directory`, or rename it if it contains a file that the user added or edited."""
    if not os.path.lexists(directory):
        return
    written = _read_manifest(directory)
    if all(_has_checksum(directory / name, written.get(name)) for name in list_files(directory)):
        atomic_io.remove_path(directory)
    else:
        _rename_user_path(directory)


def _has_checksum(path: Path, *expected: int | None) -> bool:
    is_regular_file = path.is_file() and not path.is_symlink()
    return (
        is_regular_file
        and any(value is not None for value in expected)
        and atomic_io.compute_checksum(path) in expected
    )


def _rename_user_path(path: Path) -> None:
    candidates = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
    renamed = path.rename(next(candidate for candidate in candidates if not os.path.lexists(candidate)))
    log.warning(
        "%s differs from what the run wrote, so it is renamed to %s instead of being overwritten.", path, renamed.name
    )
