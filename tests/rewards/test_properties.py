"""Property tests of the answer checker on seeded random inputs, with Python's fractions as the oracle."""

import random
from fractions import Fraction

import pytest

from benchmarks.hostile import generate_adversarial_responses, generate_fuzz_cases
from rewards import Status, grade


def is_correct(answer, gold, **rules):
    return grade(f"\\boxed{{{answer}}}", gold, exact=False, **rules).correct


def generate_arithmetic(rng, depth):
    """Return a random arithmetic expression as (LaTeX, plain text, value)."""
    if depth == 0:
        value = rng.randint(1, 30)
        return str(value), str(value), Fraction(value)
    (a, plain_a, x), (b, plain_b, y) = (generate_arithmetic(rng, rng.randrange(depth)) for _ in range(2))
    forms = [
        (f"{a} + {b}", f"{plain_a}+{plain_b}", x + y),
        (rf"{a} - \left({b}\right)", f"{plain_a}-({plain_b})", x - y),
        (rf"({a}) \cdot ({b})", f"({plain_a})({plain_b})", x * y),
        (f"({a})^{{2}}", f"({plain_a})**2", x**2),
    ]
    return rng.choice(forms + ([(rf"\dfrac{{{a}}}{{{b}}}", f"({plain_a})/({plain_b})", x / y)] if y else []))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_is_exact(seed):
    rng = random.Random(seed)
    for _ in range(100):
        latex, plain, value = generate_arithmetic(rng, 4)
        assert is_correct(str(value), latex) and is_correct(str(value), plain)
        assert not is_correct(str(value + Fraction(1, 10**30)), latex)


@pytest.mark.parametrize("seed", range(4))
def test_product_matches_only_its_expansion(seed):
    rng = random.Random(seed)
    for _ in range(40):
        roots, coefficients = [rng.randint(-9, 9) for _ in range(rng.randint(1, 4))], [1]
        for root in roots:
            coefficients = [low - root * high for low, high in zip([0, *coefficients], [*coefficients, 0], strict=True)]
        terms = [f"{coefficient:+}x^{{{power}}}" for power, coefficient in enumerate(coefficients)]
        rng.shuffle(terms)
        gold = "".join(f"(x{-root:+})" for root in roots)
        assert is_correct("".join(terms), gold)
        assert not is_correct("".join(terms) + f"+x^{rng.randrange(5)}", gold)


def test_decimal_matches_only_if_correctly_rounded():
    rng = random.Random(0)
    for _ in range(200):
        value = Fraction(rng.randint(8, 6000) * 7 + rng.randint(1, 6), 7) * rng.choice([1, -1])
        decimal_places = rng.randint(2, 6)
        assert is_correct(f"{float(value):.{decimal_places}f}", str(value))
        assert not is_correct(
            f"{float(value) + rng.choice([1, -1]) * 10**-decimal_places:.{decimal_places}f}", str(value)
        )


def test_bold_factors_do_not_commute():
    rng = random.Random(0)
    for _ in range(30):
        factors = rng.sample(["A", "B", "C", "D", "p", "q"], 4)
        shuffled = rng.sample(factors, 4)
        gold = " ".join(rf"\mathbf{{{name}}}" if name.isupper() else name for name in factors)
        is_order_preserved = [name for name in factors if name.isupper()] == [
            name for name in shuffled if name.isupper()
        ]
        assert is_correct(" ".join(shuffled), gold) == is_order_preserved


def test_hedge_between_two_numbers_is_rejected():
    rng = random.Random(0)
    hedges = ["{} or {}", r"\boxed{{{}}} \boxed{{{}}}", r"\boxed{{{}, {}}}", "The answer is {} or {}.", "答案是{}或{}"]
    for _ in range(100):
        values = rng.sample(range(-50, 100), 2)
        assert not grade(rng.choice(hedges).format(*values), rng.choice(values)).correct


def test_fuzzed_text_never_has_error_status():
    assert [case for case in generate_fuzz_cases(0, 3000) if grade(*case).status is Status.ERROR] == []


def test_adversarial_text_never_has_error_status():
    responses = generate_adversarial_responses(sizes=(100, 2**16))
    assert [response[:60] for response in responses if grade(response, "x+7").status is Status.ERROR] == []
