"""The run directory: its layout, lock, JSONL logs and state files."""

import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO
from uuid import uuid4

from grpo.config import Recipe, dump_recipe_yaml
from grpo.config.loader import RUN_LENGTH_KEYS, parse_yaml
from grpo.config.migrations import migrate_stored_recipe
from grpo.config.schema import TrainConfig
from grpo.errors import InputError
from grpo.run import atomic_io, manifest
from grpo.run.config_identity import list_differences
from rewards.redaction import redact_records
from rollouts.model.adapter_files import is_adapter

FORMAT_VERSION = 1
LOG_NAMES = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
INITIAL_ADAPTER_DIRECTORY, INITIAL_MODEL_DIRECTORY = "starting-adapter", "starting-model"
_RESERVED_NAMES = (
    *LOG_NAMES,
    INITIAL_ADAPTER_DIRECTORY,
    INITIAL_MODEL_DIRECTORY,
    "recipe.yaml",
    "summary.json",
    "model",
    "checkpoints",
    "stages",
    "derived",
    "report.html",
)
_held_locks: set[TextIO] = set()


class CorruptFileError(InputError):
    """A file that the toolkit wrote cannot be parsed."""


@dataclass(frozen=True)
class RunDirectory:
    """The output_dir of a training run or an evaluation. docs/run-directory.md describes its files."""

    path: Path

    def list_checkpoints(self) -> dict[int, Path]:
        """Return the complete checkpoints by step, oldest first."""
        candidates = ((path.name.removeprefix("step-"), path) for path in self.path.glob("checkpoints/step-*"))
        return dict(sorted((int(step), path) for step, path in candidates if step.isdigit()))

    def check_resumable(self, identity: dict[str, Any]) -> None:
        """Raise InputError if the directory contains a different run, or foreign files with reserved names."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir={self.path} is a file. Set it to a directory.")
        if (self.path / "model").is_symlink() or (self.path / "model").is_file():
            raise InputError(
                f"{self.path / 'model'} is a symbolic link or a file, and the run writes a directory there. "
                "Move it away, or choose another output_dir."
            )
        if not (self.path / "run.json").exists():
            if conflicts := [name for name in _RESERVED_NAMES if os.path.lexists(self.path / name)]:
                raise InputError(
                    f"output_dir={self.path} contains {conflicts[0]} but no run.json, so it is not a run directory. "
                    "Set output_dir to a new or empty directory."
                )
            return
        if (self.path / "model").exists() and not (self.list_checkpoints() or (self.path / "stages").exists()):
            raise InputError(
                f"{self.path} contains a trained model but no checkpoint to resume from. Choose another output_dir."
            )
        changes = list_differences(read_state(self.path / "run.json")["identity"], identity)
        if changes and self.has_results():
            raise self.build_mismatch_error(changes)

    def build_mismatch_error(self, changes: list[str], note: str = "") -> InputError:
        """Return the error for a resume with `changes`, with a hint on how to start a new run from these weights."""
        hint = f"Choose another output_dir. {note}".strip()
        if last := max(self.list_checkpoints().values(), default=None):
            key = "model.adapter" if is_adapter(last / "model") else "model.name"
            hint += f" To start that run from this one's weights, add {key}={last / 'model'}"
        return InputError(f"{self.path} contains a run with other settings: {'; '.join(changes[:5])}. {hint}")

    def has_results(self) -> bool:
        """Return whether the run has logged a step or has finished. Until then, another run may overwrite it."""
        summary = self.path / "summary.json"
        stages = (RunDirectory(path).has_results() for path in self.path.glob("stages/*"))
        sizes = self.get_log_sizes()
        return (
            bool(self.list_checkpoints() or sizes["metrics.jsonl"] or sizes["samples.jsonl"])
            or any(stages)
            or (summary.exists() and read_state(summary).get("status") == "finished")
        )

    def get_log_sizes(self) -> dict[str, int]:
        """Return the size of each log in bytes."""
        return {name: (self.path / name).stat().st_size if (self.path / name).exists() else 0 for name in LOG_NAMES}

    def truncate_logs(self, sizes: dict[str, int]) -> None:
        """Truncate each log to its size in `sizes`, which removes the steps that a resume repeats."""
        for name, size in self.get_log_sizes().items():
            if size > sizes.get(name, 0):
                os.truncate(self.path / name, sizes.get(name, 0))

    def append_records(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        """Append `records` to the log `name`, with credentials redacted."""
        with (
            atomic_io.add_path_to_errors(self.path / name),
            (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(map(atomic_io.to_json, redact_records(list(records))))

    def read_records(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the records of the log `name`, skipping the incomplete last line of a running or killed run."""
        if not (self.path / name).exists():
            return
        with (self.path / name).open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    yield json.loads(line)
                except ValueError:
                    raise InputError(f"{self.path / name} is corrupt at line {line_number}.") from None

    def repair_log(self, name: str) -> list[dict[str, Any]]:
        """Remove an incomplete last line from the log `name`, and return its records."""
        atomic_io.write_jsonl(self.path / name, records := list(self.read_records(name)))
        return records

    def write_state(self, name: str, content: dict[str, Any]) -> None:
        """Write `content` and the format version atomically to the JSON file `name`."""
        atomic_io.write_text(
            self.path / name, atomic_io.to_json({"format_version": FORMAT_VERSION} | content, indent=2)
        )

    def update_run_state(self, changes: dict[str, Any]) -> None:
        """Set these fields of run.json."""
        state = read_state(self.path / "run.json")
        if state | changes != state:
            self.write_state("run.json", state | changes)

    def check_base_weights(self, fingerprint: str) -> None:
        """Record the base model's fingerprint, or raise InputError if it changed, as a path or a Hub ID allows."""
        state = read_state(self.path / "run.json")
        if "base" not in state:
            self.update_run_state({"base": fingerprint})
        elif state["base"] != fingerprint:
            raise InputError(f"The weights of {state['identity']['model.name']} have changed since {self.path} began.")

    def preserve_adapter(self, adapter: str) -> str:
        """Return the run's copy of the initial adapter, whose original may be a checkpoint that is later pruned."""
        if not (self.path / INITIAL_ADAPTER_DIRECTORY).exists():
            if not Path(adapter).is_dir():
                return adapter
            manifest.copy_files(Path(adapter), self.path / INITIAL_ADAPTER_DIRECTORY, "adapter_*")
        return str(self.path / INITIAL_ADAPTER_DIRECTORY)

    def publish_model(self, source: Path) -> None:
        """Copy the files of the directory `source` into model/, keeping any that the user has added."""
        manifest.update_directory(source, self.path / "model")

    def write_missing_manifest(self) -> None:
        """Write the manifest that earlier releases omitted from model/, using the directory that it was copied from."""
        model, summary_path = self.path / "model", self.path / "summary.json"
        if not (model.is_dir() and summary_path.exists()) or (model / manifest.MANIFEST_NAME).exists():
            return
        summary = read_state(summary_path)
        sources = [f"stages/{name}" for name in summary.get("stages", ())] or [
            f"checkpoints/{summary.get('model_from')}"
        ]
        manifest.write_manifest(model, manifest.compute_checksums(self.path / sources[-1] / "model"))


