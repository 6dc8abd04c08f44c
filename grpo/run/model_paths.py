"""Resolution of the paths of a run's trained and initial weights, also after its directory has moved."""

import os
from pathlib import Path
from typing import Any

from grpo.config.schema import ModelConfig
from grpo.errors import InputError
from grpo.run import manifest
from grpo.run.directory import INITIAL_MODEL_DIRECTORY, RunDirectory, read_recipe, read_state
from grpo.run.input_digests import get_commit
from rollouts.model.adapter_files import is_adapter, read_adapter_config
from rollouts.model.hub import find_cached_commit, is_on_hub

MERGED_DIRECTORY = "merged"  # in a stage's directory: its adapter merged into its base model


def find_saved_model(path: Path) -> tuple[Path, Path] | None:
    """Return the run directory and the weights directory for a run, a checkpoint or the model/ of either."""
    path = path.resolve().parent if path.name == "model" and not (path / "run.json").exists() else path.resolve()
    if (path / "stages").is_dir():  # a multi-stage run resolves to its last stage
        path = path / "stages" / list(read_recipe(path)["stages"])[-1]
    run = path.parents[1] if path.parent.name == "checkpoints" else path
    if not (run / "run.json").exists():
        return None
    is_finished = (path / "model").is_dir() and read_state(run / "summary.json")["status"] == "finished"
    saved = (
        path if path != run or is_finished else max(RunDirectory(run).list_checkpoints().values(), default=run)
    ) / "model"
    if not saved.is_dir():
        raise InputError(f"{path} contains no saved model yet.")
    return run, saved


def list_stages_through(run: Path) -> list[Path]:
    """Return the directories of the stages up to and including `run`, or only `run` if it is not a stage."""
    if run.parent.name != "stages" or not (run.parents[1] / "recipe.yaml").exists():
        return [run]
    names = list(read_recipe(run.parents[1]).get("stages", ()))
    return [run.parent / name for name in names[: names.index(run.name) + 1]] if run.name in names else [run]


def read_stage_recipes(run: Path | None) -> list[dict[str, Any]]:
    """Return the recipes of the stages up to and including `run`, as they were before any rows were derived."""
    if not (run and run.parent.name == "stages" and (run.parents[1] / "recipe.yaml").exists()):
        return []
    return list(read_recipe(run.parents[1]).get("stages", {}).values())[: len(list_stages_through(run))]


def resolve_stage_path(run: Path, stored: str) -> str:
    """Return the current location of `stored` if it is a path to an earlier stage's weights, and otherwise `stored`."""
    parts = Path(stored).parts
    moved = run.parent.joinpath(*parts[-2:])
    return str(moved) if parts[-3:-2] == ("stages",) and moved.parent in list_stages_through(run)[:-1] else stored


def find_base_model(run: Path, name: str) -> tuple[str, str | None]:
    """Return where the base model of `run` is now, and its Hub commit. `name` is the one that the run stored."""
    if (run / INITIAL_MODEL_DIRECTORY).is_dir():
        return str((run / INITIAL_MODEL_DIRECTORY).resolve()), None
    if not is_on_hub(name):
        return resolve_stage_path(run.resolve(), name), None
    state = read_state(run / "run.json")
    if "base" in state and not get_commit(state):  # an earlier release recorded only the weights
        return name, find_cached_commit(name, state["base"])
    return name, get_commit(state)


def find_adapter_base(adapter: Path) -> tuple[str, str | None]:
    """Return the name and the Hub commit of the model that `adapter` was trained on."""
    config = read_adapter_config(adapter)
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"{adapter} names no base model. Set model.name to its base model, and model.adapter to it.")
    run = find_training_run(str(adapter))
    return find_base_model(run, name) if run else (name, config.get("revision"))


def pin_base_model(model: ModelConfig, directory: RunDirectory | None) -> ModelConfig:
    """Return `model` with the base that the run in `directory` started with, or else its adapter's base."""
    name, revision, adapter = model.name, model.revision, model.adapter
    has_started = directory and directory.has_results() and (directory.path / "run.json").exists()
    if directory and has_started and revision in (None, read_state(directory.path / "run.json").get("revision")):
        name, commit = find_base_model(directory.path, name)  # the branch may have moved since
        revision = commit or revision
    if adapter and is_adapter(adapter):
        config = read_adapter_config(adapter)
        has_base_weights = any(name.endswith(".base_layer") for name in config.get("modules_to_save") or ())
        saved_model = find_saved_model(Path(adapter)) if has_base_weights else None
        adapter = (
            str(saved_model[1]) if saved_model else adapter
        )  # the adapter from which a multi-stage run's model/ was built
        run, stored_names = find_training_run(adapter), {config.get("base_model_name_or_path")}
        stored_names |= {read_state(run / "run.json")["identity"]["model.name"]} if run else set()
        if not revision and stored_names & {name, os.path.realpath(name)}:
            name, revision = find_adapter_base(Path(adapter))
    return model.model_copy(update={"name": name, "revision": revision, "adapter": adapter})


def preserve_base_model(directory: RunDirectory, name: str) -> str:
    """Return the run's copy of a base model that another run may delete or replace, or else `name`."""
    path, run_path = Path(name), directory.path.resolve()
    parent_runs = [directory for directory in list(path.parents)[:3] if (directory / "run.json").exists()]
    is_run_output = path.is_dir() and path.name in ("model", MERGED_DIRECTORY, INITIAL_MODEL_DIRECTORY) and parent_runs
    if not is_run_output or path.is_relative_to(
        run_path.parent if len(list_stages_through(run_path)) > 1 else run_path
    ):
        return name
    manifest.copy_files(path, run_path / INITIAL_MODEL_DIRECTORY)
    return str(run_path / INITIAL_MODEL_DIRECTORY)


def find_source_run(weights: str) -> tuple[Path, Path | None] | None:
    """Return the run that trained the directory `weights`, and the checkpoint that they are from if it still exists."""
    path = Path(weights)
    run = find_training_run(str(path.with_name("model") if path.name == MERGED_DIRECTORY else path))
    if run is None:
        return None
    is_in_checkpoint = path.resolve().parent.parent == run / "checkpoints"
    name = path.resolve().parent.name if is_in_checkpoint else read_state(run / "summary.json").get("model_from")
    checkpoint = run / "checkpoints" / str(name)
    return run, checkpoint if (checkpoint / "state.json").exists() else None


def find_training_run(adapter: str) -> Path | None:
    """Return the directory of the run that trained `adapter`, if the adapter is still inside it."""
    saved_model = find_saved_model(Path(adapter)) if Path(adapter).name == "model" and Path(adapter).is_dir() else None
    return saved_model[0] if saved_model else None


def check_adapter_base(adapter: str | None, name: str, fingerprint: str) -> None:
    """Raise InputError if `adapter` was trained on other base weights, on which it would load without an error."""
    run = find_training_run(adapter) if adapter else None
    state = read_state(run / "run.json") if run else {}
    if state.get("base", fingerprint) != fingerprint:
        raise InputError(
            f"The weights of {name} are not those that {adapter} was trained on, or have changed since. "
            "To use it anyway, copy it out of its run directory."
        )
