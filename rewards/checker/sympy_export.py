"""Convert an answer's text to a SymPy expression, for use in custom reward functions."""

from typing import Any

from rewards import workers
from rewards.checker.answers import parse_answer
from rewards.checker.calculus import run_sympy
from rewards.checker.tree import ComplexityError, InvalidExpressionError


def to_sympy(text: str) -> Any:
    """Return the SymPy object for `text`, which is one answer in LaTeX, plain text or Unicode.

    A worker process builds it from the checker's parse tree, so `text` is never executed and cannot hang the call.
    Raises ValueError if `text` is not mathematics, has a unit, has no SymPy equivalent, or exceeds a limit.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, but has type {type(text).__name__}.")
    try:
        interpretations = parse_answer(text, is_gold=True).interpretations
        if not interpretations:
            raise InvalidExpressionError("it is not a mathematical expression")
        if interpretations[0].unit:
            raise InvalidExpressionError(f"it has the unit {interpretations[0].unit!r}")
        return run_sympy("convert_tree", interpretations[0].tree)
    except (InvalidExpressionError, ComplexityError, workers.ResourceLimitError, RecursionError) as error:
        raise ValueError(f"Cannot convert {text!r:.60} to SymPy: {error}.") from None
