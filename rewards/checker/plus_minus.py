"""Expand the ± and ∓ signs of a parse tree into separate values."""

from itertools import product

from rewards.checker.tree import (
    Node,
    make_negation,
)


def expand_plus_minus(node: Node) -> tuple[Node, ...]:
    """Return the two values of `node` with its upper and its lower signs, or (`node`,) if it has none or is a list."""
    sign_nodes = [part for part in node.walk() if part.kind == "pm"]
    if not sign_nodes or node.kind in ("list", "set"):
        return (node,)
    return tuple(_resolve_plus_minus(node, positive_sign) for positive_sign in ("±", "∓"))


def _resolve_plus_minus(node: Node, positive_sign: str) -> Node:
    """Replace `positive_sign`, which is ± or ∓, by + and the opposite sign by -."""
    args = tuple(_resolve_plus_minus(arg, positive_sign) for arg in node.args)
    if node.kind == "pm":
        return args[0] if node.text == positive_sign else make_negation(args[0])
    return node._replace(args=args)


def expand_independent_signs(node: Node) -> Node | None:
    """Return `node` as a list with every combination of its ± signs, or None if no item has 2 to 4 of them."""

    def expand_signs(part: Node) -> list[Node]:
        variants = [part._replace(args=args) for args in product(*map(expand_signs, part.args))]
        if part.kind != "pm":
            return variants
        return [signed for variant in variants for signed in (variant.args[0], make_negation(variant.args[0]))]

    items = node.args if node.kind == "list" else (node,)
    signs = [[part.text for part in item.walk() if part.kind == "pm"] for item in items]
    if not 2 <= max(map(len, signs)) <= 4 or len(items) > 20 or any("∓" in item_signs for item_signs in signs):
        return None
    return Node("list", tuple(variant for item in items for variant in expand_signs(item)), ",")
