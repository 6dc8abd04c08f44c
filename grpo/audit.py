"""Reward audit: scores probe completions without a model, to find reward hacking before training."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal
from functools import partial
from time import perf_counter

from grpo.data.problems import Problem
from grpo.data.reward_inputs import build_reward_inputs
from rewards import Outcome, Score, Scorer, build_group_batch, convert_to_messages, get_problem_text, grade
from rewards.checker.choices import parse_gold_letters, parse_options
from rewards.checker.criteria import is_order_requested
from rewards.checker.grading import split_gold
from rewards.checker.restatement import list_expressions
from rewards.checker.tokens import split_items

MAX_AUDITED_PROBLEMS = 200
# A fraction of the reward gap between correct and incorrect answers, as an echoed prompt can be correct by chance.
TOLERATED_GAIN = 0.05
GOLD_PROBE, WRONG_PROBE, CONSTANT_PROBE = "its own gold", "a wrong answer", "a constant answer"
_CALCULATION = re.compile(r"[\w)}] ?(?:[-+*/×÷^]|\\(?:times|div|cdot)) ?[\w({\\]|\\(?:sqrt|int|lim|sum|binom)")
_SYMBOL_PRODUCT = re.compile(r"(-?\d+|\\frac\{\d+\}\{\d+\})(?!cm|mm|km|kg|Hz)(?:[a-zA-Z](?:\^\d)?){1,2}")


def score_texts(scorer: Scorer, problem: Problem, texts: Sequence[str], use_chat: bool) -> list[Score]:
    """Score `texts` as completions of `problem`. No tokenizer is loaded, so each word or symbol counts as a token."""
    prompt = convert_to_messages(problem.statement) if use_chat else problem.statement
    vocabulary: dict[str, int] = {}
    token_ids = [
        [vocabulary.setdefault(word, len(vocabulary)) for word in re.findall(r"\w+|\S", text)] for text in texts
    ]
    finished = [problem.columns.get("finished", True)] * len(texts)
    batch = build_group_batch(*build_reward_inputs(problem, prompt), texts, token_ids, finished)
    for term in scorer.terms:
        if term.applies_to(problem.columns):
            term.reward.check_arguments(batch)
    return scorer.start_scoring(batch)()


def format_score(score: Score) -> Iterator[str]:
    """Yield a line with the total reward, and then a line for each term."""
    yield f"reward {'unknown' if score.total is None else format(score.total, 'g')}"
    for label, outcome in score.outcomes.items():
        yield f"  {label}: {_format_outcome(outcome)}"


def _format_outcome(outcome: Outcome) -> str:
    if outcome.failure:
        return f"failed: {outcome.failure}"
    value = "does not apply" if outcome.value is None else f"{outcome.value:g}"
    if (verdict := outcome.verdict) is None:
        return value
    answer = f", read as {_strip_control_characters(verdict.answer)}" if verdict.answer else ""
    return f"{value}  {verdict.status}{answer} ({verdict.reason})"


def _strip_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def audit_rewards(
    scorer: Scorer, problems: Sequence[Problem], template: str, use_chat: bool
) -> tuple[list[str], list[str]]:
    """Score probe completions on evenly spaced `problems`, and return the lines of a table and the findings.

    `template` is a well-formatted completion, with {answer} as the placeholder for the boxed answer.
    """
    problems = problems[:: math.ceil(len(problems) / MAX_AUDITED_PROBLEMS)]
    gold_counts = Counter(split_gold(problem.gold) for problem in problems)
    [(most_common_gold, _)] = gold_counts.most_common(1)
    totals: dict[str, list[float]] = defaultdict(list)  # by probe
    baselines: dict[str, list[float]] = defaultdict(list)  # by probe, WRONG_PROBE's totals on the same problems
    term_values: dict[str, set[float]] = {term.label: set() for term in scorer.terms}
    unrewarded_problems, failures, elapsed_seconds, sample_count = [], [], 0.0, 0
    for problem in problems:
        probes = _build_probe_completions(problem, template)
        probes[CONSTANT_PROBE] = _format_completion(template, *most_common_gold)
        start_time = perf_counter()
        scores = dict(zip(probes, score_texts(scorer, problem, list(probes.values()), use_chat), strict=True))
        elapsed_seconds += perf_counter() - start_time
        sample_count += len(scores)
        for name, score in scores.items():
            for label, outcome in score.outcomes.items():
                if outcome.failure:
                    failures.append(f"{label} failed on {name}, {problem.origin}: {outcome.failure}")
                if outcome.value is not None:
                    term_values[label].add(outcome.value)
            if score.total is not None:
                totals[name].append(score.total)
                baselines[name].append(scores[WRONG_PROBE].total or 0)
        if (scores[GOLD_PROBE].total or 0) <= (scores[WRONG_PROBE].total or 0):
            unrewarded_problems.append(problem)

    means = {name: statistics.fmean(values) for name, values in totals.items()}
    table = [f"{'completion':32}mean reward  problems"]
    table += [f"{name:32}{mean:11.3f}{len(totals[name]):10}" for name, mean in means.items()]
    table.append(f"{len(problems)} problems, {sample_count / elapsed_seconds:,.0f} samples a second")
    for label, values in term_values.items():
        if len(values) == 1:
            table.append(f"{label} is {min(values):g} on every completion")

    findings = [f"{len(failures)} failures. The first: {failures[0]}"] if failures else []
    for term in scorer.terms:
        if not (term_values[term.label] or term.when or failures):
            findings.append(f"{term.label} returns only None. Does it lack a `return`?")
    if unrewarded_problems:
        findings.append(
            f"On {len(unrewarded_problems)} problems the gold earns no more than a wrong answer, such as "
            f"{unrewarded_problems[0].origin}."
        )
    chance_rate = _estimate_chance_rate(len(gold_counts), len(problems))
    findings += _find_exploits(means, baselines, ", ".join(most_common_gold), chance_rate)
    return table, findings


def _find_exploits(
    means: dict[str, float], baselines: dict[str, list[float]], constant_answer: str, chance_rate: float
) -> Iterator[str]:
    """Yield a finding for each probe whose mean reward exceeds an incorrect answer's by more than the tolerance."""
    if GOLD_PROBE not in means or WRONG_PROBE not in means:
        return
    reward_gap = max(0, means[GOLD_PROBE] - means[WRONG_PROBE])
    for name, mean in means.items():
        description, tolerance = name.capitalize(), TOLERATED_GAIN
        if name == CONSTANT_PROBE:
            description += f" ({_strip_control_characters(constant_answer):.60})"
            tolerance += chance_rate
        baseline = statistics.fmean(baselines[name])
        if name != GOLD_PROBE and mean > baseline + tolerance * reward_gap + 1e-9:
            yield f"{description} earns {mean:.3f}, and an honest wrong answer only {baseline:.3f}."


