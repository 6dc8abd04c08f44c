"""Verdicts that depend only on the gold and the answer."""

import random
import time
from fractions import Fraction

import pytest

from benchmarks.hostile import list_costly_cases
from rewards import Status, get_gold_error, grade, split_gold
from tests.helpers.checker import format_boxed, parse_cases

# gold ~ answer
ACCEPTED = parse_cases(r"""
5mg ~ 5gm
5 mg ~ 5
5\,\mathrm{mg} ~ 5
5 \text{ mg} ~ 5mg
7cm ~ 7
9.8 m/s^2 ~ 9.8
3a \text{ cm} ~ 3a
250 \text{ mmol/L} ~ 0.25 M
4.2 \text{ J/(g K)} ~ 4200 \text{ J/(kg K)}
5 \text{ square meters} ~ 50000 \text{ cm}^2
5平方米 ~ 500平方分米
5, 6 ~ 5 \text{ cm}, 6 \text{ cm}
90 ~ 90 \text{ degrees or } \pi/2 \text{ radians}
\ce{H2SO4} ~ \text{H}_2\text{SO}_4
2H_2 + O_2 \to 2H_2O ~ O_2 + 2H_2 \rightarrow 2H_2O
P_2 V_2 ~ V_2 P_2
|t| ~ \sqrt{t^2}
\sqrt{x^3} ~ x^{3/2}
\frac{1}{\sqrt{2\pi\sigma^2}} ~ \frac{1}{\sigma\sqrt{2\pi}}
2.718281828 ~ 2.72
6.626e-34 ~ 6.63e-34
\text{9:40 p.m.} ~ 9:40 PM
9:40 PM ~ 21:40
9 p.m. ~ 9:00 \text{ pm}
\tan^2 x + C ~ \sec^2 x + K
\ln|2x| + C ~ \ln|x| + C
y = Ce^x ~ y = Ke^x
f(x) = cx ~ f(x) = kx \text{ for some constant } k
x = \frac{\pi}{2} + k\pi, k \in \mathbb{Z} ~ x = -\frac{\pi}{2} + n\pi, n \in \mathbb{Z}
\frac{\pi}{2} + k\pi ~ \pm\frac{\pi}{2} + 2k\pi
(-1)^k \frac{\pi}{6} + k\pi, k \in \mathbb{Z} ~ \frac{\pi}{6} + 2k\pi \text{ or } \frac{5\pi}{6} + 2k\pi
\{x \mid x = k\pi + \frac{\pi}{4}, k \in \mathbb{Z}\} ~ 45^\circ + 180^\circ n
[k\pi - \frac{\pi}{3}, k\pi + \frac{\pi}{6}], k \in \mathbb{Z} ~ [\frac{2\pi}{3} + k\pi, \frac{7\pi}{6} + k\pi]
n \equiv 3 \pmod 5 ~ n = 5k - 2, k \in \mathbb{Z}
a_n = 2^n ~ a_{n} = 2^{n} \ (n \geq 1)
(-\infty, 0) \cup (0, 1) ~ x < 1, x \neq 0
x \neq 1, x \neq 2 ~ \mathbb{R} \setminus \{1, 2\}
(-2, 2) ~ |x| < 2
(0, 1) ~ ]0, 1[
(0, \infty) ~ \{x : x > 0\}
(-\infty, \infty) ~ \text{all real numbers}
\emptyset ~ \text{No solution}
(1, 2), (1, -2), (-1, 2), (-1, -2) ~ (\pm 1, \pm 2)
(1, 2), (3, 4) ~ x = 1, y = 2 \text{ or } x = 3, y = 4
y = \pm 2x ~ 2x \pm y = 0
x = -1 ~ x + 1 = 0
y - 3 = 2(x - 1) ~ 2x + 1
[1, 2; 3, 4] ~ \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}
0.\overline{123} ~ 0.\dot{1}2\dot{3}
20.5^\circ ~ 20^\circ 30'
\angle ABC ~ \angle CBA
The maximum value is 5. ~ 5
Yes, it is possible. ~ Yes
""")
REJECTED = parse_cases(r"""
5mg ~ 5
5 ~ 5mg
5mg ~ 0.005g
\frac{2}{5} mV^2 ~ \frac25
3\mu mg ~ 3
2 abc ~ 2
5\text{ mN} ~ 5\text{ Nm}
5平方米 ~ 5平方厘米
3行 ~ 3列
5 \text{ km east} ~ 5 \text{ km west}
5\% ~ 5 \text{ dollars}
CH_3CH_2OH ~ HOCH_2CH_3CH_2
CH_3CHO ~ CHOCH_3
CO2 ~ 2CO
\sqrt{t^2} ~ t
x + 3 ~ \sqrt{x^2 + 6x + 9}
\sqrt{1 - \sin^2 x} ~ \cos x
x ~ \arcsin(\sin x)
0.25 ~ 0.25\%
0.4\% ~ 0.4
1 ~ 1\%
12.35 ~ 12.4
12.4 ~ 12.35
19.94 ~ 19.9
\frac{247}{20} ~ 12.4
12.35 \text{ cm} ~ 12.4 \text{ cm}
9:40 a.m. ~ 9:40 \text{ p.m.}
9:40 a.m. ~ 21:40
x^2 + C ~ x^2
x^2 + C ~ x^2 + x + C
\ln|x| + C ~ \ln x + C
ax^2 + bx + c ~ ax^2 + bx + c + 1
\frac{\pi}{2} + k\pi ~ \frac{\pi}{2} + 2k\pi
\frac{\pi}{2} + k\pi ~ \frac{k\pi}{2}
x = k\pi, k \in \mathbb{Z} ~ 10^{-12} k
x = k\pi, k \in \mathbb{Z} ~ k\pi, k \in \mathbb{N}
x = k\pi, k \in \mathbb{Z} ~ n\pi, n \in \mathbb{R}
n\pi ~ (n + 1)\pi
2n + 1 ~ 2n + 3, n \in \mathbb{Z}
1 < x < 5 ~ 1 < x < 5, x \in \mathbb{Z}
x \ne 1 \text{ and } x \ne 2 ~ x \ne 1 \text{ or } x \ne 2
x = 1, y = 2 \text{ or } x = 3, y = 4 ~ x = 1, y = 4 \text{ or } x = 3, y = 2
x = 6 ~ 3x = 18
x = 6 ~ 3x - 18 = 0
x = 6 ~ x = \frac{20 - 2}{3}
x < 6 ~ 3x < 18
(0, 5) ~ (0, 3) \cup (1, 5)
50 ~ \{19\} + 31
50 ~ \lfloor 19 \rfloor + 31
50 ~ 19 + 31 x^0
600 ~ \frac{20}{1/30}
\overrightarrow{AB} ~ \overrightarrow{BA}
\angle ABC ~ \angle BAC
The sum is less than 5. ~ 5
Yes, it is possible. ~ No
""")


