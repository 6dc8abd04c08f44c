"""The interface to SymPy, which runs in a worker process with a timeout and a memory limit."""

from functools import lru_cache, partial
from typing import Any

from rewards import workers
from rewards.checker.tree import EMPTY, INFINITY, InvalidExpressionError, Node

SYMPY_TIMEOUT_SECONDS = 2.0
SYMPY_MODULES = ("rewards.checker.symbolic",)
_UNSUPPORTED_KINDS = ("apply", "matrix", "pm")


def needs_sympy(tree: Node) -> bool:
    """Return whether `tree` has an operator that only SymPy can evaluate, and no operand that it cannot."""
    operators = [node for node in tree.walk() if node.kind == "big" or _is_derivative_operator(node)]
    if all(map(_is_finite_series, operators)) or any(node.bold for node in tree.walk()):
        return False
    # Inside a larger expression, an indefinite integral has no unique value.
    sides = tree.args if tree.kind == "rel" else (tree,)
    if any(node.text == "int" and node.args[0] == EMPTY and node not in sides for node in operators):
        return False
    return all(_is_supported(operator) for operator in operators if operator.kind == "big")


def _is_derivative_operator(node: Node) -> bool:
    return node.text == "derivative" and node.args[0].kind == "sym"  # d/dx, but not dy/dx


def _is_finite_series(operator: Node) -> bool:
    """Return whether `operator` is a sum or product with finite constant limits, which PointEvaluator computes."""
    lower, upper = operator.args[:2]
    has_constant_limits = lower.text == "=" and lower.args[1].is_constant and upper.is_constant
    return operator.text in ("sum", "prod") and has_constant_limits and INFINITY not in (*lower.walk(), *upper.walk())


def _is_supported(operator: Node) -> bool:
    lower, upper, body = operator.args
    if body == EMPTY or any(node.kind in _UNSUPPORTED_KINDS for node in body.walk()):
        return False
    if operator.text in ("sum", "prod"):
        is_indexed = any(node.kind == "sym" and set(lower.args[:1]) & set(node.args) for node in body.walk())
        return lower.text == "=" and upper != EMPTY and not is_indexed
    if operator.text == "lim":
        return lower.text == "→"
    return operator.text == "int" and (lower == EMPTY) == (upper == EMPTY)


@lru_cache(maxsize=4096)
def find_closed_form(tree: Node) -> Node | None:
    """Return `tree` with its operators evaluated, or None if one has no closed form.

    Raises workers.ResourceLimitError if SymPy exceeds its timeout or memory limit.
    """
    try:
        return run_sympy("evaluate_operators", tree)
    except InvalidExpressionError:
        return None


def run_sympy(function_name: str, tree: Node) -> Any:
    """Call the function `function_name` of rewards.checker.symbolic on `tree` in a worker process."""
    return workers.run_in_worker(
        partial(_call_symbolic, function_name, tree), SYMPY_TIMEOUT_SECONDS, preload=SYMPY_MODULES
    )


def _call_symbolic(function_name: str, tree: Node) -> Any:
    from rewards.checker import symbolic

    return getattr(symbolic, function_name)(tree)
