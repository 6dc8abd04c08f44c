"""Serve a web page and a JSON API that solve problems with trained models, and with each run's initial model.

examples:
  grpo serve runs/first
  grpo serve runs/first runs/second ORG/MODEL --port 8001 eval.temperature=0
"""

import os
from argparse import ArgumentParser, Namespace

from grpo.cli.arguments import split_settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="+",
        metavar="RUN_OR_MODEL",
        help="runs, checkpoints, adapters or models; a key=value setting applies to all of them",
    )
    parser.add_argument("--port", type=int, default=7860, help="0 selects a free port (default: 7860)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="another accepted Host header; repeatable"
    )
    parser.add_argument(
        "--trust-rewards", action="store_true", help="also use a run's reward files, judges and reward models"
    )


def run_command(arguments: Namespace) -> int:
    from grpo.config.extras import require_modules

    require_modules("grpo serve", {"serve": ["flask", "latex2mathml", "markdown_it", "waitress"]})

    from grpo.solver.model_specs import resolve_model_specs
    from grpo.solver.server import create_listener, serve_until_stopped

    names = [item for item in arguments.settings if "=" not in item or os.path.exists(item)]
    recipe, overrides = split_settings([item for item in arguments.settings if item not in names])
    model_specs = resolve_model_specs(names, recipe, overrides, arguments.trust_rewards)
    with create_listener(arguments.host, arguments.port) as listener:  # fails before the slow model loading
        from grpo.solver.models import load_solvers

        serve_until_stopped(load_solvers(model_specs), listener, [arguments.host, *arguments.allow_host])
    return 0
