"""Equivalence of answers with a free parameter: antiderivatives, general solutions and periodic families."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import permutations, starmap
from typing import NamedTuple

from rewards.checker import arithmetic
from rewards.checker.arithmetic import Budget, Value
from rewards.checker.evaluation import PointEvaluator
from rewards.checker.expression_equivalence import ExpressionComparator
from rewards.checker.structure_equivalence import StructureComparator
from rewards.checker.tree import (
    EMPTY,
    STRUCTURE_KINDS,
    InvalidExpressionError,
    Node,
    collect_symbols,
    make_scaled,
    make_symbol,
)

MAX_MAGNITUDE = 10**4  # of an offset, a period or its reciprocal, so that float error stays below TOLERANCE
TOLERANCE = 1e-9
MAX_RENAMED_COUNT = 3  # of arbitrary constants, because every permutation of them is compared
CHECKED_MEMBER_COUNT = 60  # consecutive members of each progression that the other family must contain
_VARIABLES = tuple(map(make_symbol, ("x", "t", "u", "theta", "y", "z")))
_CONSTANT_NAMES = frozenset("CcKkAaBb")
_INTEGER_NAMES = frozenset("knm")


class Progression(NamedTuple):
    """The numbers, or the intervals with these `brackets`, at `offsets` plus any integer multiple of `period`."""

    offsets: tuple[float, ...]
    period: float
    brackets: str


def match_family(
    gold: Node, answer: Node, domains: Sequence[Mapping[str, str]], comparator: ExpressionComparator
) -> bool:
    """Return whether both trees describe one family. `domains` has the declarations of the gold and of the answer."""
    gold_symbols, answer_symbols = collect_symbols(gold), collect_symbols(answer)
    if not (gold_symbols and answer_symbols) or any(node.bold for node in gold_symbols):
        return False
    if _match_antiderivative(gold, answer, comparator):
        return True
    problem_letters = comparator.criteria.problem_letters
    free_symbols = {node for node in gold_symbols if node.text in domains[0] or node.text not in problem_letters}
    if _is_periodic(gold, free_symbols, domains) and set(domains[1].values()) <= {"Z"}:
        gold_progressions, answer_progressions = (
            _list_progressions(tree, comparator.budget) for tree in (gold, answer)
        )
        if gold_progressions and answer_progressions:
            return _is_superset(gold_progressions, answer_progressions) and _is_superset(
                answer_progressions, gold_progressions
            )
    replaced = collect_symbols(_get_right_side(gold)) - answer_symbols
    introduced = collect_symbols(_get_right_side(answer)) - gold_symbols
    if not 0 < len(replaced) == len(introduced) <= MAX_RENAMED_COUNT or not replaced <= free_symbols:
        return False

    def is_renamable(new: Node, old: Node) -> bool:
        is_constant = _is_function_definition(gold) and {old.text, new.text} <= _CONSTANT_NAMES
        is_declared = old.text in domains[0] and domains[1].get(new.text, domains[0][old.text]) == domains[0][old.text]
        return (is_constant or is_declared) and new.text not in problem_letters - set(domains[1])

    renamings = (dict(zip(introduced, order, strict=True)) for order in permutations(replaced))
    return any(
        all(starmap(is_renamable, renaming.items()))
        and StructureComparator(comparator).is_equivalent(gold, answer.substitute(renaming))
        for renaming in renamings
    )


def _get_right_side(node: Node) -> Node:
    is_definition = node.kind == "rel" and node.text == "=" and node.args[0].kind in ("sym", "apply", "big", "tuple")
    return node.args[-1] if is_definition else node


def _is_function_definition(node: Node) -> bool:
    """Return whether `node` is an equation for y or for f(x), with x or t as the argument."""
    if node.kind != "rel" or node.text != "=":
        return False
    names = node.args[0].args if node.args[0].kind == "tuple" else node.args[:1]
    return all(name == make_symbol("y") or (name.kind == "apply" and name.args[-1] in _VARIABLES) for name in names)


def _split_constant(node: Node) -> tuple[Node, Node]:
    """Return the constant of integration of `node`, or EMPTY if it has none, and the other terms."""
    if node.kind != "add":
        return EMPTY, node
    for term in node.args:
        if term.kind == "sym" and term.text in ("C", "c", "K"):
            other_terms = Node("add", tuple(other for other in node.args if other is not term))
            names = {other.text for other in collect_symbols(other_terms)}
            is_coefficient = ("b" if term.text == "c" else "B") in names  # the c of ax^2 + bx + c
            if term not in other_terms.walk() and not is_coefficient:
                return term, other_terms
    return EMPTY, node


def _match_antiderivative(gold: Node, answer: Node, comparator: ExpressionComparator) -> bool:
    criteria = comparator.criteria
    if gold.kind == answer.kind == "rel" and gold.args[0] != answer.args[0]:
        return False
    (gold_constant, gold), (answer_constant, answer) = (
        _split_constant(_get_right_side(node)) for node in (gold, answer)
    )
    if answer_constant == EMPTY or {gold.kind, answer.kind} & set(STRUCTURE_KINDS):
        return False
    is_arbitrary = gold_constant.text in ("C", "c") and gold_constant.text not in criteria.problem_letters
    variable = next((node for node in _VARIABLES if node in gold.walk()), None)
    if variable is None or not (is_arbitrary or criteria.is_antiderivative_requested):
        return False
    return comparator.has_constant_difference(gold, answer, variable)


def _is_congruence(node: Node) -> bool:
    return _get_right_side(node).text == "pmod"


def _is_periodic(gold: Node, free_symbols: set[Node], domains: Sequence[Mapping[str, str]]) -> bool:
    """Return whether the parameter of `gold` ranges over all integers. In a bare n pi, n may be a given quantity."""
    if domains[0] or any(map(_is_congruence, gold.walk())):
        return set(domains[0].values()) <= {"Z"}
    is_angle = any(node.text in ("pi", "°") for node in gold.walk())
    is_solution = (
        "Z" in domains[1].values() or gold.kind in ("list", "add", "tuple") or gold.args[:1] == (make_symbol("x"),)
    )
    return is_angle and is_solution and any(node.text in _INTEGER_NAMES for node in free_symbols)


def _list_progressions(tree: Node, budget: Budget) -> list[Progression]:
    """Return the progressions whose union is `tree`, or [] if it is not such a union."""
    progressions = []
    items = tree.args if tree.kind in ("list", "union") else (tree,)
    for item in items:
        item = item.args[1] if item.text == "∈" else _get_right_side(item)
        if item.text == "pmod":
            item = Node("add", (item.args[0], make_scaled(item.args[1], make_symbol("k"))))
        bounds, brackets = (item.args, item.text) if item.kind == "tuple" else ((item,), "")
        parameters = collect_symbols(item)
        if len(parameters) != 1 or any(node.kind in STRUCTURE_KINDS for bound in bounds for node in bound.walk()):
            return []
        (parameter,) = parameters
        if parameter.text not in _INTEGER_NAMES:
            return []
        signs = {node for node in item.walk() if node.kind == "pm"}
        choices = [{sign: sign.args[0] for sign in signs}]
        if signs:
            choices.append({sign: Node("neg", sign.args) for sign in signs})
        for choice in choices:
            for parity in (0, 1):  # separately, because of the (-1)^k in the solutions of sin x = a
                progression = _fit_progression(
                    [bound.substitute(choice) for bound in bounds], parameter, parity, budget
                )
                if progression is None:
                    return []
                progressions.append(progression._replace(brackets=brackets))
    return progressions


def _fit_progression(bounds: Sequence[Node], parameter: Node, parity: int, budget: Budget) -> Progression | None:
    """Return the progression of `bounds` at every second value of `parameter`, or None if they are not linear in it."""
    steps = (0, 1, 2, -3, 7)
    try:
        points = [PointEvaluator(0, budget, bindings={parameter: Fraction(parity + 2 * step)}) for step in steps]
        samples = [[point.evaluate(bound) for bound in bounds] for point in points]
    except InvalidExpressionError:
        return None
    period = arithmetic.add_values([samples[1][0], -samples[0][0]], budget)
    is_linear = all(
        arithmetic.is_equal(value, arithmetic.add_values([offset, step * period], budget), budget)
        for step, sample in zip(steps, samples, strict=True)
        for offset, value in zip(samples[0], sample, strict=True)
    )
    reals: list[Value] = [arithmetic.to_real(value) for value in (period, *samples[0])]
    if not is_linear or any(value is None or abs(value) > MAX_MAGNITUDE for value in reals):
        return None
    period, *offsets = map(float, reals)
    return Progression(tuple(offsets), period, "") if abs(period) > 1 / MAX_MAGNITUDE else None


def _has_member(progression: Progression, member: Sequence[float]) -> bool:
    shift = round((member[0] - progression.offsets[0]) / progression.period) * progression.period
    pairs = zip(member, progression.offsets, strict=True)
    return all(abs(value - offset - shift) < TOLERANCE for value, offset in pairs)


def _is_superset(family: Sequence[Progression], subset: Sequence[Progression]) -> bool:
    """Return whether `family` contains the first CHECKED_MEMBER_COUNT members of each progression in `subset`."""
    return all(
        any(
            _has_member(candidate, [offset + step * progression.period for offset in progression.offsets])
            for candidate in family
            if (candidate.brackets, len(candidate.offsets)) == (progression.brackets, len(progression.offsets))
        )
        for step in range(CHECKED_MEMBER_COUNT)
        for progression in subset
    )
