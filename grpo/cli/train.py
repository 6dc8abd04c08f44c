"""Train a model.

examples:
  grpo train recipe=quickstart
  grpo train recipe=quickstart data.train=problems.jsonl train.lr=1e-4
  grpo train recipe=mine.yaml dry_run=true      validate the recipe, and print every key
"""

from argparse import ArgumentParser, Namespace

from grpo.cli.arguments import parse_recipe


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="recipe=NAME_OR_PATH, and any overrides")


def run_command(arguments: Namespace) -> int:
    recipe = parse_recipe(arguments)

    from grpo.entry import run_recipe

    run_recipe(recipe)
    return 0
