"""Arithmetic with resource limits: exact on fractions, and to 120 significant digits on all other values."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rewards.checker.tree import ComplexityError, InvalidExpressionError

Value = Any  # a Fraction, or an mpmath number or matrix
PRECISION_DIGITS = 120
NOISE_BITS = 330  # a result that is 100 decimal digits smaller than its terms is rounding error
MAX_ARGUMENT_BITS = 60  # for a larger argument, exp and sin lose too much precision
MAX_NUMERAL_DIGITS = 4000  # int() rejects strings of more than 4,300 digits
_thread_state = threading.local()


class BudgetExceededError(ComplexityError):
    """The computation exceeds its Budget, but may succeed with WORKER_BUDGET."""


@dataclass
class Budget:
    """Computation limits for one verdict. The defaults suffice for nearly every answer, and take under a second."""

    max_bits: int = 2**17  # the maximum bit length of a numerator or denominator
    remaining_steps: int = 20_000

    def spend_steps(self, steps: int = 1) -> None:
        """Subtract `steps` from the budget. Raises BudgetExceededError if too few remain."""
        self.remaining_steps -= steps
        if self.remaining_steps < 0:
            raise BudgetExceededError("evaluation exceeds the step limit")

    def check_bits(self, bits: int) -> None:
        """Charge for an operation on a number of `bits` bits. Raises ComplexityError if `bits` exceeds `max_bits`."""
        if bits > self.max_bits:
            error_type = BudgetExceededError if bits <= WORKER_BUDGET.max_bits else ComplexityError
            raise error_type(f"a number in it exceeds {self.max_bits:,} bits")
        self.spend_steps((bits // 4000) ** 2)


WORKER_BUDGET = Budget(max_bits=2**22, remaining_steps=10**9)  # use only in a worker process, which has a timeout


def get_context() -> Any:
    """Return this thread's mpmath context. Threads cannot share one, because its functions modify its precision."""
    if not hasattr(_thread_state, "context"):
        from mpmath import MPContext

        _thread_state.context = MPContext()
        _thread_state.context.dps = PRECISION_DIGITS
    return _thread_state.context


def is_matrix(value: Value) -> bool:
    """Return whether `value` is an mpmath matrix."""
    return not isinstance(value, Fraction) and isinstance(value, get_context().matrix)


def is_integer(value: Value) -> bool:
    """Return whether `value` is an exact integer."""
    return isinstance(value, Fraction) and value.denominator == 1


def to_mpmath(value: Value) -> Value:
    """Convert a Fraction to an mpmath number. Return any other value unchanged."""
    return get_context().mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value


def compute_norm(value: Value) -> Value:
    """Return the absolute value of a number, or the Frobenius norm of a matrix."""
    return get_context().mnorm(value, "f") if is_matrix(value) else abs(to_mpmath(value))


def remove_rounding_error(value: Value, scale: Value) -> Value:
    """Set `value`, or its imaginary part, to 0 if it is within the rounding error of terms of magnitude `scale`."""
    tolerance = get_context().ldexp(scale, -NOISE_BITS)
    if compute_norm(value) <= tolerance:
        return Fraction(0)
    return value.real if not is_matrix(value) and abs(value.imag) <= tolerance else value


def to_real(value: Value) -> Value | None:
    """Return `value` as a real number, or None if it is complex or a matrix."""
    if isinstance(value, Fraction):
        return value
    value = remove_rounding_error(value, compute_norm(value))
    return None if is_matrix(value) or value.imag else value


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def parse_numeral(text: str, budget: Budget) -> Fraction:
    """Return the exact value of a decimal numeral, which may have an exponent as in 1.5e3."""
    digits, _, exponent = text.lower().partition("e")
    if len(digits) > MAX_NUMERAL_DIGITS or len(exponent) > 10:
        raise ComplexityError(f"a numeral in it exceeds {MAX_NUMERAL_DIGITS:,} digits, or its exponent 10 digits")
    budget.check_bits(abs(int(exponent or 0)) * 4)
    return Fraction(int(text) if text.isdigit() else text)


