"""Grid expansion: from `key=a,b` arguments to runs that all have the same budget of completions."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from grpo.config import Recipe, load_recipe, parse_override
from grpo.config.algorithms import ALGORITHMS, list_algorithms_with_key
from grpo.config.loader import RUN_LENGTH_KEYS
from grpo.errors import InputError
from grpo.run.config_identity import flatten_config, hash_json, is_resume_ignored
from grpo.training.preflight import compute_run_length, prepare_job

MULTI_STAGE = "stages"  # used as the algorithm name of a multi-stage recipe
MAX_RUN_COUNT = 1000
DEFAULT_EVAL_COUNT = 10  # evaluations per run, unless eval.every is set
LENGTH_KEYS = {f"train.{name}" for name in RUN_LENGTH_KEYS}
Settings = dict[str, str]  # unparsed values by dotted key
Axes = dict[str, list[str]]  # the unparsed values to try, by dotted key


@dataclass(frozen=True)
class RunSpec:
    """One run of a grid."""

    arguments: list[str]  # for `grpo train`
    recipe: Recipe

    @property
    def directory(self) -> Path:
        return Path(self.recipe.output_dir or "")


@dataclass(frozen=True)
class _GridPoint:
    settings: Settings  # modified to equalize budgets and evaluations
    varied_keys: set[str]  # those that are an axis of the grid, or are set for this algorithm only
    recipe: Recipe  # loaded from the unmodified settings

    @property
    def has_custom_length(self) -> bool:
        return bool(self.varied_keys & LENGTH_KEYS)


def split_values(text: str) -> list[str]:
    """Split `text` at commas, except inside brackets or quotes, and before a space, as in a sentence."""
    values, depth, quote = [""], 0, ""
    for index, character in enumerate(text):
        if character == "," and not (depth or quote or text[index + 1 : index + 2] in (" ", "")):
            values.append("")
            continue
        if character == quote or (not quote and character in "'\"" and (depth or not values[-1])):
            quote = "" if quote else character
        elif not quote:
            depth = max(0, depth + (character in "[{") - (character in "]}"))
        values[-1] += character
    return values


def expand_grid(arguments: Sequence[str], output_directory: Path) -> list[RunSpec]:
    """Return the runs of the grid in order of seed, so that an interrupted grid has results for every method."""
    axes_by_scope: dict[str, Axes] = {"": {}}  # a scope is an algorithm name, or "" for all
    for argument in arguments:
        scoped_key, _, text = argument.partition("=")
        scope, _, key = scoped_key.rpartition(":")
        axes_by_scope.setdefault(scope, {})["algorithm.name" if key == "algorithm" else key] = split_values(text)
    if "recipe" not in axes_by_scope[""]:
        raise InputError("Pass recipe=NAME_OR_PATH and the keys to vary, or the directories of finished runs.")
    points = _list_grid_points(axes_by_scope)
    if single_stage_points := [point for point in points if not point.recipe.stages]:
        _equalize_budgets(single_stage_points)
    _align_eval_settings(points)
    axis_keys = {key for scope, axes in axes_by_scope.items() for key in axes if scope or len(axes[key]) > 1}
    names = [_compute_run_name(_load_settings(point.settings), axis_keys) for point in points]
    stored_names = _find_renamed_runs(output_directory / "runs", set(names), axis_keys)
    specs = {}
    for point, name in zip(points, names, strict=True):
        settings = point.settings | {"output_dir": str(output_directory / "runs" / stored_names.get(name, name))}
        specs[name] = RunSpec([f"{key}={value}" for key, value in settings.items()], _load_settings(settings))
    return sorted(specs.values(), key=lambda spec: spec.recipe.train.seed)


def _compute_run_name(recipe: Recipe, axis_keys: set[str]) -> str:
    """Hash the settings that affect the result, so that a repeated or extended grid finds its existing runs."""

    def dump_settings(recipe: Recipe, included_keys: set[str], ignore_length: bool) -> dict[str, Any]:
        items = flatten_config(recipe.model_dump(mode="json"))
        return {key: value for key, value in items if key in included_keys or not is_resume_ignored(key, ignore_length)}

    stages = [dump_settings(stage, set(), ignore_length=False) for stage in recipe.stages.values()]
    digest = hash_json([dump_settings(recipe, axis_keys, ignore_length=True), stages])
    return f"{_get_algorithm_name(recipe)}-seed{recipe.train.seed}-{digest[:8]}"


def _find_renamed_runs(directory: Path, names: set[str], axis_keys: set[str]) -> dict[str, str]:
    """Map current names to the directories that an earlier release named from other keys or unredacted credentials."""
    missing = {name for name in names if not (directory / name).exists()}
    if not missing:
        return {}
    stored_names = {}
    for path in sorted(directory.glob("*/recipe.yaml")):
        with suppress(InputError):  # a recipe that is no longer valid does not belong to this grid
            if path.parent.name not in names and (name := _compute_run_name(load_recipe(path), axis_keys)) in missing:
                stored_names[name] = path.parent.name
    return stored_names


def _list_grid_points(axes_by_scope: dict[str, Axes]) -> list[_GridPoint]:
    shared_axes = axes_by_scope[""]
    defaults = {key: values[0] for key, values in shared_axes.items() if not key.startswith(("algorithm.", "recipe"))}
    algorithm_names = {}  # by each combination of recipe and algorithm.name
    for base in _list_combinations(
        {key: shared_axes[key] for key in ("recipe", "algorithm.name") if key in shared_axes}
    ):
        name = base.get("algorithm.name") or _get_algorithm_name(_load_settings(base | defaults))
        algorithm_names[tuple(base.items())] = name
    if unknown_scopes := axes_by_scope.keys() - {"", *algorithm_names.values()}:
        reason = (
            "is not among those compared. For a stage, use stages.NAME.key"
            if unknown_scopes <= ALGORITHMS.keys()
            else "is not an algorithm"
        )
        raise InputError(f"A setting is restricted to {min(unknown_scopes)}, which {reason}.")
    points: list[tuple[Settings, set[str]]] = []
    for base_items, name in algorithm_names.items():
        scoped_axes = axes_by_scope.get(name, {})
        overridden_keys = LENGTH_KEYS if LENGTH_KEYS & scoped_axes.keys() else set()
        axes = {
            key: values
            for key, values in shared_axes.items()
            if key not in overridden_keys and _is_key_applicable(key, name, set(algorithm_names.values()))
        }
        axes |= {key: [value] for key, value in base_items} | scoped_axes
        if len(points) + math.prod(map(len, axes.values())) > MAX_RUN_COUNT:
            raise InputError(f"This grid has over {MAX_RUN_COUNT} runs. Vary fewer keys or values.")
        varied_keys = {key for key, values in axes.items() if key in scoped_axes or len(values) > 1}
        points += [(settings, varied_keys) for settings in _list_combinations(axes)]
    return [_GridPoint(settings, varied_keys, _load_settings(settings)) for settings, varied_keys in points]


def _get_algorithm_name(recipe: Recipe) -> str:
    return MULTI_STAGE if recipe.stages else recipe.algorithm.name


def _is_key_applicable(key: str, algorithm_name: str, grid_algorithms: set[str]) -> bool:
    """A key of `algorithm` applies to the algorithms that have it. If none has, it applies to all, which reject it."""
    supporting = list_algorithms_with_key(key.removeprefix("algorithm.")) if key.startswith("algorithm.") else []
    return algorithm_name in (*supporting, MULTI_STAGE) or grid_algorithms.isdisjoint(supporting)


def _list_combinations(axes: Axes) -> list[Settings]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _load_settings(settings: Settings) -> Recipe:
    overrides = [parse_override(f"{key}={value}") for key, value in settings.items() if key != "recipe"]
    return load_recipe(settings["recipe"], overrides)


def _equalize_budgets(points: list[_GridPoint]) -> None:
    """Give every run the completion count of the first run that uses rollouts, and evaluations at the same counts."""
    candidates = [point.recipe for point in points if not point.has_custom_length]
    fallback = candidates[0] if candidates else points[0].recipe
    reference = next((recipe for recipe in candidates if recipe.algorithm.uses_rollouts), fallback)
    budget = _count_completions(reference)
    for point in points:
        settings, recipe = point.settings, point.recipe
        if not point.has_custom_length:
            for key in LENGTH_KEYS:
                settings.pop(key, None)
            settings["train.completions"] = str(budget)
        if recipe.data.has_eval and "eval.every" not in point.varied_keys:
            if reference.eval.every:
                interval: float = reference.eval.every * reference.completions_per_batch
            else:
                interval = (_count_completions(recipe) if point.has_custom_length else budget) / DEFAULT_EVAL_COUNT
            settings["eval.every"] = str(max(1, round(interval / recipe.completions_per_batch)))


def _align_eval_settings(points: list[_GridPoint]) -> None:
    """Evaluate all runs alike. Evaluation inherits the rollout's sampling parameters, which a sweep may vary."""
    for key in ("temperature", "max_tokens"):
        values = [getattr(point.recipe.rollout, key) for point in points]
        for point in points:
            if len(set(values)) > 1 and getattr(point.recipe.eval, key) is None:
                point.settings[f"eval.{key}"] = str(values[0] if key == "temperature" else max(values))
    for point in points:
        for name, stage in (point.recipe.stages or {"": point.recipe}).items():
            prefix = f"stages.{name}." if name else ""
            if stage.data.has_eval and stage.lora and "kl" not in stage.eval.model_fields_set:
                point.settings[f"{prefix}eval.kl"] = "true"  # with LoRA, the reference model needs almost no memory
            if name and stage.data.has_eval and not stage.eval.every:
                point.settings[f"{prefix}eval.every"] = str(max(1, _compute_step_count(stage) // DEFAULT_EVAL_COUNT))


def _count_completions(recipe: Recipe) -> int:
    return recipe.train.completions or _compute_step_count(recipe) * recipe.completions_per_batch


def _compute_step_count(recipe: Recipe) -> int:
    return compute_run_length(recipe, prepare_job(recipe).problem_count if recipe.train.epochs else 0)
