"""Evaluate a model, an adapter, a run or an OpenAI-compatible endpoint. Rerun the command to resume.

examples:
  grpo eval runs/first data.eval=gsm8k,math500 eval.samples=8 output_dir=evals/first
  grpo eval model.name=ORG/MODEL data.eval=held_out.csv eval.by=level --against evals/first
  grpo eval eval.endpoint.url=http://localhost:8000/v1 eval.endpoint.model=NAME data.eval=aime24
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from grpo.cli.arguments import split_settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="recipe keys; recipe= is optional")
    parser.add_argument(
        "--against", type=Path, metavar="DIRECTORY", help="another evaluation, for a paired significance test"
    )


def run_command(arguments: Namespace) -> int:
    from grpo.training.evaluation_recipe import load_eval_recipe
    from grpo.training.evaluation_run import run_evaluation

    settings = list(arguments.settings)
    if settings and "=" not in settings[0]:
        settings[0] = f"model.name={settings[0]}"
    summary = run_evaluation(*load_eval_recipe(*split_settings(settings)), arguments.against)
    if summary["status"] == "finished":
        from grpo.report.eval_page import report_evaluation

        report_evaluation(Path(summary["output_dir"]))
    return 0
