"""Resume checks: compares a job with the run in its output_dir, and records the job's inputs there."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.config import Recipe
from grpo.data.dataset import ProblemDataset
from grpo.run.directory import RunDirectory, read_state
from grpo.run.input_digests import CodeDigests
from grpo.run.migrations import migrate_run, restore_identity
from grpo.training.preflight import Job, prepare_job

if TYPE_CHECKING:
    from rollouts.model.loading import ModelSource


def get_output_directory(recipe: Recipe) -> RunDirectory | None:
    """Return the directory that output_dir names, or None if the run is to get a new one."""
    return RunDirectory(Path(recipe.output_dir).expanduser()) if recipe.output_dir else None


def has_reported_accuracy(directory: RunDirectory) -> bool:
    """Return whether an evaluation of the run in `directory` has an accuracy."""
    path = directory.path / "summary.json"
    if not ((directory.path / "run.json").exists() and path.exists() and directory.has_results()):
        return False
    return any("accuracy" in result for result in read_state(path).get("evals", ()))


def prepare_resumable_job(
    recipe: Recipe, previous_digest: str | None = None, previous_data: Sequence[ProblemDataset] = ()
) -> Job:
    """Run `prepare_job`, and refuse an output_dir that holds a run with other settings or data."""
    directory = get_output_directory(recipe)
    job = prepare_job(recipe, previous_digest, previous_data, bool(directory and has_reported_accuracy(directory)))
    if directory:
        job = replace(job, identity=restore_identity(directory, job.identity, job.data.reading_changes))
        if os.environ.get("RANK", "0") == "0":
            directory.check_resumable(job.identity)
    return job


def read_code_inputs(job: Job) -> CodeDigests:
    """Digest the job's local modules and variables, and refuse an output_dir whose run had others."""
    code, directory = CodeDigests(job.recipe, job.scorer), get_output_directory(job.recipe)
    if directory and os.environ.get("RANK", "0") == "0" and (directory.path / "run.json").exists():
        code.check_unchanged(directory)
    return code


def record_job(directory: RunDirectory, job: Job, code: CodeDigests, source: "ModelSource") -> None:
    """Migrate run.json and store the digests. Call this with the run locked, once nothing can refuse the resume."""
    migrate_run(directory, job.recipe, job.data.compute_digests(), job.data.reading_changes, source)
    code.record_digests(directory)
