"""`grpo eval`: samples the problems that its directory has no results for, then computes the metrics of all."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from grpo.config import Recipe, dump_recipe_yaml
from grpo.config.extras import check_extras_installed
from grpo.config.schema import DataConfig
from grpo.data.dataset import ProblemDataset
from grpo.data.problems import Problem, check_gold, check_statement
from grpo.data.splits import DatasetSplits, load_splits, load_training_split
from grpo.errors import InputError
from grpo.evaluation.grading import Record, build_eval_sampling_params, get_checker_rules
from grpo.evaluation.metrics import find_seen_indices, summarize_sets, summarize_unseen, warn_of_reward_failures
from grpo.evaluation.significance import check_finished, compare_paired
from grpo.open_ended import is_open_ended
from grpo.orchestration.scoring import build_scorer
from grpo.run import atomic_io
from grpo.run.config_identity import compute_run_identity
from grpo.run.directory import RunDirectory, lock_run_directory, read_state, write_recipe
from grpo.run.display import Display
from grpo.run.garbage_collection import disable_gc
from grpo.run.model_paths import read_stage_recipes
from grpo.run.versions import get_package_versions
from grpo.training.evaluation_plan import can_score_set, is_maths_task
from grpo.training.preflight import build_data_consumers, check_not_loading_reward
from grpo.training.resuming import get_output_directory, has_reported_accuracy
from rewards import Scorer

log = logging.getLogger(__name__)
UNCHECKED_OVERLAP_WARNING = "Overlap with the training data is not checked: %s"
GroupsBySet = dict[str, dict[int, list[Record]]]  # by the set's label, then by the problem's index


def run_evaluation(
    recipe: Recipe, run: Path | None = None, runs_rewards: bool = False, against: Path | None = None
) -> dict[str, Any]:
    """Evaluate the recipe's model, and return the content of summary.json.

    `run` is the run that trained the model. `runs_rewards` also scores the samples with the recipe's rewards.
    `against` is a finished evaluation to compare with.
    """
    check_not_loading_reward()
    check_extras_installed(recipe)
    if against:
        check_finished(against)
    data = _load_data(recipe, run)
    runs_rewards = runs_rewards and _can_run_rewards(recipe)
    scorer = build_scorer(recipe.rewards, recipe.train.reward_abort_timeout) if runs_rewards else None
    grades_answers = _should_grade_answers(recipe, run, runs_rewards)
    _check_problems(recipe, data, scorer, grades_answers)
    if recipe.dry_run:
        print(f"{dump_recipe_yaml(recipe)}# {sum(map(len, data.eval.values()))} evaluation problems")
        return {"status": "dry run"}
    with lock_run_directory(recipe, _compute_identity(recipe, data, runs_rewards)) as directory, ExitStack() as stack:
        # The backend comes before any write, as it may refuse to resume.
        backend = _create_backend(recipe, data, directory, stack, run, scorer, grades_answers)
        if grades_answers and not is_maths_task(recipe):  # so that its recipe.yaml evaluates another model alike
            recipe = recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"accuracy": True})})
        write_recipe(directory, recipe)
        model = recipe.eval.endpoint.model if recipe.eval.endpoint else recipe.model.adapter or recipe.model.name
        summary: dict[str, Any] = {"status": "running", "output_dir": str(directory.path), "overlap": data.overlap}
        summary |= {"eval": None, "model": model, "versions": get_package_versions()}
        directory.write_state("summary.json", summary)
        summary |= _evaluate_sets(recipe, data, backend, directory) | {"status": "finished"}
        directory.write_state("summary.json", summary)
        if against:
            directory.write_state("summary.json", summary | {"paired": compare_paired(directory.path, against)})
        return read_state(directory.path / "summary.json")


def _create_backend(
    recipe: Recipe,
    data: DatasetSplits,
    directory: RunDirectory,
    stack: ExitStack,
    run: Path | None,
    scorer: Scorer | None,
    grades_answers: bool,
) -> Any:
    if recipe.eval.endpoint:
        from grpo.evaluation.endpoint import EndpointBackend

        sampling = build_eval_sampling_params(recipe.eval, recipe.rollout)
        rules = get_checker_rules(recipe.eval, recipe.rewards) if grades_answers else None
        return EndpointBackend(recipe.eval, sampling, rules, recipe.train.seed, data)
    with disable_gc():
        from grpo.training.local_backend import LocalBackend

    return LocalBackend(recipe, data, directory.path, stack, directory, run, scorer, grades_answers)


def _evaluate_sets(recipe: Recipe, data: DatasetSplits, backend: Any, directory: RunDirectory) -> dict[str, Any]:
    """Sample what is missing, and return the summary's `eval` and `seen_indices`."""
    sets: dict[str, ProblemDataset] = backend.sets
    groups, display = _read_complete_groups(directory, recipe.eval.samples, sets), Display(0, quiet=False)
    display.start(f"{'Resuming' if groups else 'Writing to'} {directory.path}")
    try:
        extra_metrics = backend.compute_extra_metrics()
        for label, problems in sets.items():
            missing = [index for index in range(len(problems)) if index not in groups[label]]
            if not missing:
                continue
            with display.track_task(label, len(missing)) as advance:
                for index, records in backend.evaluate_problems(label, missing, advance):
                    key, origin = str(problems.rows["key"][index]), problems[index].origin
                    location = {"set": label, "index": index, "key": key, "origin": origin}
                    groups[label][index] = [location | record for record in records]
                    directory.append_records("samples.jsonl", groups[label][index])
    finally:
        display.stop()
    warn_of_reward_failures(list(_iterate_records(groups)))
    graded = {label: (problems, [groups[label][i] for i in range(len(problems))]) for label, problems in sets.items()}
    seen = data.overlapping_records
    metrics = summarize_sets(graded, recipe.eval.by) | summarize_unseen(graded, seen) if graded else {}
    seen_indices = {label: find_seen_indices(problems, seen.get(label, ())) for label, problems in sets.items()}
    return {"eval": metrics | extra_metrics, "seen_indices": seen_indices}


