"""The command-line options that override a workload."""

import argparse
from dataclasses import fields, replace

from ruamel.yaml import YAML

from benchmarks.speed.workloads import Workload


def _parse_assignment(text):
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected key=value, got {text!r}")
    return key, YAML(typ="safe").load(value)


def _parse_workload_field(text):
    key, value = _parse_assignment(text)
    if key not in (names := [field.name for field in fields(Workload)]):
        raise argparse.ArgumentTypeError(f"{key} is not one of {', '.join(names)}")
    return key, value


def build_parser(description):
    """Return a parser with the options that `apply_overrides` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    settings = {"nargs": "+", "action": "extend", "default": [], "metavar": "key=value"}
    parser.add_argument("--set", type=_parse_workload_field, help="fields of Workload, such as steps=1", **settings)
    parser.add_argument("--ours", type=_parse_assignment, help="keys of our recipe", **settings)
    parser.add_argument("--peer", type=_parse_assignment, help="fields of TRL's config, or of `generate`", **settings)
    return parser


def apply_overrides(workload, options):
    """Return `workload` with the values of --set, --ours and --peer."""
    return replace(
        replace(workload, **dict(options.set)),
        recipe_overrides=workload.recipe_overrides | dict(options.ours),
        peer_overrides=workload.peer_overrides | dict(options.peer),
    )


def add_staleness_options(parser, default_steps):
    """Add the options that `build_stale_workload` reads."""
    parser.add_argument("--staleness", type=int, default=4, help="rollout.max_staleness of the asynchronous run")
    parser.add_argument("--stale-steps", type=int, default=default_steps, help=f"its steps (default: {default_steps})")


def build_stale_workload(workload, options):
    """Return the asynchronous run of `workload`. It has no warm-up, whose episodes in flight would go untimed."""
    return replace(workload, max_staleness=options.staleness, steps=options.stale_steps, warmup_steps=0)
