"""Print the keys of a recipe, with their defaults and descriptions.

example:
  grpo keys train
"""

from argparse import ArgumentParser, Namespace

from grpo.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `grpo keys` to `parser`."""
    parser.add_argument("section", nargs="?", help="the section to print (default: all)")


def run_command(arguments: Namespace) -> int:
    """Print the reference of one section, or of all."""
    from grpo.config.documentation import SECTIONS, render_keys_page, render_section

    if arguments.section not in (None, *SECTIONS):
        raise InputError(f"There is no section {arguments.section}. The sections are: {', '.join(SECTIONS)}.")
    print(render_section(arguments.section) if arguments.section else render_keys_page())
    return 0
