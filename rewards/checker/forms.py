"""Predicates on the syntactic form of a parse tree, as opposed to its value."""

import math
from collections import Counter

from rewards.checker.tree import COMPOUND_NUMERAL, Node, collect_symbols, make_number, make_symbol

_IDENTITY_CALLS = ("abs", "floor", "ceil", "max", "min", "Re")
_CALCULUS_OPERATORS = ("int", "lim", "sum", "prod", "derivative")


def strip_suffix(node: Node) -> Node:
    """Return `node` without its sign and its percent or degree suffix."""
    node = node.unsigned
    return node.args[0].unsigned if node.kind == "call" and node.text in ("%", "°") else node


def is_scientific(node: Node) -> bool:
    """Return whether `node` is in scientific notation, such as 4.5e3 or 4.5 × 10^3."""
    node = node.unsigned
    if node.kind == "mul" and len(node.args) == 2:
        return node.args[0].kind == "num" and node.args[1].kind == "pow" and node.args[1].args[0] == make_number(10)
    return node.kind == "num" and "e" in node.text.lower()


def is_literal(node: Node) -> bool:
    """Return whether `node` is a numeral, a fraction of two numerals, a mixed number or a repeating decimal."""
    node = node.unsigned
    if node.kind == "add" and len(node.args) == 2 and node.args[0].text.isdigit() and not node.text:  # 2 + 2/5
        terms = _get_integer_terms(node.args[1]) if node.args[1].kind == "div" else None
        return terms is not None and terms[0] < terms[1] and math.gcd(*terms) == 1
    is_fraction = node.kind == "div" and not node.text and all(part.unsigned.kind == "num" for part in node.args)
    return node.kind == "num" or is_fraction or node.text == COMPOUND_NUMERAL


def _get_integer_terms(fraction: Node) -> tuple[int, int] | None:
    numerator, denominator = (part.unsigned.text if part.unsigned.kind == "num" else "" for part in fraction.args)
    is_integral = numerator.isdigit() and denominator.isdigit() and len(numerator + denominator) < 1000
    return (int(numerator), int(denominator)) if is_integral else None


def has_reducible_fraction(tree: Node) -> bool:
    """Return whether `tree` has a fraction of two numerals that is not in lowest terms, such as 6/8 or 1.5/3."""
    for node in tree.walk():
        if node.kind == "div" and all(part.unsigned.kind == "num" for part in node.args):
            terms = _get_integer_terms(node)
            if terms is None or terms[1] == 1 or math.gcd(*terms) > 1:
                return True
    return False


def is_simplified_number(node: Node) -> bool:
    """Return whether `node` is a number with no operation left to perform."""
    node = strip_suffix(node)
    if node.kind == "neg":  # -(-5)
        return False
    return is_scientific(node) or (
        is_literal(node) and (node.text == COMPOUND_NUMERAL or not has_reducible_fraction(node))
    )


def has_unevaluated_arithmetic(node: Node) -> bool:
    """Return whether `node` contains a sum, product or quotient of two numeric operands that is not a literal."""

    def is_numeric(part: Node) -> bool:
        part = strip_suffix(part)
        if part.kind == "pow":
            return part.args[1].unsigned in (make_number(0), make_number(1)) and is_numeric(part.args[0])
        is_transparent = part.kind in ("set", "neg", "add", "mul", "div") or part.text in _IDENTITY_CALLS
        return part.kind == "num" or (is_transparent and all(map(is_numeric, part.args)))

    def is_unevaluated(part: Node) -> bool:
        is_operation = part.kind in ("add", "mul", "div") and not is_literal(part) and not is_scientific(part)
        return is_operation and sum(map(is_numeric, part.args)) > 1

    return any(map(is_unevaluated, node.walk()))


def has_rational_sum(tree: Node) -> bool:
    """Return whether `tree` adds two terms that consist of numerals and arithmetic, such as 2^2 + 3^2."""

    def is_rational(term: Node) -> bool:
        return all(node.kind in ("num", "neg", "mul", "div", "pow") for node in term.walk())

    return any(node.kind == "add" and not node.text and sum(map(is_rational, node.args)) > 1 for node in tree.walk())


def is_unevaluated_number(node: Node) -> bool:
    """Return whether `node`, as the answer for a literal, has unevaluated arithmetic or symbols that must cancel."""
    return has_unevaluated_arithmetic(node) or (not node.is_constant and not list_calculus_operators(node))


def is_unsolved(answer: Node, gold: Node) -> bool:
    """Return whether `gold` isolates its only unknown and the relation `answer` does not.

    The general form of a line, ax + b = 0 with coprime integers a and b, counts as solved.
    """
    if not gold.kind == answer.kind == "rel" or len(unknowns := collect_symbols(gold)) != 1:
        return False
    if not unknowns & set(gold.args) or collect_symbols(answer) != unknowns:
        return False
    if unknowns & set(answer.args):
        has_literal_bounds = all(is_literal(side) for side in gold.args if side.is_constant)
        return has_literal_bounds and has_unevaluated_arithmetic(
            answer.args[-1] if answer.args[0] in unknowns else answer
        )
    left = answer.args[0]
    if answer.text != "=" or answer.args[1] != make_number(0) or left.kind != "add" or len(left.args) != 2:
        return any(side.kind in ("add", "mul", "div", "neg") for side in answer.args if not side.is_constant)
    numerals = [node.text for node in left.walk() if node.kind == "num"]
    if len(numerals) == 2 and all(text.isdigit() and len(text) < 1000 for text in numerals):
        return math.gcd(*map(int, numerals)) > 1
    return len(numerals) > 1


def list_calculus_operators(tree: Node) -> set[str]:
    """Return the names of the integrals, limits, sums, products and derivatives in `tree`."""
    return {node.text for node in tree.walk() if node.kind in ("big", "call") and node.text in _CALCULUS_OPERATORS}


def canonicalize(node: Node) -> Node:
    """Return one form for trees that differ only in grouping, fonts, operand order, or the spelling of a numeral."""
    args = tuple(map(canonicalize, node.args))
    if node.kind == "num":
        return make_number(
            node.text.rstrip("0").rstrip(".") if "." in node.text and "e" not in node.text else node.text
        )
    if node.text == COMPOUND_NUMERAL:  # a mixed number or a repeating decimal is one numeral, and not a sum
        return node
    if node.kind == "call" and node.text == "exp":
        return Node("pow", (make_symbol("e"), *args))
    if node.kind in ("set", "mul") and len(args) == 1:
        return args[0]
    if node.kind in ("add", "mul") or node.text == "×":
        kind = "add" if node.kind == "add" else "mul"
        return Node(kind, tuple(sorted(part for arg in args for part in (arg.args if arg.kind == kind else (arg,)))))
    if node.kind == "rel" and node.text == "=":
        return Node("rel", tuple(sorted(args)), "=")
    return Node(node.kind, args, "" if node.kind in ("div", "list") else node.text)


def count_factors(node: Node) -> int:
    """Return the number of non-constant factors of `node`, counting an integer power of a factor as several."""
    node = node.unsigned
    if node.kind == "mul":
        return sum(map(count_factors, node.args))
    if node.kind == "pow" and node.args[1].text.isdigit() and len(node.args[1].text) < 4:
        return int(node.args[1].text) * count_factors(node.args[0])
    return count_factors(node.args[0]) if node.kind == "div" else int(not node.is_constant)


def count_features(tree: Node) -> Counter[tuple[str, str]]:
    """Return the multiset of the leaves and operators of `tree`. Signs are excluded."""
    return Counter((node.kind, node.text) for node in tree.walk() if node.kind != "neg")
