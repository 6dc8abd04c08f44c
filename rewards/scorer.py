"""Reward composition: the weighted sum of several rewards, with gates and per-task conditions."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from functools import cache, partial
from typing import Any

from rewards.batch import Batch, extract_sample, select_samples
from rewards.function import Reward
from rewards.outcome import Outcome
from rewards.verdict import RewardError

WaitForOutcomes = Callable[[], list[Outcome]]
SOLVED_THRESHOLD = 0.9


@dataclass(frozen=True)
class RewardTerm:
    """One term of the weighted sum."""

    label: str
    reward: Reward
    weight: float = 1.0
    gate: str | None = None  # an earlier term's label; unless that term is positive, this one is 0 and is not called
    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by column, the values to which the term applies
    runner: Callable[[dict[str, Any]], Any] | None = None  # see Reward.start_scoring

    def applies_to(self, columns: Mapping[str, Any]) -> bool:
        """Return whether the row `columns` satisfies `when`."""
        return all(
            _normalize_cell(columns.get(name)) in map(_normalize_cell, values) for name, values in self.when.items()
        )


def _normalize_cell(value: Any) -> Any:
    """Return a form in which the CSV strings `true` and `2.0` equal a recipe's boolean and number."""
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return Decimal(text.lower() == "true")
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    return text


@dataclass(frozen=True)
class Score:
    """The total reward of one sample, with the outcome of each term."""

    total: float | None  # None if a reward failed or none applied
    outcomes: dict[str, Outcome]  # by label
    solved: bool | None = None  # according to the correctness rewards; None if they returned no value

    @property
    def failed(self) -> bool:
        """Whether any reward failed."""
        return any(outcome.failure for outcome in self.outcomes.values())

    @property
    def timed_out(self) -> bool:
        """Whether any reward exceeded its `timeout` or its memory limit."""
        return any(outcome.timed_out for outcome in self.outcomes.values())


def rank_timeouts_last(scores: Sequence[Score]) -> list[Score]:
    """Cap the total of each timed-out sample at the minimum of the others, as its 0 would outrank negative rewards."""
    minimum = min((score.total for score in scores if score.total is not None and not score.timed_out), default=None)
    return [
        replace(score, total=min(score.total, minimum))
        if score.timed_out and score.total is not None and minimum is not None
        else score
        for score in scores
    ]


class Scorer:
    """Scores groups of completions with `terms`. See `Reward.start_scoring` for `abort_timeout`."""

    def __init__(self, terms: Sequence[RewardTerm], abort_timeout: float | None = None) -> None:
        self.terms, self._abort_timeout = terms, abort_timeout
        for index, term in enumerate(terms):
            earlier_labels = [other.label for other in terms[:index]]
            if term.label in earlier_labels:
                raise RewardError(f"Two rewards have the label {term.label}. Set a different `label` on one of them.")
            if term.gate is not None and term.gate not in earlier_labels:
                raise RewardError(
                    f"The reward {term.label} has gate={term.gate}, but no reward before it has that label."
                )

    def start_scoring(self, group: Batch) -> Callable[[], list[Score]]:
        """Start scoring the completions of one prompt, and return a function that waits for their scores."""
        columns, group_size = extract_sample(group, 0, use_resolved_columns=True), len(group["completions"])
        waiters: dict[str, WaitForOutcomes] = {}
        thread_safe_labels: set[str] = set()  # the terms whose waiter can be called off the main thread
        for term in self.terms:
            if not term.applies_to(columns):
                waiters[term.label] = lambda: [Outcome()] * group_size
            elif term.gate is None:
                waiters[term.label] = term.reward.start_scoring(group, term.runner, self._abort_timeout)
            else:
                start_term = partial(self._start_gated_term, term, group, waiters[term.gate])
                # In a thread, a judge's requests overlap with those of other groups, and with generation.
                is_concurrent = term.gate in thread_safe_labels and bool(term.runner or term.reward.is_concurrent)
                get_waiter = _run_in_thread(start_term) if is_concurrent else cache(start_term)
                waiters[term.label] = partial(_wait_after_start, get_waiter)
                if not is_concurrent:
                    continue
            thread_safe_labels.add(term.label)

        def wait_for_scores() -> list[Score]:
            outcomes = [wait() for wait in waiters.values()]  # [term][sample]
            return rank_timeouts_last([self._combine_outcomes(sample) for sample in zip(*outcomes, strict=True)])

        return wait_for_scores

    def _start_gated_term(self, term: RewardTerm, group: Batch, wait_for_gate: WaitForOutcomes) -> WaitForOutcomes:
        """Call the reward only for the samples whose gate is positive."""
        gate_outcomes = wait_for_gate()
        indices = [index for index, outcome in enumerate(gate_outcomes) if (outcome.value or 0) > 0]
        if not indices:
            return lambda: [Outcome(0.0)] * len(gate_outcomes)
        wait_for_selected = term.reward.start_scoring(select_samples(group, indices), term.runner, self._abort_timeout)

        def wait_for_all() -> list[Outcome]:
            outcomes_by_index = dict(zip(indices, wait_for_selected(), strict=True))
            return [outcomes_by_index.get(index, Outcome(0.0)) for index in range(len(gate_outcomes))]

        return wait_for_all

    def _combine_outcomes(self, outcomes: Sequence[Outcome]) -> Score:
        by_label = {term.label: outcome for term, outcome in zip(self.terms, outcomes, strict=True)}
        values = [(term, value) for term in self.terms if (value := by_label[term.label].value) is not None]
        if not values or any(outcome.failure for outcome in outcomes):
            return Score(None, by_label)
        return Score(sum(term.weight * value for term, value in values), by_label, _is_solved(values))


def _is_solved(values: list[tuple[RewardTerm, float]]) -> bool:
    """Decide by the built-in rewards that read the gold answer, or else by the custom reward of the largest weight."""

    def get_priority(term: RewardTerm) -> tuple[bool, bool, float]:
        return term.reward.reads_gold, not term.reward.is_builtin, term.weight

    top_priority = max(get_priority(term) for term, _ in values)
    return all(value > SOLVED_THRESHOLD for term, value in values if get_priority(term) == top_priority)


def _wait_after_start(get_waiter: Callable[[], WaitForOutcomes]) -> list[Outcome]:
    return get_waiter()()


def _run_in_thread[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Start `function` in a daemon thread, so that a hung gate cannot block exit. Return a getter of its result."""
    future: Future[Result] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, name="gated reward", daemon=True).start()
    return future.result
