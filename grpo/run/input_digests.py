"""Digests of the run's inputs outside its recipe: the model's files, and the modules and variables of its Python code.

run.json stores them as `inputs`. They are not in `identity`, whose hash names later stages, so that an input that an
earlier release did not record can be added at a resume.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.config import Recipe
from grpo.errors import InputError
from grpo.run.config_identity import get_custom_functions
from grpo.run.directory import RunDirectory, read_state
from grpo.run.local_imports import compute_module_digests, list_file_imports
from grpo.run.variable_digests import VariableDigests
from rewards import Scorer

if TYPE_CHECKING:
    from rollouts.model.loading import ModelSource

MODULE_PREFIX = "the module "  # starts the stored key of a local module's digest


class CodeDigests:
    """Digests of the local modules and variables of the rewards and plug-ins, taken before any reward is called."""

    def __init__(self, recipe: Recipe, scorer: Scorer) -> None:
        self._rewards: list[VariableDigests] = []
        function_names = list(get_custom_functions(recipe).values())
        if recipe.algorithm.uses_rollouts:
            for index, (config, term) in enumerate(zip(recipe.rewards, scorer.terms, strict=True)):
                file = "" if config.function else config.name.rpartition(":")[0]
                if file:
                    function_names.append(config.name)
                if config.function or file:
                    reward = config.function or term.reward.function  # a recipe's options are in the identity
                    directory, is_isolated = file and str(Path(file).parent), bool(config.timeout)
                    self._rewards.append(VariableDigests(reward, f"rewards.{index}", directory, is_isolated))
        self._variables = self._compute_variable_digests()
        module_names = [name for reward in self._rewards for name in reward.module_names]
        for name in function_names:
            module_names += list_file_imports(Path(name.rpartition(":")[0]).read_bytes())
        self._modules = {MODULE_PREFIX + name: digest for name, digest in compute_module_digests(module_names).items()}

    def check_unchanged(self, directory: RunDirectory) -> None:
        """Raise InputError if a module or a variable differs from what the run in `directory` recorded."""
        if not directory.has_results():
            return
        state = read_state(directory.path / "run.json")
        if modules := _list_changes(state, self._modules):
            raise directory.build_mismatch_error([f"{name} has other content" for name in modules])
        if paths := sorted(set(_list_changes(state, self._variables)) - set(state.get("ignored_variables", ()))):
            raise directory.build_mismatch_error(
                [f"the variable {path} has another value" for path in paths],
                f'If a variable does not affect scores, add it to "ignored_variables" in {directory.path}/run.json.',
            )

    def record_digests(self, directory: RunDirectory) -> None:
        """Store the digests in run.json. Requires the run lock, and a prior `check_unchanged`."""
        _record_inputs(directory, self._modules | self._variables)

    def record_mutations(self, directory: RunDirectory) -> None:
        """Exclude from resume checks each variable that has changed during the run, such as a counter or a cache."""
        current = self._compute_variable_digests()
        mutated = {path for path, digest in self._variables.items() if current.get(path) != digest}
        ignored = set(read_state(directory.path / "run.json").get("ignored_variables", ()))
        if mutated - ignored:
            directory.update_run_state({"ignored_variables": sorted(mutated | ignored)})

    def _compute_variable_digests(self) -> dict[str, str]:
        return {path: digest for reward in self._rewards for path, digest in reward.compute_digests().items()}


def check_model_unchanged(directory: RunDirectory, source: "ModelSource") -> None:
    """Raise InputError if the model's commit, chat template, tokenizer or config differs from the recorded one."""
    if not directory.has_results():
        return
    state = read_state(directory.path / "run.json")
    changed = [key.removeprefix("model: ") for key in _list_changes(state, _compute_model_digests(source))]
    if "model: chat template" not in state.get("inputs", {}) and _has_different_template(directory, source):
        changed.append("chat template")
    if "commit" in changed:
        changes = [f"the commit of {source.name} was {get_commit(state)}, and model.revision names {source.commit}"]
        raise directory.build_mismatch_error(changes)
    if changed:
        raise InputError(
            f"The files of {source.name} have changed since {directory.path} began: its {', '.join(changed)}. "
            "Restore them, or start a new run with another output_dir."
        )


def record_model_digests(directory: RunDirectory, source: "ModelSource", revision: str | None) -> None:
    """Store the model's digests and the user's model.revision. While `revision` is unchanged, the commit is pinned."""
    _record_inputs(directory, _compute_model_digests(source))
    if revision:
        directory.update_run_state({"revision": revision})


def get_commit(state: dict[str, Any]) -> str | None:
    """Return the model's Hub commit from `state`, the content of run.json."""
    return state.get("inputs", {}).get("model: commit")


def has_same_rewards(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether two run.json states have the same reward settings and code, variables and local modules."""

    def select_rewards(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key.startswith(("rewards.", MODULE_PREFIX))}

    ignored = {*first.get("ignored_variables", ()), *second.get("ignored_variables", ())}
    changed = set(_list_changes(first, select_rewards(second.get("inputs", {})))) - ignored
    return select_rewards(first["identity"]) == select_rewards(second["identity"]) and not changed


def _compute_model_digests(source: "ModelSource") -> dict[str, str | None]:
    return {f"model: {name}": digest for name, digest in source.compute_digests().items()}


def _has_different_template(directory: RunDirectory, source: "ModelSource") -> bool:
    """Compare the chat template with the last checkpoint's copy, for a run that recorded no digest of it."""
    saved = [checkpoint / "model" / "chat_template.jinja" for checkpoint in directory.list_checkpoints().values()]
    template = source.tokenizer.chat_template
    if not (saved and saved[-1].is_file() and isinstance(template, str)):
        return False
    return saved[-1].read_text(encoding="utf-8").splitlines() != template.splitlines()


def _record_inputs(directory: RunDirectory, digests: dict[str, Any]) -> None:
    directory.update_run_state({"inputs": read_state(directory.path / "run.json").get("inputs", {}) | digests})


def _list_changes(state: dict[str, Any], digests: dict[str, Any]) -> list[str]:
    """Return the keys whose digest changed. A bytecode digest, "VERSION:HASH", is compared only within a version."""

    def get_basis(digest: str | None) -> str:
        return (digest or "").rpartition(":")[0]

    stored = state.get("inputs", {})
    common = (key for key in digests if key in stored and get_basis(stored[key]) == get_basis(digests[key]))
    return [key for key in common if stored[key] != digests[key]]
