"""Generator of five types of school maths problem, each with an integer answer."""

import re
from collections.abc import Iterator
from random import Random
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from grpo.config.fields import PositiveInt, ensure_list
from grpo.data.generators.arithmetic import OPERATIONS
from grpo.data.generators.common import ProblemGenerator, Split

NAMES = ("Ana", "Bo", "Chidi", "Dana", "Emre", "Farah", "Goran", "Hana")
GeneratedProblem = tuple[str, int, str]  # the statement, the answer and the solution idea


def _generate_arithmetic(rng: Random, largest: int) -> GeneratedProblem:
    left, right, symbol = rng.randint(1, largest), rng.randint(1, largest), rng.choice("+-*/")
    if symbol == "/":
        return f"What is {left * right} / {right}?", left, f"{left * right} / {right} = {left}."
    value = OPERATIONS[symbol](left, right)
    return f"What is {left} {symbol} {right}?", value, f"{left} {symbol} {right} = {value}."


def _generate_multi_step(rng: Random, largest: int) -> GeneratedProblem:
    value = rng.randint(1, largest)
    text, steps = str(value), []
    for step in range(rng.randint(2, 3)):
        symbol = rng.choice("+-*")
        other = rng.randint(2, 9) if symbol == "*" else rng.randint(1, largest)
        steps.append(f"{value} {symbol} {other} = {OPERATIONS[symbol](value, other)}")
        text, value = f"{f'({text})' if step else text} {symbol} {other}", OPERATIONS[symbol](value, other)
    return f"What is {text}?", value, ", then ".join(steps) + "."


def _format_term(factor: int, symbol: str = "") -> str:
    digits = "" if abs(factor) == 1 and symbol else abs(factor)
    return f" {'-' if factor < 0 else '+'} {digits}{symbol}" if factor else ""


def _generate_equation(rng: Random, largest: int) -> GeneratedProblem:
    root, slope, offset = rng.randint(-largest, largest), rng.randint(2, 9), rng.randint(-largest, largest)
    return (
        f"Solve for x: {slope}x{_format_term(offset)} = {slope * root + offset}",
        root,
        f"{slope}x = {slope * root}, so x = {root}.",
    )


def _generate_quadratic(rng: Random, largest: int) -> GeneratedProblem:
    low, high = sorted(rng.sample(range(-largest, largest + 1), 2))
    root_name, root = rng.choice([("smaller", low), ("larger", high)])
    solution_idea = f"The roots add up to {low + high} and multiply to {low * high}, so they are {low} and {high}."
    return (
        f"Find the {root_name} root of x^2{_format_term(-low - high, 'x')}{_format_term(low * high)} = 0",
        root,
        solution_idea,
    )


def _generate_word_problem(rng: Random, largest: int) -> GeneratedProblem:
    name, rate, count, extra = rng.choice(NAMES), rng.randint(2, largest), rng.randint(2, 12), rng.randint(2, largest)
    stories = [
        (
            f"{name} earns {rate} dollars an hour and works {count} hours. How much is that?",
            rate * count,
            f"{rate} * {count}",
        ),
        (
            f"A train travels {rate * count} miles in {count} hours. How many miles is that an hour?",
            rate,
            f"{rate * count} / {count}",
        ),
        (
            f"{name} buys {count} books at {rate} dollars each and a pen for {extra}. What is the total?",
            count * rate + extra,
            f"{count} * {rate} + {extra}",
        ),
        (f"{name} has {rate + extra} apples and sells {extra}. How many are left?", rate, f"{rate + extra} - {extra}"),
    ]
    story, answer, calculation = rng.choice(stories)
    return story, answer, f"{calculation} = {answer}."


TYPES = {
    "arithmetic": _generate_arithmetic,
    "multi_step": _generate_multi_step,
    "equation": _generate_equation,
    "word_problem": _generate_word_problem,
    "quadratic": _generate_quadratic,
}
KNOWLEDGE_POINTS = {
    "arithmetic": "Arithmetic->One operation",
    "multi_step": "Arithmetic->Order of operations",
    "word_problem": "Arithmetic->Word problems",
    "equation": "Algebra->Linear equations",
    "quadratic": "Algebra->Quadratic equations",
}
ProblemType = Literal["arithmetic", "multi_step", "equation", "word_problem", "quadratic"]


class SchoolGenerator(ProblemGenerator):
    """Generates arithmetic, multi-step expressions, linear equations, word problems and quadratics."""

    types: Annotated[list[ProblemType], BeforeValidator(ensure_list)] = Field(list(TYPES), min_length=1)  # type: ignore[arg-type]
    largest: PositiveInt = Field(50, ge=3, le=10**9)  # the maximum operand

    def generate_rows(self, split: Split) -> Iterator[dict[str, Any]]:
        """Yield the rows of `split`."""
        rng = Random(self.seed)

        def draw_row() -> tuple[str, dict[str, Any]]:
            problem_type = rng.choice(self.types)
            problem, answer, solution_idea = TYPES[problem_type](rng, self.largest)
            # The split key ignores wording, because a paraphrase with the same numbers would leak the answer.
            numbers = sorted(re.findall(r"\d+", problem))
            row = {"problem": problem, "answer": str(answer), "type": problem_type}
            return f"{problem_type}{numbers}", row | {
                "solution_idea": solution_idea,
                "knowledge_points": [KNOWLEDGE_POINTS[problem_type]],
            }

        return self.draw_distinct_rows(split, draw_row)
