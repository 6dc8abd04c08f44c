"""Source resolution: the rows of a generator, a file, a directory, or a named, Hub or in-memory dataset."""

import difflib
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grpo.config.schema import SourceConfig
from grpo.data.directories import SPLIT_NAMES, DatasetRole, choose_split, list_data_files, select_files
from grpo.data.generators import GENERATORS
from grpo.data.in_memory import is_in_memory, read_in_memory_rows
from grpo.data.named_datasets import NAMED_DATASETS, NamedDataset, get_named_dataset
from grpo.data.readers import ARROW_BATCH_SIZE, FORMATS, NumberedRows, get_format, read_arrow_batches, read_rows
from grpo.errors import InputError

# A shard is one file or dataset split: the prefix of its rows' origins, its rows, and the base of its relative paths.
Shards = Iterator[tuple[str, NumberedRows, Path | None]]


class HubError(InputError):
    """A dataset could not be downloaded from the Hub."""


def get_source_label(source: SourceConfig) -> str:
    """Return the name under which results on `source` are reported."""
    if source.label:
        return source.label
    if is_in_memory(source):
        return source.name.strip("<>")
    path = Path(source.name)
    is_generic = path.is_absolute() and re.match("|".join((*SPLIT_NAMES["train"], *SPLIT_NAMES["eval"])), path.stem)
    if is_generic:  # such as math500/test
        return f"{path.parent.name}/{path.stem}"
    return path.stem if path.is_file() else path.name


def read_shards(source: SourceConfig, role: DatasetRole, root: str | None, known_columns: Collection[str]) -> Shards:
    """Yield the shards of `source`. `root` is data.root, and `known_columns` are the column names that have a role."""
    options, named = source.model_extra or {}, get_named_dataset(source.name)
    if source.name in GENERATORS and not is_in_memory(source):
        if not options:
            _check_unambiguous(source.name, "a generator", "add one of the generator's options, such as `seed: 0`")
        yield f"{source.name} problem", generate_rows(source, role), None
    elif options:
        keys = ", ".join(name for name, field in SourceConfig.model_fields.items() if not field.exclude)
        raise InputError(f"{source.name} has no option {next(iter(options))}. Its keys are {keys}.")
    elif is_in_memory(source):
        yield f"{source.name} index", read_in_memory_rows(source, role, known_columns), Path.cwd()
    elif source.path and not named:
        raise InputError(f"`path` is for a named set. Replace name={source.name} with the path of the local copy.")
    elif (source.config or source.file) and Path(source.name).exists():
        raise InputError(f"`config` and `file` are for a Hub dataset. For part of {source.name}, give its path.")
    elif named:
        if not (source.path or root):
            _check_unambiguous(source.name, "a named set", "give the named set's local copy as `path`")
        for origin_prefix, rows, directory in _read_named(source, named, role, root, known_columns):
            transform_row = named.transform_row or (lambda row: row)
            yield (
                origin_prefix,
                ((number, transformed) for number, row in rows if (transformed := transform_row(row))),
                directory,
            )
    elif (path := Path(source.name)).exists():
        yield from _read_local(path, source.split, role, known_columns)
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.name) and get_format(path) not in FORMATS:
        yield from _read_hub(source.name, source.config, source.file, None, source.split, role, known_columns)
    else:
        close_matches = difflib.get_close_matches(source.name.lower(), [*GENERATORS, *NAMED_DATASETS], n=1)
        hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
        raise InputError(f"data.{role}: {source.name} is not a file, a generator, a named set or a Hub id.{hint}")


def _check_unambiguous(name: str, source_type: str, alternative: str) -> None:
    """Raise InputError if the built-in `name` is also a local directory of data files, other than run output."""
    path = Path(name)
    if path.is_dir() and not any(path.glob("**/run.json")) and list_data_files(path):
        raise InputError(
            f"{name} is both {source_type} and a local directory with data files. Write ./{name} for the directory, or "
            f"{alternative}."
        )


def generate_rows(source: SourceConfig, role: DatasetRole) -> NumberedRows:
    """Return the numbered rows of the generator that `source` names."""
    generator_class = GENERATORS[source.name]
    if source.split not in (None, "train", "test", "eval"):
        raise InputError(f"The splits of {source.name} are train and test.")
    try:
        generator = generator_class(**source.model_extra or {})
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, ["data", role, *detail["loc"][:1]]))
        raise InputError(
            f"{key}: {detail['msg']}. The options are {', '.join(generator_class.model_fields)}."
        ) from None
    return enumerate(generator.generate_rows("train" if (source.split or role) == "train" else "eval"), 1)


