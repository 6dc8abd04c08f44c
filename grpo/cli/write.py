"""Write new problems with a trained model. Rerun the command to resume.

examples:
  grpo write model.name=runs/writer --points "Linear equations" --difficulty 2 --count 50 --output written/linear
  grpo write model.name=runs/writer --like "Solve for x: 3x + 4 = 19" --output written/like
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from grpo.cli.arguments import split_settings
from grpo.errors import InputError

MAX_DRAFTS = 10_000  # the near-duplicate check is quadratic
MAX_SOLUTIONS = 256
_IDENTITY = {"command": "grpo write"}  # stored in run.json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="model and sampling keys, as for grpo eval")
    parser.add_argument("--output", "-o", type=Path, required=True, help="the output directory")
    parser.add_argument("--points", action="append", default=[], metavar="POINT", help="a knowledge point; repeatable")
    parser.add_argument("--theme", help="the setting of the problem")
    parser.add_argument("--type", help="such as open or 'multiple choice' (default: open)")
    parser.add_argument("--difficulty", help="a level, as in the training data")
    parser.add_argument("--image", metavar="FILE", help="an image to write about, for a vision model")
    parser.add_argument("--like", action="append", default=[], metavar="PROBLEM", help="an example problem; repeatable")
    parser.add_argument("--count", type=int, default=16, help="drafts per request (default: 16)")
    parser.add_argument("--solver", metavar="MODEL", help="the model that verifies drafts (default: the writer)")
    parser.add_argument("--solutions", type=int, default=4, help="solver samples per draft (default: 4)")
    parser.add_argument(
        "--known", action="append", default=[], metavar="SOURCE", help="another dataset to deduplicate against"
    )
    parser.add_argument("--max-similarity", type=float, default=0.9, help="the near-duplicate threshold (default: 0.9)")


def run_command(arguments: Namespace) -> int:
    from grpo.report.terminal import show_table
    from grpo.run.directory import lock_run_directory
    from grpo.systems.problem_writer.known_problems import load_known_problems
    from grpo.systems.problem_writer.tasks import format_prompt
    from grpo.systems.problem_writer.write import ProblemWriter
    from grpo.training.evaluation_recipe import load_inference_recipe

    name, overrides = split_settings(arguments.settings)
    requests = _build_requests(arguments)
    _check_limits(arguments, len(requests))
    recipe, run_path = writer = load_inference_recipe(name, overrides)
    if recipe.dry_run:
        raise InputError("`grpo write` does not support dry_run. Use --count 1 for a trial.")
    solver = load_inference_recipe(None, [("model.name", arguments.solver)]) if arguments.solver else writer
    output_directory = arguments.output.expanduser()
    _check_output_directory(output_directory)
    known_problems = [*arguments.like, *load_known_problems(recipe, run_path, arguments.known)]
    with lock_run_directory(recipe.model_copy(update={"output_dir": str(output_directory)}), _IDENTITY) as directory:
        metrics = ProblemWriter(
            writer=writer,
            solver=solver,
            requests=[format_prompt(request, recipe.data.chat) for request in requests],
            known_problems=known_problems,
            draft_count=arguments.count,
            solution_count=arguments.solutions,
            max_similarity=arguments.max_similarity,
            output_directory=directory.path.resolve(),
        ).write_problems()
        directory.write_state("summary.json", {"status": "finished", "written": metrics})
    show_table([""], {metric: [_format_metric(value)] for metric, value in metrics.items()})
    print(f"Wrote {directory.path / 'problems.jsonl'}. all.jsonl in that directory has every draft with its status.")
    return 0


def _build_requests(arguments: Namespace) -> list[dict[str, Any]]:
    """Return an analogy request for each `--like`, or else one controlled request."""
    from grpo.data.columns import InvalidRowError
    from grpo.data.images import IMAGE_MARKER, read_image
    from grpo.systems.problem_writer.tasks import build_analogy_request, build_chat_prompt
    from grpo.systems.problem_writer.templates import ProblemSpecification, detect_language, get_question_type
    from rollouts.images import encode_data_url

    attributes = [*arguments.points, arguments.theme, arguments.type, arguments.difficulty]
    if any([*attributes, arguments.image]) == bool(arguments.like):
        raise InputError("Pass either --like, or any of --points, --theme, --type, --difficulty and --image.")
    if arguments.like:
        return [build_analogy_request(detect_language(example), example) for example in arguments.like]
    language = detect_language(*attributes)
    question_type = arguments.type or get_question_type(language, has_options=False)
    specification = ProblemSpecification(tuple(arguments.points), arguments.theme, question_type, arguments.difficulty)
    prompt = specification.format_request(language, IMAGE_MARKER if arguments.image else "")
    request = build_chat_prompt(prompt) | {"task": "controlled"}
    if arguments.image:
        try:
            request["images"] = [encode_data_url(read_image(arguments.image, Path.cwd()))]
        except InvalidRowError as error:
            raise InputError(f"--image: {error}.") from None
    return [request]


def _check_limits(arguments: Namespace, request_count: int) -> None:
    if not 0 < (total := arguments.count * request_count) <= MAX_DRAFTS:
        raise InputError(f"--count={arguments.count} gives {total:,} drafts. The total must be 1 to {MAX_DRAFTS:,}.")
    if not 0 < arguments.solutions <= MAX_SOLUTIONS:
        raise InputError(f"--solutions={arguments.solutions} must be from 1 to {MAX_SOLUTIONS}.")
    if not 0 <= arguments.max_similarity <= 1:
        raise InputError(f"--max-similarity={arguments.max_similarity} must be from 0 to 1.")


def _check_output_directory(path: Path) -> None:
    """Raise `InputError` if the command would overwrite a file that it did not write."""
    from grpo.run.directory import read_state
    from grpo.systems.problem_writer.write import OUTPUT_FILES

    if (path / "run.json").exists() and read_state(path / "run.json")["identity"] == _IDENTITY:
        return
    for name in (*OUTPUT_FILES, "run.json"):
        if (path / name).exists():
            raise InputError(
                f"--output={path} already contains {name}, and `grpo write` did not create it. Choose a new directory."
            )


def _format_metric(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
