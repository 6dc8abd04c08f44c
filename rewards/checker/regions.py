"""Equality of sets of real numbers with constant bounds, however they are split into intervals and conditions.

The n distinct bounds of both sets divide the real line into 2n + 1 cells: cell 2i + 1 is bound i, and the even cells
are the open intervals between bounds. Each set is then a set of cell indices.
"""

import operator
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise

from rewards.checker import arithmetic
from rewards.checker.arithmetic import Budget
from rewards.checker.evaluation import PointEvaluator
from rewards.checker.forms import has_unevaluated_arithmetic
from rewards.checker.tree import INFINITY, InvalidExpressionError, Node, collect_symbols, make_symbol

_COMPARISONS = {"<": operator.lt, "≤": operator.le, ">": operator.gt, "≥": operator.ge}
_COMPARISONS |= {"=": operator.eq, "≠": operator.ne}
_REALS = make_symbol("mathbb R")


def is_same_region(gold: Node, answer: Node, budget: Budget) -> bool | None:
    """Return whether both trees describe one set of reals.

    Return None if either describes none, or if the sets differ and so do their bounds, which may only be rounded.
    """
    if len(collect_symbols(gold, answer) - {_REALS}) > 1 or has_unevaluated_arithmetic(answer):
        return None
    gold_bounds, answer_bounds = set(_list_bounds(gold)), set(_list_bounds(answer))
    try:
        line = _RealLine(gold_bounds | answer_bounds, budget)
        gold_cells, answer_cells = line.list_cells(gold), line.list_cells(answer)
    except InvalidExpressionError:
        return None
    if gold_cells and gold_cells == answer_cells:
        has_redundant_bound = line.list_bound_cells(answer_bounds) - line.list_bound_cells(gold_bounds)
        # A redundant bound means that the answer is not simplified, as in (0, 3) ∪ (1, 5).
        return None if has_redundant_bound else True
    return False if gold_cells != answer_cells and gold_bounds == answer_bounds else None


def _list_bounds(node: Node) -> Iterator[Node]:
    if node.kind in ("tuple", "set", "union", "list", "rel") or node.text in ("mid", "∖", "∩"):
        for arg in node.args:
            yield from _list_bounds(arg)
    elif node.is_constant:
        yield node


class _RealLine:
    """The partition of the real line into cells by `bounds`."""

    def __init__(self, bounds: set[Node], budget: Budget) -> None:
        infinite = {bound for bound in bounds if bound.unsigned == INFINITY}
        numbers = {bound: arithmetic.to_real(PointEvaluator(0, budget).evaluate(bound)) for bound in bounds - infinite}
        if any(value is None or INFINITY in bound.walk() for bound, value in numbers.items()):
            raise InvalidExpressionError("a bound is not a real number")
        ordered = sorted(numbers, key=lambda bound: arithmetic.to_mpmath(numbers[bound]))
        self._indices = dict.fromkeys(ordered[:1], 1)
        for previous, bound in pairwise(ordered):
            is_repeated = arithmetic.is_equal(numbers[previous], numbers[bound], budget)
            self._indices[bound] = self._indices[previous] + (0 if is_repeated else 2)
        self._cells = frozenset(range(max(self._indices.values(), default=-1) + 2))
        self._indices |= {bound: -1 if bound.kind == "neg" else len(self._cells) for bound in infinite}

    def list_cells(self, node: Node) -> frozenset[int]:
        """Return the cells of the set that `node` describes. Raises InvalidExpressionError if it is not a set."""
        if node == _REALS:
            return self._cells
        if node.kind == "tuple" and len(node.args) == 2 and node.text != "⟨⟩":
            low, high = map(self._get_index, node.args)
            if low >= high:
                raise InvalidExpressionError("the bounds of an interval are not increasing")
            start = low + 1 if node.text[0] == "(" else low
            stop = high + 1 if node.text[1] == "]" else high
            return self._cells.intersection(range(start, stop))
        if node.kind == "set" and len(node.args) == 1 and node.args[0].text == "mid":
            variable, condition = node.args[0].args
            return self.list_cells(condition) & (self._cells if variable.kind == "sym" else self.list_cells(variable))
        if node.kind == "set":
            return frozenset(map(self._get_index, node.args))
        if node.kind == "rel":
            return self._solve_relation(node)
        if node.kind not in ("union", "list") and node.text not in ("∖", "∩"):
            raise InvalidExpressionError("it is not a set of real numbers")
        parts = [self.list_cells(arg) for arg in node.args]
        if node.text == "∖":
            return parts[0] - parts[1]
        intersection = reduce(operator.and_, parts)
        are_conditions = node.text in (",", ";") and all(arg.kind == "rel" for arg in node.args)
        return (
            intersection
            if node.text in ("and", "∩") or (are_conditions and intersection)
            else reduce(operator.or_, parts)
        )

    def list_bound_cells(self, bounds: set[Node]) -> frozenset[int]:
        """Return the cells of the finite `bounds`."""
        return self._cells.intersection(map(self._get_index, bounds))

    def _get_index(self, bound: Node) -> int:
        if bound not in self._indices:
            raise InvalidExpressionError("a bound is not constant")
        return self._indices[bound]

    def _solve_relation(self, relation: Node) -> frozenset[int]:
        variables = [side for side in relation.args if side.kind == "sym" and not side.is_constant and side != _REALS]
        if relation.text == "∈" and variables == [relation.args[0]]:
            return self.list_cells(relation.args[1])
        operators = relation.text.split()
        if len(variables) != 1 or not set(operators) <= _COMPARISONS.keys():
            raise InvalidExpressionError("it does not compare one variable with constants")

        def is_satisfied(cell: int) -> bool:
            sides = [cell if side in variables else self._get_index(side) for side in relation.args]
            return all(_COMPARISONS[name](*pair) for name, pair in zip(operators, pairwise(sides), strict=True))

        return frozenset(filter(is_satisfied, self._cells))