def _read_named(
    source: SourceConfig, named: NamedDataset, role: DatasetRole, root: str | None, known_columns: Collection[str]
) -> Shards:
    split = source.split or SPLIT_NAMES[role][0]
    if split not in named.splits:
        hint = " To train on it anyway, add `split: test`." if split == "train" else ""
        raise InputError(f"{source.name} has only a {' and a '.join(named.splits)} split.{hint}")
    local_path = Path(root) / named.directory_name if root else None
    if source.path:
        local_path = Path(source.path)
    if local_path and not local_path.exists():
        raise InputError(
            f"There is no copy of {source.name} at {local_path}. Without `path` and data.root it is downloaded."
        )
    shards = (
        _read_named_copy(local_path, named, split, known_columns)
        if local_path
        else _download_named(source, named, split, role, known_columns)
    )
    for origin, rows, directory in shards:
        yield origin, _select_split(rows, origin, named, split) if named.split_column else rows, directory


def _read_named_copy(local_path: Path, named: NamedDataset, split: str, known_columns: Collection[str]) -> Shards:
    """Read `local_path`: one file, a directory of files named by split, or a copy of the dataset's repository."""
    if named.split_column and local_path.is_dir():
        candidates = (
            path for file in named.files for path in dict.fromkeys([local_path / file, local_path / Path(file).name])
        )
        if paths := [path for path in candidates if path.is_file()]:
            return chain.from_iterable(_read_local(path, None, "eval", known_columns) for path in paths)
    return _read_local(
        local_path,
        split if len(named.splits) > 1 and local_path.is_dir() else None,
        "eval",
        known_columns,
        named.prefix,
    )


def _download_named(
    source: SourceConfig, named: NamedDataset, split: str, role: DatasetRole, known_columns: Collection[str]
) -> Shards:
    files = [source.file] if source.file else named.files
    for file in files:
        yield from _read_hub(named.hub_id, None, file, None, None, role, known_columns)
    if not files:
        config = source.config or named.config
        yield from _read_hub(named.hub_id, config, None, named.hub_directory, named.splits[split], role, known_columns)


def _select_split(rows: NumberedRows, origin: str, named: NamedDataset, split: str) -> NumberedRows:
    """Yield the rows of `split`, or all rows if none has a value in the split column."""
    is_labelled = None
    for number, row in rows:
        value = str(row.get(named.split_column or "") or "").strip().lower()
        is_labelled = bool(value) if is_labelled is None else is_labelled
        if bool(value) != is_labelled or (value and value not in named.splits):
            raise InputError(
                f"{origin} {number}: {named.split_column} is {value!r}. "
                f"It must be {' or '.join(named.splits)} in every row, or absent from all."
            )
        if value in (split, ""):
            yield number, row


def _read_local(
    path: Path, split: str | None, role: DatasetRole, known_columns: Collection[str], prefix: str = ""
) -> Shards:
    files = [path]
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        from datasets import load_from_disk

        yield from _read_arrow_dataset(load_from_disk(str(path)), split, role, str(path), path, known_columns)
        return
    if path.is_dir():
        files = select_files(path, split, role, prefix)
    elif split:
        raise InputError(f"{path} is one file, so it has no `split`. To hold out part of it, set data.holdout.")
    for file in files:
        unit = "row" if get_format(file) in (".parquet", ".json") else "line"
        yield f"{file} {unit}", read_rows(file, known_columns), file.parent


def _read_hub(
    name: str,
    config: str | None,
    file: str | None,
    directory: str | None,
    split: str | None,
    role: DatasetRole,
    known_columns: Collection[str],
) -> Shards:
    """Download one file or a dataset. Neither library runs code from the dataset's repository."""
    from huggingface_hub import hf_hub_download

    try:
        if file:
            downloaded = Path(hf_hub_download(name, file, repo_type="dataset"))
        else:
            from datasets import load_dataset

            dataset = load_dataset(name, config, data_dir=directory)
    except Exception as error:  # three libraries raise many exception types
        raise HubError(
            f"Cannot get {name} from the Hub ({type(error).__name__}: {str(error).strip()[:300]}). "
            "For a local copy, give its path, or for a named set data.root=DIRECTORY."
        ) from error
    if file:  # a downloaded file must not refer to local paths
        return (
            (origin_prefix, rows, None) for origin_prefix, rows, _ in _read_local(downloaded, None, role, known_columns)
        )
    return _read_arrow_dataset(dataset, split, role, name, None, known_columns)


def _read_arrow_dataset(
    dataset: Any,
    split: str | None,
    role: DatasetRole,
    name: str,
    directory: Path | None,
    known_columns: Collection[str],
) -> Shards:
    if isinstance(dataset, dict):
        dataset = dataset[split := choose_split(dataset, split, role, name)]
    batches = dataset.with_format("arrow").iter(ARROW_BATCH_SIZE)
    yield f"{name} {split or ''} row".replace("  ", " "), read_arrow_batches(batches, known_columns), directory
