"""Conversion between parse trees and SymPy expressions. Only a worker process imports this module.

SymPy receives integers, symbol names and other SymPy objects, and never any text to parse.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any

import sympy

from rewards.checker import arithmetic
from rewards.checker.tree import (
    EMPTY,
    InvalidExpressionError,
    Node,
    make_call,
    make_negation,
    make_number,
    make_symbol,
    split_differential,
)

Expression = Any  # SymPy has no type stubs

_CONSTANTS = {"pi": sympy.pi, "e": sympy.E, "i": sympy.I, "infty": sympy.oo}
_NAMED_SETS = {"emptyset": sympy.EmptySet, "mathbb R": sympy.Reals, "mathbb Z": sympy.Integers}
_FUNCTIONS: dict[str, Any] = {
    name: getattr(sympy, name)
    for name in "sin cos tan cot sec csc sinh cosh tanh coth asin acos atan acot exp floor factorial erf erfc".split()
} | {"ln": sympy.log, "abs": sympy.Abs, "ceil": sympy.ceiling, "binom": sympy.binomial, "Re": sympy.re, "Im": sympy.im}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}
_OPERATIONS: dict[str, Callable[..., Expression]] = _FUNCTIONS | {
    "log": sympy.log,
    "lg": lambda x: sympy.log(x, 10),
    "root": lambda x, degree: sympy.real_root(x, degree) if x.is_number and degree.is_odd else sympy.root(x, degree),
    "%": lambda x: x / 100,
    "°": lambda x: x * sympy.pi / 180,
    "×": sympy.Mul,
    "product": sympy.Mul,
    "max": sympy.Max,
    "min": sympy.Min,
    "mod": sympy.Mod,
    "gcd": lambda *integers: reduce(sympy.igcd, integers),
    "lcm": lambda *integers: reduce(sympy.ilcm, integers),
    "det": sympy.det,
    "sgn": sympy.sign,
    "factorial2": sympy.factorial2,
}
_RELATIONS = {"=": sympy.Eq, "≠": sympy.Ne, "<": sympy.Lt, ">": sympy.Gt, "≤": sympy.Le, "≥": sympy.Ge}


def convert_tree(tree: Node) -> Expression:
    """Return `tree` as a SymPy object with unevaluated integrals, limits and sums. Raises InvalidExpressionError."""
    try:
        with warnings.catch_warnings(action="error"):  # SymPy only warns about operands such as the root of a tuple
            return _SympyBuilder().build(tree)
    except (TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError, Warning) as error:
        raise InvalidExpressionError(f"SymPy cannot represent it ({type(error).__name__})") from None


def evaluate_operators(tree: Node) -> Node:
    """Return `tree` with each integral, limit, sum and derivative in closed form.

    Raises InvalidExpressionError if one has no closed form.
    """
    if tree.kind != "big" and not (tree.kind == "mul" and any(arg.text == "derivative" for arg in tree.args)):
        return tree._replace(args=tuple(map(evaluate_operators, tree.args)))
    builder = _SympyBuilder(positive=True)
    try:
        with warnings.catch_warnings(action="error"):
            expression = builder.build(tree)
        with warnings.catch_warnings(action="ignore"):
            result = _convert_expression(expression.doit(), builder.nodes)
    except MemoryError:
        raise
    except Exception as error:  # SymPy's algorithms raise many exception types for unsupported input
        raise InvalidExpressionError(f"SymPy found no closed form ({type(error).__name__})") from None
    if tree.text != "int" or tree.args[0] != EMPTY:
        return result
    # SymPy's antiderivative of 1/x is the complex logarithm. The real one is ln|x|.
    logarithms = {node: make_call("ln", make_call("abs", *node.args)) for node in result.walk() if node.text == "ln"}
    return Node("add", (result.substitute(logarithms), make_symbol("C")))


class _SympyBuilder:
    """Builds SymPy objects from trees. `assumptions` apply to free symbols; if empty, bound variables have none."""

    def __init__(self, **assumptions: bool) -> None:

        self._assumptions = assumptions
        self._symbols: dict[Node, Expression] = {}
        self.nodes: dict[Expression, Node] = {}

    def build(self, node: Node) -> Expression:
        """Return the SymPy object for `node`."""
        if node.kind == "sym":
            return self._build_symbol(node)
        if node.kind == "big":
            return self._build_operator(node)
        if node.kind == "apply":
            return sympy.Function(_format_name(node.args[0]))(*map(self.build, node.args[1:]))
        if node.kind == "mul" and (derivative := self._build_derivative(node)) is not None:
            return derivative
        if node.kind == "union":
            return sympy.Union(
                *(self._build_interval(arg) if arg.kind == "tuple" else self.build(arg) for arg in node.args)
            )
        if node.kind == "tuple" and node.text in ("(]", "[)", "[]") and len(node.args) == 2:
            return self._build_interval(node)
        args = [self.build(arg) for arg in node.args]
        match node.kind:
            case "num":
                value = arithmetic.parse_numeral(node.text, arithmetic.Budget())
                return sympy.Rational(value.numerator, value.denominator)
            case "add":
                return reduce(lambda left, right: left + right, args)
            case "mul":
                return reduce(lambda left, right: left * right, args)
            case "neg":
                return -args[0]
            case "div" | "ratio" if len(args) == 2:
                return args[0] / args[1]
            case "pow":
                return args[0] ** args[1]
            case "call" if node.text in _OPERATIONS:
                return _OPERATIONS[node.text](*args)
            case "rel" if set(node.text.split()) <= _RELATIONS.keys():
                relations = zip(node.text.split(), pairwise(args), strict=True)
                return sympy.And(*(_RELATIONS[operator](*sides) for operator, sides in relations))
            case "list" if node.text in ("and", "or") and all(arg.kind == "rel" for arg in node.args):
                return (sympy.And if node.text == "and" else sympy.Or)(*args)
            case "list" | "tuple":
                return sympy.Tuple(*args)
            case "set":
                return sympy.FiniteSet(*args)
            case "matrix":
                return sympy.ImmutableMatrix([list(row) for row in args])
        raise InvalidExpressionError(f"{node.text or node.kind} has no SymPy equivalent")

    def _build_symbol(self, node: Node) -> Expression:
        node = node._replace(bold=False)
        if node in self._symbols:
            return self._symbols[node]
        if not node.args and node.text in _CONSTANTS | _NAMED_SETS:
            return (_CONSTANTS | _NAMED_SETS)[node.text]
        if node.text == "dots":
            raise InvalidExpressionError("an ellipsis has no SymPy equivalent")
        result = sympy.Symbol(_format_name(node), **self._assumptions)
        self.nodes[result] = node
        return result

    def _build_bound(self, body: Node, variable: Node, **assumptions: bool) -> tuple[Expression, Expression]:
        """Return `body` and `variable` as SymPy objects, with `assumptions` on the variable."""
        if variable.kind != "sym":
            raise InvalidExpressionError("an operator has no variable")
        outer_symbols = self._symbols
        bound = sympy.Symbol(_format_name(variable), **(assumptions if self._assumptions else {}))
        self._symbols, self.nodes[bound] = outer_symbols | {variable: bound}, variable
        if any(variable in node.args and node.kind == "sym" for node in body.walk()):
            raise InvalidExpressionError("a subscript depends on the bound variable")
        expression, self._symbols = self.build(body), outer_symbols
        return expression, bound

    def _build_interval(self, node: Node) -> Expression:
        low, high = map(self.build, node.args)
        return sympy.Interval(low, high, node.text[0] == "(", node.text[1] == ")")

    def _build_operator(self, node: Node) -> Expression:
        lower, upper, body = node.args
        if node.text == "int":
            variable, integrand = split_differential(body)
            if variable == EMPTY and integrand.kind == "big":  # the inner integral holds both differentials
                variable, inner_body = split_differential(integrand.args[2])
                integrand = integrand._replace(args=(*integrand.args[:2], inner_body))
            expression, bound = self._build_bound(integrand, variable, real=True)
            limits = () if lower == upper == EMPTY else (self.build(lower), self.build(upper))
            return sympy.Integral(expression, (bound, *limits))
        if node.text in ("sum", "prod") and lower.kind == "rel" and lower.text == "=":
            expression, bound = self._build_bound(body, lower.args[0], integer=True)
            operator = sympy.Sum if node.text == "sum" else sympy.Product
            return operator(expression, (bound, self.build(lower.args[1]), self.build(upper)))
        if node.text == "lim" and lower.kind == "rel" and lower.text == "→":
            variable, target, direction = *lower.args, "+-"
            if target.kind == "pow" and target.args[1].args in ((make_symbol("+"),), (make_symbol("-"),)):
                target, direction = target.args[0], target.args[1].args[0].text
            expression, bound = self._build_bound(body, variable, real=True)
            return sympy.Limit(expression, bound, self.build(target), direction)
        raise InvalidExpressionError(f"{node.text} with these limits has no SymPy equivalent")

    def _build_derivative(self, product: Node) -> Expression | None:
        """Return d/dx applied to the factors after it, or None if `product` has no such factor."""
        for index, factor in enumerate(product.args[:-1]):
            if factor.text == "derivative" and factor.args[0].kind == "sym" and len(factor.args[1].args) == 2:
                operand = Node("mul", product.args[index + 1 :])
                expression, bound = self._build_bound(operand, factor.args[1].args[1], real=True)
                return sympy.Mul(*map(self.build, product.args[:index]), sympy.Derivative(expression, bound))
        return None


def _format_name(node: Node) -> str:
    """Return a symbol's name, such as x_1 or hat_x."""
    subscript = "".join(part.text for arg in node.args for part in arg.walk())
    return node.text.replace(" ", "_") + (f"_{subscript}" if subscript else "")


