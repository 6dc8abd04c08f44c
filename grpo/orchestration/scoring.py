"""Reward scoring: builds a recipe's rewards, validates them against the data, and runs them on episodes."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from grpo.config.fields import check_secrets_restored
from grpo.config.schema import RewardConfig
from grpo.data.problems import Messages, Problem, check_gold, check_statement
from grpo.data.reward_inputs import build_reward_inputs
from grpo.errors import InputError
from grpo.types import Episode, EpisodeGroup, TrainerProgress
from rewards import (
    IsolatedRunner,
    Reward,
    RewardTerm,
    Score,
    Scorer,
    build_group_batch,
    load_reward,
    reward_model,
    workers,
)
from rewards.scorer import rank_timeouts_last
from rewards.timeouts import DEFAULT_ABORT_TIMEOUT
from rollouts.model.hub import resolve_model_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, TrainerState


def build_scorer(configs: Sequence[RewardConfig], abort_timeout: float | None = DEFAULT_ABORT_TIMEOUT) -> Scorer:
    """Load the reward functions of a recipe's `rewards`. `abort_timeout` is train.reward_abort_timeout."""
    if any(config.timeout for config in configs):
        workers.stop_idle_workers()  # those of an earlier run in this process hold its reward modules and environment
    modules: dict[Path, ModuleType] = {}
    terms = []
    for config in configs:
        check_secrets_restored(config.model_extra, f"rewards.{config.effective_label}")
        function = config.function or load_reward(config.name, modules)
        reward = (function if isinstance(function, Reward) else Reward(function)).using(**config.model_extra or {})
        if reward.function is reward_model.function and "model" in reward.options:
            reward = reward.using(model=resolve_model_path(reward.options["model"]))
        runner = None
        if config.timeout:
            if config.function and not reward.is_builtin:
                raise InputError(
                    f"A reward with a timeout is loaded in a worker, so name {reward.__name__} as file.py:function."
                )
            runner = IsolatedRunner(reward.__name__ if reward.is_builtin else config.name, config.timeout)
        terms.append(RewardTerm(config.effective_label, reward, config.weight, config.gate, config.when, runner))
    return Scorer(terms, abort_timeout)


class RewardValidator:
    """Checks, without calling them, that the rewards can score each problem of a dataset."""

    def __init__(self, scorer: Scorer) -> None:
        self._terms = [(term, term.reward.reads_gold) for term in scorer.terms]
        self._first_problems: dict[str, Problem] = {}  # by label, the first problem that a reward applies to
        self._columns: dict[str, object] = {}

    def check_problem(self, problem: Problem) -> None:
        """Check that a reward applies to `problem`, and that it has a gold answer if one of them reads that."""
        check_statement(problem)
        self._columns.update(problem.columns)
        is_covered = is_gold_checked = False
        for term, needs_gold in self._terms:
            if not term.when or term.applies_to(problem.columns):
                is_covered = True
                self._first_problems.setdefault(term.label, problem)
                if needs_gold and not is_gold_checked:
                    check_gold(problem, f"the reward {term.label}")
                    is_gold_checked = True
        if not is_covered:
            raise InputError(f"{problem.origin}: no reward's `when` holds for this problem.")

    def check_coverage(self) -> None:
        """Check that each reward applies to one of the checked problems."""
        for term, _ in self._terms:
            if term.label not in self._first_problems:
                raise InputError(f"The reward {term.label} applies when {dict(term.when)}, which holds for no problem.")

    def check_arguments(self) -> None:
        """Check that the columns of the checked problems fill each applicable reward's parameters."""
        for term, _ in self._terms:
            if problem := self._first_problems.get(term.label):
                columns = dict.fromkeys(self._columns) | problem.columns
                term.reward.check_arguments(build_group_batch(columns, "", [""], [[]], [True]))


def has_remote_reward(scorer: Scorer) -> bool:
    """Return whether a reward waits for a service: it is an async function, or it has a judge."""
    rewards = [term.reward for term in scorer.terms]
    return any(inspect.iscoroutinefunction(reward.function) or reward.options.get("judge") for reward in rewards)


def build_trainer_state(progress: TrainerProgress, epochs_per_batch: float) -> "TrainerState":
    """Return what rewards receive as `trainer_state`."""
    from transformers import TrainerState  # `grpo reward` imports this module without transformers

    return TrainerState(
        global_step=progress.steps,
        max_steps=progress.length,
        epoch=progress.batches * epochs_per_batch,
        num_input_tokens_seen=progress.tokens,
    )


def start_scoring(
    scorer: Scorer,
    group: EpisodeGroup,
    problem: Problem,
    content: str | Messages,
    tokenizer: "PreTrainedTokenizerBase",
    trainer_state: Any = None,
) -> Callable[[], EpisodeGroup]:
    """Start the reward functions on `group`, and return a function that waits and sets each episode's score.

    `content` is the prompt as the rewards receive it. `trainer_state` is transformers' `TrainerState`, as in TRL.
    """
    episodes = group.episodes
    token_ids = [episode.token_ids.tolist() for episode in episodes]
    columns, content = build_reward_inputs(problem, content)
    batch = build_group_batch(
        columns,
        content,
        [episode.text for episode in episodes],
        token_ids,
        [not episode.is_truncated for episode in episodes],
        tokenizer.batch_decode(token_ids, skip_special_tokens=True),
        [episode.message for episode in episodes],
    )
    batch |= {
        "log_extra": lambda column, values: group.logged_columns.setdefault(column, []).extend(values),
        "log_metric": lambda name, value: group.logged_metrics[name].append(float(value)),
        "trainer_state": trainer_state,
    }
    wait_for_scores = scorer.start_scoring(batch)

    def wait_for_group() -> EpisodeGroup:
        _assign_scores(episodes, wait_for_scores())
        return group

    return wait_for_group


def rank_timeouts_across_groups(groups: Sequence[EpisodeGroup]) -> None:
    """Give timed-out episodes the lowest reward of the whole step, as PPO compares episodes of different prompts."""
    episodes = [episode for group in groups for episode in group.episodes]
    _assign_scores(episodes, rank_timeouts_last([score for group in groups for score in group.scores]))


def _assign_scores(episodes: Sequence[Episode], scores: Sequence[Score]) -> None:
    for episode, score in zip(episodes, scores, strict=True):
        episode.score, episode.reward = score, score.total
