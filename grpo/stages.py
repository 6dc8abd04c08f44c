"""Multi-stage recipes. Each stage is a run in its own directory, which starts from the previous stage's model."""

import gc
import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.config import Recipe
from grpo.config.algorithms import SftConfig
from grpo.config.loader import RUN_LENGTH_KEYS
from grpo.config.schema import ModelConfig
from grpo.data.dataset import ProblemDataset
from grpo.errors import InputError
from grpo.report import write_report_on_exit
from grpo.run import atomic_io, manifest
from grpo.run.behavior_changes import warn_of_changes
from grpo.run.config_identity import hash_json, list_differences
from grpo.run.directory import LOG_NAMES, RunDirectory, is_run_complete, lock_run_directory, read_state, write_recipe
from grpo.run.input_digests import CodeDigests, check_model_unchanged
from grpo.run.migrations import find_stored_derive_hash, is_unmigrated
from grpo.run.model_paths import MERGED_DIRECTORY, pin_base_model
from grpo.systems.problem_writer.derive import Derivation
from grpo.training.preflight import Job
from grpo.training.resuming import (
    get_output_directory,
    prepare_resumable_job,
    read_code_inputs,
    record_job,
)
from rollouts.model.adapter_files import is_adapter

if TYPE_CHECKING:
    from grpo.distributed import DistributedContext
    from rollouts.model.loading import ModelSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """One stage, after its preflight checks."""

    job: Job  # if its rows are yet to be derived, a placeholder that trains on the problems themselves
    code: CodeDigests  # read before any stage has called a reward
    previous_digest: str | None  # a digest of the stages before it
    previous_data: list[ProblemDataset]  # their training data
    derivation: Derivation | None
    stored_rows_digest: str | None  # names its derived rows, if an earlier release computed a different digest


def prepare_stages(recipe: Recipe) -> list[Stage]:
    """Run the preflight checks of every stage, before the first one starts."""
    stages, previous_digest = list[Stage](), None
    recipes = [
        stage.model_copy(update={"output_dir": recipe.output_dir and str(Path(recipe.output_dir) / "stages" / name)})
        for name, stage in recipe.stages.items()
    ]
    for stage, next_stage in zip_longest(recipes, recipes[1:]):
        derivation = Derivation.from_recipe(stage) if stage.derive else None
        previous = [before.job.data.train for before in stages if before.job.data.train]
        job = prepare_resumable_job(
            _build_placeholder_recipe(stage) if derivation else stage, previous_digest, previous
        )
        rows_digest, directory = (
            derivation.compute_digest(previous_digest) if derivation else None,
            get_output_directory(stage),
        )
        stored_rows_digest = (
            find_stored_derive_hash(directory, stage, rows_digest, job.data.reading_changes)
            if rows_digest and directory
            else None
        )
        stages.append(Stage(job, read_code_inputs(job), previous_digest, previous, derivation, stored_rows_digest))
        result_settings = [getattr(stage.train, key) for key in (*RUN_LENGTH_KEYS, "use_best")]
        previous_digest = "sha256:" + hash_json(
            [rows_digest or _get_initial_identity(job), result_settings, stage.eval.best]
        )
        next_directory = next_stage and get_output_directory(next_stage)
        if stored_rows_digest and next_directory and next_directory.has_results() and is_run_complete(stage):
            previous_digest = read_state(next_directory.path / "run.json")["identity"]["an earlier stage"]
    return stages


def _get_initial_identity(job: Job) -> dict[str, Any]:
    """Return the identity before any change that a resume allows, as later stages have hashed that one."""
    directory = get_output_directory(job.recipe)
    stored = (
        read_state(directory.path / "run.json")["identity"]
        if directory and directory.list_checkpoints()
        else job.identity
    )
    return job.identity if list_differences(stored, job.identity) else stored


def _build_placeholder_recipe(stage: Recipe) -> Recipe:
    data = stage.data.model_copy(update={"target": "{problem}"})
    return stage.model_copy(
        update={"derive": None, "output_dir": None, "algorithm": SftConfig(name="sft"), "data": data}
    )