def _convert_expression(expression: Expression, nodes: Mapping[Expression, Node]) -> Node:
    """Return `expression` as a tree. `nodes` maps each SymPy symbol to the node that it was built from."""
    constants = {value: make_symbol(name) for name, value in _CONSTANTS.items()} | {
        -sympy.oo: make_negation(make_symbol("infty"))
    }
    if node := nodes.get(expression) or constants.get(expression):
        return node
    if expression.is_Rational:
        magnitude = make_number(abs(expression.p))
        magnitude = magnitude if expression.q == 1 else Node("div", (magnitude, make_number(expression.q)))
        return make_negation(magnitude) if expression < 0 else magnitude
    if expression.is_Piecewise:  # the generic case: the ratio of a geometric series is not 1, and the series converges
        generic = next(value for value, condition in expression.args if not isinstance(condition, sympy.Eq))
        return _convert_expression(generic, nodes)
    args = tuple(_convert_expression(arg, nodes) for arg in expression.args)
    if expression.is_Add or expression.is_Mul or expression.is_Pow:
        return Node("add" if expression.is_Add else "mul" if expression.is_Mul else "pow", args)
    if expression.func is sympy.gamma:
        return make_call("factorial", Node("add", (*args, make_negation(make_number(1)))))
    return make_call(_FUNCTION_NAMES[expression.func], *args)
