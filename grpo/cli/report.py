"""Write the report.html of a finished, running or killed run, and print its diagnostics.

example:
  grpo report runs/first
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="the run's output_dir")


def run_command(arguments: Namespace) -> int:
    from grpo.report.history import read_history
    from grpo.report.run_page import write_report

    history = read_history(arguments.directory)
    for stage in history.stages.values() if "stages" in history.recipe else [history]:
        for diagnostic in stage.list_diagnostics():
            print(f"{diagnostic.title}. {diagnostic.text}")
    print(f"Wrote {write_report(arguments.directory)}")
    return 0
