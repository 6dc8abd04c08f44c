"""Grade a response against a gold answer: the entry point of the answer checker."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from rewards import workers
from rewards.chat_client import Endpoint
from rewards.checker import prose
from rewards.checker.answers import ParsedAnswer, get_amount, parse_answer, parse_gold
from rewards.checker.arithmetic import WORKER_BUDGET, Budget, BudgetExceededError
from rewards.checker.choices import OPTION_LABEL, Options, extract_chosen_letters, parse_gold_letters, parse_options
from rewards.checker.criteria import MAX_PROBLEM_CHARACTERS, Criteria
from rewards.checker.extraction import Extraction, extract_answers, find_boxes, is_intermediate_step, is_placeholder
from rewards.checker.literals import parse_list_literal
from rewards.checker.matching import match_answer
from rewards.checker.normalization import MAX_CHARACTERS
from rewards.checker.restatement import has_unevaluated_operator, is_echo, is_problem_restated
from rewards.checker.rules import Rules
from rewards.checker.tokens import split_items, split_parts
from rewards.checker.tree import ComplexityError
from rewards.judge import is_equivalent
from rewards.verdict import Status, Verdict

WORKER_TIMEOUT_SECONDS = 1.0
MAX_REPORTED_CHARACTERS = 500  # a rejected answer is truncated to this length, and a longer one never reaches the judge
_OR = re.compile(r"\\text\{ ?or ?\}|\bor\b|或")


def grade(
    response: str,
    gold: Any,
    *,
    options: Options | None = None,
    judge: Endpoint | None = None,
    problem: str = "",
    **rules: Any,
) -> Verdict:
    """Extract the answer from `response`, and compare it with `gold`.

    `options` are the choices of a multiple-choice problem. `problem` is the problem's text: an answer must not restate
    it, and must have the order and form that it requests. `judge` is an LLM judge, which is queried only for an
    uncertain rejection. `rules` are fields of Rules.
    """
    if not isinstance(response, str):
        raise TypeError(f"response must be a str, but has type {type(response).__name__}.")
    validated_rules = Rules(**rules)
    if gold_error := get_gold_error(gold):
        return Verdict(Status.UNREADABLE_GOLD, reason=gold_error)
    answer_text = None
    try:
        extraction = extract_answers(response)
        if not extraction.answers:
            return Verdict(Status.NO_ANSWER, reason="no answer was found")
        answer_text = ", ".join(dict.fromkeys(extraction.answers))[:MAX_REPORTED_CHARACTERS]
        if sum(map(len, set(extraction.answers))) > MAX_CHARACTERS:
            raise ComplexityError(f"it is over {MAX_CHARACTERS:,} characters long")
        criteria = Criteria(**vars(validated_rules), problem=(problem or "")[-MAX_PROBLEM_CHARACTERS:])
        grader = _Grader(split_gold(gold), extraction, parse_options(options), criteria, Budget())
        try:
            verdict = grader.compute_verdict()
        except BudgetExceededError:
            verdict = workers.run_in_worker(
                replace(grader, budget=WORKER_BUDGET).compute_verdict, WORKER_TIMEOUT_SECONDS
            )
        if judge and not verdict.certain:
            is_accepted = is_equivalent(judge, problem, ", ".join(grader.golds), verdict.answer or "")
            return Verdict(Status.CORRECT if is_accepted else Status.WRONG, verdict.answer, "judge")
        return verdict
    except (ComplexityError, workers.ResourceLimitError, RecursionError) as error:
        return Verdict(Status.TIMEOUT, answer_text, str(error))
    except Exception as error:  # a checker bug or a judge outage must not count as a wrong answer
        return Verdict(Status.ERROR, answer_text, f"{type(error).__name__}: {error}")


def get_gold_error(gold: Any) -> str | None:
    """Return the reason why no response can be graded against `gold`, or None if `gold` is valid."""
    if gold is None:
        return "there is no answer"
    if type(gold) is str and len(gold) < MAX_CHARACTERS and gold.rpartition("#### ")[2].isdigit() and "\\" not in gold:
        return None  # fast path for an integer gold, because a dataset may have millions of rows
    try:
        texts = split_gold(gold)
    except (TypeError, ComplexityError):
        return f"the answer {gold!r:.60} is not text, a number or a list of those"
    if not texts or any(is_placeholder(text) or text.lower() == "nan" for text in texts):
        return f"the answer {gold!r:.60} is empty"
    return f"the answer is over {MAX_CHARACTERS:,} characters long" if sum(map(len, texts)) > MAX_CHARACTERS else None


def split_gold(gold: Any) -> tuple[str, ...]:
    """Return the expected answers of `gold` in order, one per blank. Raises TypeError for an unsupported type."""
    gold = gold.tolist() if hasattr(gold, "tolist") else gold
    if isinstance(gold, list | tuple):
        return tuple(text for item in gold for text in split_gold(item))
    if isinstance(gold, dict | set | bytes) or gold is None:
        raise TypeError
    return _split_gold_text(str(gold))


@lru_cache(maxsize=2**16)
def _split_gold_text(gold: str) -> tuple[str, ...]:
    if (items := parse_list_literal(gold)) is not None:
        return split_gold(items)
    boxes = find_boxes(gold)
    if not boxes:
        text = re.sub(r"^\\boxed\{", "", gold.rpartition("####")[2].strip())
        return tuple(split_parts(text) or [text])
    is_worked_solution = any(len(gold[left[2] : right[1]].split()) > 6 for left, right in pairwise(boxes))
    return tuple(content for content, _, _ in (boxes[-1:] if is_worked_solution else boxes))


@dataclass(frozen=True)
class _Grader:
    """Grades one response. It is picklable, so that a worker process can retry it with a larger budget."""

    golds: tuple[str, ...]
    extraction: Extraction
    options: dict[str, str]
    criteria: Criteria
    budget: Budget

    def compute_verdict(self) -> Verdict:
        """Return the verdict. Raises BudgetExceededError if `budget` is too small."""
        golds = [parse_gold(gold) for gold in self.golds]
        if len(golds) > 1:
            return self._grade_blanks(golds)
        verdict = self._grade_answers(golds[0], self.extraction.answers)
        if not verdict.correct and (step_count := self._count_intermediate_steps(golds[0])):
            return self._grade_answers(golds[0], self.extraction.answers[step_count:])
        return verdict

    def _count_intermediate_steps(self, gold: ParsedAnswer) -> int:
        """Return the number of leading boxes that hold intermediate results and not alternative answers."""
        for index, gap in enumerate(self.extraction.gaps):
            if not is_intermediate_step(gap, self._has_gold_type(gold, parse_answer(self.extraction.answers[index]))):
                return index
        return len(self.extraction.gaps)

    def _has_gold_type(self, gold: ParsedAnswer, candidate: ParsedAnswer) -> bool:
        """Return whether `candidate` has the type of `gold`: an option, a number, or anything for any other gold."""
        if parse_gold_letters(gold.text):
            return bool(
                extract_chosen_letters(candidate.text, bool(self.options)) or self._find_matching_options(candidate)
            )
        if not (gold.interpretations and candidate.interpretations) or not get_amount(gold.tree).is_constant:
            return True
        return get_amount(candidate.tree).is_constant

    def _grade_answers(self, gold: ParsedAnswer, texts: Sequence[str]) -> Verdict:
        """Grade several answers for one gold: each must be correct, or together they must form the gold."""
        answers = list(dict.fromkeys(texts))
        verdicts = []
        for answer in answers:
            verdicts.append(self._grade_answer(gold, answer))
            if not verdicts[-1].correct:
                break
        if len(answers) == 1 or verdicts[-1].correct:
            return verdicts[-1]
        joined_text = ", ".join(answers)
        letters = parse_gold_letters(gold.text)
        if len(letters) > 1 and sorted(letters) == (answers if self.criteria.is_order_required else sorted(answers)):
            return Verdict(Status.CORRECT, joined_text, "option letter")
        is_compound = any(item.tree.kind not in ("num", "sym") for item in gold.interpretations)
        # The boxes together may form a list, with one item per box.
        if is_compound and (verdict := self._compare_answer(gold, ", ".join(texts))) is not None:
            return verdict
        if (
            is_compound
            and len(answers) < len(texts)
            and (verdict := self._compare_answer(gold, joined_text)) is not None
        ):
            return verdict
        return Verdict(
            Status.WRONG, joined_text[:MAX_REPORTED_CHARACTERS], "several answers are given, and not all are right"
        )

    def _compare_answer(self, gold: ParsedAnswer, text: str, answer: ParsedAnswer | None = None) -> Verdict | None:
        """Return the verdict on `text`, parsed as `answer`, or None if its value differs from that of `gold`."""
        answer = answer or parse_answer(text)
        problem = self.criteria.problem if self.criteria.worked_out else ""
        restated_verdict = Verdict(
            Status.WRONG, text[:MAX_REPORTED_CHARACTERS], "it restates the problem, or is not in the requested form"
        )
        if has_unevaluated_operator(answer, gold, problem):
            return restated_verdict
        level = match_answer(gold, answer, self.criteria, self.budget)
        if not level:
            return None
        if level != "exact" and is_problem_restated(answer, gold, problem):
            return restated_verdict
        return _build_verdict(level, text)

    def _grade_blanks(self, golds: Sequence[ParsedAnswer]) -> Verdict:
        """Grade a gold with several blanks, which requires exactly one answer for each, in order."""
        answers = split_parts(" ".join(self.extraction.answers)) or self.extraction.answers
        if len(answers) == 1:
            answers = split_items(answers[0])
        if answers == answers[: len(golds)] * (len(answers) // len(golds)):  # the response repeats the list of answers
            answers = answers[: len(golds)]
        answer_text = ", ".join(answers)[:MAX_REPORTED_CHARACTERS]
        if len(answers) != len(golds):
            return Verdict(Status.WRONG, answer_text, f"expected {len(golds)} answers, but found {len(answers)}")
        for number, (gold, answer) in enumerate(zip(golds, answers, strict=True), 1):
            if not (verdict := self._grade_answer(gold, answer)).correct:
                return Verdict(Status.WRONG, answer_text, f"answer {number} differs from the gold", verdict.certain)
        return Verdict(Status.CORRECT, answer_text, "every blank matches")

    def _grade_answer(self, gold: ParsedAnswer, text: str) -> Verdict:
        """Grade one answer as option letters, as mathematics, as alternatives, and finally as a sentence."""
        answer = parse_answer(text)
        letters = parse_gold_letters(gold.text) if len(self.golds) == 1 else frozenset()
        if (letters or self.options) and (verdict := self._grade_option_letters(gold, letters, answer)) is not None:
            return verdict
        if (verdict := self._compare_answer(gold, text, answer)) is not None:
            return verdict
        alternatives = _OR.split(OPTION_LABEL.sub("", answer.text))
        if alternatives != [answer.text] and self._match_alternatives(gold, alternatives):
            return _build_verdict("each value that it states matches", text)
        may_contain_prose = (
            self.extraction.source != "box" and re.search(r"\n|!$|[a-z]{3}|%\)", text) and not gold.is_prose
        )
        if (not answer.interpretations and not gold.is_prose) or (
            may_contain_prose and not re.search(r"\\text|\\mathrm", text)
        ):
            value = None if is_echo(text, self.criteria.problem) else self._extract_value(text)
            if value is None:
                return Verdict(Status.NO_ANSWER, reason="no single value is stated")
            text, answer = value, parse_answer(value)
            if (verdict := self._compare_answer(gold, text, answer)) is not None:
                return verdict
        if len(letters) == 1 and self.options:
            return _build_verdict("option value" if letters <= self._find_matching_options(answer) else None, text)
        is_numeric = all(side.interpretations and side.tree.is_constant for side in (gold, answer))
        is_hedge = len(alternatives) > 1 and not _OR.search(gold.text)
        is_certain = is_numeric or is_hedge or bool(letters) or len(text) > MAX_REPORTED_CHARACTERS
        return replace(_build_verdict(None, text), certain=is_certain)

    def _match_alternatives(self, gold: ParsedAnswer, alternatives: Sequence[str]) -> bool:
        """Return whether the first alternative is correct, and each other one equals the gold or the first exactly."""
        first, *others = alternatives
        exact_criteria = replace(self.criteria, rounding=None, rel_tol=0.0, abs_tol=0.0, percent="fraction")
        return bool(self._compare_answer(gold, first)) and all(
            self._compare_answer(gold, other)
            or (_has_unit(other) and match_answer(parse_gold(first), parse_answer(other), exact_criteria, self.budget))
            for other in others
        )

    def _grade_option_letters(
        self, gold: ParsedAnswer, gold_letters: frozenset[str], answer: ParsedAnswer
    ) -> Verdict | None:
        """Return the verdict on an answer that chooses option letters, or None if it chooses none."""
        chosen_letters = extract_chosen_letters(answer.text, bool(self.options))
        answer_text = ", ".join(sorted(chosen_letters))
        value = OPTION_LABEL.sub("", answer.text)
        if (
            value != answer.text
            and (matching_options := self._find_matching_options(parse_answer(value)))
            and not chosen_letters & matching_options
        ):
            return Verdict(
                Status.WRONG, answer.text[:MAX_REPORTED_CHARACTERS], "its letter and its value are different options"
            )
        if (
            len(gold_letters) > 1
            and self.criteria.is_order_required
            and (letter_order := re.findall(r"[A-J](?![a-z])", answer.text)) != sorted(letter_order)
        ):
            return _build_verdict(None, answer.text)  # the gold's letters are in alphabetical order
        if gold_letters and chosen_letters:
            return _build_verdict("option letter" if chosen_letters == gold_letters else None, answer_text)
        if answer_text in self.options:
            return _build_verdict(
                match_answer(gold, parse_gold(self.options[answer_text]), self.criteria, self.budget), answer_text
            )
        return None

    def _find_matching_options(self, answer: ParsedAnswer) -> set[str]:
        return {
            key
            for key, text in self.options.items()
            if match_answer(parse_gold(text), answer, self.criteria, self.budget)
        }

    def _extract_value(self, sentence: str) -> str | None:
        """Return the value that `sentence` concludes with. In a box every value counts, so that hedging is rejected."""
        sentence = prose.normalize_signs(prose.strip_text_commands(sentence))
        spans = prose.find_math_spans(sentence)
        if not spans:
            return prose.extract_final_number_words(sentence)
        if self.extraction.source == "marker" and len(spans) > 1 and not _OR.search(sentence):
            bold_spans = [
                span
                for span in spans
                if sentence[: span.start].endswith("**") and sentence[span.end :].startswith("**")
            ]
            if len(bold_spans) == 1:
                return bold_spans[0].text
        # "18, which is 3 more than 15" starts with its answer. In Chinese, the answer comes last.
        is_clause = len(spans) > 1 and re.fullmatch("[一-鿿]+", sentence[spans[0].end : spans[1].start])
        starts_with_answer = (
            self.extraction.source == "marker" and not sentence[: spans[0].start].strip() and not is_clause
        )
        value = prose.extract_conclusion(sentence, use_first=starts_with_answer)
        candidates = [span.text for span in spans if span.start > sentence.find(" is ")]
        if value and self.extraction.source == "box" and len(candidates) > 1 and " or " not in value:
            return ", ".join(candidates)
        return value


def _has_unit(text: str) -> bool:
    return any(item.unit for item in parse_answer(text).interpretations)


def _build_verdict(level: str | None, answer: str) -> Verdict:
    """Return a correct verdict whose reason is the match `level`, or a wrong verdict if `level` is None."""
    if level:
        return Verdict(Status.CORRECT, answer, level)
    return Verdict(Status.WRONG, answer[:MAX_REPORTED_CHARACTERS], "differs from the gold")
