"""Check this machine's versions, devices, GPU kernels, collectives and vLLM, offline and with a tiny random model.

With a recipe, the checks use its dtype, LoRA, ZeRO stage and engine settings, and its extras must be installed.
The exit status is 1 if a check fails.

examples:
  grpo doctor
  grpo doctor recipe=gsm8k train.zero_stage=3
"""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="an optional recipe=NAME_OR_PATH, and overrides"
    )


def run_command(arguments: Namespace) -> int:
    from grpo.cli.arguments import split_settings
    from grpo.doctor.runner import run_checks

    return 0 if run_checks(*split_settings(arguments.settings)) else 1
