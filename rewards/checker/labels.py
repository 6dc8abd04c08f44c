"""Labelled values, such as x = 1, y = 2 or P(1, 2): recognize, sort and remove the labels."""

from collections.abc import Sequence
from itertools import batched

from rewards.checker.tree import (
    Node,
    is_equation,
    make_symbol,
)

ORDERED_LABELS = ("abcd", "xyz")  # single-letter labels whose conventional order is alphabetical


def is_name(node: Node) -> bool:
    """Return whether `node` can label a value on the left of =, as x, f(x), |AB|, (p, q), a:b and dy/dx can."""
    if node.kind in ("sym", "apply", "empty"):
        return not node.is_constant or node.kind == "sym"
    return node.kind in ("tuple", "ratio", "div", "mul", "call") and all(map(is_name, node.args))


def is_same_name(first: Node, second: Node) -> bool:
    """Return whether two left sides name one quantity: y and f(x), S and S(n), y' and dy/dx, or m and m_max."""
    short_name, long_name = sorted((first, second), key=lambda node: len(node.args))
    if short_name.kind != "sym" or short_name.args or not long_name.args:
        return False
    if long_name.text == "derivative":
        return short_name == make_symbol("y'") and long_name.args[0].args == (make_symbol("d"), make_symbol("y"))
    if long_name.kind == "apply":
        is_graph = short_name == make_symbol("y") and long_name.args == (make_symbol("f"), make_symbol("x"))
        return is_graph or (long_name.args[0] == short_name and all(arg.kind == "sym" for arg in long_name.args))
    return long_name.text == short_name.text and any(node.text in ("max", "min") for node in long_name.walk())


def is_labelled(items: Sequence[Node]) -> bool:
    """Return whether several `items` are equations with distinct names. x_1 and x_2 count as one name."""
    sides = [item.args[0] for item in items if is_equation(item) and item.args[0].kind != "add"]
    names = {side.text if side.kind == "sym" else side for side in sides}
    return len(names) == len(items) > 1


def sort_by_label(items: Sequence[Node]) -> Sequence[Node]:
    """Return y = 2, x = 1 as x = 1, y = 2. Items without ORDERED_LABELS keep their order."""
    if not is_labelled(items):
        return items
    labels = {item.args[0].text for item in items}
    if any(labels <= set(sequence) for sequence in ORDERED_LABELS):
        return sorted(items, key=lambda item: item.args[0].text)
    return items


def group_solutions(items: Sequence[Node]) -> tuple[Node, ...]:
    """Convert x = 1, y = 2, x = 3, y = 4 to (1, 2), (3, 4). Return () for any other list."""
    if not all(is_equation(item) and item.args[0].kind == "sym" and item.args[-1].is_constant for item in items):
        return ()
    names = sorted({item.args[0].text for item in items})
    if not 1 < len(names) < len(items):
        return ()
    groups = [{item.args[0].text: item.args[-1] for item in group} for group in batched(items, len(names))]
    if any(len(group) != len(names) for group in groups):
        return ()
    return tuple(Node("tuple", tuple(group[name] for name in names), "()") for group in groups)


def unpack_equation(equation: Node) -> Node:
    """Convert (p, q) = (3, 2) to p = 3, q = 2."""
    pairs = zip(equation.args[0].args, equation.args[-1].args, strict=False)
    return Node("list", tuple(Node("rel", pair, "=") for pair in pairs), ",")


def remove_point_name(node: Node) -> Node:
    """Return P(1, 2) as (1, 2). Any other function application, such as the distribution N(0, 1), is an empty tuple."""
    if node.kind != "apply":
        return node
    name, *coordinates = node.args
    is_point = len(name.text) == 1 and name.text.isupper() and name.text not in "NU"
    return Node("tuple", tuple(coordinates) if is_point else (), "()")
