"""Grading of a solver episode: its final answer and, given the expected answer, its verdict and rewards."""

import logging
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from grpo.config import Recipe
from grpo.config.schema import RewardConfig
from grpo.data.problems import Messages, Problem
from grpo.evaluation.grading import get_checker_rules
from grpo.orchestration.scoring import build_scorer, start_scoring
from grpo.types import EpisodeGroup
from rewards import Outcome, get_problem_text, grade
from rewards.checker.extraction import extract_answers
from rewards.checker.tree import ComplexityError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)
_scoring_lock = threading.Lock()  # training calls a user's reward from one thread, so it need not be thread-safe


class ResponseGrader:
    """Runs a recipe's checker and rewards. Unless `is_trusted`, it skips rewards that run code or call a judge."""

    def __init__(self, recipe: Recipe, is_trusted: bool) -> None:
        self._checker_rules = vars(get_checker_rules(recipe.eval, recipe.rewards))
        self._rewards = recipe.rewards
        self._skip_reasons: dict[str, str] = {}  # by reward label
        for reward in recipe.rewards:
            if reward.gate in self._skip_reasons:
                self._skip_reasons[reward.effective_label] = f"not run: its gate is {reward.gate}"
            elif not is_trusted and (reason := _get_trust_reason(reward)):
                self._skip_reasons[reward.effective_label] = f"not run without --trust-rewards: it {reason}"
                log.info("The reward %s %s, so it is used only with --trust-rewards.", reward.name, reason)
        self._scorer = build_scorer([each for each in recipe.rewards if each.effective_label not in self._skip_reasons])

    def grade_response(
        self, group: EpisodeGroup, problem: Problem, content: str | Messages, tokenizer: "PreTrainedTokenizerBase"
    ) -> dict[str, Any]:
        """Score the only episode of `group`, and return the API's `answer`, `verdict`, `rewards` and `reward`."""
        (episode,) = group.episodes
        if problem.gold is None:
            return {"answer": _extract_final_answer(episode.text), "verdict": None, "rewards": [], "reward": None}
        verdict = grade(episode.text, problem.gold, problem=get_problem_text(content), **self._checker_rules)
        with _scoring_lock:
            (score,) = start_scoring(self._scorer, group, problem, content, tokenizer)().scores
        outcomes = [score.outcomes.get(reward.effective_label, Outcome()) for reward in self._rewards]
        return {
            "answer": verdict.answer,
            "verdict": {"status": str(verdict.status), "correct": verdict.correct, "reason": verdict.reason},
            "rewards": list(map(self._describe_reward, self._rewards, outcomes)),
            "reward": None if self._skip_reasons else episode.reward,
        }

    def _describe_reward(self, reward: RewardConfig, outcome: Outcome) -> dict[str, Any]:
        label, note = reward.effective_label, None
        if outcome.value is None:
            note = self._skip_reasons.get(label, f"failed: {outcome.failure}" if outcome.failure else "does not apply")
        return {"name": label, "weight": reward.weight, "score": outcome.value, "note": note}


def _extract_final_answer(text: str) -> str | None:
    """Return a boxed answer verbatim. From prose, return the value that the checker would compare with a number."""
    with suppress(ComplexityError):
        if (extraction := extract_answers(text)).source == "box":
            return ", ".join(dict.fromkeys(extraction.answers)) or None
    return grade(text, "0").answer


def _get_trust_reason(reward: RewardConfig) -> str | None:
    """Return why `reward` needs --trust-rewards, or None. A run directory may come from anyone."""
    if ":" in reward.name:
        return "runs a Python file"
    if (reward.model_extra or {}).get("judge"):
        return "calls a judge"
    return "loads another model" if reward.name == "reward_model" else None