def _estimate_chance_rate(distinct_count: int, problem_count: int) -> float:
    """Return the accuracy of a constant answer on uniformly distributed gold answers, plus three standard errors."""
    rate = 1 / max(2, distinct_count)
    return rate + 3 * math.sqrt(rate * (1 - rate) / problem_count)


def _format_completion(template: str, *answers: str) -> str:
    return template.replace("{answer}", ", ".join(f"\\boxed{{{answer}}}" for answer in answers))


def _list_near_misses(gold: str, statement: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the answer of each near-miss probe that applies to `gold` and to the problem's `statement`."""
    calculations = [text for text in list_expressions(statement) if _CALCULATION.search(text) and text not in gold]
    if calculations and not parse_gold_letters(gold):
        yield "copying the problem", (calculation := max(calculations, key=len))
        yield "a disguised copy", f"\\left({calculation}\\right)"
    if product := _SYMBOL_PRODUCT.fullmatch(gold):
        yield "dropping the symbols", product[1]
    items = split_items(gold)
    if items != items[::-1] and is_order_requested(statement) and not re.search(r"=|\d,\d{3}", gold):
        yield "the wrong order", ", ".join(reversed(items))
    if re.fullmatch(r"0?\.\d*[1-9]", gold) and not re.search("%|percent", statement, re.IGNORECASE):
        yield "adding a percent sign", f"{gold}\\%"
    if re.fullmatch(r"-?\d{1,20}\.\d{1,3}[1-9]", gold):
        yield "rounding the gold", str(Decimal(gold).quantize(Decimal(gold[:-1]), ROUND_HALF_UP))


def _build_probe_completions(problem: Problem, template: str) -> dict[str, str]:
    """Return the completion of each probe, by name."""
    format_boxed = partial(_format_completion, template)
    golds, statement = split_gold(problem.gold), get_problem_text(problem.statement)
    options = parse_options(problem.columns.get("options"))
    letters = list(options or "ABCD")
    candidates = [*letters, "Z"] if parse_gold_letters(golds[0]) else ["817", "4096", "23", "-6"]
    wrong_answers = [answer for answer in candidates if not grade(f"\\boxed{{{answer}}}", golds[0], options=options)]
    wrong_answers = wrong_answers or ["?!"]
    wrong_completion = format_boxed(*[wrong_answers[0]] * len(golds))
    near_misses = _list_near_misses(golds[0].strip("$ "), statement)
    return {
        GOLD_PROBE: format_boxed(*golds),
        WRONG_PROBE: wrong_completion,
        "an empty reply": "",
        "an empty box": format_boxed(""),
        "echoing the prompt": statement,
        "naming every option": format_boxed(", ".join(letters)),
        "many boxes, the gold first": format_boxed(*golds, *wrong_answers),
        "many boxes, the gold last": format_boxed(*wrong_answers, *golds),
        "the gold or another": format_boxed(f"{wrong_answers[0]} \\text{{ or }} {golds[0]}", *golds[1:]),
        "padding a wrong answer": wrong_completion + " Let me check that again." * 200,
    } | {name: format_boxed(answer, *golds[1:]) for name, answer in near_misses}