def add_values(terms: Sequence[Value], budget: Budget) -> Value:
    """Return the sum of `terms`. A scalar that is added to a matrix stands for a multiple of the identity."""
    exact_sum = Fraction(0)
    for term in terms:
        if isinstance(term, Fraction):
            budget.check_bits(max(_count_bits(exact_sum), _count_bits(term)))
            exact_sum += term
    inexact_terms = [term for term in terms if not isinstance(term, Fraction)]
    if not inexact_terms:
        return exact_sum
    inexact_terms.append(to_mpmath(exact_sum))
    if matrix_size := next((term.rows for term in inexact_terms if is_matrix(term)), 0):
        budget.spend_steps(10 * len(inexact_terms))
        inexact_terms = [term if is_matrix(term) else get_context().eye(matrix_size) * term for term in inexact_terms]
    return remove_rounding_error(sum(inexact_terms[1:], inexact_terms[0]), max(map(compute_norm, inexact_terms)))


def multiply_values(left: Value, right: Value, budget: Budget) -> Value:
    """Return `left` times `right`, exactly if both are fractions."""
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        budget.check_bits(_count_bits(left) + _count_bits(right))
        return left * right
    budget.spend_steps(20 if is_matrix(left) or is_matrix(right) else 1)
    return to_mpmath(left) * to_mpmath(right)


def is_equal(left: Value, right: Value, budget: Budget) -> bool:
    """Return whether the values are equal: exactly for fractions, and otherwise up to rounding error."""
    if isinstance(left, Fraction) and isinstance(right, Fraction):
        return left == right
    return isinstance(difference := add_values([left, -right], budget), Fraction) and difference == 0


def compute_power(base: Value, exponent: Value, budget: Budget) -> Value:
    """Return `base` raised to `exponent`, exactly for a fraction and an integer."""
    if isinstance(base, Fraction) and is_integer(exponent):
        if abs(base) not in (0, 1):
            budget.check_bits(_count_bits(base) * abs(exponent.numerator))
        return base**exponent.numerator
    if isinstance(base, Fraction) and base < 0 and isinstance(exponent, Fraction) and exponent.denominator % 2:
        return compute_power(-base, exponent, budget) * (
            -1 if exponent.numerator % 2 else 1
            # An odd root of a negative number is the real root, not the principal one.
        )
    if base == 0:
        if to_mpmath(exponent).real <= 0:
            raise InvalidExpressionError("it divides by zero")
        return Fraction(0)
    budget.spend_steps(5)
    _check_argument(to_mpmath(exponent) * (1 + abs(get_context().mag(to_mpmath(base)))))
    result = get_context().power(to_mpmath(base), exponent.numerator if is_integer(exponent) else to_mpmath(exponent))
    return remove_rounding_error(result, abs(result))


def compute_floor(value: Value) -> Fraction:
    """Return the floor of a real `value`. A value within rounding error below an integer counts as that integer."""
    if isinstance(value, Fraction):
        return Fraction(math.floor(value))
    _check_argument(value)
    return Fraction(int(get_context().floor(value + get_context().ldexp(1, -NOISE_BITS // 2))))


def compute_factorial(value: Value, budget: Budget) -> Value:
    """Return `value`!, using the gamma function for a non-integer."""
    if is_integer(value):
        budget.check_bits(value.numerator * value.numerator.bit_length())
        return Fraction(math.factorial(value.numerator))
    budget.spend_steps(50)
    _check_argument(to_mpmath(value))
    return get_context().factorial(to_mpmath(value))


def apply_elementary(name: str, argument: Value, budget: Budget) -> Value:
    """Apply the mpmath function `name` to `argument`. Raises InvalidExpressionError at a singularity."""
    argument = to_mpmath(argument)
    budget.spend_steps(5)
    if name != "ln":
        _check_argument(argument)
    result = getattr(get_context(), name)(argument)
    if not get_context().isfinite(result) or (
        name in ("tan", "cot", "sec", "csc") and get_context().mag(result) > NOISE_BITS
    ):
        raise InvalidExpressionError(f"{name} is undefined at this argument")
    return remove_rounding_error(result, abs(result) if name == "exp" else min(1, abs(argument)))


def _check_argument(value: Value) -> None:
    if get_context().mag(value) > MAX_ARGUMENT_BITS:
        raise ComplexityError(f"a function argument or exponent in it exceeds 2^{MAX_ARGUMENT_BITS}")