def read_state(path: Path) -> dict[str, Any]:
    """Read a JSON state file, and check its format version."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}") from None
    if not isinstance(state, dict):
        raise CorruptFileError(f"{path} is corrupt: it is not a JSON object")
    if state.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {state.get('format_version')}, and this release reads {FORMAT_VERSION}. "
            "Upgrade grpo-toolkit."
        )
    return state


def generate_run_path() -> Path:
    """Return a new path under runs/, named by the time and a random suffix."""
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}"


@contextmanager
def lock_run_directory(recipe: Recipe, identity: dict[str, Any]) -> Iterator[RunDirectory]:
    """Create or open the run directory, and lock it. The OS releases the lock however this process ends."""
    path = Path(recipe.output_dir).expanduser() if recipe.output_dir else generate_run_path()
    path.mkdir(parents=True, exist_ok=True)
    with _hold_lock(path):
        directory = RunDirectory(path)
        directory.check_resumable(identity)
        for partial_path in path.glob(f"checkpoints/*{atomic_io.PARTIAL_SUFFIX}"):
            atomic_io.remove_path(partial_path)
        directory.write_missing_manifest()
        if not directory.has_results():
            directory.write_state("run.json", {"identity": identity, "inputs": {}})
            for copy in (path / INITIAL_ADAPTER_DIRECTORY, path / INITIAL_MODEL_DIRECTORY):
                if str(copy.resolve()) not in (recipe.model.name, recipe.model.adapter):
                    manifest.discard_directory(copy)
        yield directory


@contextmanager
def _hold_lock(path: Path) -> Iterator[None]:
    with (path / ".lock").open("a") as lock:
        _held_locks.add(lock)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is using {path}. Stop it, or choose another output_dir.") from None
            yield
        finally:
            _held_locks.discard(lock)


def _close_inherited_locks() -> None:
    """Close the lock files in a forked child, which would otherwise hold the lock, possibly after the run ends."""
    while _held_locks:
        _held_locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def write_recipe(directory: RunDirectory, recipe: Recipe) -> None:
    """Write `recipe` to the directory's recipe.yaml."""
    atomic_io.write_text(directory.path / "recipe.yaml", dump_recipe_yaml(recipe))


def is_run_complete(recipe: Recipe) -> bool:
    """Return whether output_dir has a finished run of this length. `check_resumable` checks the other settings."""
    path = Path(recipe.output_dir or "").expanduser()
    if not ((path / "model").exists() and read_state(path / "summary.json")["status"] == "finished"):
        return False
    stored = read_recipe(path)
    stages = zip(stored.get("stages", {"": stored}).values(), recipe.stages.values() or [recipe], strict=False)
    keys = (*RUN_LENGTH_KEYS, "use_best")
    return all(previous["train"][key] == getattr(current.train, key) for previous, current in stages for key in keys)


def restore_retention_config(train_config: TrainConfig, directory: RunDirectory) -> TrainConfig:
    """Return `train_config` with `keep_last` and `keep_best` from the stored recipe, unless they are set explicitly."""
    if not (directory.list_checkpoints() and (directory.path / "recipe.yaml").exists()):
        return train_config
    stored = read_recipe(directory.path)["train"]
    unset_keys = stored.keys() & {"keep_last", "keep_best"} - train_config.model_fields_set
    return train_config.model_copy(update={key: stored[key] for key in unset_keys})


def read_recipe(path: Path) -> dict[str, Any]:
    """Read the recipe.yaml of the run in `path` without validation, since the files that it names may have moved."""
    return migrate_stored_recipe(parse_yaml((path / "recipe.yaml").read_bytes(), str(path / "recipe.yaml")))
