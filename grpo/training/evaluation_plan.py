"""Decides which held-out metrics a run computes, and which of them ranks its checkpoints."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from grpo.config import Recipe
from grpo.config.fields import ensure_list
from grpo.data.dataset import ProblemDataset
from grpo.data.generators import GENERATORS
from grpo.data.named_datasets import get_named_dataset
from grpo.data.problems import Problem, check_gold, check_statement
from grpo.data.targets import TargetSpec
from grpo.errors import InputError
from grpo.open_ended import is_open_ended
from grpo.orchestration.scoring import RewardValidator
from rewards import GOLD_COLUMNS, RewardError, Scorer
from rewards.builtin import BUILTIN_REWARDS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationPlan:
    """What a run's evaluations compute."""

    # The headline metrics: loss, accuracy or complete, reward, rewards/LABEL/mean. The first ranks the checkpoints.
    metrics: tuple[str, ...] = ()
    rewarded_sets: frozenset[str] = frozenset()  # the labels of the sets that the training rewards can score

    @property
    def has_accuracy(self) -> bool:
        return "accuracy" in self.metrics

    @property
    def needs_samples(self) -> bool:
        return any(name != "loss" for name in self.metrics)


def is_maths_task(recipe: Recipe) -> bool:
    """Return whether the recipe shows that the maths checker can grade its evaluation problems.

    The data alone cannot: a puzzle's `target` column looks like a gold answer. So a recipe with a custom reward counts
    only if it also uses the checker, configures it, or evaluates on built-in problem sets alone.
    """
    config, data = recipe.eval, recipe.data
    builtins = [BUILTIN_REWARDS.get(reward.name) for reward in recipe.rewards]
    sources = ensure_list(data.eval or []) + (ensure_list(data.train or []) if data.holdout else [])
    return bool(
        all(builtins)
        or any(reward.reads_gold for reward in builtins if reward)
        or config.best == "accuracy"
        or config.rules
        or config.judge_answers
        or config.error_classes
        or all(source.name in GENERATORS or get_named_dataset(source.name) for source in sources)
    )


def plan_evaluation(
    recipe: Recipe,
    sets: Mapping[str, ProblemDataset],
    targets: TargetSpec | None,
    scorer: Scorer,
    had_accuracy: bool = False,
) -> EvaluationPlan:
    """Check the evaluation problems, and return the plan. `had_accuracy`: the resumed run has reported an accuracy."""
    if not sets:
        return EvaluationPlan()
    problems = [problem for each in sets.values() for problem in each]
    graded = [problem for problem in problems if not is_open_ended(problem)]
    metrics, grades_answers, best = [], recipe.eval.accuracy, recipe.eval.best
    if targets and (all(map(targets.has_targets, problems)) or grades_answers is False or best == "loss"):
        for problem in problems:
            targets.check_row(problem)
        metrics.append("loss")
    if grades_answers is None and targets:
        grades_answers = not metrics or best == "accuracy" or all(map(_has_answer, graded))
    elif grades_answers is None:
        # Rewards that read no gold, such as a reward model, also train on problems that have none.
        needs_golds = best == "accuracy" or any(term.reward.reads_gold for term in scorer.terms)
        has_golds = needs_golds or any(problem.gold is not None for problem in graded)
        grades_answers = had_accuracy or not graded or (is_maths_task(recipe) and has_golds)
    if grades_answers:
        for problem in graded:
            check_statement(problem)
            check_gold(problem, "evaluation")
        metrics.append("accuracy" if graded else "complete")
    if targets:
        return EvaluationPlan(_order_metrics(metrics, best, []))
    is_required = not metrics or best not in (None, *metrics)
    rewarded = frozenset(label for label, each in sets.items() if can_score_set(scorer, label, each, is_required))
    metrics += ["reward"] if rewarded else []
    return EvaluationPlan(_order_metrics(metrics, best, [term.label for term in scorer.terms]), rewarded)


def can_score_set(scorer: Scorer, label: str, problems: ProblemDataset, is_required: bool) -> bool:
    """Return whether the rewards get the columns that they need. If not, raise if `is_required`, and otherwise warn."""
    validator = RewardValidator(scorer)
    try:
        for problem in problems:
            validator.check_problem(problem)
        validator.check_arguments()
    except (InputError, RewardError) as error:
        if is_required:
            raise InputError(
                f"The rewards cannot score the evaluation set {label}. {error} To evaluate a run by the maths "
                "checker's accuracy instead, set eval.accuracy=true."
            ) from None
        log.warning("The evaluation set %s gets no reward, as the rewards cannot score it. %s", label, error)
        return False
    return True


def _has_answer(problem: Problem) -> bool:
    """A worked solution or a chat reply need not hold a final answer."""
    has_gold = bool(problem.statement) and problem.gold is not None
    return has_gold and problem.find_first_column(GOLD_COLUMNS) != "solution"


def _order_metrics(metrics: list[str], best: str | None, reward_labels: list[str]) -> tuple[str, ...]:
    """Put the metric that eval.best names first."""
    if best is None:
        return tuple(metrics)
    if best in metrics:
        return (best, *(name for name in metrics if name != best))
    if best in reward_labels:
        return (f"rewards/{best}/mean", *metrics)
    if best == "accuracy":
        raise InputError("eval.best is accuracy, but eval.accuracy is false, or no problem has an answer.")
    choices = ", ".join(dict.fromkeys([*metrics, *reward_labels]))
    raise InputError(f"eval.best={best} is not a metric of this run's evaluation. It can be: {choices}.")