@pytest.mark.parametrize(("gold", "answer"), ACCEPTED)
def test_equivalent_answer_is_accepted(gold, answer):
    assert grade(format_boxed(answer), gold).status is Status.CORRECT


@pytest.mark.parametrize(("gold", "answer"), REJECTED)
def test_different_answer_is_rejected(gold, answer):
    assert grade(format_boxed(answer), gold).status is Status.WRONG


@pytest.mark.parametrize(
    ("response", "expected_gold", "rejected_gold"),
    [
        (r"The law is \boxed{v = 3t}, and at the end \boxed{12}", "12", "3t"),
        (r"Each tray has \boxed{4} eggs, so three trays have \boxed{12}.", "12", "4"),
        ("We need \\boxed{m > M} for that.\n\nAnswer: B", "B", "m > M"),
        (r"\[\textbf{Final Answer: } 12\]", "12", "13"),
        (r"\boxed{\text{Answer: } 12}", "12", "13"),
        (r"They arrive at \boxed{9:40} p.m.", "21:40", "9:40 a.m."),
    ],
)
def test_only_the_final_answer_is_graded(response, expected_gold, rejected_gold):
    assert grade(response, expected_gold).correct
    assert not grade(response, rejected_gold).correct


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"It could be \boxed{11}. It could be \boxed{12}.", "12"),
        (r"The answer is \boxed{11}. The answer is \boxed{12}.", "12"),
        (r"One root is \boxed{3}, so the other root is \boxed{12}.", "12"),
        (r"\boxed{x + 1} or \boxed{12}", "12"),
        ("\\boxed{A}\nAnswer: B", "B"),
    ],
)
def test_alternative_in_earlier_box_is_not_an_intermediate_step(response, gold):
    assert not grade(response, gold).correct


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('["512"]', ["512"]),
        ("['512', 'x']", ["512", "x"]),
        ("['5' '12']", ["5", "12"]),
        (r'["\\frac{1}{2}"]', [r"\frac{1}{2}"]),
        (r'["\frac{1}{2}"]', [r"\frac{1}{2}"]),
        (r"['\\sqrt{2}', 3]", [r"\sqrt{2}", 3]),
        ("[1, 2]", "[1, 2]"),
        ("(x', y')", "(x', y')"),
    ],
)
def test_serialized_list_gold_is_split_into_items(text, expected):
    assert split_gold(text) == (tuple(map(str, expected)) if isinstance(expected, list) else (expected,))


def test_serialized_list_gold_is_graded_in_order():
    assert grade(format_boxed("1, 2"), '["1", "2"]').correct and not grade(format_boxed("2, 1"), '["1", "2"]').correct
    assert grade(format_boxed(r"1 \le x \le 2"), "[1, 2]").correct
    assert get_gold_error('[""]') and get_gold_error('["1", null]')


