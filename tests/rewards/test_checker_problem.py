"""Verdicts that depend on the problem's text."""

import random

import pytest

from rewards import grade
from tests.helpers.checker import format_boxed, parse_cases

# problem ~ gold ~ an accepted answer ~ a rejected answer
CASES = parse_cases(r"""
Solve 3x - 2 = 16. ~ x = 6 ~ 6 ~ 3x - 2 = 16
Solve x - 6 = 0. ~ x = 6 ~ 6 ~ x - 6 = 0
Solve 3x - 2 < 16. ~ x < 6 ~ (-\infty, 6) ~ 3x - 2 < 16
Solve $x^2 = 1$ for positive x. ~ 1 ~ x = 1 ~ x^2 = 1
Solve 2y - 4x = 2 for y. ~ y = 2x + 1 ~ y = 1 + 2x ~ 2y = 4x + 2
What is 72 ÷ 8? ~ 9 ~ 72/8 = 9 ~ \frac{144}{16}
Share 72 sweets among 8 children. ~ 9 ~ 9.0 ~ 72/8
What is 3 divided by 8? ~ 0.375 ~ .375 ~ 3/8
What is 19 + 31? ~ 50 ~ x = 50 ~ \sqrt{19^2} + 31
What is seven squared? ~ 49 ~ 49.0 ~ 7^2
What is 10 choose 3? ~ 120 ~ 120.0 ~ \binom{10}{3}
Compute 2^{10}. ~ 1024 ~ 1,024 ~ 4^5
Compute 2^{10}. ~ 1024 ~ A) 1024 ~ A) 2^{10}
Compute 2^{10}. ~ 1024 ~ 1024 \text{ or } 1024.0 ~ 2^{10} \text{ or } 2^{10}
Approximate $\sqrt{2}$. ~ 1.41 ~ \sqrt2 \approx 1.41 ~ \sqrt2
Round 12.37 to the nearest tenth. ~ 12.4 ~ 12.40 ~ 12.37
Give one third to three decimal places. ~ \frac13 ~ 0.333 ~ 0.334
What is -(-5)? ~ 5 ~ +5 ~ -(-5)
Write forty-two in digits. ~ 42 ~ 42.0 ~ \text{forty-two}
Give x first, then y. ~ 3, 5 ~ 3,5 ~ 5, 3
Simplify 10/15. ~ \frac23 ~ 2/3 ~ \frac{20}{30}
Write 0.375 as a fraction. ~ \frac38 ~ 3/8 ~ 0.375
Convert $135^\circ$ to radians. ~ \frac{3\pi}{4} ~ \frac34 \pi ~ 135^\circ
How many metres are in 5 km? ~ 5000 \text{ m} ~ 5000 ~ 5 \text{ km}
Write 45000 in scientific notation. ~ 4.5 \times 10^4 ~ 4.5e4 ~ 45 \times 10^3
Write the prime factorization of 72. ~ 2^3 \cdot 3^2 ~ 3^2 \times 2^3 ~ 72
Factor $x^2+7x+12$. ~ (x+3)(x+4) ~ (4+x)(3+x) ~ x(x+7)+12
Factor $x^2+7x+12$. ~ (x+3)(x+4) ~ x^2+7x+12 = (x+4)(x+3) ~ 1(12+7x+x^2)
Factor x^3-x. ~ x(x-1)(x+1) ~ (x+1)(x-1)x ~ x(x^2-1)
Expand (x+3)(x+4). ~ x^2+7x+12 ~ 12+7x+x^2 ~ x^2+3x+4x+12
Expand (a+b)(a-b). ~ a^2-b^2 ~ -b^2+a^2 ~ (a-b)(a+b)
Rationalize $\frac{1}{\sqrt{2}}$. ~ \frac{\sqrt2}{2} ~ \frac12\sqrt2 ~ 1/\sqrt2
Integrate x squared from 0 to 1. ~ \frac13 ~ \int_0^1 x^2 dx = \frac13 ~ \int_0^1 t^2 dt
Find the sum of the first 100 integers. ~ 5050 ~ 5,050 ~ \sum_{k=1}^{100} k
Find an antiderivative of 2x. ~ x^2 ~ x^2 + C ~ \int 2x dx
Sort 9, 2, 5 in increasing order. ~ 2, 5, 9 ~ [2, 5, 9] ~ 9, 2, 5
Arrange from least to greatest: 8, 1, 4 ~ 1, 4, 8 ~ 1,4,8 ~ \{4, 1, 8\}
Trie les nombres 8, 1, 4. ~ 1, 4, 8 ~ 1,4,8 ~ 4, 8, 1
List the roots in ascending order. ~ 1, 3 ~ x = 1, x = 3 ~ 3, 1
Find the width and the height, respectively. ~ 3, 4 ~ 3 \text{ and } 4 ~ 4, 3
Rank them from tallest to shortest. ~ A, B, C ~ A,B,C ~ C, B, A
How many apples are in 5 bags of 5? ~ 25 ~ 25 \text{ apples} ~ 25\%
What percent of 200 is 1? ~ 0.5 ~ 0.5\% ~ 5\%
Compute $2 + \frac13$. ~ \frac73 ~ 2\frac13 ~ 2 + \frac13
Find the quotient of 30 and 4. ~ 7.5 ~ 7.50 ~ 30/4
What is 3 raised to 10? ~ 59049 ~ 59,049 ~ 3^{10}
Find the sine of 45 degrees. ~ \frac{\sqrt2}{2} ~ \frac{1}{\sqrt2} ~ \sin 45^\circ
Find the modulus of $2+5i$. ~ \sqrt{29} ~ 29^{1/2} ~ |2+5i|
The legs are 2 and 5. Find the hypotenuse. ~ \sqrt{29} ~ 29^{1/2} ~ \sqrt{2^2+5^2}
Solve $x^2 - 7x + 3 = 0$. ~ \frac{7 \pm \sqrt{37}}{2} ~ (7 \pm \sqrt{37})/2 ~ \frac{7 \pm \sqrt{7^2 - 12}}{2}
Find the quotient and the remainder. ~ 9, 2 ~ 9 \text{ and } 2 ~ 2, 9
What are the values of $a, h$ and $k$? ~ 3, 1, 2 ~ 3,1,2 ~ 1, 2, 3
Find $a$ and $b$. ~ 9, 2 ~ b = 2, a = 9 ~ b = 9, a = 2
The width is ____ and the height is ____. ~ 9, 2 ~ 9; 2 ~ 2, 9
Find the next three numbers after 32, 16, 8. ~ 4, 2, 1 ~ 4,2,1 ~ 1, 2, 4
宽和高分别是多少？ ~ 9, 2 ~ 9，2 ~ 2, 9
Find all x such that x^2 is 4, in increasing order. ~ -2, 2 ~ -2,2 ~ 2, -2
Sort 9, 2, 5. ~ 2, 5, 9 ~ 2 < 5 < 9 ~ 2 > 5 > 9
A mass m hangs from a rope. Find the tension. ~ 3mg ~ T = 3gm ~ 3 \text{ mg}
A cone has height h. Find the cylinder's height. ~ 4h ~ 4 \cdot h ~ 240 \text{ min}
A rope of 2 m is extended by 3 m. How long is it? ~ 5m ~ 500 \text{ cm} ~ 5 \text{ cm}
""")


