"""The SymPy level and rewards.to_sympy."""

import subprocess
import sys

import pytest
import sympy

from rewards import Status, grade, to_sympy
from rewards.checker import calculus
from tests.helpers.checker import format_boxed, parse_cases

x, y, k, n = sympy.symbols("x y k n")


@pytest.fixture(autouse=True)
def extend_timeout(monkeypatch):
    """Keep the results independent of the machine's load."""
    monkeypatch.setattr(calculus, "SYMPY_TIMEOUT_SECONDS", 60)


@pytest.mark.parametrize(
    ("operator", "value", "wrong_value"),
    parse_cases(r"""
\int_0^1 x^2 \, dx ~ \frac13 ~ \frac12
\int_0^1 \frac{dx}{1+x^2} ~ \frac{\pi}{4} ~ \frac{\pi}{2}
\int_0^1 x + 1 \, \mathrm{d}x ~ 1.5 ~ 0.5
\int_0^1 \int_0^a xy \, dx \, dy ~ a^2/4 ~ a/4
\int \frac{1}{x} dx ~ \ln|2x| + C ~ 2\ln|x| + C
\lim_{t \to 0} \frac{\sin 2t}{t} ~ 2 ~ 1
\lim_{x \to 0^-} \frac{|x|}{x} ~ -1 ~ 1
\lim_{n \to \infty} (1 + \frac1n)^n ~ e ~ 1
\sum_{i=1}^n i^2 ~ \frac{n(n+1)(2n+1)}{6} ~ \frac{n(n+1)}{2}
\sum_{k=0}^{n} r^k ~ \frac{1-r^{n+1}}{1-r} ~ n + 1
\sum_{k=1}^\infty \frac{1}{k^2} ~ \frac{\pi^2}{6} ~ \frac{\pi}{6}
\prod_{k=1}^n k ~ n! ~ (n+1)!
\frac{d}{dx}(x^3) ~ 3x^2 ~ x^2
"""),
)
def test_operator_matches_its_closed_form(operator, value, wrong_value):
    assert grade(format_boxed(value), operator).correct and grade(format_boxed(operator), value).correct
    assert grade(format_boxed(wrong_value), operator).status is Status.WRONG


def test_two_sided_limit_that_does_not_exist_is_wrong():
    assert grade(format_boxed("1"), r"\lim_{x \to 0} \frac{|x|}{x}").status is Status.WRONG


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\frac{x^2 - 1}{2}", (x**2 - 1) / 2),
        ("0.1", sympy.Rational(1, 10)),
        (r"$e^{i\pi} + \sqrt[3]{-8}$", -3),
        (r"\sum_{k=1}^n k", sympy.Sum(k, (k, 1, n))),
        (r"\int_0^1 xy \, dx", sympy.Integral(x * y, (x, 0, 1))),
        ("y = 2x", sympy.Eq(y, 2 * x)),
        ("f(x) + x_1", sympy.Function("f")(x) + sympy.Symbol("x_1")),
        ("[1, 2)", sympy.Interval.Ropen(1, 2)),
        (r"\{1, 2\}", sympy.FiniteSet(1, 2)),
        (r"\begin{pmatrix} 1 & x \end{pmatrix}", sympy.ImmutableMatrix([[1, x]])),
    ],
)
def test_to_sympy_returns_expected_object(text, expected):
    assert to_sympy(text) == expected


def test_to_sympy_rejects_invalid_expression(tmp_path):
    output_path = tmp_path / "written"
    for text in ("", "no idea", r"5 \text{ cm}", r"\sqrt{(1, 2)}", "(" * 99, f"open({str(output_path)!r}, 'w')"):
        with pytest.raises(ValueError, match="Cannot convert"):
            to_sympy(text)
    assert not output_path.exists()


def test_sympy_is_stopped_at_its_timeout(monkeypatch):
    monkeypatch.setattr(calculus, "SYMPY_TIMEOUT_SECONDS", 0.2)
    assert grade(format_boxed(r"\int_0^1 \frac{\sin(x^x)}{1+\tan(x^3)^7} dx"), "7").status is Status.TIMEOUT
    with pytest.raises(ValueError, match="took over"):
        to_sympy("9^{9^{9^9}}")


def test_grading_process_does_not_import_sympy():
    code = r"""
import sys, rewards
assert not rewards.grade(r"\boxed{x + 1}", r"\sqrt{x}") and rewards.workers._idle_workers.empty()
rewards.checker.calculus.SYMPY_TIMEOUT_SECONDS = 60
assert rewards.grade(r"\boxed{2}", r"\int_0^2 x dx") and "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
