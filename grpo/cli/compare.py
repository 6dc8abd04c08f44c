"""Run a grid of recipes over seeds and compare them, or compare finished runs.

examples:
  grpo compare recipe=quickstart algorithm.name=grpo,ppo train.seed=0,1,2 output_dir=runs/study
  grpo compare recipe=quickstart algorithm.name=grpo,ppo ppo:train.lr=1e-4,3e-4 output_dir=runs/sweep
  grpo compare runs/first runs/second output_dir=runs/both
"""

import math
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.errors import InputError, TrainingError

if TYPE_CHECKING:
    from grpo.compare.grid import RunSpec

RESERVED_NAMES = ("run.json", "report.html", "comparison.csv", "curves.csv", "figures")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="[ALGORITHM:]key=a,b | DIRECTORY")
    parser.add_argument("--jobs", type=int, help="number of concurrent runs (default: as many as the GPUs allow, or 1)")
    parser.add_argument("--gpus-per-run", type=int, default=1, metavar="N", help="GPUs, or CPU processes, for each run")
    parser.add_argument("--print", action="store_true", help="only print the command of each run that has not ended")
    parser.add_argument(
        "--threshold",
        type=float,
        help="held-out accuracy, or reward if there is none, for the time-to-threshold metrics "
        "(default: halfway from the best group's initial score to its final score)",
    )


def run_command(arguments: Namespace) -> int:
    directories = [Path(item).expanduser() for item in arguments.settings if "=" not in item or os.path.isdir(item)]
    settings = [item for item in arguments.settings if Path(item).expanduser() not in directories]
    output_names = [item.partition("=")[2] for item in settings if item.startswith("output_dir=")]
    is_dry_run = any(item.lower() != "dry_run=false" for item in settings if item.startswith("dry_run="))
    settings = [item for item in settings if not item.startswith(("output_dir=", "dry_run="))]
    _check_flags(arguments)
    if directories and settings:
        raise InputError(f"Pass either settings or run directories, not both {settings[0]} and {directories[0]}.")
    from grpo.run.directory import generate_run_path

    output_directory = Path(output_names[-1]).expanduser() if output_names else generate_run_path()
    _check_output_directory(output_directory)
    failures: list[str] = []
    if not directories:
        from grpo.compare.launcher import format_shell_command, has_ended, run_grid

        specs = _prepare_grid(settings, output_directory, arguments.threshold)
        if arguments.print or is_dry_run:
            for spec in specs:
                if not has_ended(spec):
                    print(format_shell_command(spec, arguments.gpus_per_run))
            return 0
        failures = run_grid(specs, arguments.jobs, arguments.gpus_per_run)
        directories = [spec.directory for spec in specs if (spec.directory / "summary.json").exists()]
    if directories:
        from grpo.compare.comparison import compare_runs
        from grpo.compare.output import write_comparison

        write_comparison(compare_runs(directories, arguments.threshold), output_directory)
    if failures:
        raise TrainingError(f"{len(failures)} runs failed. Repeat the command to retry them. {failures[0]}")
    return 0


def _check_flags(arguments: Namespace) -> None:
    for flag, value in (("--jobs", arguments.jobs), ("--gpus-per-run", arguments.gpus_per_run)):
        if value is not None and value < 1:
            raise InputError(f"{flag}={value} must be at least 1.")
    if arguments.threshold is not None and not math.isfinite(arguments.threshold):
        raise InputError(f"--threshold={arguments.threshold} must be a finite number.")


def _check_output_directory(path: Path) -> None:
    conflicts = [name for name in RESERVED_NAMES if (path / name).exists()]
    if conflicts and not (path / "comparison.json").exists():
        raise InputError(
            f"output_dir={path} contains {conflicts[0]} but no comparison.json, so it is not the directory of a "
            "comparison. Set output_dir to a new or empty directory."
        )


def _prepare_grid(settings: list[str], output_directory: Path, threshold: float | None) -> list["RunSpec"]:
    """Expand the grid, and validate every run before the first one starts."""
    from grpo.compare.grid import expand_grid
    from grpo.entry import prepare_jobs

    specs = expand_grid(settings, output_directory)
    if threshold is not None and all(any(term.name == "accuracy" for term in spec.recipe.rewards) for spec in specs):
        from grpo.compare.comparison import check_accuracy_threshold

        check_accuracy_threshold(threshold)
    for spec in specs:
        prepare_jobs(spec.recipe)
    return specs