def run_stages(recipe: Recipe, stages: list[Stage]) -> dict[str, Any]:
    """Train the unfinished stages in order, and return the summary of the whole run."""
    from grpo.distributed import initialize_distributed
    from grpo.training.factory import encode_job
    from rollouts.model.device import select_hardware
    from rollouts.model.loading import open_model

    first_name, output = next(iter(recipe.stages)), get_output_directory(recipe)
    original = pin_base_model(recipe.model, output and RunDirectory(output.path / "stages" / first_name))
    source = open_model(original.name, original.image_size, original.revision)
    device = select_hardware(recipe.model.device).device
    for stage in stages[1:]:
        encode_job(stage.job, source)  # reports a prompt that is too long before the first stage starts
    for derivation in filter(None, (stage.derivation for stage in stages)):
        derivation.check_sampling_model()
    with initialize_distributed(device, recipe.train.timeout, False) as distributed, ExitStack() as stack:
        run_on_main_rank, identity = distributed.run_on_main_rank, {"first stage": first_name}
        directory = run_on_main_rank(lambda: stack.enter_context(lock_run_directory(recipe, identity)))
        stack.enter_context(write_report_on_exit(directory.path, distributed.is_main_rank))
        paths = {name: directory.path.resolve() / "stages" / name for name in recipe.stages}
        run_on_main_rank(partial(_check_derived_rows, stages, list(paths.values())))
        run_on_main_rank(partial(check_model_unchanged, RunDirectory(paths[first_name]), source))
        if distributed.is_main_rank:
            _warn_of_data_order(list(map(RunDirectory, paths.values())))
            write_recipe(directory, recipe)
            _write_combined_summary(directory, paths)
            stack.callback(_write_combined_summary, directory, paths)
        previous: tuple[Recipe, Path] | None = None
        for (name, path), stage in zip(paths.items(), stages, strict=True):
            stage_recipe = recipe.stages[name].model_copy(update={"output_dir": str(path)})
            if previous:
                model = run_on_main_rank(partial(_prepare_initial_model, stage_recipe, *previous))
                stage_recipe = stage_recipe.model_copy(update={"model": model})
            _run_stage(stage, stage_recipe, path, source, distributed)
            gc.collect()  # frees this stage's models before the next one's load
            model = run_on_main_rank(partial(pin_base_model, stage_recipe.model, RunDirectory(path)))
            original = original if previous else model
            previous = stage_recipe.model_copy(update={"model": model}), path
        run_on_main_rank(partial(_publish_model, directory, path / "model", model, original))
        stack.close()  # writes the summary
        return run_on_main_rank(lambda: read_state(directory.path / "summary.json"))


def _run_stage(
    stage: Stage, stage_recipe: Recipe, path: Path, source: "ModelSource", distributed: "DistributedContext"
) -> None:
    from grpo.training.trainer import Trainer

    run_on_main_rank, directory = distributed.run_on_main_rank, RunDirectory(path)
    is_finished = run_on_main_rank(partial(is_run_complete, stage_recipe))
    if not is_finished:
        log.info("Stage %s.", path.name)
        run_on_main_rank(partial(manifest.discard_directory, path / MERGED_DIRECTORY))  # from before it was extended
    job = _prepare_stage_job(stage, stage_recipe, path, distributed)
    if stage.derivation and stage.stored_rows_digest:
        amendment = {"amended_stamp": stage.derivation.compute_digest(stage.previous_digest)}
        run_on_main_rank(partial(directory.update_run_state, amendment))
    if is_finished:
        run_on_main_rank(partial(record_job, directory, job, stage.code, source))
    else:
        with Trainer.from_job(job, stage.code) as trainer:
            trainer.train()


def _warn_of_data_order(directories: list[RunDirectory]) -> None:
    if any(map(is_unmigrated, directories)) and not directories[-1].has_results():
        warn_of_changes(["A stage that has not started continues from the data position, instead of position 0."])


