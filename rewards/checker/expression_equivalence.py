"""Equivalence of two scalar or matrix expressions, by numerical evaluation with rounding and tolerances."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from rewards.checker import arithmetic
from rewards.checker.arithmetic import Budget, Value, is_integer, to_mpmath
from rewards.checker.criteria import Criteria
from rewards.checker.evaluation import PointEvaluator
from rewards.checker.forms import is_literal, is_scientific, is_unevaluated_number, strip_suffix
from rewards.checker.tree import INFINITY, InvalidExpressionError, Node, collect_symbols, make_difference, make_symbol

_I, _J = make_symbol("i"), make_symbol("j")
_EXACT_DECIMALS = ("5", "25", "75", "125", "375", "625", "875")  # halves, quarters and eighths are rarely rounded


class ExpressionComparator:
    """Compares subexpressions of one gold and one answer. Symbols that are bold in the gold are matrices."""

    def __init__(self, gold: Node, criteria: Criteria, budget: Budget) -> None:
        self.criteria, self.budget = criteria, budget
        symbols = [node for node in gold.walk() if node.kind == "sym"]
        self._bold_names = {node.text for node in symbols if node.bold}
        self._scalar_symbols = {(node.text, node.args) for node in symbols} - {
            (node.text, node.args) for node in symbols if node.bold
        }

    def is_equivalent(self, gold: Node, answer: Node) -> bool:
        """Return whether `answer` has the value of `gold` under the criteria."""
        if self.criteria.worked_out and is_literal(strip_suffix(gold)) and is_unevaluated_number(answer):
            return False
        gold_symbols, answer_symbols = ({part for part in node.walk() if part.kind == "sym"} for node in (gold, answer))
        if INFINITY in gold_symbols ^ answer_symbols:
            return False
        is_index = any(part.args and {_I, _J} & set(part.walk()) for part in gold_symbols | answer_symbols)
        # Engineers write the imaginary unit as j, unless i or j is a subscript or one side uses both.
        if (
            not is_index
            and gold.kind != "sym"
            and {_I, _J} & gold_symbols != {_I, _J} != {_I, _J} & answer_symbols
            and _J in gold_symbols ^ answer_symbols
        ):
            gold, answer = gold.substitute({_J: _I}), answer.substitute({_J: _I})
        try:
            if gold.is_constant and answer.is_constant and not self._bold_names:
                return self._is_same_number(gold, answer)
            points = self._sample_points(gold, answer)
            return all(
                arithmetic.is_equal(point.evaluate(gold), point.evaluate(answer), self.budget) for point in points
            )
        except InvalidExpressionError:
            return False

    def has_counterexample(self, gold: Node, answer: Node) -> bool:
        """Return whether both expressions are defined and differ at some sampled point."""
        try:
            return any(
                not arithmetic.is_equal(point.evaluate(gold), point.evaluate(answer), self.budget)
                for point in self._sample_points(gold, answer)
            )
        except InvalidExpressionError:
            return False

    def find_constant_ratio(self, gold: Node, answer: Node) -> Value | None:
        """Return the nonzero constant c with `gold` = c * `answer`, or None if there is none."""
        try:
            ratios = [point.evaluate(Node("div", (gold, answer))) for point in self._sample_points(gold, answer)]
        except InvalidExpressionError:
            return None
        first = ratios[0][0, 0] if arithmetic.is_matrix(ratios[0]) else ratios[0]
        return first if first != 0 and all(arithmetic.is_equal(first, ratio, self.budget) for ratio in ratios) else None

    def has_constant_difference(self, gold: Node, answer: Node, variable: Node) -> bool:
        """Return whether `gold` - `answer` is independent of `variable`."""
        difference = make_difference(gold, answer)
        try:
            points = list(self._sample_points(gold, answer))
            samples = [
                replace(points[0], bindings={variable: point.evaluate(variable)}).evaluate(difference)
                for point in points
            ]
        except InvalidExpressionError:
            return False
        return all(arithmetic.is_equal(samples[0], sample, self.budget) for sample in samples[1:])

    def is_less(self, left: Node, right: Node) -> bool:
        """Return whether the constants `left` and `right` are real, and `left` is the smaller."""
        try:
            difference = arithmetic.to_real(PointEvaluator(0, self.budget).evaluate(make_difference(left, right)))
        except InvalidExpressionError:
            return False
        return difference is not None and difference < 0

    def is_proportion(self, node: Node) -> bool:
        """Return whether `node` is a constant with a magnitude of at most 1, other than 0."""
        try:
            return node.is_constant and 0 < arithmetic.compute_norm(PointEvaluator(0, self.budget).evaluate(node)) <= 1
        except InvalidExpressionError:
            return False

    def _is_bold(self, node: Node) -> bool:
        return node.text in self._bold_names and (node.text, node.args) not in self._scalar_symbols

    def _sample_points(self, *trees: Node) -> Iterator[PointEvaluator]:
        """Yield the evaluation points.

        Symbols are positive, as in most physics. They are integer, complex or signed if `trees` contain an operation
        such as floor, conjugation or abs, for which positive reals would not expose a difference.
        """
        nodes = [node for tree in trees for node in tree.walk()]
        names = {node.text for node in nodes}
        bases = [node.args[0] for node in nodes if node.kind == "pow"]
        if names & {"floor", "ceil", "mod", "gcd", "lcm"} or any(
            base.kind == "neg" and base.is_constant for base in bases
        ):
            domains = ["integer"] * 24
        elif self._bold_names or names & {"*", "Re", "Im"} or any(base.text == "abs" for base in bases):
            domains = ["complex"] * 2
        else:
            domains = ["positive"] * 3
            if "abs" in names or _has_implicit_absolute_value(trees):
                domains += ["signed"] * 18
        return (PointEvaluator(seed, self.budget, self._is_bold, domain) for seed, domain in enumerate(domains))

    def _is_same_number(self, gold_node: Node, answer_node: Node) -> bool:
        """Return whether two constants are equal, congruent, within tolerance, or one is the other rounded."""
        criteria = self.criteria
        point = PointEvaluator(0, self.budget)
        gold, answer = point.evaluate(gold_node), point.evaluate(answer_node)
        if arithmetic.is_equal(gold, answer, self.budget):
            return True
        if criteria.modulus and is_integer(gold) and is_integer(answer):
            return (gold - answer) % criteria.modulus == 0
        gold, answer = arithmetic.to_real(gold), arithmetic.to_real(answer)
        if gold is None or answer is None or any(INFINITY in node.walk() for node in (gold_node, answer_node)):
            return False
        if criteria.abs_tol or criteria.rel_tol:
            error = abs(arithmetic.add_values([gold, -answer], self.budget))
            relative_limit = arithmetic.multiply_values(Fraction(str(criteria.rel_tol)), abs(gold), self.budget)
            if _is_at_most(error, Fraction(str(criteria.abs_tol))) or _is_at_most(error, relative_limit):
                return True
        if is_integer(gold) and not is_scientific(gold_node):
            return False
        is_measurement = criteria.is_measurement or is_scientific(gold_node)
        if self._is_rounded_to(answer, gold, gold_node) and not criteria.is_rounding_requested:
            return is_measurement or _get_mantissa(gold_node).partition(".")[2] not in _EXACT_DECIMALS
        is_exact = _has_short_expansion(gold) and not is_measurement
        is_trivial = abs(answer) == 1 and not is_measurement  # a constant 1.00 would match every probability near 1
        return not (is_exact or is_trivial) and self._is_rounded_to(gold, answer, answer_node)

    def _is_rounded_to(self, value: Value, decimal: Value, decimal_node: Node) -> bool:
        """Return whether `value`, rounded to the precision of `decimal_node`, is `decimal`. A tie never matches."""
        digits = _get_mantissa(decimal_node)
        if self.criteria.rounding is None or "." not in digits or not isinstance(decimal, Fraction):
            return False
        significant_digits = Decimal(digits).as_tuple().digits
        if len(significant_digits) < self.criteria.rounding or decimal == 0:
            return False
        last_digit_unit = decimal / int("".join(map(str, significant_digits)))
        scaled_value = arithmetic.multiply_values(value, 1 / last_digit_unit, self.budget)
        error = arithmetic.add_values([scaled_value, -decimal / last_digit_unit], self.budget)
        return not _is_at_most(Fraction(1, 2), abs(error))


def _is_at_most(left: Value, right: Value) -> bool:
    is_exact = isinstance(left, Fraction) and isinstance(right, Fraction)
    return left <= right if is_exact else to_mpmath(left) <= to_mpmath(right)


def _has_short_expansion(value: Value) -> bool:
    """Return whether `value` is a terminating decimal with at most 4 decimal digits or 6 significant digits."""
    if not isinstance(value, Fraction) or 10**30 % value.denominator:
        return False
    digits = abs(value.numerator) * 10**30 // value.denominator
    return 10**4 % value.denominator == 0 or (digits < 10**40 and len(str(digits).rstrip("0")) <= 6)


def _get_mantissa(node: Node) -> str:
    """Return the mantissa of a number that is written as one decimal, or an empty string for any other node."""
    node = node.unsigned
    if node.text == "%" or (node.kind == "mul" and is_scientific(node)):
        node = node.args[0]
    return node.text.lower().partition("e")[0] if node.kind == "num" else ""


def _has_sign_dependent_call(tree: Node) -> bool:
    """Return whether `tree` applies a root or an inverse trigonometric function to a symbol that may be negative."""
    operands = [
        node.args[0]
        for node in tree.walk()
        if (node.kind == "call" and node.text in ("root", "asin", "acos", "atan"))
        or (node.kind == "pow" and (node.args[1].unsigned.kind == "div" or "." in node.args[1].unsigned.text))
    ]
    return not all(operand.is_constant for operand in operands)


def _has_implicit_absolute_value(trees: Sequence[Node]) -> bool:
    """Return whether only one tree has a root of a symbol, as with sqrt(x^2) and x.

    A root of a product of physical quantities, such as sqrt(2 pi sigma^2), is exempt because they are positive.
    """
    with_calls = list(filter(_has_sign_dependent_call, trees))
    if len(with_calls) != 1:
        return False
    radicands = [node.args[0] for node in with_calls[0].walk() if node.text == "root" and not node.is_constant]
    is_product = bool(radicands) and all(radicand.kind in ("mul", "div") for radicand in radicands)
    return not is_product or any(node.text in ("x", "y", "z") for node in collect_symbols(*radicands))
