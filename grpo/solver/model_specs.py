"""Resolves the arguments of `grpo serve` to model specs, without loading a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config import Recipe
from grpo.errors import InputError
from grpo.run.directory import INITIAL_ADAPTER_DIRECTORY, read_recipe
from grpo.run.model_paths import find_base_model, list_stages_through
from grpo.solver.grading import ResponseGrader
from grpo.training.evaluation_recipe import load_inference_recipe


@dataclass(frozen=True)
class ModelSpec:
    """One model to serve."""

    name: str
    recipe: Recipe  # selects its weights, prompt template and sampling parameters
    grader: ResponseGrader
    base_run: Path | None = None  # a run that started from recipe.model.name, and has the digest of those weights
    is_start: bool = False  # whether it is the starting model of a run


def resolve_model_specs(
    names: Sequence[str], recipe_name: str | None, overrides: Sequence[tuple[str, Any]], trust_rewards: bool
) -> list[ModelSpec]:
    """Return one spec for each model or adapter in `names`, and two for each run: its trained and starting models."""
    names, override_keys = list(dict.fromkeys(names)), {key for key, _ in overrides}
    if not names or {"model", "model.name", "eval.endpoint", "eval.endpoint.url"} & override_keys:
        raise InputError("Give each run or model as a positional argument, as in: grpo serve runs/first ORG/MODEL")
    is_trusted = trust_rewards or recipe_name is not None or "rewards" in override_keys  # the user chose the rewards
    base_names = [Path(name).name or name for name in names]
    specs = []
    for name, label in zip(names, base_names if len(set(base_names)) == len(names) else names, strict=True):
        path = Path(name).expanduser()
        if not (name and path.is_dir()) and _is_local_path(path):
            raise InputError(f"There is no run directory or model directory at {name!r}.")
        recipe, run = load_inference_recipe(recipe_name, [*overrides, ("eval.samples", 1), ("model.name", name)])
        grader = ResponseGrader(recipe, is_trusted)
        specs.append(ModelSpec(label, recipe, grader, run if recipe.model.adapter else None))
        if run:
            # A run in stages starts at its first stage, unless `name` selects one stage.
            first_run = run if path.resolve().is_relative_to(run) else list_stages_through(run)[0]
            start_recipe = _build_start_recipe(recipe, first_run)
            specs.append(ModelSpec(f"{label} (start)", start_recipe, grader, first_run, is_start=True))
    return specs


def _is_local_path(path: Path) -> bool:
    """A Hub id has at most two components, and its first is unlikely to be a local directory."""
    return path.exists() or len(path.parts) > 2 or (len(path.parts) == 2 and path.parent.is_dir())


def _build_start_recipe(recipe: Recipe, run: Path) -> Recipe:
    """Return `recipe` with the starting weights of `run`, so that the two models differ only in their weights."""
    stored_model, initial_adapter = read_recipe(run)["model"], run / INITIAL_ADAPTER_DIRECTORY
    adapter = str(initial_adapter) if initial_adapter.is_dir() else stored_model["adapter"]
    name, commit = find_base_model(run, stored_model["name"])
    model = recipe.model.model_copy(update={"name": name, "revision": commit, "adapter": adapter})
    return recipe.model_copy(update={"model": model})
