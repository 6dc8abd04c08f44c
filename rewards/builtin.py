"""The built-in reward functions. Keyword-only parameters are options, and the others come from each sample.

The function names are recipe values and metric labels.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any

from annotated_types import Ge, Gt

from rewards.batch import get_problem_text
from rewards.chat_client import Endpoint
from rewards.checker.extraction import find_boxes, is_placeholder
from rewards.checker.grading import grade, split_gold
from rewards.checker.matching import parse_number
from rewards.checker.rules import Rules
from rewards.checker.tree import ComplexityError
from rewards.function import Reward
from rewards.thinking import normalize_thinking, strip_thinking
from rewards.verdict import Status, Verdict

BUILTIN_REWARDS: dict[str, Reward] = {}
PositiveInt = Annotated[int, Gt(0)]
Tolerance = Annotated[float, Ge(0)]
DEFAULT_RULES = Rules()


def _register_builtin(function: Callable[..., Any]) -> Reward:
    reward = BUILTIN_REWARDS[function.__name__] = Reward(function, is_builtin=True)
    return reward


@_register_builtin
def accuracy(
    completion: str,
    answer: Any,
    options: Any = None,
    prompt: Any = "",
    *,
    rules: Rules = DEFAULT_RULES,
    judge: Endpoint | None = None,
) -> Verdict:
    """Score 1 if the answer checker, or the optional LLM `judge`, finds the answer correct."""
    return grade(completion, answer, options=options, judge=judge, problem=get_problem_text(prompt), **vars(rules))


@_register_builtin
def symbolic_equivalence(
    completion: str, answer: Any, options: Any = None, prompt: Any = "", *, rules: Rules = DEFAULT_RULES
) -> Verdict:
    """Score 1 if the answer is mathematically equal to the gold answer, without rounding."""
    return accuracy.function(completion, answer, options, prompt, rules=replace(rules, rounding=None))


@_register_builtin
def numeric_tolerance(
    completion: str, answer: Any, prompt: Any = "", *, rel_tol: Tolerance = 1e-4, abs_tol: Tolerance = 0.0
) -> Verdict:
    """Score 1 if the answer is within `rel_tol` or `abs_tol` of the gold answer."""
    return grade(completion, answer, problem=get_problem_text(prompt), rel_tol=rel_tol, abs_tol=abs_tol, rounding=None)


@_register_builtin
def numeric_closeness(
    completion: str, answer: Any, prompt: Any = "", *, scale: Annotated[float, Gt(0)] = 0.1
) -> float | Verdict:
    """Score 1 / (1 + error / `scale`). The error is relative, or absolute if the gold answer is 0."""

    def compute_closeness(predicted: Fraction, gold: Fraction) -> Fraction:
        return 1 / (1 + abs(predicted - gold) / (abs(gold) or 1) / Fraction(scale))

    return _score_by_distance(completion, answer, prompt, compute_closeness)


@_register_builtin
def digit_distance(completion: str, answer: Any, prompt: Any = "") -> float | Verdict:
    """Score 1 minus the edit distance between the two numbers, normalized by the length of the longer."""
    from rapidfuzz.distance.Levenshtein import normalized_similarity

    return _score_by_distance(
        completion, answer, prompt, lambda predicted, gold: normalized_similarity(str(predicted), str(gold))
    )


def _score_by_distance(
    completion: str, answer: Any, prompt: Any, compute_credit: Callable[[Fraction, Fraction], Any]
) -> float | Verdict:
    """Return partial credit for an incorrect number, and otherwise the checker's verdict."""
    verdict = grade(completion, answer, problem=get_problem_text(prompt), rounding=None)
    if verdict.status not in (Status.WRONG, Status.CORRECT):
        return verdict
    gold = parse_number(", ".join(split_gold(answer)))
    if gold is None:
        return Verdict(Status.UNREADABLE_GOLD, reason=f"{answer!r:.60} is not a number")
    predicted = None if verdict.correct else parse_number(verdict.answer or "", split_gold(answer)[0])
    # An incorrect answer that equals the gold value restates the problem, so it gets no credit for a distance of 0.
    return verdict if predicted in (None, gold) else float(compute_credit(predicted, gold))


@_register_builtin
def format_regex(completion: str, *, pattern: re.Pattern[str]) -> bool:
    """Score 1 if `pattern` matches anywhere. Anchor it with ^ and $, and add (?s) for a dot to match newlines."""
    return pattern.search(completion) is not None


@_register_builtin
def boxed_format(completion: str) -> bool:
    r"""Score 1 if the text after any thinking block has a closed, non-empty \boxed{}."""
    try:
        return any(not is_placeholder(content) for content, _, _ in find_boxes(strip_thinking(completion)))
    except ComplexityError:
        return False


@_register_builtin
def think_format(completion: str) -> bool:
    """Score 1 if the completion is exactly one non-empty thinking block followed by text."""
    completion = normalize_thinking(completion).strip()
    thinking, _, response = completion.removeprefix("<think>").partition("</think>")
    has_one_block = completion.count("<think>") == completion.count("</think>") == 1
    return completion.startswith("<think>") and has_one_block and bool(thinking.strip() and response.strip())


@_register_builtin
def length_penalty(completion: str, completion_ids: list[int], *, tokens: PositiveInt = 1000) -> float:
    """Score minus the completion length divided by `tokens`."""
    return -len(completion_ids) / tokens


@_register_builtin
def overlong_penalty(
    completion: str, completion_ids: list[int], *, max_tokens: PositiveInt, buffer: PositiveInt
) -> float:
    """Score DAPO's soft overlong punishment: linear from 0 at `max_tokens - buffer` to -1 at `max_tokens`."""
    return max(-1.0, min(0.0, (max_tokens - buffer - len(completion_ids)) / buffer))


@_register_builtin
def repetition_penalty(completion: str, completion_ids: list[int], *, ngram: PositiveInt = 3) -> float:
    """Score minus the fraction of token n-grams that repeat an earlier one."""
    ngrams = [tuple(completion_ids[start : start + ngram]) for start in range(len(completion_ids) - ngram + 1)]
    return len(set(ngrams)) / len(ngrams) - 1 if ngrams else 0.0


@_register_builtin
def reward_model(completion: str, prompt: Any, *, model: str, device: str | None = None) -> float:
    """Score the conversation with the sequence classifier `model`."""
    from rewards.sequence_classifier import score_conversation

    return score_conversation(model, device, prompt, completion)
