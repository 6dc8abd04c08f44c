"""Configuration: recipes of layered YAML and overrides, validated by a typed schema. It imports without torch."""

from grpo.config.loader import dump_recipe_yaml, list_recipe_names, load_recipe, parse_override
from grpo.config.recipe import Recipe

__all__ = ["Recipe", "dump_recipe_yaml", "list_recipe_names", "load_recipe", "parse_override"]
