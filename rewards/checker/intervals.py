"""Convert inequalities, set-builder notation and unions to intervals, whose bounds may be symbolic."""

from typing import NamedTuple

from rewards.checker.forms import is_literal
from rewards.checker.tree import (
    EMPTY,
    INFINITY,
    Node,
    is_equation,
    make_negation,
    make_number,
    make_symbol,
    split_relation,
)

_NEGATIVE_INFINITY = make_negation(INFINITY)


class Interval(NamedTuple):
    """The interval from `low` to `high`, with `brackets` such as "(]". `variable` is EMPTY if none is named."""

    low: Node
    high: Node
    brackets: str
    variable: Node = EMPTY


def is_range(node: Node) -> bool:
    """Return whether `node` is or lists an inequality, a union, a set difference, a set builder or the reals."""
    if node.kind in ("list", "set"):
        return any(map(is_range, node.args))
    if node.kind == "rel":
        return not is_equation(node)
    base = node.args[0] if node.kind == "pow" else node
    return node.kind == "union" or base.text in ("mid", "∖", "mathbb R")


def list_intervals(node: Node) -> list[Interval]:
    """Return the intervals whose union `node` describes, or [] if it is not a set of reals."""
    if node.kind == "tuple" and len(node.args) == 2 and node.text != "⟨⟩":
        return [_make_interval(node.args[0], node.args[1], node.text)]
    if node.kind == "pow" and node.args[0].text == "mathbb R" and node.args[1].args == (make_symbol("+"),):
        return [_make_interval(make_number(0), INFINITY, "()")]
    if node.text == "mathbb R":
        return [_make_interval(_NEGATIVE_INFINITY, INFINITY, "()")]
    if (
        node.text == "∖"
        and node.args[0].text == "mathbb R"
        and node.args[1].kind == "set"
        and len(node.args[1].args) == 1
    ):
        return list_intervals(Node("rel", (EMPTY, *node.args[1].args), "≠"))
    if node.kind == "set":
        if len(node.args) == 1 and node.args[0].text == "mid":
            domain, condition = node.args[0].args
            is_real = domain.kind == "sym" or (domain.text == "∈" and domain.args[1].text in ("R", "mathbb R"))
            return [part._replace(variable=EMPTY) for part in list_intervals(condition)] if is_real else []
        return [Interval(point, point, "[]") for point in node.args]
    if node.kind in ("union", "list"):
        parts = [list_intervals(part) for part in node.args]
        if not all(parts):
            return []
        intervals = [interval for part in parts for interval in part]
        return _intersect_bounds(intervals) if node.text == "and" else intervals
    return _solve_relation(node) if node.kind == "rel" else []


def _intersect_bounds(rays: list[Interval]) -> list[Interval]:
    """Return the intersection of one lower and one upper bound on the same variable, or [] for any other `rays`."""
    if len(rays) != 2:
        return []
    lower, upper = sorted(rays, key=lambda ray: ray.high != INFINITY)
    if lower.high != INFINITY or upper.low != _NEGATIVE_INFINITY or lower.variable != upper.variable:
        return []
    return [Interval(lower.low, upper.high, lower.brackets[0] + upper.brackets[1], lower.variable)]


def _solve_absolute_bound(relation: Node) -> list[Interval]:
    """Return the solution set of |x| < c or c < |x| for a positive literal c, or [] for any other relation."""
    bound, absolute = sorted(relation.args, key=lambda side: side.text == "abs")
    if relation.text not in ("<", "≤") or absolute.text != "abs" or absolute.args[0].kind != "sym":
        return []
    if not is_literal(bound) or bound.kind == "neg" or bound == make_number(0):
        return []
    brackets, variable = "()" if relation.text == "<" else "[]", absolute.args[0]
    if relation.args[0] == absolute:
        return [_make_interval(make_negation(bound), bound, brackets, variable)]
    return [
        _make_interval(_NEGATIVE_INFINITY, make_negation(bound), brackets, variable),
        _make_interval(bound, INFINITY, brackets, variable),
    ]


def _solve_relation(relation: Node) -> list[Interval]:
    """Return the solution set of a relation that isolates one variable, or [] for any other relation."""
    if len(relation.args) == 2 and (intervals := _solve_absolute_bound(*split_relation(relation))):
        return intervals
    unknowns = [side for side in relation.args if side.kind in ("sym", "empty") and not side.is_constant]
    if relation.text == "∈" and unknowns[:1] == [relation.args[0]]:
        return [part._replace(variable=unknowns[0]) for part in list_intervals(relation.args[1])]
    if len(unknowns) != 1 or len(relation.args) > 3:
        return []
    (unknown,) = unknowns
    if any(unknown in side.walk() for side in relation.args if side != unknown):
        return []
    rays = []
    for comparison in split_relation(relation):
        if unknown not in comparison.args:
            return []
        bound = comparison.args[1] if comparison.args[0] == unknown else comparison.args[0]
        if comparison.text == "=" and len(relation.args) == 2:
            return [Interval(bound, bound, "[]", unknown)]
        if comparison.text == "≠" and len(relation.args) == 2:
            return [
                _make_interval(_NEGATIVE_INFINITY, bound, "()", unknown),
                _make_interval(bound, INFINITY, "()", unknown),
            ]
        if comparison.text not in ("<", "≤"):
            return []
        low, high = (_NEGATIVE_INFINITY, bound) if comparison.args[0] == unknown else (bound, INFINITY)
        rays.append(_make_interval(low, high, "()" if comparison.text == "<" else "[]", unknown))
    return rays if len(rays) == 1 else _intersect_bounds(rays)


def _make_interval(low: Node, high: Node, brackets: str, variable: Node = EMPTY) -> Interval:
    """Return an Interval that is open at each infinite bound."""
    left, right = "(" if low.unsigned == INFINITY else brackets[0], ")" if high == INFINITY else brackets[1]
    return Interval(low, high, left + right, variable)