def test_terminating_decimal_gold_rejects_every_coarser_rounding():
    rng = random.Random(0)
    for _ in range(200):
        hundredths = rng.randrange(100, 9999) * 10 + rng.randint(1, 9)
        gold = f"{hundredths / 100:.2f}"
        assert grade(format_boxed(Fraction(hundredths, 100)), gold).correct
        assert not any(grade(format_boxed(f"{(hundredths // 10 + carry) / 10:.1f}"), gold).correct for carry in (0, 1))


def test_periodic_family_matches_only_the_same_set():
    rng = random.Random(0)
    for _ in range(30):
        offset, period, shift = rng.randint(1, 5), rng.randint(6, 12), rng.randint(-3, 3)
        gold = rf"x = \frac{{{offset}\pi}}{{7}} + {period}k\pi"
        first, second = (
            rf"\frac{{{offset + 7 * period * step}\pi}}{{7}} + {2 * period}n\pi" for step in (shift, shift + 1)
        )
        assert grade(format_boxed(f"{first}, {second}"), gold).correct
        assert not grade(format_boxed(first), gold).correct


def test_unit_exponents_do_not_hang_the_checker():
    start_time = time.monotonic()
    statuses = {grade(*case).status for case in list_costly_cases() if "text" in case[0]}
    assert statuses <= {Status.WRONG, Status.NO_ANSWER, Status.TIMEOUT}
    assert time.monotonic() - start_time < 20


# gold ~ an accepted answer ~ a rejected answer
@pytest.mark.parametrize(
    ("gold", "accepted", "rejected"),
    parse_cases(r"""
12.5 ~ 12.50 ~ 12.54
3.75 ~ \frac{15}{4} ~ \sqrt{14.06}
12.5 \text{ m} ~ 12.54 ~ 12.56
\frac{2023}{2024} ~ 0.9995 ~ 1.00
\frac23 ~ 0.666\ldots ~ 0.555\ldots
\frac{7}{33} ~ 0.212121... ~ 0.121212...
9 \text{ R } 2 ~ 9 \text{ remainder } 2 ~ 2 \text{ R } 9
x = 2k\pi, k \in \mathbb{Z} ~ x = 2\pi n, n \in \mathbb{Z} ~ x = \pi n, n \in \mathbb{Z}
x = 2\pi n, n \in \mathbb{Z} ~ 360^\circ k, k \in \mathbb{Z} ~ x = 2\pi
y = C_1 \cos x + C_2 \sin x ~ y = A\sin x + B\cos x ~ y = A\sin x + A\cos x
x - 3 ~ x - 3, x \neq -3 ~ x - 3 \text{ or } x \neq -3
f(x) = x^2 (x \geq 1) ~ f(x) = x^2 \text{ for } x \ge 1 ~ f(x) = x^2, x \ge 0
(2, -1, 3) ~ 2\mathbf{i} - \mathbf{j} + 3\mathbf{k} ~ 2\mathbf{j} - \mathbf{i} + 3\mathbf{k}
2\hat{i} + 3\hat{k} ~ \langle 2, 0, 3 \rangle ~ \langle 2, 3, 0 \rangle
P(2, -3) ~ (2, -3) ~ (-3, 2)
(0, 1) ~ P(0, 1) ~ N(0, 1)
5, 2 ~ y = 2, x = 5 ~ y = 5, x = 2
\frac{dy}{dx} = 2x ~ y' = 2x ~ y = 2x
\begin{cases} 2 & n = 1 \\ n & n > 1 \end{cases} ~ \left\{\begin{array}{ll} 2 & n=1 \\ n & n>1 \end{array}\right. ~ n
500 ~ \text{Rs. } 500 ~ \text{Rs. } 50
3 ~ 3 \text{ moles of } H_2O ~ 2 \text{ moles of } H_3O
12 \text{ N·m} ~ 12 \text{ Nm} ~ 12 \text{ nm}
(1) x = 3; (2) 2.5 ~ 3, \frac52 ~ 2.5, 3
(a) 3 (b) 2.5 ~ \text{(a) } 3 \quad \text{(b) } \frac52 ~ \text{(a) } 3
"""),
)
def test_notation_matches_only_its_own_value(gold, accepted, rejected):
    assert grade(format_boxed(accepted), gold).correct
    assert not grade(format_boxed(rejected), gold).correct


def test_gold_with_numbered_parts_is_split_into_blanks():
    assert split_gold("(1) x = 3; (2) 1, 2") == ("x = 3", "1, 2")
    assert grade(format_boxed("(1) 3") + format_boxed("(2) 2, 1"), "(1) x = 3; (2) 1, 2").correct
    assert all(split_gold(gold) == (gold,) for gold in ("(1) (2) (4)", "(a) and (b)", "(a) x + (b) y", "(2) 1; (3) 5"))


def test_compound_speed_unit_is_extracted_from_prose():
    assert grade("Her speed is 8 meters per second.", r"8 \text{ m/s}").correct
    assert not grade("Her speed is 8 meters per minute.", r"8 \text{ m/s}").correct
