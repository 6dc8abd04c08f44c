"""Migration of a run that an earlier release stored, so that it can be resumed.

Later stages and derived rows are named by hashes of a run's identity, so it is never rewritten. Where this release
computes another value for the same input, run.json records the value that the stored one corresponds to:

- `function_digests`: the source digest of a reward function that release 0.2.0 stored by its bytecode;
- `amended_identity`: the digests and keys of data that releases before 0.4.0 read differently;
- `amended_stamp`: likewise, the hash that names a stage's derived rows.
"""

import inspect
import logging
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

from grpo.config import Recipe
from grpo.config.escapes import decode_escapes
from grpo.run.behavior_changes import list_behavior_changes, warn_of_changes
from grpo.run.config_identity import ALWAYS_STORED_KEYS, compute_run_identity
from grpo.run.directory import RunDirectory, read_recipe, read_state
from grpo.run.function_digests import PYTHON_VERSION, SOURCE_BASIS, compute_function_digest, hash_bytecode
from rewards.redaction import MARKER

if TYPE_CHECKING:
    from rollouts.model.loading import ModelSource

log = logging.getLogger(__name__)
DIGEST_KEYS = ("data.train", "data.eval", "data.shots", "eval.text")


def is_unmigrated(directory: RunDirectory) -> bool:
    """Return whether a release before 0.4.0 stored the results in `directory`, and no later one has resumed them."""
    path = directory.path / "run.json"
    return path.exists() and directory.has_results() and "inputs" not in read_state(path)


def migrate_run(
    directory: RunDirectory,
    recipe: Recipe,
    digests: dict[str, str | None],
    reading_changes: Sequence[str],
    source: "ModelSource",
) -> None:
    """Update run.json, and at the first resume of a run from before 0.4.0 log the changes. Requires the run lock."""
    record_function_digests(recipe, directory)
    if not is_unmigrated(directory):
        return
    stored = read_state(directory.path / "run.json")["identity"]
    decoded = _decode_stop_strings(stored)
    changes = [*reading_changes, *(f"{key} is now read as {value!r}." for key, value in decoded.items())]
    warn_of_changes(list_behavior_changes(directory, recipe, changes, source))
    amended = decoded | (_find_amendments(stored, compute_run_identity(recipe, digests)) if reading_changes else {})
    directory.update_run_state({"inputs": {}} | ({"amended_identity": amended} if amended else {}))


def restore_identity(
    directory: RunDirectory, current: dict[str, Any], reading_changes: Sequence[str]
) -> dict[str, Any]:
    """Return `current` with the stored value of each key that differs only because data is now read differently."""
    if not ((directory.path / "run.json").exists() and directory.has_results()):
        return current
    state = read_state(directory.path / "run.json")
    stored, amended = state["identity"], state.get("amended_identity", {})
    if is_unmigrated(directory):
        amended = _decode_stop_strings(stored) | (_find_amendments(stored, current) if reading_changes else {})
    accepted = {key for key, value in amended.items() if current.get(key) == value}
    unchanged = {key: value for key, value in current.items() if key not in accepted}
    return unchanged | {key: stored[key] for key in accepted & stored.keys()}


def find_stored_derive_hash(
    directory: RunDirectory, stage: Recipe, derive_hash: str, reading_changes: Sequence[str]
) -> str | None:
    """Return the stored hash of the stage's derived rows, if only this release's changes make `derive_hash` differ.

    Those changes are how data is read and which credentials are redacted.
    The stage's identity covers its other settings.
    """
    if not (directory.has_results() and stage.derive):
        return None
    stored_hash = Path(read_recipe(directory.path)["data"]["train"]["name"]).parent.name.rpartition("-")[2]
    if derive_hash.startswith(stored_hash):
        return None
    if not is_unmigrated(directory):
        return stored_hash if read_state(directory.path / "run.json").get("amended_stamp") == derive_hash else None
    stored_settings = read_recipe(directory.path.parents[1])["stages"][directory.path.name]["derive"] or {}
    has_same_settings = stage.derive.model_dump(mode="json", include=set(stored_settings)) == stored_settings
    is_explained = reading_changes or MARKER.search(stage.model_dump_json())
    return stored_hash if has_same_settings and is_explained else None


def _decode_stop_strings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored rollout.stop as this release decodes it, if it contains an escaped line break or tab."""
    strings = stored.get("rollout.stop") or []
    decoded = list(map(decode_escapes, strings))
    return {"rollout.stop": decoded} if decoded != strings else {}


def _find_amendments(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return the digests that have changed, and the keys of `data` that the run's release did not have."""
    common = (key for key in DIGEST_KEYS if all(str(each.get(key)).startswith("sha256:") for each in (stored, current)))
    digests = {key: current[key] for key in common if current[key] != stored[key]}
    added_keys = (key for key in current if key.startswith("data.") and key not in stored.keys() | ALWAYS_STORED_KEYS)
    return digests | {key: current[key] for key in added_keys}


def restore_function_digests(recipe: Recipe) -> Recipe:
    """Return `recipe` with `stored_digest` set on each reward function that the run in output_dir started with."""
    if not recipe.output_dir:
        return recipe
    directory = Path(recipe.output_dir).expanduser()
    stages = {name: _restore_digests(stage, directory / "stages" / name) for name, stage in recipe.stages.items()}
    return recipe.model_copy(update={"stages": stages}) if stages else _restore_digests(recipe, directory)


def record_function_digests(recipe: Recipe, directory: RunDirectory) -> None:
    """Record the source digests of the reward functions, for later resumes to compare. Requires the run lock."""
    digests = {
        str(index): compute_function_digest(term.function)
        for index, term in enumerate(recipe.rewards)
        if term.stored_digest and inspect.isfunction(term.function)
    }
    if digests:
        directory.update_run_state({"function_digests": digests})


def _restore_digests(recipe: Recipe, directory: Path) -> Recipe:
    has_function = any(inspect.isfunction(term.function) for term in recipe.rewards)
    has_state = all((directory / name).exists() for name in ("run.json", "summary.json"))
    if not (has_function and has_state and RunDirectory(directory).has_results()):
        return recipe
    state, terms = read_state(directory / "run.json"), list(recipe.rewards)
    python_version = read_state(directory / "summary.json")["versions"]["python"].rpartition(".")[0]
    for index, term in enumerate(terms):
        stored = state["identity"].get(f"rewards.{index}.file")
        if not (stored and inspect.isfunction(term.function)) or stored == compute_function_digest(term.function):
            continue
        recorded = state.get("function_digests", {}).get(str(index), stored)
        if _matches_digest(term.function, recorded, python_version):
            terms[index] = term.model_copy(update={"stored_digest": stored})
    return recipe.model_copy(update={"rewards": terms})


def _matches_digest(function: FunctionType, digest: str, python_version: str) -> bool:
    """Return whether `digest` may be that of `function`. `python_version` is the basis if the digest has none."""
    basis, _, value = digest.removeprefix("sha256:").rpartition(":")
    basis = basis or python_version
    if basis == SOURCE_BASIS:
        return digest == compute_function_digest(function)
    if basis == PYTHON_VERSION:
        return value == hash_bytecode(function)
    log.warning(
        "The run recorded the reward %s by its Python %s bytecode, which Python %s cannot reproduce. It is assumed to "
        "be unchanged.",
        function.__name__,
        basis,
        PYTHON_VERSION,
    )
    return True
