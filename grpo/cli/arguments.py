"""Argument parsing that several subcommands share."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from grpo.errors import InputError

if TYPE_CHECKING:
    from grpo.config import Recipe
    from rewards import Endpoint


def split_settings(settings: list[str]) -> tuple[str | None, list[tuple[str, Any]]]:
    """Split key=value arguments into the value of `recipe=`, if any, and the parsed overrides."""
    from grpo.config import parse_override

    recipes = [setting.removeprefix("recipe=") for setting in settings if setting.startswith("recipe=")]
    if len(recipes) > 1:
        raise InputError(
            f"recipe= is given {len(recipes)} times. Pass it once; `extends` in a recipe combines several."
        )
    return next(iter(recipes), None), [parse_override(item) for item in settings if not item.startswith("recipe=")]


def parse_recipe(arguments: Namespace) -> "Recipe":
    """Load the recipe that the required `recipe=` argument names, with the other settings as overrides."""
    from grpo.config import list_recipe_names, load_recipe

    name, overrides = split_settings(arguments.settings)
    if name is None:
        raise InputError(
            f"recipe=NAME_OR_PATH is required. The built-in recipes are: {', '.join(list_recipe_names())}."
        )
    return load_recipe(name, overrides)


def parse_judge(text: str) -> "Endpoint":
    """Parse the YAML mapping of `--judge`."""
    from grpo.config.loader import parse_yaml
    from rewards import Endpoint

    try:
        return Endpoint(**parse_yaml(text, "--judge"))
    except (TypeError, ValueError) as error:
        example = "'{url: http://localhost:8000/v1, model: NAME}'"
        raise InputError(f"--judge must be a mapping such as {example}: {error}") from None
