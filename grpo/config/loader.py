"""Loads a Recipe from layered YAML files and command-line overrides, and dumps it as YAML."""

import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from grpo.config.algorithms import select_compatible_settings
from grpo.config.error_messages import convert_validation_error
from grpo.config.fields import NonEmptyString, describe_yaml_error
from grpo.config.keys import get_key_types
from grpo.config.launcher import apply_launcher_settings
from grpo.config.limits import MAX_DEPTH, check_yaml_size
from grpo.config.migrations import migrate_stored_recipe
from grpo.config.recipe import Recipe
from grpo.config.schema import RewardConfig
from grpo.config.validation import find_conflicts, find_stage_conflicts
from grpo.errors import InputError

RECIPES_DIRECTORY = Path(__file__).parents[2] / "recipes"
RUN_LENGTH_KEYS = ("steps", "epochs", "completions")  # in `train`; a layer that sets one unsets the others
_ALGORITHM_NAME_KEYS = ("algorithm", "algorithm.name")
_YAML_LIST_OR_STRING = re.compile(r"""\[.*\]|".+"|'.+'""", re.S)


def list_recipe_names() -> list[str]:
    """Return the names of the built-in recipes."""
    return sorted(path.stem for path in RECIPES_DIRECTORY.glob("*.yaml"))


def load_recipe(recipe: str | Path | Mapping[str, Any], overrides: Iterable[tuple[str, Any]] = ()) -> Recipe:
    """Load and validate `recipe`, which is a built-in recipe's name, a file or a mapping.

    `overrides` are pairs of a dotted key and a value, and later ones take precedence.
    """
    if isinstance(recipe, Mapping):
        settings = _resolve_extends(dict(recipe), Path(), ())
    else:
        settings = _read_recipe_file(str(recipe), Path(), ())
    overrides = list(overrides)
    if len({key for key, value in overrides if value is not None} & {f"train.{name}" for name in RUN_LENGTH_KEYS}) > 1:
        raise InputError("Set one of train.steps, train.epochs and train.completions.")
    global_overrides = [item for item in overrides if item[0].partition(".")[0] != "stages"]
    stage_items = [item for item in overrides if item[0].partition(".")[0] == "stages"]
    stage_overrides = _apply_overrides({}, stage_items).get("stages", {})
    stages = settings.pop("stages", None) or {}
    if stage_overrides is None or not (stages or stage_overrides):
        return _validate_recipe(_apply_overrides(settings, global_overrides))
    return _load_stages(settings, stages, global_overrides, stage_overrides)


def _load_stages(
    settings: dict[str, Any], stages: Any, global_overrides: list[tuple[str, Any]], stage_overrides: Any
) -> Recipe:
    """Return the first stage's recipe, with all stages in its `stages`."""
    if not (isinstance(stages, dict) and isinstance(stage_overrides, dict)):
        raise InputError("stages should be a mapping from each stage's name to its settings.")
    if stages and (unknown_names := stage_overrides.keys() - stages.keys()):
        raise InputError(f"There is no stage {unknown_names.pop()}. The stages are {', '.join(stages)}.")
    overrides_algorithm = any(key in _ALGORITHM_NAME_KEYS for key, _ in global_overrides)
    if overrides_algorithm and any("algorithm" in (stage or {}) for stage in stages.values()):
        raise InputError("The stages choose their own algorithms. Change one with stages.NAME.algorithm.name=...")
    recipes = {}
    for name in stages or stage_overrides:
        try:
            stage_settings = _apply_overrides(_merge_layer(settings, stages.get(name) or {}), global_overrides)
            recipes[name] = _validate_recipe(_merge_layer(stage_settings, stage_overrides.get(name) or {}))
        except InputError as error:
            raise InputError(f"In the stage {name}: {error}") from None
    if conflicts := list(find_stage_conflicts(recipes)):
        raise InputError("\n".join(conflicts))
    return next(iter(recipes.values())).model_copy(update={"stages": recipes})


def _apply_overrides(settings: dict[str, Any], overrides: list[tuple[str, Any]]) -> dict[str, Any]:
    # An algorithm's name is applied first, because changing it resets the other algorithm keys.
    for key, value in sorted(overrides, key=lambda item: not item[0].endswith(_ALGORITHM_NAME_KEYS)):
        settings = _merge_layer(settings, {key: value})
    return settings


def _validate_recipe(settings: dict[str, Any]) -> Recipe:
    try:
        recipe = apply_launcher_settings(Recipe.model_validate(settings))
    except ValidationError as error:
        raise convert_validation_error(error) from None
    if conflicts := list(find_conflicts(recipe)):
        raise InputError("\n".join(conflicts))
    return recipe


def parse_override(argument: str) -> tuple[str, Any]:
    """Parse a `key=value` argument. The value is YAML, except that a string key gets it verbatim."""
    key, separator, text = argument.partition("=")
    if not (key and separator):
        raise InputError(f"Expected key=value, but got {argument!r}.")
    key_type = get_key_types().get(_strip_stage_prefix(key))
    is_single_item = key_type == list[NonEmptyString] and text and not _YAML_LIST_OR_STRING.fullmatch(text.strip())
    if (key_type is str or is_single_item) and text != "null":
        return key, text
    return key, parse_yaml(text, f"The value of {key}")


