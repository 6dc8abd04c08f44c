"""The parse tree of a mathematical expression, with its constructors and the checker's exceptions.

kind      text                   args
num       the digits
sym       name, with accents     the subscript, if any
add, mul                         terms or factors in the written order; see COMPOUND_NUMERAL for add's text
neg, pm                          the operand; pm's text is ± or ∓
div, pow                         two operands; div's text is ÷ if that was the operator
call      function name          the arguments; an unknown name is compared as an uninterpreted function
apply                            a symbol used as a function, then its arguments
big       sum, prod, max, ...    lower limit, upper limit, body
rel       operators, spaced      the sides
list      , ; and or             items
tuple     the two brackets       items
set, union, ratio, matrix        items; the items of a matrix are tuples
empty                            an omitted operand, as before "> 0"
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

CONSTANTS = frozenset({"pi", "e", "i", "infty"})
STRUCTURE_KINDS = ("list", "tuple", "set", "union", "matrix", "rel", "ratio")
COMPOUND_NUMERAL = "numeral"  # the text of an add node that represents a mixed number or a repeating decimal
REVERSED_OPERATORS = {">": "<", "≥": "≤", "<": ">", "≤": "≥"}


class InvalidExpressionError(Exception):
    """The text cannot be parsed as mathematics, or its value is undefined."""


class ComplexityError(Exception):
    """The input exceeds a limit on size, nesting depth or computation."""


class Node(NamedTuple):
    """An immutable parse tree node. The module docstring lists each `kind` with its `text` and `args`."""

    kind: str
    args: tuple["Node", ...] = ()
    text: str = ""
    bold: bool = False

    def walk(self) -> Iterator["Node"]:
        """Yield this node and its descendants in preorder."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.args)

    def substitute(self, replacements: dict["Node", "Node"]) -> "Node":
        """Return a copy in which each subtree that is a key of `replacements` is replaced by its value."""
        return replacements.get(self) or self._replace(args=tuple(arg.substitute(replacements) for arg in self.args))

    @property
    def is_constant(self) -> bool:
        """Whether the tree has no variable and no omitted operand."""
        if self.kind == "sym":
            return self.text in CONSTANTS and not self.args
        return all(arg.is_constant for arg in self.args) if self.args else self.kind != "empty"

    @property
    def unsigned(self) -> "Node":
        """The node without one leading minus sign."""
        return self.args[0] if self.kind == "neg" else self


EMPTY = Node("empty")
INFINITY = Node("sym", text="infty")


def make_number(text: str | int) -> Node:
    """Return a numeral node."""
    return Node("num", text=str(text))


def make_symbol(name: str) -> Node:
    """Return a symbol node without a subscript."""
    return Node("sym", text=name)


def make_call(name: str, *args: Node) -> Node:
    """Return a node that calls the function `name` on `args`."""
    return Node("call", args, name)


def make_negation(node: Node) -> Node:
    """Return the node for -`node`."""
    return Node("neg", (node,))


def make_difference(left: Node, right: Node) -> Node:
    """Return the node for `left` - `right`."""
    return Node("add", (left, make_negation(right)))


def make_scaled(node: Node, *factors: Node) -> Node:
    """Return `node` times `factors` as a call node, so that it does not count as unevaluated arithmetic."""
    return make_call("product", node, *factors)


def split_differential(body: Node) -> tuple[Node, Node]:
    """Return an integral's variable and its integrand. The variable is EMPTY if `body` has no differential."""
    if body.kind == "mul" and body.args[-2:-1] == (make_symbol("d"),) and body.args[-1].kind == "sym":
        return body.args[-1]._replace(bold=False), Node("mul", body.args[:-2] or (make_number(1),))
    if body.kind in ("neg", "div"):  # -x dx, and dx / x
        variable, integrand = split_differential(body.args[0])
        return variable, body._replace(args=(integrand, *body.args[1:]))
    if body.kind == "mul" and len(body.args) > 1 and body.args[-1].kind == "div":
        variable, integrand = split_differential(body.args[-1])
        return variable, body._replace(args=(*body.args[:-1], integrand))
    return EMPTY, body


def collect_symbols(*trees: Node) -> set[Node]:
    """Return the symbols of `trees`, excluding constants such as pi."""
    return {node for tree in trees for node in tree.walk() if node.kind == "sym" and not node.is_constant}


def is_equation(node: Node) -> bool:
    """Return whether `node` is a relation whose operators are all =."""
    return node.kind == "rel" and set(node.text.split()) == {"="}


def split_relation(relation: Node) -> list[Node]:
    """Split a chain into binary relations without > or ≥: a > b > c becomes b < a and c < b."""
    relations = []
    for operator, sides in zip(relation.text.split(), pairwise(relation.args), strict=True):
        if operator in (">", "≥"):
            relations.append(Node("rel", sides[::-1], REVERSED_OPERATORS[operator]))
        else:
            relations.append(Node("rel", sides, operator))
    return relations
