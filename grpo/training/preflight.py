"""Preflight checks: everything about a run that can be validated without torch and without the model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpo.config import Recipe
from grpo.config.extras import check_extras_installed
from grpo.config.fields import check_secrets_restored
from grpo.data.compatibility import list_training_changes
from grpo.data.consumers import DataConsumers
from grpo.data.dataset import ProblemDataset, is_graded
from grpo.data.problems import Problem
from grpo.data.splits import DatasetSplits, load_splits
from grpo.data.targets import TargetSpec, choose_target_column, find_fields
from grpo.errors import InputError
from grpo.orchestration.scoring import RewardValidator, build_scorer
from grpo.run.config_identity import compute_run_identity, get_custom_functions
from grpo.training.evaluation_plan import EvaluationPlan, plan_evaluation
from rewards import GOLD_COLUMNS, Scorer
from rewards.loading import LOADING_FILES, load_function

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A recipe whose rewards and data have been loaded and validated."""

    recipe: Recipe
    scorer: Scorer
    data: DatasetSplits
    targets: TargetSpec | None  # of a supervised algorithm
    eval_plan: EvaluationPlan
    identity: dict[str, Any]  # the settings and digests that a resume compares

    @property
    def problem_count(self) -> int:
        """The number of training problems."""
        return len(self.data.train or ())


def compute_run_length(recipe: Recipe, problem_count: int) -> int:
    """Return the length: in steps if train.steps is set, else in batches. They differ with dynamic sampling."""
    train = recipe.train
    if train.completions:
        return train.completions // recipe.completions_per_batch
    return train.steps or max(1, math.ceil(round((train.epochs or 0) * problem_count / train.prompts, 9)))


def check_not_loading_reward() -> None:
    """Refuse to start a run from a script that is only being imported for one of its reward functions."""
    if LOADING_FILES:
        raise InputError('Loading it for its reward starts a run. Put that under `if __name__ == "__main__":`')


def build_data_consumers(recipe: Recipe) -> DataConsumers:
    """Collect the sections that decide which columns of a dataset are read."""
    return DataConsumers(recipe.data, recipe.algorithm, recipe.rewards, recipe.eval, recipe.derive is not None)


def prepare_job(
    recipe: Recipe,
    previous_digest: str | None = None,
    previous_data: Sequence[ProblemDataset] = (),
    had_accuracy: bool = False,
) -> Job:
    """Load and validate the recipe's rewards and data.

    `previous_digest` and `previous_data` describe the stages before this one. `had_accuracy` is for `plan_evaluation`.
    """
    check_extras_installed(recipe)
    if recipe.data.train is None:
        raise InputError("data.train is required.")
    if recipe.derive:
        raise InputError("derive belongs in one of `stages`. To make its rows as a file, use `grpo data derive`.")
    if recipe.eval.endpoint:
        raise InputError("eval.endpoint is for `grpo eval`. A run evaluates the model that it trains.")
    check_secrets_restored(recipe)
    scorer = build_scorer(recipe.rewards, recipe.train.reward_abort_timeout)
    for name in get_custom_functions(recipe).values():
        load_function(name)
    validator, inferred_targets = RewardValidator(scorer), list[TargetSpec]()

    def check_target(problem: Problem) -> None:
        if not inferred_targets:
            inferred_targets.append(TargetSpec.infer_from_row(recipe.algorithm.name, recipe.data.target, problem))
        if recipe.algorithm.name == "sft":
            inferred_targets[0].check_target_choice(problem)
        inferred_targets[0].check_row(problem)

    check_row = validator.check_problem if recipe.algorithm.uses_rollouts else check_target
    consumers, needs_gold = build_data_consumers(recipe), partial(_needs_gold, recipe, scorer)
    data = load_splits(consumers, check_row, previous_data, _list_reward_columns(scorer), needs_gold)
    assert data.train is not None
    targets = inferred_targets[0] if inferred_targets else None
    data = replace(data, reading_changes=data.reading_changes + list_training_changes(data.train, targets, scorer))
    if targets is None:
        validator.check_coverage()
        validator.check_arguments()
    eval_plan = plan_evaluation(recipe, data.eval, targets, scorer, had_accuracy)
    identity = compute_run_identity(recipe, data.compute_digests(), previous_digest)
    if recipe.lora and recipe.lora.dropout and recipe.algorithm.name not in ("sft", "pretrain"):
        log.warning("lora.dropout is ignored: this algorithm compares log-probabilities, to which dropout adds noise.")
    return Job(recipe, scorer, data, targets, eval_plan, identity)


def _list_reward_columns(scorer: Scorer) -> set[str]:
    """Return the parameters of the custom rewards that a column of the same name would fill."""
    rewards = [term.reward for term in scorer.terms if not term.reward.is_builtin]
    return {name for reward in rewards for name in reward.parameters.keys() - {"prompt", "completion", *reward.options}}


def _needs_gold(recipe: Recipe, scorer: Scorer, problem: Problem) -> bool:
    """Return false for a row with another training target, or one whose applicable rewards take no gold answer."""
    if recipe.algorithm.name == "sft" and recipe.data.target:
        return not {"answer", problem.find_source_column("answer")}.isdisjoint(find_fields(recipe.data.target))
    if not recipe.algorithm.uses_rollouts:
        return recipe.algorithm.name == "sft" and choose_target_column(problem) in ("answer", None)
    applied = [term for term in scorer.terms if term.applies_to(problem.columns)]
    takes_gold = any(name in term.reward.parameters for term in applied for name in GOLD_COLUMNS)
    return is_graded(problem) and (takes_gold or not any(term.when for term in scorer.terms))
