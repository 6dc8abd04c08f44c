"""Numerical evaluation of a parse tree at a pseudo-random point, for probabilistic identity testing.

Two expressions that agree at several such points are equal with high probability. A bold symbol is a random matrix, so
it does not commute. An uninterpreted function, such as f in f(x), returns a pseudo-random value that depends on its
name and on the values of its arguments.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from hashlib import blake2b

from rewards.checker import arithmetic
from rewards.checker.arithmetic import Budget, Value, get_context, is_integer, is_matrix, to_mpmath
from rewards.checker.tree import EMPTY, InvalidExpressionError, Node, make_symbol, split_differential

MATRIX_SIZE = 3  # 2 x 2 matrices satisfy polynomial identities that larger matrices do not
_ELEMENTARY_FUNCTIONS = {
    "sin",
    "cos",
    "tan",
    "cot",
    "sec",
    "csc",
    "sinh",
    "cosh",
    "tanh",
    "coth",
    "asin",
    "acos",
    "atan",
    "acot",
}
_ELEMENTARY_FUNCTIONS |= {"exp", "ln"}
_COMMUTATIVE_FUNCTIONS = {"max", "min", "gcd", "lcm", "∩", "⊙", "∧", "∨", "⊕"}
_INTEGER_SYMBOLS = frozenset("abcdjklmnpqrKLMN")


@dataclass
class PointEvaluator:
    """Evaluates trees at the point that `seed` selects. `bindings` overrides the values of specific symbols."""

    seed: int
    budget: Budget
    is_bold: Callable[[Node], bool] = lambda node: False
    domain: str = "positive"  # of scalar symbols: "positive", "signed", "complex" or "integer"
    bindings: dict[Node, Value] = field(default_factory=dict)

    def evaluate(self, node: Node) -> Value:
        """Return the value of `node`. Raises InvalidExpressionError if it is undefined at this point."""
        self.budget.spend_steps()
        try:
            return self._evaluate_node(node)
        except (ZeroDivisionError, ValueError) as error:
            raise InvalidExpressionError("its value is undefined") from error

    def _evaluate_node(self, node: Node) -> Value:
        match node.kind:
            case "num":
                return arithmetic.parse_numeral(node.text, self.budget)
            case "sym":
                return self._evaluate_symbol(node)
            case "add":
                return arithmetic.add_values([self.evaluate(term) for term in node.args], self.budget)
            case "neg":
                return -self.evaluate(node.args[0])
            case "mul":
                return reduce(self._multiply, map(self.evaluate, node.args))
            case "div":
                return self._divide(*map(self.evaluate, node.args))
            case "pow":
                return self._evaluate_power(*node.args)
            case "call":
                return self._evaluate_call(node)
            case "big":
                return self._evaluate_big_operator(node)
            case "set" if len(node.args) == 1:  # braces used for grouping
                return self.evaluate(node.args[0])
            case "apply":
                head, *arguments = map(self.evaluate, node.args)
                return self._sample_value(("apply", *map(self._format_key, [head, *arguments])), is_matrix(head))
        return self._apply_uninterpreted(
            (node.kind, node.text), [self.evaluate(arg) for arg in node.args], node.kind == "matrix"
        )

    def _multiply(self, left: Value, right: Value) -> Value:
        return arithmetic.multiply_values(left, right, self.budget)

    def _divide(self, numerator: Value, denominator: Value) -> Value:
        return self._multiply(numerator, denominator**-1)

    def _evaluate_symbol(self, node: Node) -> Value:
        non_bold = node._replace(bold=False)
        if non_bold in self.bindings:
            return self.bindings[non_bold]
        if self.is_bold(node):
            return self._sample_value(self._get_identity(node), matrix=True)
        if not node.args and node.text in ("pi", "e", "i"):
            return {"pi": +get_context().pi, "e": +get_context().e, "i": get_context().j}[node.text]
        if self.domain == "integer" and node.text in _INTEGER_SYMBOLS:
            return Fraction(1 + self._hash_key(self._get_identity(node)) % 40)
        return self._sample_value(self._get_identity(node))

    def _get_identity(self, node: Node) -> Hashable:
        """Return the key that identifies a symbol or subscript. Its letters are a sequence, not a product."""
        if node.kind == "sym" and node._replace(bold=False) not in self.bindings:
            return (node.text, *map(self._get_identity, node.args))
        if node.kind in ("mul", "list", "set", "rel") or node.text == "name":
            return (node.text if node.kind == "rel" else "", *map(self._get_identity, node.args))
        return self._format_key(self.evaluate(node))

    def _evaluate_power(self, base_node: Node, exponent_node: Node) -> Value:
        base = self.evaluate(base_node)
        superscript = exponent_node.text if exponent_node.kind == "sym" and not exponent_node.args else ""
        if superscript == "*":
            return base.conjugate()
        if is_matrix(base) and superscript in ("T", "top", "H"):
            return base.H if superscript == "H" else base.T
        if exponent_node.kind in ("set", "list") or exponent_node.text in ("label", "name"):
            return self._apply_uninterpreted(("label", self._get_identity(exponent_node)), [base])
        exponent = self.evaluate(exponent_node)
        if is_matrix(base) and is_integer(exponent) and abs(exponent) <= 16:
            self.budget.spend_steps(100)
            return base**exponent.numerator
        if base_node == make_symbol("e") and not is_matrix(base):
            return self._apply_function("exp", [exponent])
        if is_matrix(base) or is_matrix(exponent):
            return self._apply_uninterpreted("pow", [base, exponent])
        return arithmetic.compute_power(base, exponent, self.budget)

    def _evaluate_call(self, node: Node) -> Value:
        if node.text == "name":
            return self._sample_value(self._get_identity(node))
        if node.text == "entry":
            return self._apply_uninterpreted(("entry", self._get_identity(node.args[1])), [self.evaluate(node.args[0])])
        arguments = [self.evaluate(arg) for arg in node.args]
        if node.text == "×":
            pairs = zip(node.args, arguments, strict=True)
            if not all(
                arg.text.startswith("vec ") or (is_matrix(value) and arg.text.islower()) for arg, value in pairs
            ):
                return self._multiply(*arguments)
        if (
            node.text in ("max", "min")
            and node.is_constant
            and all(arithmetic.to_real(value) is not None for value in arguments)
        ):
            return (max if node.text == "max" else min)(
                arguments, key=lambda value: to_mpmath(arithmetic.to_real(value))
            )
        return self._apply_function(node.text, arguments)

    def _apply_function(self, name: str, arguments: list[Value]) -> Value:
        are_integers = all(map(is_integer, arguments))
        match name, arguments:
            case "product", _:
                return reduce(self._multiply, arguments)
            case "abs", [x]:
                return abs(x) if isinstance(x, Fraction) else arithmetic.compute_norm(x)
            case "norm", [x, *norm_type]:  # each norm type is a different multiple of the Frobenius norm
                return arithmetic.compute_norm(x) * abs(to_mpmath(self._apply_uninterpreted("norm", norm_type)))
            case "tr", [x] if is_matrix(x):
                return sum(x[i, i] for i in range(x.rows))
            case "det", [x] if is_matrix(x):
                self.budget.spend_steps(100)
                return get_context().det(x) or Fraction(0)
            case _ if any(map(is_matrix, arguments)):
                pass
            case "root", [x, degree]:
                return arithmetic.compute_power(x, degree**-1, self.budget)
            case _, [x] if name in _ELEMENTARY_FUNCTIONS:
                return arithmetic.apply_elementary(name, x, self.budget)
            case ("log", [_] | [_, _]) | ("lg", [_]):  # the optional second argument of log is the base
                operands = [*arguments, Fraction(10)] if name == "lg" else arguments
                return reduce(self._divide, [arithmetic.apply_elementary("ln", x, self.budget) for x in operands])
            case "%", [x]:
                return x / 100
            case "°", [x]:
                return self._multiply(x / 180, +get_context().pi)
            case "Re", [x]:
                return x.real if x.imag else x
            case "Im", [x]:
                return x.imag or Fraction(0)
            case "floor" | "ceil", [x] if (x := arithmetic.to_real(x)) is not None:
                return arithmetic.compute_floor(x) if name == "floor" else -arithmetic.compute_floor(-x)
            case "factorial", [x]:
                return arithmetic.compute_factorial(x, self.budget)
            case "binom", [n, k] if are_integers and 0 <= n < k:
                return Fraction(0)
            case "binom", [n, k]:
                difference = arithmetic.add_values([n, -k], self.budget)
                return reduce(self._divide, (arithmetic.compute_factorial(x, self.budget) for x in (n, k, difference)))
            case "mod", [x, modulus] if are_integers:
                return x % modulus
            case "gcd" | "lcm", _ if are_integers:
                self.budget.check_bits(sum(x.numerator.bit_length() for x in arguments))
                return Fraction(getattr(math, name)(*(x.numerator for x in arguments)))
        if name in _COMMUTATIVE_FUNCTIONS:
            arguments = sorted(arguments, key=self._format_key)
        return self._apply_uninterpreted(name, arguments)

    def _evaluate_big_operator(self, node: Node) -> Value:
        """Evaluate a sum, product, integral or limit so that the result does not depend on the name of its index."""
        lower, upper, body = node.args
        index = next((n._replace(bold=False) for n in lower.walk() if n.kind == "sym" and n.text != "forall"), EMPTY)
        if node.text in ("int", "iint", "oint"):
            index, body = split_differential(body)
        has_constant_limits = (
            lower.kind == "rel"
            and lower.text == "="
            and lower.args[1].is_constant
            and upper.is_constant
            and body != EMPTY
        )
        if has_constant_limits and node.text in ("sum", "prod"):
            first, last = self.evaluate(lower.args[1]), self.evaluate(upper)
            if is_integer(first) and is_integer(last):
                self.budget.spend_steps(max(0, int(last - first)))
                terms = [
                    self._bind_variable(index, Fraction(k)).evaluate(body) for k in range(int(first), int(last) + 1)
                ]
                return (
                    arithmetic.add_values(terms, self.budget)
                    if node.text == "sum"
                    else reduce(self._multiply, terms, Fraction(1))
                )

        # If the range cannot be enumerated, sample the index at two pseudo-random values seeded by the range.
        is_index_used = any(part._replace(bold=False) == index for part in body.walk())
        renamed_evaluator = self._bind_variable(index if is_index_used else EMPTY, self._sample_value("index"))
        range_key = (node.text, renamed_evaluator._get_identity(lower), renamed_evaluator._get_identity(upper))
        samples = [self._bind_variable(index, self._sample_value((range_key, k))).evaluate(body) for k in range(2)]
        if node.text in ("sum", "int", "iint", "oint"):
            weighted = [
                self._multiply(self._sample_value((range_key, "weight", k)), sample) for k, sample in enumerate(samples)
            ]
            return arithmetic.add_values(weighted, self.budget)
        return self._apply_uninterpreted(range_key, samples)

    def _bind_variable(self, index: Node, value: Value) -> "PointEvaluator":
        return PointEvaluator(self.seed, self.budget, self.is_bold, self.domain, self.bindings | {index: value})

    def _apply_uninterpreted(self, name: Hashable, arguments: list[Value], matrix: bool = False) -> Value:
        """Return a pseudo-random value determined by `name` and `arguments`, which is a matrix if an argument is."""
        return self._sample_value((name, *map(self._format_key, arguments)), matrix or any(map(is_matrix, arguments)))

    def _format_key(self, value: Value) -> str:
        """Return a hash key that is the same for values that differ only by rounding error."""
        if is_integer(value) and abs(value) < 10**30:
            return f"{value}.0"
        self.budget.spend_steps(3)
        if is_matrix(value):
            value = get_context().fsum(entry / (7 + index) for index, entry in enumerate(value))
        value = to_mpmath(value)
        return get_context().nstr(to_mpmath(arithmetic.remove_rounding_error(value, abs(value))), 90, max_fixed=31)

    def _hash_key(self, key: Hashable) -> int:
        return int.from_bytes(blake2b(repr((self.seed, key)).encode(), digest_size=48).digest())

    def _sample_value(self, key: Hashable, matrix: bool = False) -> Value:
        """Return a pseudo-random value in `domain`, or a complex matrix, determined by `seed` and `key`."""
        bits = self._hash_key(key)
        if matrix:
            self.budget.spend_steps(10)
            parts = ((bits >> 20 * index) % 2**20 / 2**19 - 1 for index in range(2 * MATRIX_SIZE**2))
            indices = range(MATRIX_SIZE)
            return get_context().matrix([[complex(next(parts), next(parts)) for _ in indices] for _ in indices])
        value = Fraction(2**28 + bits % 2**31, 2**30)  # from 1/4 to 9/4
        if self.domain == "complex":  # a small angle keeps roots and logarithms away from their branch cuts
            return to_mpmath(value) * get_context().mpc(1, ((bits >> 32) % 2**20 / 2**20 - 0.5) / 2)
        if self.domain == "signed":
            return value * (1, -1, 30, -30, 10**6, -(10**6))[(self.seed if self.seed < 9 else bits >> 32) % 6]
        return value
