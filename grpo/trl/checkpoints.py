"""transformers' `checkpoint-N` directories, each with the model, trainer_state.json and a resumable run snapshot."""

import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

from transformers import TrainerState
from transformers.trainer_utils import get_last_checkpoint

from grpo.errors import InputError
from grpo.run.atomic_io import remove_path
from grpo.training.trainer import Trainer

STATE_FILE = "trainer_state.json"
SNAPSHOT_DIRECTORY = "grpo-run"


def create_run_directory(output_dir: Path, checkpoint: Path | None) -> Path:
    """Create the first unused `output_dir/grpo-N`, and fill it with the snapshot of `checkpoint` if one is given."""
    output_dir.mkdir(parents=True, exist_ok=True)
    directory = next(path for number in count(1) if not (path := output_dir / f"grpo-{number}").exists())
    directory.mkdir()
    if checkpoint:
        _copy_run(checkpoint / SNAPSHOT_DIRECTORY, directory)
    return directory


def find_checkpoint(resume_from_checkpoint: str | os.PathLike | bool, output_dir: Path) -> Path:
    """Return the checkpoint to resume from. True selects the one with the highest step in `output_dir`."""
    if isinstance(resume_from_checkpoint, bool):
        latest = get_last_checkpoint(str(output_dir)) if output_dir.is_dir() else None
        if latest is None:
            raise InputError(f"resume_from_checkpoint=True, but output_dir={output_dir} contains no checkpoint.")
        checkpoint = Path(latest)
    else:
        checkpoint = Path(resume_from_checkpoint).expanduser()
    if not ((checkpoint / SNAPSHOT_DIRECTORY).is_dir() and (checkpoint / STATE_FILE).is_file()):
        raise InputError(
            f"resume_from_checkpoint={checkpoint} has no {SNAPSHOT_DIRECTORY}/ or no {STATE_FILE}. Only a checkpoint "
            "that grpo.trl wrote without save_only_model can resume. To start from other weights, load them as model."
        )
    return checkpoint


def write_checkpoint(trainer: Trainer, directory: Path, state: TrainerState, save_only_model: bool) -> None:
    """Write `directory`, replacing the files of an earlier run. Every rank calls this."""
    run_on_main_rank = trainer.distributed.run_on_main_rank
    if save_only_model:
        trainer.save_model(directory)
        run_on_main_rank(lambda: _discard_snapshot(directory))
        run_on_main_rank(lambda: state.save_to_json(str(directory / STATE_FILE)))
        return
    model_directory = trainer.save_checkpoint() / "model"

    def write_files() -> None:
        with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as scratch:
            draft = Path(scratch) / directory.name
            shutil.copytree(model_directory, draft, copy_function=_link_weights)
            _copy_run(trainer.output_dir, draft / SNAPSHOT_DIRECTORY)
            state.save_to_json(str(draft / STATE_FILE))
            if not directory.exists():
                draft.rename(directory)
                return
            (directory / STATE_FILE).unlink(missing_ok=True)  # so that an interrupted replacement cannot resume
            _discard_snapshot(directory)
            for path in sorted(draft.iterdir(), key=lambda path: path.name == STATE_FILE):
                path.replace(directory / path.name)

    run_on_main_rank(write_files)


def _discard_snapshot(checkpoint: Path) -> None:
    if (checkpoint / SNAPSHOT_DIRECTORY).exists():
        remove_path(checkpoint / SNAPSHOT_DIRECTORY)


def _copy_run(source: Path, destination: Path) -> None:
    """Copy a run directory without its lock and its final model."""

    def list_ignored_names(directory: str, names: list[str]) -> list[str]:
        return [".lock", "model"] if Path(directory) == source else []

    shutil.copytree(source, destination, ignore=list_ignored_names, copy_function=_link_weights, dirs_exist_ok=True)


def _link_weights(source: str, destination: str) -> None:
    """Hard-link tensor files, which are never modified in place. Copy other files, and across file systems."""
    if source.endswith(".safetensors"):
        try:
            return os.link(source, destination)
        except OSError:
            pass
    shutil.copy2(source, destination)
