"""Generate problems, build them from papers, derive training rows, or inspect a recipe's tokenized data.

examples:
  grpo data generate multiplication set=3-7 size=100000 --output products.jsonl
  grpo data build papers/ --output equations.jsonl
  grpo data derive model.name=ORG/MODEL algorithm=sft data.train=problems.jsonl --output derived/
  grpo data preview recipe=math data.train=problems.csv
  grpo data stats recipe=math data.train=problems.csv
"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.cli.arguments import parse_judge, split_settings
from grpo.errors import InputError

if TYPE_CHECKING:
    from grpo.config import Recipe
    from grpo.systems.problem_writer.derive import Derivation


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action")
    generate = actions.add_parser("generate", help="write a generator's problems as JSON Lines")
    generate.add_argument("name", help="arithmetic, school, diagrams or multiplication")
    generate.add_argument("settings", nargs="*", metavar="option=value", help="split=test selects held-out problems")
    generate.add_argument("--output", "-o", type=Path, help="a new file (default: standard output)")

    build = actions.add_parser("build", help="build equation problems from LaTeX papers")
    build.add_argument("papers", nargs="+", type=Path, help=".tex files, or directories of them")
    build.add_argument(
        "--output", "-o", type=Path, required=True, help="a .jsonl file; NAME.review.csv is also written"
    )
    build.add_argument("--seed", type=int, default=0, help="the seed of the options and masks (default: 0)")
    build.add_argument("--judge", metavar="'{url: ..., model: ...}'", help="an LLM that rewrites and scores problems")
    build.add_argument(
        "--min-score", type=int, default=3, choices=range(1, 6), help="the lowest judge score to keep (default: 3)"
    )
    build.add_argument("--accepted-only", action="store_true", help="exclude problems that are not yet reviewed")

    derive = actions.add_parser("derive", help="build training rows for writing and solving problems")
    derive.add_argument(
        "settings", nargs="*", metavar="key=value", help="algorithm=pretrain, sft or dpo, and the derive.* keys"
    )
    derive.add_argument("--output", "-o", type=Path, required=True, help="a directory; rerun the command to resume")

    preview = actions.add_parser("preview", help="show the first rows exactly as they are tokenized")
    preview.add_argument("--rows", type=int, default=2, help="rows per dataset (default: 2)")
    preview.add_argument("--ids", action="store_true", help="show token ids too")
    for action in (preview, actions.add_parser("stats", help="show length statistics in tokens")):
        action.add_argument("settings", nargs="*", metavar="key=value", help="recipe=NAME_OR_PATH, and any overrides")


def run_command(arguments: Namespace) -> int:
    match arguments.action:
        case "generate":
            _generate_problems(arguments)
        case "build":
            _build_equation_problems(arguments)
        case "derive":
            _derive_rows(arguments)
        case _:
            _inspect_data(arguments)
    return 0


def _generate_problems(arguments: Namespace) -> None:
    from pydantic import ValidationError

    from grpo.config.schema import SourceConfig
    from grpo.data.generators import GENERATORS
    from grpo.data.sources import generate_rows
    from grpo.run import atomic_io

    options, output = dict(split_settings(arguments.settings)[1]), arguments.output
    if arguments.name not in GENERATORS:
        raise InputError(f"There is no generator {arguments.name}. The generators are: {', '.join(GENERATORS)}.")
    if output and (output.exists() or output.suffix != ".jsonl"):
        raise InputError(f"--output={output} must be a new .jsonl file.")
    if source_keys := options.keys() & SourceConfig.model_fields.keys() - {"split"}:
        raise InputError(
            f"{source_keys.pop()} is a key of a recipe's data source, not a generator option. "
            "`size` sets the number of problems."
        )
    try:
        source = SourceConfig(name=arguments.name, **options)
    except (ValidationError, TypeError) as error:
        raise InputError(str(error)) from None
    rows = generate_rows(source, "train")
    if output is None:
        sys.stdout.writelines(atomic_io.to_json(row) for _, row in rows)
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    atomic_io.write_jsonl(output, (row for _, row in rows))
    print(f"Wrote {output}")


def _build_equation_problems(arguments: Namespace) -> None:
    from grpo.systems.equations.build import EquationProblemBuilder

    judge = parse_judge(arguments.judge) if arguments.judge else None
    builder = EquationProblemBuilder(
        arguments.papers, arguments.output, arguments.seed, judge, arguments.min_score, arguments.accepted_only
    )
    for label, count in sorted(builder.build_problems().items()):
        print(f"{count:6} {label}")
    print(f"Wrote {arguments.output}. Enter accept or reject under `decision` in {builder.review_path}, and rebuild.")


def _derive_rows(arguments: Namespace) -> None:
    from grpo.config import dump_recipe_yaml
    from grpo.run.directory import lock_run_directory
    from grpo.systems.problem_writer.derive import Derivation

    recipe = _load_derive_recipe(arguments)
    derivation = Derivation.from_recipe(recipe)
    if recipe.dry_run:
        print(dump_recipe_yaml(recipe), end="")
        return
    subdirectory_name = _hash_derivation(derivation)[:12]

    from grpo.distributed import DistributedContext

    with lock_run_directory(recipe, {"command": "grpo data derive"}) as directory:
        rows_directory = directory.path / subdirectory_name
        derivation.build_rows(rows_directory, DistributedContext())
    print(f"Wrote {rows_directory / 'rows.jsonl'}")


def _load_derive_recipe(arguments: Namespace) -> "Recipe":
    """If `model.name` is a run, default to the model, rollout and prompt settings that it was trained with."""
    from grpo.config import load_recipe
    from grpo.run.directory import read_recipe
    from grpo.run.eval_settings import get_prompt_settings
    from grpo.run.model_paths import find_saved_model
    from grpo.training.evaluation_recipe import select_inherited_settings

    name, overrides = split_settings(arguments.settings)
    defaults: dict[str, Any] = {"algorithm": "sft", "train": {"steps": 1}}
    if saved_model := find_saved_model(Path(dict(overrides).get("model.name", "?")).expanduser()):
        run_path, model_path = saved_model
        inherited = select_inherited_settings(read_recipe(run_path))
        defaults |= {"model": inherited["model"], "rollout": inherited["rollout"]}
        defaults["data"] = get_prompt_settings(inherited)
        overrides.append(("model.name", str(model_path)))
    recipe = load_recipe(name or defaults, [("derive", {}), *overrides, ("output_dir", str(arguments.output))])
    if recipe.stages:
        raise InputError("A recipe with `stages` derives its rows during training. Pass a recipe without stages.")
    return recipe


def _hash_derivation(derivation: "Derivation") -> str:
    """Include the mtimes of local weight files and the revision, because the weights under a model name can change."""
    from grpo.run.config_identity import hash_json

    model = derivation.recipe.model
    paths = [Path(name) for name in (model.name, model.adapter, derivation.settings.attempts_by) if name]
    weight_mtimes = sorted(file.stat().st_mtime_ns for path in paths for file in path.rglob("*.safetensors"))
    revisions = [model.revision] if model.revision else []
    return hash_json([derivation.compute_digest(None), weight_mtimes, *revisions])


def _inspect_data(arguments: Namespace) -> None:
    from grpo.config import load_recipe

    name, overrides = split_settings(arguments.settings)
    if arguments.action == "stats":  # disable the length limits, since the statistics are for choosing them
        overrides += [("data.max_prompt_tokens", None), ("data.max_length", None), ("data.drop_long", True)]
        overrides += [("rollout.max_tokens", 1), ("eval.max_tokens", None)]
    recipe = load_recipe(name or {"train": {"steps": 1}}, [*overrides, ("output_dir", None), ("dry_run", True)])
    if any(stage.derive for stage in recipe.stages.values()):
        raise InputError("This recipe derives its rows during training. `grpo data derive` writes them to a file.")
    if not (recipe.data.train or recipe.data.eval):
        raise InputError("Neither data.train nor data.eval is set. Set at least one.")
    datasets, tokenizer = _encode_datasets(recipe)

    from grpo.data.inspection import LENGTH_COLUMNS, build_length_table, format_preview
    from grpo.report.terminal import show_table

    table: dict[str, list[str]] = {}
    for label, dataset in datasets.items():
        if arguments.action == "stats":
            table |= build_length_table(label, dataset)
        else:
            print(*format_preview(dataset, tokenizer, arguments.rows, arguments.ids), sep="\n", end="\n\n")
    if table:
        show_table(LENGTH_COLUMNS, table, "tokens")


def _encode_datasets(recipe: "Recipe") -> tuple[dict[str, Any], Any]:
    """Return the tokenized train and eval datasets of every stage by label, and the tokenizer."""
    from grpo.entry import prepare_jobs

    jobs = prepare_jobs(recipe) if recipe.data.train else []  # validates before the slow imports

    from grpo.data.problems import check_statement
    from grpo.data.splits import load_splits
    from grpo.training.encoding import encode_evaluation
    from grpo.training.factory import encode_job
    from grpo.training.preflight import build_data_consumers
    from rollouts.model.loading import open_model

    source = open_model(recipe.model.name, recipe.model.image_size, recipe.model.revision)
    if not jobs:
        splits = load_splits(build_data_consumers(recipe), check_statement)
        return dict(encode_evaluation(recipe, splits, None, True, source).prompts), source.tokenizer
    datasets: dict[str, Any] = {}
    for stage_name, job in zip(recipe.stages or [""], jobs, strict=False):
        train_dataset, eval_data, _ = encode_job(job, source)
        for label, dataset in [("train", train_dataset), *eval_data.prompts.items()]:
            datasets[f"{stage_name} {label}".strip()] = dataset
    return datasets, source.tokenizer