def _load_data(recipe: Recipe, run: Path | None) -> DatasetSplits:
    """Load the evaluation sets and, where it still exists, the training data to check them against."""
    stage_data = list(_load_stage_training_data(recipe, run))
    try:
        data = load_splits(build_data_consumers(recipe), _accept_problem, stage_data)
    except InputError as error:
        if recipe.data.holdout or not recipe.data.train:
            raise
        eval_only = recipe.model_copy(update={"data": recipe.data.model_copy(update={"train": None})})
        data = load_splits(build_data_consumers(eval_only), _accept_problem, stage_data)
        log.warning(UNCHECKED_OVERLAP_WARNING, error)
    state = read_state(run / "run.json") if run and recipe.data.holdout else {}
    digests = [state.get(field, {}).get("data.train") for field in ("identity", "amended_identity")]
    if state and data.train and data.train.digest not in digests:
        raise InputError(
            f"data.holdout does not set aside the problems that {run} did, so it may have trained on them. "
            "Its data.train, data.holdout and data.seed must be as they were. Or give data.eval."
        )
    return data


def _load_stage_training_data(recipe: Recipe, run: Path | None) -> Iterator[ProblemDataset]:
    """Yield what the stages of `run` trained on, besides the recipe's own data.train."""
    for stage in read_stage_recipes(run):
        data = DataConfig(**stage["data"])
        if not stage["derive"] and data.train == recipe.data.train:
            continue
        try:
            train, _ = load_training_split(data, _accept_problem)
        except InputError as error:  # the training data may have been deleted since
            log.warning(UNCHECKED_OVERLAP_WARNING, error)
            continue
        if train:
            yield train


def _accept_problem(problem: Problem) -> None:
    pass


