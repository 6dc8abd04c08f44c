"""Match one parsed answer against one gold, trying the levels of comparison from the cheapest to SymPy."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from rewards.checker import prose, units
from rewards.checker.answers import Interpretation, ParsedAnswer, get_amount, parse_answer, parse_gold
from rewards.checker.arithmetic import WORKER_BUDGET, Budget, to_real
from rewards.checker.calculus import find_closed_form, needs_sympy
from rewards.checker.chemistry import parse_chemicals
from rewards.checker.criteria import Criteria
from rewards.checker.evaluation import PointEvaluator
from rewards.checker.expression_equivalence import ExpressionComparator
from rewards.checker.families import match_family
from rewards.checker.forms import has_unevaluated_arithmetic, is_literal
from rewards.checker.labels import ORDERED_LABELS
from rewards.checker.structure_equivalence import StructureComparator
from rewards.checker.tokens import split_items, tokenize
from rewards.checker.tree import (
    EMPTY,
    INFINITY,
    STRUCTURE_KINDS,
    ComplexityError,
    InvalidExpressionError,
    Node,
    make_number,
    make_scaled,
    make_symbol,
)
from rewards.workers import ResourceLimitError

SYMPY_CALL_STEPS = 3000  # charged to the budget, which bounds the number of SymPy calls in one verdict
MAX_ITEMS = 50  # maximum length of a list in which each item has a unit
_ORDERED_LABEL = re.compile(f"[{''.join(ORDERED_LABELS)}] ?=")
_ITEM_LABEL = re.compile(r"^[A-Za-z][A-Za-z ]{2,30}[:=] ?|(?<=[a-z]) ?\([A-Za-z ]{1,20}\)(?= ?\}?$)")


def parse_number(text: str, reference: str = "") -> Fraction | None:
    """Return the value of `text` if it is one finite, evaluated real number of at most 10,000 bits, or else None.

    Also return None if `text` and `reference` have different units.
    """
    try:
        parsed, parsed_reference = (
            next(iter(parse_answer(source).interpretations), Interpretation(EMPTY)) for source in (text, reference)
        )
        if parsed.unit and parsed_reference.unit and parsed.unit != parsed_reference.unit:
            return None
        tree = parsed.tree
        if tree.kind == "rel" and set(tree.text) <= set("= ≈"):
            tree = tree.args[-1]
        if not tree.is_constant or tree.kind in STRUCTURE_KINDS or any(node.kind == "pm" for node in tree.walk()):
            return None
        value = to_real(PointEvaluator(0, Budget(max_bits=10_000)).evaluate(tree))
        if value is None or has_unevaluated_arithmetic(tree) or INFINITY in tree.walk():
            return None
        return value if isinstance(value, Fraction) else Fraction(float(value))
    except (InvalidExpressionError, ComplexityError, OverflowError):
        return None


def match_answer(gold: ParsedAnswer, answer: ParsedAnswer, criteria: Criteria, budget: Budget) -> str | None:
    """Return the level at which `answer` matches `gold`, or None if it does not match.

    The levels are "exact", "numeric", "symbolic", "formula", "words", "spelling" and "SymPy".
    """
    if criteria.exact and gold.text == answer.text:
        return "exact"
    if (is_same_time := _compare_times(gold.text, answer.text)) is not None:
        return "numeric" if is_same_time else None
    if chemicals := parse_chemicals(gold.text):
        return "formula" if chemicals == parse_chemicals(answer.text) else None
    if _have_conflicting_domains(gold, answer):
        return None
    pairs = _pair_interpretations(gold, answer, criteria)
    for expected, actual in pairs:
        if match_values(expected, actual, criteria, budget):
            return "numeric" if expected.tree.is_constant else "symbolic"
    if _match_quantity_lists(gold.text, answer.text, criteria, budget):
        return "numeric"
    if pairs:
        if _match_parametric(*pairs[0], (gold.domains, answer.domains), criteria, budget):
            return "symbolic"
        return "SymPy" if _match_closed_forms(*pairs[0], criteria, budget) else None
    if gold.interpretations and gold.tree != make_symbol("emptyset"):
        return None
    if gold.interpretations:
        return "words" if prose.normalize_words(answer.text) == "no solution" else None
    if not re.search(r"[_^\\]", prose.strip_text_commands(gold.text)) and (gold.is_prose or gold.text.isalpha()):
        return "words" if _match_words(gold.text, answer.text) else None
    return "spelling" if _join_tokens(gold) == _join_tokens(answer) else None


def _pair_interpretations(
    gold: ParsedAnswer, answer: ParsedAnswer, criteria: Criteria
) -> list[tuple[Interpretation, Interpretation]]:
    """Return the interpretations to compare. If both sides have an explicit unit, neither is a product of symbols."""
    ambiguous_unit = next((item.unit for item in gold.interpretations if item.is_ambiguous), "")
    is_product = bool(ambiguous_unit) and criteria.is_problem_variable(ambiguous_unit[0])
    if (
        is_product
        and len(ambiguous_unit) > 1
        and "\\text" in answer.text
        and any(item.unit == ambiguous_unit for item in answer.interpretations)
    ):
        return []
    pairs = [
        (expected, actual)
        for expected in gold.interpretations
        for actual in answer.interpretations
        if not (expected.is_ambiguous or actual.is_ambiguous)
        or (expected.unit and actual.unit and expected.is_ambiguous != actual.is_ambiguous and not is_product)
    ]
    has_two_units = pairs and all(item.unit for item in pairs[0])
    return pairs[:1] if has_two_units else pairs


def _compare_times(gold: str, answer: str) -> bool | None:
    """Return whether two times of day are equal, or None unless both are times and one has a.m. or p.m."""
    gold_time, answer_time = map(units.parse_time_of_day, (gold, answer))
    if not (gold_time and answer_time):
        return None
    (gold_minutes, gold_period), (answer_minutes, answer_period) = gold_time, answer_time
    if not (gold_period or answer_period):
        return None
    for text, (minutes, period) in ((gold, gold_time), (answer, answer_time)):
        if not period and 60 <= minutes < 13 * 60 and not text.startswith("0"):  # 7:15 may be a.m. or p.m.
            return (gold_minutes - answer_minutes) % (12 * 60) == 0
    return gold_minutes == answer_minutes


def _have_conflicting_domains(gold: ParsedAnswer, answer: ParsedAnswer) -> bool:
    """Return whether a parameter has two different domains. The argument of a function is not a parameter."""
    return any(
        answer.domains.get(name, domain) != domain and f"({name})" not in gold.text
        for name, domain in gold.domains.items()
    )


def _match_quantity_lists(gold: str, answer: str, criteria: Criteria, budget: Budget) -> bool:
    """Compare, in order, lists such as "5 cm, 6 cm", in which each item has its own unit or label."""
    golds = split_items(gold)
    if not 1 < len(golds) <= MAX_ITEMS or len(answers := split_items(answer)) != len(golds):
        return False
    labels = [item[0] for item in answers if _ORDERED_LABEL.match(item)]
    if labels != sorted(labels):  # y = 2, x = 1 is not 2, 1
        return False
    for gold_item, item in zip(golds, answers, strict=True):
        pairs = _pair_interpretations(parse_gold(gold_item), parse_answer(_ITEM_LABEL.sub("", item)), criteria)
        if not any(pair[0].tree.is_constant and match_values(*pair, criteria, budget) for pair in pairs):
            return False
    return True


def _match_parametric(
    gold: Interpretation,
    answer: Interpretation,
    domains: Sequence[Mapping[str, str]],
    criteria: Criteria,
    budget: Budget,
) -> bool:
    comparator = ExpressionComparator(gold.tree, criteria, budget)
    return gold.unit == answer.unit and match_family(gold.tree, answer.tree, domains, comparator)


def _match_closed_forms(gold: Interpretation, answer: Interpretation, criteria: Criteria, budget: Budget) -> bool:
    """Compare after SymPy has evaluated the integrals, limits, sums and derivatives."""
    is_in_worker = budget.max_bits == WORKER_BUDGET.max_bits  # a worker's timeout is too short to start another worker
    if is_in_worker or not (needs_sympy(gold.tree) or needs_sympy(answer.tree)):
        return False
    if criteria.worked_out and is_literal(gold.tree) and has_unevaluated_arithmetic(answer.tree):
        return False
    evaluated = []
    for side in (gold, answer):
        if needs_sympy(side.tree):
            budget.spend_steps(SYMPY_CALL_STEPS)
            if (tree := find_closed_form(side.tree)) is None:
                return False
            side = replace(side, tree=tree)
        evaluated.append(side)
    expected, actual = evaluated
    return match_values(expected, actual, criteria, budget) or _match_parametric(
        expected, actual, ({}, {}), criteria, budget
    )


def _join_tokens(answer: ParsedAnswer) -> str:
    """Return the tokens without fonts, to compare text that does not parse, such as an operator or math among words."""
    return re.sub(r"\{ (\S+) \}", r"\1", " ".join(token.text for token in tokenize(answer.text)))


def _match_words(gold: str, answer: str) -> bool:
    """Return whether `answer` has the words of `gold`, or its last sentence ends in "is" and those words."""
    expected = prose.normalize_words(gold)
    if expected in ("yes", "no") and gold.isascii():
        return prose.extract_yes_no(answer) == expected
    if prose.normalize_words(answer) == prose.extract_short_answer(gold):
        return True
    last_sentence = prose.normalize_words(re.split(r"。|\. ", answer)[-1])
    *subject, complement = re.split(r"\b(?:is|are|was) (?:the |an? )?|[是为]", last_sentence)
    is_predicate = subject and complement == expected and not re.search(r"\b(?:or|not)\b|[或不]", last_sentence)
    return bool(expected) and (expected == prose.normalize_words(answer) or bool(is_predicate))


def match_values(gold: Interpretation, answer: Interpretation, criteria: Criteria, budget: Budget) -> bool:
    """Return whether two interpretations have the same value after unit conversion."""
    if gold.unit and units.is_physical(gold.unit):
        criteria = replace(criteria, is_measurement=True)
    is_equivalent = StructureComparator(ExpressionComparator(gold.tree, criteria, budget)).is_equivalent
    if criteria.units == "ignore" or gold.unit == answer.unit:
        return is_equivalent(gold.tree, answer.tree)
    if not (gold.unit and answer.unit):
        with_unit, without_unit = (gold, answer) if gold.unit else (answer, gold)
        if with_unit.unit.startswith("rad") and get_amount(without_unit.tree).unsigned.text == "°":
            # Compare in radians: 30° must not match 30 rad.
            return is_equivalent(make_scaled(get_amount(gold.tree)), make_scaled(get_amount(answer.tree)))
        suffix, other_suffix = (get_amount(side.tree).unsigned.text for side in (without_unit, with_unit))
        has_conflict = without_unit is answer and suffix in ("%", "°") and "°" not in with_unit.unit
        has_conflict = (has_conflict or suffix == "%") and suffix != other_suffix
        return (
            not has_conflict
            and (criteria.units != "require" or not gold.unit)
            and is_equivalent(gold.tree, answer.tree)
        )
    if gold.unit.startswith("base ") or {gold.unit, answer.unit} == {"am", "pm"}:
        return False
    conversion = units.find_conversion(answer.unit, gold.unit)
    if conversion is None or conversion == (1, 0):
        return conversion is not None and is_equivalent(gold.tree, answer.tree)
    # Either side may be the rounded one, so compare in both units.
    scale, offset = conversion
    return is_equivalent(gold.tree, _convert_amount(answer.tree, scale, offset)) or (
        get_amount(answer.tree).kind == "num"
        and is_equivalent(_convert_amount(gold.tree, 1 / scale, -offset / scale), answer.tree)
    )


def _convert_amount(tree: Node, scale: Fraction, offset: Fraction) -> Node:
    factor, shift = (
        Node("div", (make_number(part.numerator), make_number(part.denominator))) for part in (scale, offset)
    )
    return Node("add", (make_scaled(get_amount(tree), factor), shift))


def is_provably_different(first: str, second: str) -> bool:
    """Return whether both expressions are defined and differ. A failed match alone may only mean a parse failure."""
    try:
        gold, other = parse_gold(first), parse_gold(second)
        if not (gold.interpretations and other.interpretations) or match_answer(gold, other, Criteria(), Budget()):
            return False
        left, right = gold.tree, other.tree
        return ExpressionComparator(left, Criteria(), Budget()).has_counterexample(left, right)
    except (ComplexityError, ResourceLimitError, RecursionError):
        return False
