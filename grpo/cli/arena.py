"""Compare the completions of two evaluations with an LLM judge, and report the first one's win rate.

examples:
  grpo arena evals/trained evals/start --judge '{url: http://localhost:8000/v1, model: NAME}'
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from grpo.cli.arguments import parse_judge


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", type=Path, help="an output directory of `grpo eval`, or drafts/ of `grpo write`")
    parser.add_argument("second", type=Path, help="the evaluation to compare it with")
    parser.add_argument(
        "--judge", required=True, metavar="'{url: ..., model: ...}'", help="an OpenAI-compatible endpoint"
    )
    parser.add_argument("--criteria", help="the criteria in the judge's prompt")


def run_command(arguments: Namespace) -> int:
    from grpo.run.directory import RunDirectory
    from grpo.systems.problem_writer.arena import DEFAULT_CRITERIA, run_arena

    judge, criteria = parse_judge(arguments.judge), arguments.criteria or DEFAULT_CRITERIA
    result = run_arena(arguments.first, arguments.second, judge, criteria)
    RunDirectory(arguments.first).write_state("arena.json", result)
    print(
        "{first} wins {win_rate:.1%} of {n} ({low:.1%} to {high:.1%}, a 95% interval): {wins} won, {losses} lost, "
        "{ties} tied, and {by_order} decided by position alone. {unjudged} more have no verdict.".format(
            first=arguments.first, **result
        )
    )
    return 0
