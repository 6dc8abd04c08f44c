"""Grades completions into records, which are the lines of a samples file and the only input of the metrics."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from grpo.config.schema import EvalConfig, RewardConfig, RolloutConfig
from grpo.data.images import build_image_urls
from grpo.data.problems import Messages, Problem
from grpo.errors import GradingError
from grpo.evaluation.judging import judge_completion
from grpo.open_ended import find_open_ended_task
from grpo.run.eval_settings import resolve_eval_rules
from grpo.types import EpisodeGroup
from rewards import Reply, Rules, Status, Verdict, get_problem_text, grade, split_gold
from rollouts import SamplingParams

Record = dict[str, Any]


def build_eval_sampling_params(config: EvalConfig, rollout: RolloutConfig) -> SamplingParams:
    """Return the sampling parameters of evaluation, with the `rollout` values for keys that `eval` leaves null."""
    temperature = rollout.temperature if config.temperature is None else config.temperature
    filters = (config.top_k, config.top_p, config.repetition_penalty)
    return SamplingParams(
        config.samples, config.max_tokens or rollout.max_tokens, temperature, tuple(rollout.stop), *filters
    )


def get_checker_rules(config: EvalConfig, rewards: Sequence[RewardConfig]) -> Rules:
    """Return eval.rules or, if that is null, the `rules` of the first reward that has any."""
    return resolve_eval_rules(config.rules, [dict(reward) for reward in rewards])


def grade_completions(
    config: EvalConfig, rules: Rules | None, problem: Problem, content: str | Messages, replies: Sequence[Reply]
) -> list[Record]:
    """Return a record for each completion of `problem`. Without `rules`, the maths checker is not used."""
    question = get_problem_text(content)
    gold = _format_gold(problem.gold)
    options, judge = problem.columns.get("options"), config.judge if config.judge_answers else None
    wrong_answers: list[str] = []  # those that differ from each other
    images = build_image_urls(problem) if config.judge else []
    records = []
    for index, reply in enumerate(replies):
        record = {"sample": index, "completion": reply.text, "finished": reply.finished, "length": reply.tokens}
        if problem.images:
            record["images"] = len(problem.images)
        if task := find_open_ended_task(problem):
            record["complete"] = task.is_complete(reply.text, reply.finished)
        elif rules and gold is not None:
            verdict = grade(reply.text, problem.gold, options=options, judge=judge, problem=question, **vars(rules))
            if verdict.status is Status.ERROR:
                raise GradingError(f"The answer checker failed on {problem.origin}: {verdict.reason}")
            record |= {"gold": gold, "answer": verdict.answer, "correct": verdict.correct}
            record |= {"status": str(verdict.status), "vote": _assign_vote(verdict, wrong_answers, vars(rules))}
            record |= _compute_edit_distances(verdict, gold)
        is_wrong = record.get("correct") is False
        records.append(record | judge_completion(config, question, gold, reply.text, is_wrong, images))
    return records


def list_reward_fields(group: EpisodeGroup) -> Iterator[Record]:
    """Yield the fields that the rewards add to the record of each episode of a scored group."""
    for score in group.scores:
        fields = {"reward": score.total, "rewards": {label: outcome.value for label, outcome in score.outcomes.items()}}
        failures = {label: outcome.failure for label, outcome in score.outcomes.items() if outcome.failure}
        yield fields | ({"failures": failures} if failures else {})


def _format_gold(gold: Any) -> str | None:
    """A task with custom rewards may have a gold that the checker cannot read, such as a mapping."""
    try:
        return None if gold is None else ", ".join(split_gold(gold))
    except (TypeError, ValueError):
        return str(gold)


def _assign_vote(verdict: Verdict, wrong_answers: list[str], rules: dict[str, Any]) -> int | None:
    """Return 0 for a correct answer, and one number for each class of equivalent wrong answers."""
    if verdict.correct or verdict.answer is None:
        return 0 if verdict.correct else None
    if verdict.answer not in wrong_answers:
        for vote, other in enumerate(wrong_answers, 1):
            if grade(f"\\boxed{{{verdict.answer}}}", other, **rules).correct:
                return vote
        wrong_answers.append(verdict.answer)
    return wrong_answers.index(verdict.answer) + 1


def _compute_edit_distances(verdict: Verdict, gold: str) -> dict[str, float]:
    """A correct answer has distance 0 in any notation, and a missing one counts as the empty string."""
    expected, actual = (
        re.sub(r"\s|\$|\\[,!]|(?<=\d)(?:,|\{,\})(?=\d{3})", "", text) for text in (gold, verdict.answer or "")
    )
    actual = expected if verdict.correct else actual
    distance = Levenshtein.distance(actual, expected)
    relative = distance / max(1, len(expected))
    return {"levenshtein": distance, "relative_levenshtein": relative, "length_error": abs(len(actual) - len(expected))}