def parse_rewards(arguments: Iterable[str]) -> list[RewardConfig]:
    """Parse command-line arguments that are each written as an item of a recipe's `rewards`."""
    try:
        return [RewardConfig.model_validate(parse_yaml(argument, "A reward")) for argument in arguments]
    except ValidationError as error:
        raise convert_validation_error(error) from None


def dump_recipe_yaml(recipe: Recipe) -> str:
    """Return every key of `recipe` as YAML. `output_dir` is omitted, so running the result starts a new run."""
    yaml = YAML(pure=True)
    yaml.width = 2**16
    stream = io.StringIO()
    excluded_keys = {"output_dir", "dry_run", "stages"}
    stages = {name: stage.model_dump(mode="json", exclude=excluded_keys) for name, stage in recipe.stages.items()}
    yaml.dump({"stages": stages} if stages else recipe.model_dump(mode="json", exclude=excluded_keys), stream)
    return stream.getvalue()


def _read_recipe_file(name: str, directory: Path, extending_files: tuple[Path, ...]) -> dict[str, Any]:
    """Return the settings of a built-in recipe, or of a file relative to `directory`, merged with its bases."""
    builtin_names = list_recipe_names()
    path = RECIPES_DIRECTORY / f"{name}.yaml" if name in builtin_names else directory / Path(name).expanduser()
    path = path.resolve()
    if not path.is_file():
        raise InputError(f"There is no recipe file {name}. The built-in recipes are: {', '.join(builtin_names)}.")
    if path in extending_files:
        raise InputError(f"{path} extends itself.")
    settings = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold `key: value` lines.")
    return _resolve_extends(settings, path.parent, (*extending_files, path))


def _resolve_extends(settings: dict[str, Any], directory: Path, extending_files: tuple[Path, ...]) -> dict[str, Any]:
    base_names = settings.pop("extends", None) or []
    if not isinstance(base_names, list):
        base_names = [base_names]
    base: dict[str, Any] = {}
    for base_name in base_names:
        base = _merge_layer(base, _read_recipe_file(str(base_name), directory, extending_files))
    return _merge_layer(base, migrate_stored_recipe(settings))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse `text` within the size limits. Error messages start with `origin`."""
    try:
        if (root := YAML(typ="safe", pure=True).compose(text)) is not None:
            check_yaml_size(root, origin)
        return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{origin} is nested over {MAX_DEPTH} levels deep.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{origin} is not valid YAML: {describe_yaml_error(error)}") from None


def _merge_layer(base: Any, layer: Any, prefix: str = "") -> Any:
    """Merge `layer` over `base`. Mappings merge recursively, and any other value, also a list, replaces the base.

    `prefix` is the dotted key of both, with a trailing dot.
    """
    if prefix == "stages." and isinstance(layer, list) and all(isinstance(stage, Mapping) for stage in layer):
        base, layer = {}, _convert_stage_list(layer)
    if not isinstance(layer, Mapping):
        return layer
    if prefix.count(".") > MAX_DEPTH:
        raise InputError(f"The key {prefix:.60}... is nested over {MAX_DEPTH} levels deep.")
    prefix = _strip_stage_prefix(prefix)
    if isinstance(base, list) and prefix in ("rewards.", "data.train.", "data.eval."):
        if "name" not in layer:
            raise InputError(f"{prefix[:-1]} is a list, so give all of it: '{prefix[:-1]}=[{{name: ...}}, ...]'.")
        return layer
    merged = dict(base) if isinstance(base, dict) else {"name": base} if isinstance(base, str) else {}
    is_renamed = "name" in merged and layer.get("name", merged["name"]) != merged["name"]
    if prefix in ("data.train.", "data.eval.") and is_renamed:
        merged = {}  # the base's options belong to another source
    if prefix == "algorithm.":
        merged = select_compatible_settings(merged, layer.get("name"))
    if prefix == "train." and any(layer.get(name) is not None for name in RUN_LENGTH_KEYS):
        merged = {key: value for key, value in merged.items() if key not in RUN_LENGTH_KEYS}
    for dotted_key, value in layer.items():
        if dotted_key == "rows" and prefix in ("data.train.", "data.eval."):
            merged["rows"] = value  # an in-memory dataset, which may be a mapping
            continue
        key, _, subkey = str(dotted_key).partition(".")
        if isinstance(value, str) and not subkey and prefix + key in ("model", "algorithm"):
            value = {"name": value}
        merged[key] = _merge_layer(merged.get(key), {subkey: value} if subkey else value, f"{prefix}{key}.")
    return merged


def _convert_stage_list(stages: list[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the stages by name. A stage without a `name` gets its 1-based index."""
    stages_by_name = {}
    for number, stage in enumerate(stages, 1):
        name = str(stage.get("name", number))
        if name in stages_by_name:
            raise InputError(f"Two stages have the same name, {name}.")
        stages_by_name[name] = {key: value for key, value in stage.items() if key != "name"}
    return stages_by_name


def _strip_stage_prefix(key: str) -> str:
    return re.sub(r"^stages\.[^.]+\.", "", key)
