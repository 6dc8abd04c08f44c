"""Generated answers and solution steps are verified independently, from the problem text."""

import re
from collections import Counter
from fractions import Fraction
from random import Random

import pytest
import sympy
from scipy.stats import chisquare

from grpo.cli import main
from grpo.data.generators import ArithmeticGenerator, MultiplicationGenerator, SchoolGenerator
from grpo.data.generators.multiplication import write_worked_solution
from grpo.errors import InputError
from rewards import grade
from tests.helpers.models import read_jsonl
from tests.helpers.multiplication import check_worked_solution, extract_integers


@pytest.mark.parametrize(
    "build_generator",
    [
        *(
            lambda seed, digits=digits: ArithmeticGenerator(digits=digits, operators="+-*", seed=seed)
            for digits in (1, 2, 5)
        ),
        lambda seed: SchoolGenerator(seed=seed),
        lambda seed: MultiplicationGenerator(digits=(1, 2), seed=seed),
    ],
)
def test_evaluation_problems_never_occur_in_training(build_generator):
    def collect_keys(split, seed):
        return {
            (row.get("type"), *sorted(extract_integers(row["problem"])))
            for row in build_generator(seed).generate_rows(split)
        }

    assert not collect_keys("train", 0) & collect_keys("eval", 1)
    assert collect_keys("eval", 0) == collect_keys("eval", 0) and len(collect_keys("eval", 0)) > 5


def test_arithmetic_answers_are_correct_and_eval_parts_are_disjoint():
    assert all(
        eval(row["problem"][8:-1]) == int(row["answer"])
        for row in ArithmeticGenerator(operators="+-*").generate_rows("train")
    )
    validation, test = (
        {row["problem"] for row in ArithmeticGenerator(part=p).generate_rows("eval")} for p in ("validation", "test")
    )
    assert len(validation) == len(test) == 200 and not validation & test
    with pytest.raises(InputError, match="only about"):
        list(ArithmeticGenerator(digits=1, size=1000).generate_rows("train"))


def solve_problem(problem):
    if problem.startswith("What is"):
        return sympy.sympify(problem[8:-1])
    if match := re.search(r"(?:x: |root of )(.*) = (.*)", problem):
        left = re.sub(r"(\d)x", r"\1*x", match[1]).replace("^", "**")
        return (min if "smaller" in problem else max)(sympy.solve(sympy.sympify(left) - int(match[2])))
    a, b, *rest = extract_integers(problem)
    formulas = {"earns": a * b, "travels": Fraction(a, b), "buys": a * b + sum(rest), "sells": a - b}
    return next(value for word, value in formulas.items() if word in problem)


def test_school_answers_are_correct():
    rows = list(SchoolGenerator(size=300, seed=3).generate_rows("train"))
    assert len(Counter(row["type"] for row in rows)) == 5
    assert [row for row in rows if solve_problem(row["problem"]) != int(row["answer"])] == []


@pytest.mark.parametrize(("name", "counts"), [("4-6", range(4, 7)), ("3-7", range(3, 8)), ("large", range(3, 16))])
def test_multiplication_is_correct_and_digit_counts_are_uniform(name, counts):
    rows = list(MultiplicationGenerator(set=name, size=3000).generate_rows("train"))
    length_counts = Counter(len(str(number)) for row in rows for number in extract_integers(row["problem"]))
    assert sorted(length_counts) == list(counts) and chisquare(list(length_counts.values())).pvalue > 0.001
    for row in rows[:500]:
        assert row["estimated"] == (max(extract_integers(row["problem"])) >= 10**9)
        if row["estimated"]:
            assert grade(row["solution"], row["answer"], rel_tol=0.1, worked_out=False).correct
        else:
            check_worked_solution(row)


def test_out_of_task_operands_are_long_and_solution_wording_varies():
    assert {
        max(row["digits"].split("x")) for row in MultiplicationGenerator(set="out_of_task").generate_rows("eval")
    } == {"8", "9"}
    sentences = [re.split(r"\.\s", write_worked_solution(4728, 3659, Random(seed))) for seed in range(300)]
    assert sympy.prod(len(set(variants)) for variants in zip(*sentences, strict=True)) > 10**9


def test_generate_command_writes_rows_and_does_not_overwrite(tmp_path):
    arguments = ["data", "generate", "multiplication", "set=3-7", "size=5", "-o", str(tmp_path / "m.jsonl")]
    assert (main(arguments), main(arguments)) == (0, 2)
    assert read_jsonl(tmp_path / "m.jsonl") == list(MultiplicationGenerator(set="3-7", size=5).generate_rows("train"))
