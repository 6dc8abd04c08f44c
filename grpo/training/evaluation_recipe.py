"""Builds the recipe for evaluating or serving what model.name names: a model, an adapter, a run or a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from grpo.config import Recipe, load_recipe
from grpo.config.algorithms import SftConfig
from grpo.config.fields import check_secrets_restored
from grpo.config.lora import AdapterConfig
from grpo.config.schema import DataConfig
from grpo.data.templates import PromptTemplate
from grpo.errors import InputError
from grpo.run import atomic_io
from grpo.run.directory import RunDirectory, read_recipe, read_state
from grpo.run.eval_settings import resolve_eval_rules
from grpo.run.model_paths import find_adapter_base, find_saved_model, pin_base_model
from rollouts.model.adapter_files import is_adapter

_JUDGE_KEYS = ("judge_answers", "rubric", "error_classes")
EXPORTED_SETTINGS, EXPORTED_SHOTS = "grpo_settings.json", "grpo_shots.jsonl"


def load_eval_recipe(name: str | None, overrides: Sequence[tuple[str, Any]]) -> tuple[Recipe, Path | None, bool]:
    """Return the recipe of `grpo eval`, the run that it names if any, and whether to run the rewards.

    A stored recipe may come from anyone, so its reward files run only if the overrides name them.
    """
    recipe, run = load_inference_recipe(name, overrides)
    if not (recipe.data.has_eval or recipe.eval.text):
        raise InputError("Give data.eval, or eval.text for only the loss on ordinary text.")
    if recipe.eval.endpoint and recipe.eval.text:
        raise InputError("A chat endpoint gives no loss on text, so leave out eval.text.")
    return recipe, run, any(key == "rewards" for key, _ in overrides)


def load_inference_recipe(name: str | None, overrides: Sequence[tuple[str, Any]]) -> tuple[Recipe, Path | None]:
    """Return the recipe, and the run if model.name is one. A run supplies its template, decoding and checker rules."""
    override_values = dict(overrides)
    model = override_values.get("model.name", override_values.get("model"))
    saved_model = find_saved_model(Path(model).expanduser()) if isinstance(model, str | Path) else None
    overrides = [(key, str(value) if isinstance(value, Path) else value) for key, value in overrides]
    base: Any = name or {"algorithm": "sft", "train": {"steps": 1}}
    if saved_model and not name:
        stored = read_recipe(saved_model[0])
        base |= select_inherited_settings(stored)
        if any(key.split(".")[:2] == ["eval", "judge"] and value for key, value in overrides):
            base["eval"] |= {key: stored["eval"][key] for key in _JUDGE_KEYS}
        if "data.eval" in override_values:
            base["data"]["holdout"] = None
    elif not name and isinstance(model, str | Path) and (Path(model).expanduser() / EXPORTED_SETTINGS).is_file():
        base |= _read_exported_settings(Path(model).expanduser())
    endpoint = override_values.get("eval.endpoint")
    if endpoint_model := override_values.get("eval.endpoint.model") or (
        isinstance(endpoint, dict) and endpoint.get("model")
    ):
        overrides = [("model.name", "endpoint"), *overrides, ("eval.endpoint.model", str(endpoint_model))]
    recipe = load_recipe(base, overrides)
    recipe = list(recipe.stages.values())[-1] if recipe.stages else recipe
    for section in ("model", "data", "rollout", "eval"):  # the rewards need not run
        check_secrets_restored(getattr(recipe, section), section)

    return convert_to_inference_recipe(recipe, saved_model[1] if saved_model else None), saved_model[
        0
    ] if saved_model else None


def convert_to_inference_recipe(recipe: Recipe, saved: Path | None = None) -> Recipe:
    """Drop the training-only settings. `saved` holds the weights or the adapter, if model.name does not."""
    weights: dict[str, str | None] = {"name": str(saved), "revision": None} if saved else {}
    directory = saved or Path(recipe.model.name)
    if is_adapter(directory):
        name, commit = find_adapter_base(directory)
        weights = {"name": name, "revision": recipe.model.revision or commit, "adapter": str(directory)}
    model_config = pin_base_model(recipe.model.model_copy(update=weights), None)
    train = recipe.train.model_copy(update={"zero_stage": None, "offload": None, "use_best": False})
    data = recipe.data.model_copy(update={"by_pass_rate": None})
    changes = {
        "model": model_config,
        "lora": AdapterConfig() if model_config.adapter or model_config.quantize else None,
        "algorithm": SftConfig(name="sft"),
    }
    return recipe.model_copy(update=changes | {"train": train, "data": data, "derive": None})


def select_inherited_settings(run: dict[str, Any]) -> dict[str, Any]:
    """Select the keys that evaluation inherits. Never the judge, which would get an API key at a stored address."""
    inherited_keys = {
        "model": ("quantize", "dtype", "image_size"),
        "rollout": ("max_tokens", "temperature", "stop"),
        "train": ("seed",),
    }
    settings = {section: {key: run[section][key] for key in keys} for section, keys in inherited_keys.items()}
    excluded_keys = ("every", "best", "accuracy", "kl", "endpoint", "judge", *_JUDGE_KEYS)
    evaluation = {key: value for key, value in run["eval"].items() if key not in excluded_keys}
    data = run["data"] | {"by_pass_rate": None}
    return settings | {
        "train": settings["train"] | {"steps": 1},
        "data": data,
        "eval": evaluation,
        "rewards": run["rewards"],
    }


def write_exported_settings(run: Path, destination: Path) -> None:
    """Save with an export how `run` prompted, decoded and graded. Its data sources and rewards are left out."""
    stored = read_recipe(run)
    settings = select_inherited_settings(stored)
    sources = ("train", "eval", "holdout", "root", "text", "by")
    exported = {name: {k: v for k, v in settings[name].items() if k not in sources} for name in ("data", "eval")}
    exported["eval"]["rules"] = asdict(resolve_eval_rules(stored["eval"]["rules"], stored["rewards"]))
    exported |= {"model": {"image_size": stored["model"]["image_size"]}}
    if isinstance(stored["data"]["shots"], dict):
        with suppress(InputError):  # the source is gone, so the export can only name it
            data = DataConfig(**{key: stored["data"][key] for key in ("shots", "root", "seed", "template")})
            atomic_io.write_jsonl(destination / EXPORTED_SHOTS, PromptTemplate.from_config(data).list_shot_rows())
    RunDirectory(destination).write_state(EXPORTED_SETTINGS, exported | {k: settings[k] for k in ("rollout", "train")})


def _read_exported_settings(directory: Path) -> dict[str, Any]:
    """An export may come from anyone, so it supplies no more keys than a run would."""
    stored = read_state(directory / EXPORTED_SETTINGS)
    try:
        model = stored["model"] | {"quantize": None, "dtype": "auto"}
        settings = select_inherited_settings(stored | {"model": model, "rewards": None})
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{directory / EXPORTED_SETTINGS} is corrupt: {error!r}. Export the run again.") from None
    del settings["rewards"]
    if (directory / EXPORTED_SHOTS).is_file():
        settings["data"]["shots"] = {"name": str(directory / EXPORTED_SHOTS)}
    return settings
