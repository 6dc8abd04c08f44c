"""Detect an answer that has the gold's value but restates the problem instead of solving it.

If the problem contains an expression with the gold's value, as in "Factor x^2 + 5x + 6", equality of values proves
nothing, so the answer must also have the gold's form.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from rewards.checker import forms, prose
from rewards.checker.answers import Interpretation, ParsedAnswer, parse_answer
from rewards.checker.arithmetic import Budget
from rewards.checker.criteria import Criteria
from rewards.checker.matching import match_values
from rewards.checker.notation import NUMBER_WORDS
from rewards.checker.tree import STRUCTURE_KINDS, ComplexityError, Node, make_symbol

MAX_EXPRESSIONS = 60  # only the last expressions of a longer problem are compared
_OPERATOR_WORDS = {"times": r"\times", "multiplied by": r"\times", "divided by": "÷", "plus": "+", "minus": "-"}
_OPERATOR_WORDS |= {"squared": "^2", "cubed": "^3", "square root of": r"\sqrt", "to the power of": "^"}
_OPERATOR_WORD = re.compile(rf"(?<![\\\w])(?:{'|'.join(_OPERATOR_WORDS)})\b")
_OPTIONS = re.compile(r"(?<![\w\\])A[).:．]\W.{0,400}?(?<![\w\\])B[).:．]\W.*", re.DOTALL)
_SEPARATOR = re.compile(r"\$|\\[()\[\]]|[\n?。，：]|[.:,](?=\s|$)|(?<![\\\w{])[a-zA-Z]{2,}(?![\w(])|[一-鿿]+")
_CONVERSION = re.compile(
    r"\b(?:convert|(?:write|express)(?! (?:your|the|only)(?: final)? (?:answer|result|reasoning))|rewrite|change"
    r"|simplify|reduce|notation|radians?|degrees|decimal|fraction|percent\w*)\b"
    r"|÷|\\div|divided by|factori[sz]|prime factor"
    r"|化[为成简]|改写|表示|换算",
    re.IGNORECASE,
)
_NOTATION_REQUEST = re.compile(r"\b(?:in|as an?|using) (?:digits|figures|numerals?)\b|\b24.hour", re.IGNORECASE)
_SCIENTIFIC_REQUEST = re.compile(r"scientific notation|standard form|科学[记计]数法", re.IGNORECASE)
_REDUCTION_REQUEST = re.compile(
    r"lowest terms|simplest form|simplif|reduced fraction|common fraction|最简", re.IGNORECASE
)
_OPERATOR_MENTIONS = {
    "int": r"\\int|∫|integra|antideriv|\barea\b|\bvolume\b|积分",
    "lim": r"\\lim|\blim(?:its?)?(?![a-z])|approaches|tends to|极限",
    "sum": r"\\sum|∑|\bsum|series|dots|\.\.\.|…|和",
    "prod": r"\\prod|∏|\bproduct|dots|\.\.\.|…|积",
    "derivative": r"derivative|differentiate|\{d|d/d|'|导",
}
_POWER_MENTION = re.compile(r"\b(?:power|raise|square|cube|exponent)|\^|\*\*|方|幂", re.IGNORECASE)
_DIVISION_MENTION = re.compile(r"÷|\\div|divided by|\bdivide \W?\d|quotient|\d over \d|除", re.IGNORECASE)
_NOTATIONAL_CALLS = frozenset({"root", "%", "°"})
_TRIVIAL_NUMERALS = frozenset({"0", "1"})


def is_echo(sentence: str, problem: str) -> bool:
    """Return whether `sentence` is prose quoted from `problem`."""
    words = sentence.split()
    return (
        (len(words) > 3 or not sentence.isascii())
        and prose.has_words(sentence)
        and "".join(words) in "".join(problem.split())
    )


def has_unevaluated_operator(answer: ParsedAnswer, gold: ParsedAnswer, problem: str) -> bool:
    """Return whether `answer` keeps an integral, limit, sum or derivative that `problem` asks to evaluate."""
    if not (problem and answer.interpretations and gold.interpretations):
        return False
    answer_operators, gold_operators = (forms.list_calculus_operators(_get_value(side.tree)) for side in (answer, gold))
    return any(
        re.search(_OPERATOR_MENTIONS[name], problem, re.IGNORECASE) for name in answer_operators - gold_operators
    )


def is_problem_restated(answer: ParsedAnswer, gold: ParsedAnswer, problem: str) -> bool:
    """Return whether `answer`, which has the value of `gold`, restates `problem` or is not in the requested form."""
    is_other_notation = prose.parse_number_words(answer.text) or re.search(
        r"\d ?(?:\\text\{ ?)?[ap]\.?m\b", answer.text
    )
    if is_other_notation and _NOTATION_REQUEST.search(problem):
        return not re.search("[a-zA-Z]", gold.text)
    if not (problem and answer.interpretations and gold.interpretations):
        return False
    if answer.tree.kind == "rel" and _is_given_equation(answer.tree, gold.tree, problem):
        return True
    if answer.tree.kind == "list" and gold.tree.kind not in STRUCTURE_KINDS:  # equivalent alternatives
        alternatives = (replace(answer, interpretations=(Interpretation(item),)) for item in answer.tree.args)
        return any(is_problem_restated(alternative, gold, problem) for alternative in alternatives)
    actual, expected = _select_interpretation(answer, gold), _canonicalize(gold.interpretations[0])
    has_same_unit = actual.unit == expected.unit or not (actual.unit and expected.unit)
    if has_same_unit and forms.strip_suffix(actual.tree) == forms.strip_suffix(expected.tree):
        return False
    if _is_wrong_form(actual.tree, expected.tree, problem) or _is_unevaluated_calculation(actual, expected, problem):
        return True
    # If the answer has the gold's unit, a source in another unit cannot have been copied, so pint is not needed.
    is_converted = expected.unit and actual.unit in ("", expected.unit)
    sources = [
        source
        for source in _parse_problem_expressions(problem)
        if source != expected and not (is_converted and source.unit not in ("", expected.unit))
        if _is_equivalent(gold.interpretations[0], source)
    ]
    return any(_has_source_form(actual, expected, _canonicalize(source), problem) for source in sources)


def list_expressions(problem: str) -> list[str]:
    """Return the text of each mathematical expression in `problem`, excluding its multiple-choice options."""
    text = _OPERATOR_WORD.sub(lambda match: _OPERATOR_WORDS[match[0]], _OPTIONS.sub("", problem))
    spans = [span.text for span in prose.find_math_spans(text)] + _SEPARATOR.split(text)
    return list(dict.fromkeys(filter(None, (span.strip(" $=") for span in spans))))[-MAX_EXPRESSIONS:]


@lru_cache(maxsize=1024)
def _parse_problem_expressions(problem: str) -> tuple[Interpretation, ...]:
    """Return the interpretation of each expression in `problem`, and of each side of its relations."""

    def list_parts(interpretation: Interpretation) -> Iterator[Interpretation]:
        yield interpretation
        if interpretation.tree.kind == "rel":
            # The 1/2 in "x ≤ 1/2" is a given value, not a number to convert.
            is_given = not interpretation.tree.is_constant
            yield from (
                Interpretation(side)
                for side in interpretation.tree.args
                if not (is_given and forms.is_simplified_number(side))
            )

    interpretations = []
    for text in list_expressions(problem):
        with suppress(ComplexityError):
            interpretations += [
                part for interpretation in parse_answer(text).interpretations[:1] for part in list_parts(interpretation)
            ]
    return tuple(dict.fromkeys(interpretations))


def _is_given_equation(answer: Node, gold: Node, problem: str) -> bool:
    """Return whether `answer` is an equation that `problem` gives, such as x^2 = 1 for the gold 1."""
    if answer.text != "=" or (equation := forms.canonicalize(answer)) == forms.canonicalize(gold):
        return False
    is_solved = answer.args[0].kind == "sym" and _is_fully_evaluated(answer.args[1])
    return not is_solved and any(
        equation == forms.canonicalize(given.tree) for given in _parse_problem_expressions(problem)
    )


def _get_value(tree: Node) -> Node:
    """Return the last side of an equation that names its value, or else `tree`."""
    if tree.kind != "rel" or not set(tree.text.split()) <= {"=", "≈"}:
        return tree
    is_named = tree.args[0].kind in ("sym", "apply", "big") or tree.args[0].is_constant or len(tree.args) > 2
    return tree.args[-1] if is_named else tree


def _canonicalize(interpretation: Interpretation) -> Interpretation:
    return Interpretation(
        forms.canonicalize(_get_value(interpretation.tree)), "" if interpretation.is_ambiguous else interpretation.unit
    )


def _select_interpretation(answer: ParsedAnswer, gold: ParsedAnswer) -> Interpretation:
    """Return the canonical form of the part of `answer` that matched. In a chain, that is the last side that does."""
    interpretation = answer.interpretations[0]
    if interpretation.tree.kind == "rel" and (
        _get_value(interpretation.tree) != interpretation.tree or gold.tree.kind != "rel"
    ):
        sides = (Interpretation(side, interpretation.unit) for side in reversed(interpretation.tree.args))
        interpretation = next((side for side in sides if _is_equivalent(gold.interpretations[0], side)), interpretation)
    return _canonicalize(interpretation)


def _is_equivalent(gold: Interpretation, other: Interpretation, rounding: int | None = Criteria.rounding) -> bool:
    try:
        return match_values(gold, other, Criteria(worked_out=False, rounding=rounding), Budget(remaining_steps=3000))
    except ComplexityError:
        return False


def _is_wrong_form(answer: Node, gold: Node, problem: str) -> bool:
    """Return whether `problem` requests scientific notation or lowest terms, and only `gold` has that form."""
    if _classify_notation(gold) == "scientific" != _classify_notation(answer) and _SCIENTIFIC_REQUEST.search(problem):
        return True
    is_unreduced = forms.has_reducible_fraction(answer) and not forms.has_reducible_fraction(gold)
    return is_unreduced and _REDUCTION_REQUEST.search(problem) is not None


def _is_unevaluated_calculation(answer: Interpretation, gold: Interpretation, problem: str) -> bool:
    """Return whether `answer` is an unevaluated calculation on the numbers of `problem`, with the value of `gold`."""
    if not gold.tree.is_constant or not _is_calculation(answer.tree, gold.tree, problem):
        return False
    words = re.findall(r"[a-z]+", problem.lower())
    problem_numerals = set(re.findall(r"\d+(?:\.\d+)?", re.sub(r"(?<=\d)(?:,|\{,\})(?=\d{3})", "", problem)))
    problem_numerals |= {str(NUMBER_WORDS[word]) for word in words if word in NUMBER_WORDS}
    problem_numerals |= {
        numeral for stem, numeral in (("square", "2"), ("cube", "3")) if any(word.startswith(stem) for word in words)
    }
    if gold.tree.unsigned.text.isdigit() and forms.has_reducible_fraction(answer.tree) and len(problem_numerals) > 1:
        return True
    answer_numerals = _collect_numerals(answer.tree)
    is_derived = bool(answer_numerals) and (
        answer_numerals <= problem_numerals or len(answer_numerals & problem_numerals) > 1
    )
    # Without rounding, so that the closed form of a rounded gold is accepted.
    return is_derived and _is_equivalent(gold, answer, rounding=None)


def _is_calculation(answer: Node, gold: Node, problem: str) -> bool:
    """Return whether `answer` keeps an operation, and is not just another notation for the constant `gold`."""
    if forms.is_simplified_number(answer) or answer.kind in ("ratio", "list"):
        return False
    if not forms.is_simplified_number(gold):
        gold_calls, answer_calls = (
            {node.text for node in tree.walk() if node.kind == "call"} - _NOTATIONAL_CALLS for tree in (gold, answer)
        )
        has_new_sum = forms.has_rational_sum(answer) and not forms.has_rational_sum(gold)
        return has_new_sum or (bool(answer_calls) and not gold_calls and make_symbol("e") not in gold.walk())
    answer = answer.unsigned
    if not all(part.text.isdigit() for part in answer.args):
        return True
    if answer.kind == "div" and not answer.text:  # 2/6 is an acceptable probability, but 84/7 is not a count
        return gold.unsigned.text.isdigit() or _DIVISION_MENTION.search(problem) is not None
    return answer.kind != "pow" or _POWER_MENTION.search(problem) is not None


def _collect_numerals(tree: Node) -> set[str]:
    """Return the numerals of `tree`, excluding 0, 1 and the degrees of roots."""
    numerals = Counter(node.text for node in tree.walk() if node.kind == "num")
    numerals -= Counter(node.args[1].text for node in tree.walk() if node.text == "root")
    return numerals.keys() - _TRIVIAL_NUMERALS


def _classify_notation(tree: Node) -> str:
    tree = tree.unsigned
    if forms.is_scientific(tree):
        mantissa = next(node.text for node in tree.walk() if node.kind == "num").lower().partition("e")[0]
        return "scientific" if re.fullmatch(r"[1-9](?:\.\d*)?", mantissa) else "unnormalized"
    return tree.kind + (tree.text if tree.kind == "call" else "")


def _is_fully_evaluated(tree: Node) -> bool:
    """Return whether `tree` is a number, a symbol, or an interval, list or inequality of those."""
    if tree.kind in ("rel", "tuple", "list", "set"):
        return all(map(_is_fully_evaluated, tree.args))
    return tree.unsigned.kind == "sym" or forms.is_simplified_number(tree)


def _has_source_form(answer: Interpretation, gold: Interpretation, source: Interpretation, problem: str) -> bool:
    """Return whether `answer` has the form of `source`, an expression in `problem` that has the value of `gold`."""
    if source == gold:
        return False
    if source.tree.kind in ("list", "set", "tuple") and gold.tree.kind == "list":  # the problem only asks for the order
        return (
            Counter(answer.tree.args) == Counter(gold.tree.args)
            and answer.tree.args != gold.tree.args != source.tree.args
        )
    if source.unit and gold.unit and source.unit != gold.unit:
        return answer.unit not in ("", gold.unit) and _is_equivalent(
            Interpretation(source.tree), Interpretation(answer.tree)
        )
    if _is_fully_evaluated(source.tree):
        source_notation, gold_notation, notation = (_classify_notation(side.tree) for side in (source, gold, answer))
        is_unconverted = (
            notation != gold_notation if forms.is_simplified_number(gold.tree) else notation == source_notation
        )
        is_conversion = source_notation != gold_notation and _CONVERSION.search(problem) is not None
        return is_conversion and is_unconverted
    return answer.tree == source.tree or not _is_simplified(answer.tree, gold.tree, source.tree)


def _is_simplified(answer: Node, gold: Node, source: Node) -> bool:
    """Return whether `answer` has been transformed from `source` about as far as `gold` has."""
    if forms.is_simplified_number(answer):
        return not (answer.unsigned.kind == source.unsigned.kind == "div" and gold.unsigned.kind == "num")
    if forms.is_simplified_number(gold):  # an unrelated expression with this value cannot be derived by copying
        shares_numerals = _collect_numerals(answer) & _collect_numerals(source)
        return not shares_numerals and _classify_notation(answer) != _classify_notation(source)
    if answer.kind == source.kind == "rel" != gold.kind and answer.text == "=":
        return False
    answer_features, gold_features, source_features = map(forms.count_features, (answer, gold, source))
    if answer_features.total() > 1.5 * gold_features.total() + 2:
        return False
    if gold.is_constant:
        if _list_irrational_parts(gold) and _list_irrational_parts(answer) == _list_irrational_parts(gold):
            return not forms.has_reducible_fraction(answer)
    elif source.kind == "add" and gold.unsigned.kind in ("mul", "pow"):  # factorization, or collection of like terms
        return answer.unsigned.kind != "add" and forms.count_factors(answer) >= forms.count_factors(gold)
    elif (
        gold.kind == "add" and (answer.kind != "add" or len(answer.args) != len(gold.args)) and source.kind != "div"
    ) or forms.count_factors(gold) > max(forms.count_factors(answer), forms.count_factors(source)):
        return False
    gold_distance, source_distance = (
        ((answer_features - features) + (features - answer_features)).total()
        for features in (gold_features, source_features)
    )
    return gold_distance < source_distance or gold_distance == 0


def _list_irrational_parts(tree: Node, is_denominator: bool = False) -> set[tuple[Node, bool]]:
    """Return each outermost function call or power in `tree`, and whether it is in a denominator."""
    if tree.kind in ("call", "pow"):
        return {(tree, is_denominator)}
    return {
        part
        for index, arg in enumerate(tree.args)
        for part in _list_irrational_parts(arg, is_denominator or (tree.kind == "div" and index == 1))
    }
