"""Checkpoints, which are written atomically and resume on any number of ranks and any ZeRO stage.

The counts of steps and batches fix the data position, the schedule and every sample's random numbers.
"""

import errno
import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol

import torch
from safetensors import SafetensorError

from grpo.config.schema import TrainConfig
from grpo.distributed import DistributedContext
from grpo.errors import InputError, TrainingError
from grpo.run import atomic_io, manifest
from grpo.run.directory import CorruptFileError, RunDirectory, read_state
from grpo.run.random_state import get_random_state, seed_generators, set_random_state

log = logging.getLogger(__name__)


class Checkpointable(Protocol):
    """The weights and optimizer state that a checkpoint stores."""

    def restore_weights(self, directory: Path) -> None:
        """Overwrite the weights. This is called before `start`."""

    def start(self) -> None:
        """Shard the weights and create the optimizers."""

    def restore_optimizers(self, directory: Path, counters: dict[str, Any]) -> None:
        """Overwrite the optimizer state. This is called after `start`."""

    def save(self, directory: Path) -> dict[Path, int]:
        """Write the files, with every rank taking part, and return the checksums that were computed meanwhile."""

    def get_optimizer_counters(self) -> dict[str, Any]:
        """Return the optimizer state that goes into state.json."""


class CheckpointManager:
    """Saves, prunes and resumes a run's checkpoints. The main rank calls `before_write` for each one."""

    def __init__(
        self,
        directory: RunDirectory,
        train: TrainConfig,
        distributed: DistributedContext,
        before_write: Callable[[], None],
    ) -> None:
        self._directory, self._train, self._distributed, self._before_write = (
            directory,
            train,
            distributed,
            before_write,
        )
        self._random_states: list[Any] = []  # each rank's, as last saved
        saved = distributed.run_on_main_rank(directory.list_checkpoints)
        self.last_step, self.last_path = max(saved.items(), default=(0, directory.path))
        self._has_older_checkpoint = len(saved) > 1

    def resume(self, learner: Checkpointable) -> dict[str, Any]:
        """Start the learner from the last checkpoint, if there is one, and return that checkpoint's state."""
        if not self.last_step:
            learner.start()
            return {}
        state = self._distributed.run_on_main_rank(self._read_last_state)
        self._distributed.run_on_all_ranks(partial(self._verify_checksums, state.get("checksums", {})))
        with self._explain_corruption():
            self._random_states = torch.load(self.last_path / "random.pt", weights_only=True)
            learner.restore_weights(self.last_path)
        learner.start()
        with self._explain_corruption():
            learner.restore_optimizers(self.last_path, state["optimizers"])
        return state

    def _read_last_state(self) -> dict[str, Any]:
        with self._explain_corruption():
            return read_state(self.last_path / "state.json")

    def _verify_checksums(self, checksums: dict[str, int]) -> None:
        """Verify this rank's share of the files."""
        with self._explain_corruption():
            for name in list(checksums)[self._distributed.rank :: self._distributed.world_size]:
                if atomic_io.compute_checksum(self.last_path / name) != checksums[name]:
                    raise OSError(f"{name} is not as it was written")

    @contextmanager
    def _explain_corruption(self) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, PermissionError):
            raise
        except (CorruptFileError, EOFError, KeyError, OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
            hint = (
                "Move it away to resume from the one before"
                if self._has_older_checkpoint
                else "It is the only one: restore it from a copy, or choose another output_dir"
            )
            raise InputError(f"{self.last_path} is corrupt ({str(error)[:300]}). {hint}.") from error

    def restore_random_state(self) -> None:
        """Restore the global generators from the checkpoint, or seed them if it has no state for this rank."""
        if self._distributed.rank < len(self._random_states):
            set_random_state(self._random_states[self._distributed.rank])
        else:
            seed_generators((self._train.seed + self._distributed.rank + 1000 * self.last_step) % 2**32)

    def save(self, step: int, learner: Checkpointable, state: dict[str, Any], ranking: list[int]) -> None:
        """Write the checkpoint of `step` and prune older ones. `ranking` holds the evaluated steps, best first."""
        path = self._directory.path / "checkpoints" / f"step-{step:06}"
        random_states = self._distributed.all_gather(get_random_state())
        self._write_files(path, learner, state | {"optimizers": learner.get_optimizer_counters()}, random_states)
        if self._distributed.is_main_rank:
            self._prune_checkpoints(ranking)
        self.last_step, self.last_path = step, path

    def update_last_state(self, changes: dict[str, Any]) -> None:
        """Add what was logged after the last checkpoint, at the same step, to its state.json."""

        def rewrite_state() -> None:
            path = self.last_path / "state.json"
            status, log_sizes = path.stat(), self._sync_logs()
            RunDirectory(self.last_path).write_state(path.name, read_state(path) | changes | {"log_sizes": log_sizes})
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # pruning takes this for the time of the save

        self._distributed.run_on_main_rank(rewrite_state)

    def _sync_logs(self) -> dict[str, int]:
        """Flush the logs to disk, and return their sizes."""
        sizes = self._directory.get_log_sizes()
        for name, size in sizes.items():
            if size:
                atomic_io.fsync_path(self._directory.path / name)
        return sizes

    def _write_files(
        self, path: Path, learner: Checkpointable, state: dict[str, Any], random_states: list[Any]
    ) -> None:
        """The main rank creates a temporary directory, every rank writes into it, and the main rank commits it."""
        atomic_write = ExitStack()

        def create_directory() -> Path:
            self._before_write()
            path.parent.mkdir(exist_ok=True)
            return atomic_write.enter_context(atomic_io.write_atomically(path))

        def commit_directory(temporary: Path, known_checksums: dict[Path, int]) -> None:
            if missing_paths := [file for file in known_checksums if not file.exists()]:
                reason = f"another rank's {missing_paths[0].name} is missing, so the hosts do not share output_dir"
                raise FileNotFoundError(errno.ENOENT, reason)
            torch.save(random_states, buffer := io.BytesIO())  # on a full disk, torch raises its own exception type
            (temporary / "random.pt").write_bytes(buffer.getvalue())
            checksums = {
                name: known_checksums.get(temporary / name) or atomic_io.compute_checksum(temporary / name)
                for name in manifest.list_files(temporary)
            }
            stored = state | {"log_sizes": self._sync_logs(), "checksums": checksums}
            RunDirectory(temporary).write_state("state.json", stored)
            atomic_write.close()

        try:
            with atomic_write:
                temporary = self._distributed.run_on_main_rank(create_directory)
                self._distributed.run_on_main_rank(partial(commit_directory, temporary, learner.save(temporary)))
        except OSError as error:
            raise TrainingError(
                f"Could not save {path}: {error.strerror or error}. Earlier checkpoints are intact. "
                "Free some space there, and the same command resumes."
            ) from error

    def _prune_checkpoints(self, ranking: list[int]) -> None:
        saved = self._directory.list_checkpoints()
        best = [step for step in ranking if step in saved][: self._train.keep_best]
        for step in list(saved)[: -self._train.keep_last] if self._train.keep_last else []:
            if step in best:
                continue
            if name := _find_user_file(saved[step], saved[max(saved)]):
                log.warning("%s is not deleted, as the run did not write %s as it is now.", saved[step], name)
            else:
                atomic_io.remove_path(saved[step])

    def select_final_checkpoint(self, ranking: list[int]) -> Path:
        """Return the checkpoint that becomes the run's model/: the best with train.use_best, else the last."""
        saved = self._directory.list_checkpoints()
        return next((saved[step] for step in ranking if step in saved and self._train.use_best), self.last_path)


def _find_user_file(checkpoint: Path, newest: Path) -> str | None:
    """Return a file that was added to `checkpoint` or edited. Only files modified since the save are read."""
    try:
        checksums = read_state(checkpoint / "state.json").get("checksums")
    except CorruptFileError:
        return "state.json"
    expected_names = checksums or manifest.list_files(newest)  # release 0.1.0 stored no checksums
    save_time = (checkpoint / "state.json").stat().st_mtime_ns
    for name in manifest.list_files(checkpoint):
        path = checkpoint / name
        if path.is_symlink() or (name not in expected_names and name != "state.json"):
            return name
        if checksums and path.lstat().st_mtime_ns > save_time and atomic_io.compute_checksum(path) != checksums[name]:
            return name
    return None