def _publish_model(directory: RunDirectory, result: Path, base: ModelConfig, original: ModelConfig) -> None:
    """`result` is the last stage's model/, `base` what that stage loaded, and `original` what the first did."""
    from grpo.training.portable_adapter import write_portable_adapter

    if not is_adapter(result) or base.name == original.name:
        return directory.publish_model(result)
    temporary = directory.path / f"adapter{atomic_io.PARTIAL_SUFFIX}"
    atomic_io.remove_path(temporary)
    try:
        write_portable_adapter(result, base.name, (original.name, original.revision), temporary)
        directory.publish_model(temporary)
    finally:
        atomic_io.remove_path(temporary)


def _get_rows_directory(stage: Stage, path: Path) -> Path:
    assert stage.derivation is not None
    rows_digest = stage.stored_rows_digest or stage.derivation.compute_digest(stage.previous_digest)
    return path.parents[1] / "derived" / f"{path.name}-{rows_digest[:12]}"


def _check_derived_rows(stages: list[Stage], paths: list[Path]) -> None:
    for stage, path in zip(stages, paths, strict=True):
        if stage.derivation and RunDirectory(path).has_results() and not _get_rows_directory(stage, path).exists():
            raise InputError(
                f"{path} was trained with other settings, or on rows that are no longer in {path.parents[1]}/derived. "
                "Choose another output_dir."
            )


def _prepare_stage_job(stage: Stage, stage_recipe: Recipe, path: Path, distributed: "DistributedContext") -> Job:
    if stage.derivation is None:
        return replace(stage.job, recipe=stage_recipe)
    derivation, directory = replace(stage.derivation, recipe=stage_recipe), _get_rows_directory(stage, path)
    if not distributed.run_on_main_rank((directory / "rows.jsonl").exists):
        derivation.build_rows(directory, distributed)
    return prepare_resumable_job(
        derivation.build_training_recipe(directory), stage.previous_digest, [*stage.previous_data, derivation.problems]
    )


def _prepare_initial_model(stage: Recipe, previous: Recipe, directory: Path) -> ModelConfig:
    """Continue the previous adapter if `stage` has one of the same shape. Otherwise merge it into the weights."""
    from grpo.training.export import export_model

    def get_adapter_shape(recipe: Recipe) -> Any:
        return recipe.lora and recipe.lora.model_dump(exclude={"dropout"})

    weights = {"name": str(directory / "model"), "revision": None, "adapter": None}
    if previous.lora and get_adapter_shape(previous) == get_adapter_shape(stage):
        weights = {
            "name": previous.model.name,
            "revision": previous.model.revision,
            "adapter": str(directory / "model"),
        }
    elif previous.lora:
        if not (directory / MERGED_DIRECTORY).exists():
            export_model(directory / "model", directory / MERGED_DIRECTORY)
            manifest.write_manifest(
                directory / MERGED_DIRECTORY, manifest.compute_checksums(directory / MERGED_DIRECTORY)
            )
        weights["name"] = str(directory / MERGED_DIRECTORY)
    return stage.model.model_copy(update=weights)


def _write_combined_summary(directory: RunDirectory, paths: dict[str, Path]) -> None:
    """Concatenate the stages' logs, and write a summary of all stages."""
    started = {
        name: read_state(path / "summary.json") for name, path in paths.items() if (path / "summary.json").exists()
    }
    for name in LOG_NAMES:
        lines = ({"stage": stage} | line for stage in started for line in RunDirectory(paths[stage]).read_records(name))
        atomic_io.write_jsonl(directory.path / name, lines)
    summaries = list(started.values()) or [{}]
    last, has_started_all = summaries[-1], len(started) == len(paths)
    status = last.get("status") if has_started_all or last.get("status") not in (None, "finished") else "running"
    sets = {name: read_state(paths[name] / "run.json")["identity"]["data.eval"] for name in started}
    first = next(
        (started[name] for name in started if sets[name] == list(sets.values())[-1]), {}
    )  # on the last one's sets
    ends = {"eval_before": first.get("eval_before"), "eval_after": last.get("eval_after") if has_started_all else None}
    overall = {"status": status, "output_dir": str(directory.path), "versions": last.get("versions")}
    directory.write_state("summary.json", overall | ends | {"stages": started})