def _can_run_rewards(recipe: Recipe) -> bool:
    directory = get_output_directory(recipe)
    if recipe.eval.endpoint:
        reason = "an endpoint returns no token ids"
    elif directory and _has_unrewarded_samples(directory):
        reason = f"the evaluation in {directory.path} began without them"
    else:
        return True
    log.warning("The rewards are not run, as %s.", reason)
    return False


def _has_unrewarded_samples(directory: RunDirectory) -> bool:
    first = next(directory.read_records("samples.jsonl"), None)
    return first is not None and "reward" not in first


def _should_grade_answers(recipe: Recipe, run: Path | None, runs_rewards: bool) -> bool:
    """Return whether the maths checker applies. A resumed evaluation continues as it began."""
    if recipe.eval.accuracy is False and runs_rewards:
        return False
    directory = get_output_directory(recipe)
    return bool(
        recipe.eval.accuracy
        or is_maths_task(recipe)
        or (run and has_reported_accuracy(RunDirectory(run)))
        or (directory and "correct" in next(directory.read_records("samples.jsonl"), {}))
    )


def _check_problems(recipe: Recipe, data: DatasetSplits, scorer: Scorer | None, grades_answers: bool) -> None:
    for label, problems in data.eval.items():
        for problem in problems:
            check_statement(problem)
            has_other_metric = recipe.eval.rubric or is_open_ended(problem) or scorer
            if grades_answers and (problem.gold is not None or not has_other_metric):
                check_gold(problem, "evaluation")
            elif not has_other_metric:
                names = ",".join(reward.name for reward in recipe.rewards)
                raise InputError(
                    f"The rewards are custom, so the maths checker may not apply to {label}. To score it with them, "
                    f"add rewards={names} (this runs their code). If its answers are maths, add eval.accuracy=true."
                )
        if scorer:
            can_score_set(scorer, label, problems, is_required=True)


def _compute_identity(recipe: Recipe, data: DatasetSplits, runs_rewards: bool) -> dict[str, Any]:
    """Return the settings that must be unchanged for the evaluation to resume."""
    identified = recipe if runs_rewards else recipe.model_copy(update={"rewards": []})  # their files may be gone
    settings = compute_run_identity(identified, data.compute_digests() | {"data.train": None})
    decoding = ("rollout.max_tokens", "rollout.temperature", "rollout.stop", "train.seed")
    prefixes = ("model.", "data.", "eval.", "rewards.", *decoding)
    adapter = recipe.model.adapter
    if adapter and Path(adapter).is_dir():
        digest = hashlib.sha256()
        for file in sorted(Path(adapter).glob("adapter_*")):
            digest.update(file.read_bytes())
        adapter = f"sha256:{digest.hexdigest()}"
    return {key: value for key, value in settings.items() if key.startswith(prefixes)} | {
        "model.adapter": adapter,
        "eval.rules": str(get_checker_rules(recipe.eval, recipe.rewards)),
        "command": "grpo eval",
        "sets": list(data.eval),
    }


def _read_complete_groups(directory: RunDirectory, sample_count: int, sets: dict[str, ProblemDataset]) -> GroupsBySet:
    """Read samples.jsonl, and rewrite it without any partial group that a killed process left."""
    stored: GroupsBySet = defaultdict(lambda: defaultdict(list))
    for line in directory.read_records("samples.jsonl"):
        # An earlier release treated more rows as open-ended, and did not grade them.
        if "complete" not in line or is_open_ended(sets[line["set"]][line["index"]]):
            stored[line["set"]][line["index"]].append(line)
    complete: GroupsBySet = defaultdict(dict)
    for label, groups in stored.items():
        complete[label] = {index: group for index, group in groups.items() if len(group) == sample_count}
    atomic_io.write_jsonl(directory.path / "samples.jsonl", _iterate_records(complete))
    return complete


def _iterate_records(groups_by_set: GroupsBySet) -> Iterator[Record]:
    return (record for groups in groups_by_set.values() for group in groups.values() for record in group)
