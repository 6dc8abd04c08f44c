r"""Score completions with reward functions, or audit them for reward hacking. No model is loaded.

examples:
  grpo reward accuracy --completion 'So \boxed{\frac{2}{8}}' --answer 0.25
  grpo reward accuracy mine.py:brevity --samples runs/first/samples.jsonl
  grpo reward mine.py:brevity --audit problems.jsonl
  grpo reward recipe=quickstart --audit         the recipe's rewards, on its training data
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.errors import InputError

if TYPE_CHECKING:
    from grpo.data.problems import Problem


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `grpo reward` to `parser`."""
    parser.add_argument(
        "rewards", nargs="*", help="each written as in a recipe, or one recipe=NAME_OR_PATH (default: accuracy)"
    )
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--completion", metavar="TEXT", help="score this completion")
    mode.add_argument("--samples", type=Path, metavar="FILE", help="score each row's `completion` or `response`")
    mode.add_argument(
        "--audit", nargs="?", const="", metavar="DATA", help="score probe completions; exit with 1 on a finding"
    )
    parser.add_argument(
        "--answer", metavar="GOLD", help="with --completion: the gold answer (--answer=-x if it starts with a dash)"
    )
    parser.add_argument("--prompt", default="", metavar="TEXT", help="with --completion: the prompt")
    parser.add_argument(
        "--column", action="append", default=[], metavar="NAME=VALUE", help="with --completion: a dataset column"
    )
    parser.add_argument(
        "--form",
        default="The answer is {answer}.",
        help="with --audit: a completion template; {answer} is the boxed answer",
    )
    parser.add_argument(
        "--plain", action="store_true", help="pass text instead of chat messages to functions with TRL's signature"
    )


def run_command(arguments: Namespace) -> int:
    """Print the scores or the audit, and return 1 if a reward failed or the audit has a finding."""
    from grpo.audit import audit_rewards, format_score, score_texts
    from grpo.config import load_recipe
    from grpo.config.loader import parse_rewards
    from grpo.config.schema import SourceConfig
    from grpo.data.dataset import load_problems
    from grpo.data.problems import Problem, check_gold, check_statement
    from grpo.orchestration.scoring import build_scorer

    names = arguments.rewards or ["accuracy"]
    is_recipe = len(names) == 1 and names[0].startswith("recipe=")
    recipe = load_recipe(names[0].removeprefix("recipe=")) if is_recipe else None
    if recipe:
        scorer = build_scorer(recipe.rewards, recipe.train.reward_abort_timeout)
    else:
        scorer = build_scorer(parse_rewards(names))
    use_chat = not arguments.plain and not (recipe and recipe.data.chat is False)

    if arguments.audit is not None:
        source = SourceConfig(name=arguments.audit) if arguments.audit else recipe.data.train if recipe else None
        if source is None:
            raise InputError("--audit needs a data file or a generator, unless the rewards come from a recipe.")

        def check_problem(problem: Problem) -> None:
            check_statement(problem)
            check_gold(problem, "the audit")

        data_config = recipe.data if recipe else None
        problems = load_problems(source, "eval" if arguments.audit else "train", data_config, check_problem)
        use_chat = use_chat and not isinstance(problems[0].columns.get("prompt"), str)
        table, findings = audit_rewards(scorer, problems, arguments.form, use_chat)
        print(*table, "", *findings or ["No findings."], sep="\n")
        return int(bool(findings))

    has_failure = False
    for problem, text in _iterate_samples(arguments):
        if not problem.find_first_column(("prompt", "problem", "question")):
            problem.columns["prompt"] = ""
        (score,) = score_texts(scorer, problem, [text], use_chat)
        prefix = f"{problem.origin}: " if problem.origin else ""
        print(prefix + "\n".join(format_score(score)))
        has_failure |= score.failed
    return int(has_failure)


def _iterate_samples(arguments: Namespace) -> Iterator[tuple["Problem", str]]:
    """Yield the problem and the completion of --completion, or of each row of --samples."""
    from grpo.config import parse_override
    from grpo.config.schema import SourceConfig
    from grpo.data.columns import KNOWN_COLUMNS
    from grpo.data.dataset import load_problems
    from grpo.data.problems import Problem
    from grpo.data.sources import read_shards

    if arguments.samples is None:
        gold = {} if arguments.answer is None else {"answer": arguments.answer}
        columns = dict(map(parse_override, arguments.column)) | gold | {"prompt": arguments.prompt}
        yield Problem("", columns), arguments.completion
        return
    # In an evaluation's samples, `answer` is the prediction. It must not be validated or used as the gold answer.
    source = SourceConfig(name=str(arguments.samples))
    if all("gold" in row for _, rows, _ in read_shards(source, "eval", None, KNOWN_COLUMNS) for _, row in rows):
        source = SourceConfig(name=source.name, columns={"answer": "gold"})
    for problem in load_problems(source, "eval", check=lambda problem: None):
        origin, row, text = problem.origin, problem.columns, problem.columns.get("completion")
        if not isinstance(text, str):
            raise InputError(f"{origin} has no text in `completion` or `response`.")
        if row.get("gold") is not None:
            row["answer"] = row["gold"]
        yield problem, text