@pytest.mark.parametrize(("problem", "gold", "accepted", "rejected"), CASES)
def test_problem_determines_required_form(problem, gold, accepted, rejected):
    assert grade(format_boxed(accepted), gold, problem=problem).correct
    assert not grade(format_boxed(rejected), gold, problem=problem).correct
    assert not grade(problem, gold, problem=problem).correct


@pytest.mark.parametrize(
    ("problem", "gold", "answer"),
    parse_cases(r"""
List all roots, in any order. ~ 1, 3 ~ 3, 1
In order to win, find all roots. ~ 1, 3 ~ 3, 1
Find all ordered pairs. ~ (1, 2), (3, 4) ~ (3, 4), (1, 2)
A coin shows heads with probability $\frac12$. How likely is tails? ~ 0.5 ~ \frac12
Find all x such that 1, x, x+2 form, in this order, a progression. ~ -1, 2 ~ 2, -1
Find all values of BC if AB and AC are 3 and 5, respectively. ~ 2, 8 ~ 8, 2
Find all medians when the numbers are arranged in increasing order. ~ 2, 8 ~ 8, 2
Think first, then answer. Solve x^2 = 4. ~ -2, 2 ~ 2, -2
Find the real and complex roots. ~ 1, i ~ i, 1
设 A、B 分别是椭圆的左右顶点。求 k 的值。 ~ -2, 2 ~ 2, -2
这些数从小到大排列后成等差数列，求 x。 ~ 2, 8 ~ 8, 2
Of 6 faces, 2 are red. Find the probability of red. ~ \frac13 ~ \frac26
How many functions map 10 elements to 3? ~ 59049 ~ 3^{10}
Find the slope through (1, 2) and (3, 5). ~ \frac32 ~ 1\frac12
Find the maximum of x as a decimal or fraction, if $x \le \frac12$. ~ 0.5 ~ \frac12
A coin shows heads with probability $\frac12$. How likely is tails? Write your answer in a box. ~ 0.5 ~ \frac12
Find the derivative of $e^x$. ~ \exp(x) ~ e^x
Compute $\sin 45^\circ$. ~ \frac{\sqrt2}{2} ~ \frac{1}{\sqrt2}
Which is the half? A) $\sqrt{1/4}$ B) $\sqrt{1/9}$ ~ \frac{\sqrt{4}}{4} ~ \sqrt{1/4}
"""),
)
def test_incidental_wording_requires_no_form(problem, gold, answer):
    assert grade(format_boxed(answer), gold, problem=problem).correct


def test_echoed_problem_that_ends_in_gold_is_rejected():
    problem = "Give the larger of 3 and then 7."
    assert grade(problem, "7").correct and not grade(problem, "7", problem=problem).correct


def test_each_blank_is_checked_for_restatement():
    problem, gold = "Compute 2^{10} and 3^4.", ["1024", "81"]
    assert grade(format_boxed("1024.0, 81"), gold, problem=problem).correct
    assert not grade(format_boxed("1024, 3^4"), gold, problem=problem).correct


def test_rewritten_arithmetic_problem_is_rejected():
    rng = random.Random(0)
    wrappers = ["#", "(#)", r"\{#\}", "|#|", "#^1", r"\frac{#}{1}", r"\sqrt{#^2}", "#.0", r"\ln(e^{#})", r"\max(#, 0)"]
    for _ in range(200):
        left, right = rng.randint(11, 99), rng.randint(11, 99)
        operator, result = rng.choice([("+", left + right), (r"\times", left * right)])
        operands = [rng.choice(wrappers).replace("#", str(operand)) for operand in (left, right)]
        problem = f"What is ${left} {operator} {right}$?"
        assert grade(format_boxed(f"{result}.0"), result, problem=problem).correct
        assert not grade(format_boxed(f" {operator} ".join(operands)), result, problem=problem).correct
