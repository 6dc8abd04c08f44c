"""rewards.grade: answer extraction, equivalence, rules and resource limits."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewards import Status, grade
from rewards.checker import grading
from tests.helpers.checker import format_boxed, parse_cases

# gold ~ answer
EQUIVALENT_CASES = parse_cases(r"""
7 ~ 007
12345 ~ 12{,}345
12,345 ~ 12345
10,\!080 ~ 10 080
4\sqrt{2} ~ 4√2
4\sqrt{2} ~ sqrt(32)
\frac{3\pi}{4} ~ 135°
90^\circ ~ 90
90^{\circ} ~ 90 \text{ degrees}
2 ~ two
241 ~ \text{two hundred and forty-one}
0.25 ~ \frac{2}{8}
0.25 ~ ¼
0.25 ~ 25\%
25\% ~ 25
\frac{5}{2} ~ 2\frac12
\frac{5}{2} ~ 2 1/2
\frac13 ~ 0.\overline{3}
\frac13 ~ 0.333
2.653 \text{ m} ~ 2.65
1.41 ~ \sqrt2
1.70e4 ~ 17010
4.5e33 ~ 4.5 \times 10^{33}
27.0 ~ 27
-3 ~ −3
8 ~ 2³
1024 ~ 2**10
120 ~ \binom{10}{3}
120 ~ 5!
3 ~ \log_2 8
55 ~ \sum_{k=1}^{10} k
5000000 ~ 5 \text{ million}
18 ~ \$18.00
18 ~ 18 dollars
18 ~ x = 18
18 ~ 9 \times 2 = 18
x = 18 ~ 18
\frac{\sqrt3}{3} ~ \frac{1}{\sqrt3} \approx 0.577
\frac12 ~ \frac12 \text{ or } 0.5
2^{2009} - 1 ~ 2 \cdot 2^{2008} - 1
np.arcsin(10/13) ~ \sin^{-1}\frac{10}{13}
-1 ~ e^{i\pi}
6 - 5i ~ -5\mathrm{i} + 6
i ~ \frac{1+i}{1-i}
(x+1)^2 ~ x^2 + 2x + 1
n(n+1) ~ n^2 + n
\sin 2x ~ 2\sin x\cos x
\ln(ab) ~ \ln a + \ln b
\lfloor (n+1)/2 \rfloor ~ \lceil n/2 \rceil
|x-1| ~ |1-x|
mgh ~ hgm
yes ~ \text{Yes, because there is no remainder}
18 ~ \textbf{(C) } 18
18 ~ \color{red}{18}
10 ~ 10\,\Omega
1.6 ~ 1.6 \frac{\text{m}}{\text{s}}
\frac13\text{ m} ~ 33.3\text{ cm}
25^\circ C ~ 298.15\text{ K}
1, -2 ~ x_1 = -2, x_2 = 1
1, -2 ~ x \in \{-2, 1\}
\begin{pmatrix}1&2\\3&4\end{pmatrix} ~ \frac12\begin{pmatrix}2&4\\6&8\end{pmatrix}
6 - 5i ~ 6 - 5j
\lambda(1-p) ~ (1-p)\lambda
a \times b ~ ba
(1 + t) u(t) ~ u(t) + t u(t)
y = 2x + 1 ~ 4x - 2y + 2 = 0
xy = 1 ~ y = \frac1x
f(n) = 2n ~ f(m) = m + m
f(x) = 1 ~ f(x) = 1 \text{ for all } x \in \mathbb{R}
x \le 5 ~ 5 \geq x
x + y < 1 ~ 2 - 2y > 2x
0 < x \leq 1 ~ (0, 1]
(-\infty, 2) \cup (3, \infty) ~ x > 3 \text{ or } x < 2
[1, +\infty) ~ \{x \mid x \ge 1\}
x \neq 1 ~ (-∞,1) U (1,∞)
\{1, 2\} ~ 2, 1
\emptyset ~ \{\}
1 \pm \sqrt2 ~ 1 - \sqrt2, 1 + \sqrt2
-2, 1 ~ x = 1 \text{ or } x = -2
(3, 2) ~ x = 3, y = 2
(p, q) = (3, 2) ~ q = 2, p = 3
(1,2),(3,4) ~ (3,4), (1,2)
(1, 234) ~ (1,234)
2:3 ~ 4:6
\begin{pmatrix} 1/2 & 0 \\ 0 & 1 \end{pmatrix} ~ \begin{bmatrix}0.5&0\\0&1\end{bmatrix}
\begin{pmatrix} 1 \\ 2 \\ 3 \end{pmatrix} ~ (1, 2, 3)
204_5 ~ 204
5 \text{ cm} ~ 5
5 \text{ cm} ~ 0.05 \mathrm{~m}
36 \text{ km/h} ~ 10 m/s
864 \mbox{ inches}^2 ~ 6 \text{ ft}^2
100^\circ \mathrm{C} ~ 212°F
\text{Evelyn} ~ evelyn
\text{even} ~ \text{The function is even}
是 ~ 是。
DNE ~ \text{does not exist}
Yes ~ \text{True}
B ~ \textbf{(B)}
B ~ B) \frac{\pi}{6}
\text{(C)} ~ Option C
AC ~ A, C
\mathbf{h}_k^H \mathbf{w}_k ~ h_{k}^{\mathrm{H}} \, \boldsymbol{w}_k
\alpha \mathbf{A} \mathbf{B} + \mathbf{n} ~ n + A \alpha B
(\mathbf{A}\mathbf{B})^H ~ B^H A^H
\mathbf{A}^T ~ A^\top
\sum_{k=1}^{K} c\, p_k |h_k|^2 ~ c \sum_{m=1}^K |h_m|^2 p_m
\mathrm{diag}(\mathbf{h}) \mathbf{w} ~ \operatorname{diag}(h) w
\hat{\mathbf{h}}_{n+1} ~ \mathbf{\hat{h}}_{1+n}
\log_{10} ~ \log_{10}
""")
DIFFERENT_CASES = parse_cases(r"""
3^{-60} ~ 3^{-61}
10^{20} ~ 10^{20}+1
100000000000000000000 ~ 100000000000000000001
\sqrt2 ~ \sqrt2 + 10^{-60}
0 ~ e^{-300}
6 ~ \pm 6
\pm 6 ~ 6
(0,2) ~ [0,2]
0 ~ > 0
0 ~ x > 0
0 ~ x \neq 0
12 ~ 112
2.653 ~ 2.65
12 ~ -12
12 ~ 12.001
12 ~ 12!
12 ~ 12x
12 ~ 12 \text{ or } 13
13 ~ 12 or 13
13 ~ 12, 13
13 ~ 12 \approx 13
13 ~ \text{not } 13
13 ~ \text{at least } 13
13 ~ 13 \text{ or more}
13 ~ 13 \text{ squared}
5 ~ 5 \text{ million}
5 ~ 3 \text{ apples and } 5 \text{ pears}
68 ~ 23 + 45
\frac56 ~ \frac12 + \frac13
\frac13 ~ 0.33
\frac23 ~ 0.666
0.25 ~ 25
1 ~ \infty
6m ~ 6
|x| ~ x
\lfloor n/2 \rfloor ~ n/2
\max(x, 100) ~ 100
x ~ X
yes ~ \text{Yes. False}
no ~ \text{No idea}
even ~ \text{odd. even}
56088 ~ (123 \times 456)^1
68 ~ 23 + 45 + 0x
0 ~ x^2 + 3x + 2 = 0
12 ~ 2x = 12
12 ~ 13 = 12
12 ~ \text{negative } 12
12 ~ \text{no solution or } 12
12 ~ 12 \text{ sixths}
0 ~ \infty - \infty
|x - 100| ~ 100 - x
Q(\sqrt{\gamma/4}) ~ \frac12 Q(\sqrt{\gamma})
h(t - \tau) ~ ht - h\tau
\frac{dy}{dx} ~ \frac{y}{x}
\vec{a} \times \vec{b} ~ \vec{b} \times \vec{a}
2i + 3j ~ 3i + 2j
[1, 2] ~ 1, 2
(3, 2) ~ y = 3, x = 2
n \equiv 1 \pmod{4} ~ n \equiv 1 \pmod{2}
20\text{ dBm} ~ 20\text{ mW}
5\text{ Hz} ~ 5\text{ rad/s}
30^\circ ~ 30\text{ rad}
5\text{ cm} ~ 5\text{ Meters}
5\text{ dollars} ~ 5\text{ cents}
B ~ \text{Option A or Option B}
B ~ \text{not option B}
B ~ B; C
H ~ h
\mathbf{A} ~ a
\mathbb{C} ~ C
\sum_{p=1}^4 ~ \sum_{q=1}^4
f(n) = 2n ~ f(m) = 2n
y = 2x ~ y = -2x
x = 1 ~ x^2 = 1
y^2 = x^2 ~ y = x
1 + 1 = 2 ~ 2 + 2 = 4
2x + z = 1 ~ 1
x < 5 ~ x \le 5
x + y < 1 ~ x + y > 1
x > 1 ~ y > 1
0 < x < 1 ~ x > 0 \text{ or } x < 1
(1, 2) ~ (2, 1)
1, 2 ~ 1, 2, 3
1, 2 ~ 1
a = 1, b = 2 ~ a = 2, b = 1
\{1, 2\} ~ [1, 2]
6:30 ~ 7:35
204_5 ~ 204_6
5 \text{ cm} ~ 5 \text{ m}
5 \text{ kg} ~ 5 \text{ seconds}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ~ \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}
\text{east} ~ seat
\text{even} ~ \text{odd or even}
\text{even} ~ \text{It is not even}
yes ~ \text{yes and no}
B ~ A, B, C, D
B ~ B \text{ or } C
AC ~ A \text{ or } C
I ~ II
\mathbf{A}\mathbf{B} ~ BA
\mathbf{h}^H \mathbf{w} ~ \mathbf{h}^T \mathbf{w}
\sum_{k=1}^K p_k h_k ~ p_k \sum_{k=1}^K h_k
\sum_{m \neq k} p_m ~ \sum_{m} p_m
|h|^2 ~ h^2
\hat{h} ~ h
\mathcal{N} ~ N
x_{ij} ~ x_{ji}
x(t) ~ t x
\mathbf{A} \otimes \mathbf{B} ~ B \otimes A
\|\mathbf{H}\|_F ~ \|\mathbf{H}\|
""")


@pytest.mark.parametrize(("gold", "answer"), EQUIVALENT_CASES)
def test_equivalent_answer_is_correct(gold, answer):
    assert grade(format_boxed(answer), gold).status is Status.CORRECT


@pytest.mark.parametrize(("gold", "answer"), DIFFERENT_CASES)
def test_different_answer_is_not_correct(gold, answer):
    assert grade(format_boxed(answer), gold).status in (Status.WRONG, Status.NO_ANSWER)


@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{\boxed{12}}",
        r"\boxed{\text{12}}",
        r"\boxed 12",
        r"First \boxed{12}, and again \boxed{12.0}.",
        r"I will put it in \boxed{} or \boxed{\text{your answer}}: \boxed{12}",
        r"<think>Maybe \boxed{13}.</think> \boxed{12}",
        r"Maybe \boxed{13}.</think> It is 12.",
        "<answer> 12 </answer> took 3 steps",
        "3 * 4 = <<3*4=12>>12\n#### 12",
        "The answer is 12. It took 3 steps.",
        "The answer is 12, which is 3 more than 9.",
        "**Answer:** 12 apples",
        "Final Answer: The volume of $ABCD$ is 12. I hope it is correct.",
        "**Final Answer**\n\\[ 12 \\]",
        "所以答案是 12。",
        "【答案】$a=12$<eoa>",
        "5 + 7 = 12",
        "The sum of 5 and 7 is 12.",
        "The sum of 5 and 7 is **12**!",
        "She pays $5 for one and $7 for the other, so she pays $12.",
        "The number of eggs is twelve.",
        "12",
        "12\r\n",
        "The answer is 12.\n\nI hope this answer is helpful!",
        "Answer:\nStep 1: 16 - 10 = 6.\nStep 2: 6 * 2 = 12.",
        "**Answer:** She has **12** apples after 3 days.",
        "<SOLUTION>12</SOLUTION>",
        '{"answer": 12}',
        "So she makes $12!",
        "5 + 7 = 12. What is 3 + 4?",
    ],
)
def test_answer_is_extracted(response):
    assert grade(response, "12").correct


@pytest.mark.parametrize(
    "response",
    [
        "",
        "12 or 13",
        "13 or 12",
        "The answer is 12 or 13.",
        "The answer is 12, or maybe 13.",
        "It is either 11 or perhaps 12.",
        "It could be 10, 11, 12",
        "The answer is not 12.",
        "It is less than 12.",
        r"\boxed{}",
        r"12 \boxed{}",
        r"\boxed{12} \boxed{13}",
        r"\boxed{13} \boxed{12}",
        r"$\boxed{12}$ or $13$",
        r"13 or \boxed{12}",
        r"<answer>13</answer> \boxed{12}",
        r"The answer is \boxed{12",
        r"<think>It is \boxed{12}",
        r"<think>It is \boxed{12}</think>I cannot say.",
        "What is 5 + 7?",
        "112",
        "Is it 12?",
        "The answer is 12 out of 13",
        "The answer is the square root of 12",
        "The answer is 12\nor 13",
        r"\boxed{12} (or perhaps 13)",
        r"The answer is not \boxed{12}.",
        "\\boxed{12}\nWait, that is wrong. The final answer is 13.",
        "1.12",
    ],
)
def test_hedged_or_missing_answer_is_rejected(response):
    verdict = grade(response, "12")
    assert verdict.status in (Status.WRONG, Status.NO_ANSWER)
    assert not verdict


@pytest.mark.parametrize(
    "response",
    [
        "C",
        "(C)",
        "c",
        "The answer is (C) 14.",
        "Answer: **C**",
        "The correct option is C.",
        "故选C",
        "【答案】: C <eoa>",
    ],
)
def test_option_letter_is_extracted(response):
    assert grade(response, "C").correct
    assert not grade(response, "A").correct


@pytest.mark.parametrize(
    "response",
    [
        "The answer is C because 12 is even.",
        "So C is correct.",
        "I choose C.",
        "Answer - C",
        "A: 14, so C",
        "C) I and II",
    ],
)
def test_option_letter_is_extracted_from_sentence(response):
    assert [letter for letter in "ABCI" if grade(response, letter)] == ["C"]


def test_unit_after_box_is_part_of_answer():
    assert grade(r"$\boxed{0.05}$ meters", r"5 \text{ cm}") and not grade(r"\boxed{5} kg", r"5 \text{ cm}")


@pytest.mark.parametrize(
    ("gold", "expression"), [("1024", "2^{10}"), ("x^2-1", "(x-1)(x+1)"), (r"\frac23", r"\frac{12}{18}")]
)
def test_restated_problem_is_rejected(gold, expression):
    problem = f"Simplify ${expression}$."
    assert grade(format_boxed(expression), gold, problem="What is it?") and grade(
        format_boxed(gold), gold, problem=problem
    )
    assert not grade(format_boxed(expression), gold, problem=problem) and not grade(problem, gold, problem=problem)


def test_option_value_matches_option_letter():
    for options in (["3", "1/2", "7"], ["A) 3", "B) 1/2", "C) 7"], {"A": "3", "B": "1/2", "C": "7"}):
        assert grade(format_boxed("0.5"), "B", options=options).correct
        assert grade(format_boxed("B"), "0.5", options=options).correct
        assert not grade(format_boxed("7"), "B", options=options).correct
        assert not grade(format_boxed("B. 7"), "B", options=options).correct


@pytest.mark.parametrize("gold", [r"\boxed{\mathbf{A}}, \boxed{2}, and \boxed{2}}", [r"\mathbf{A}", 2, "2"]])
def test_blanks_require_one_answer_each_in_order(gold):
    assert grade(r"\boxed{A} \boxed{2} \boxed{2}", gold).correct
    assert grade(r"\boxed{A, 2, 2}", gold).correct
    for response in (r"\boxed{2}\boxed{A}\boxed{2}", r"\boxed{2A}\boxed{2}", r"\boxed{A}\boxed{2}", r"\boxed{A,2,2,2}"):
        assert grade(response, gold).status is Status.WRONG


def test_common_dataset_gold_formats_are_parsed():
    for gold in (1250, 1250.0, "She has 5 * 250.\n#### 1,250", r"Hence $\boxed{1250}$ m.", ["$1250$"]):
        assert grade(format_boxed("1250"), gold).correct
    assert grade(r"\boxed{6} and \boxed{8}", "8, 6").correct


@pytest.mark.parametrize("gold", [None, "", "  ", [], r"\boxed{}", "$$", float("nan"), {"a": 1}])
def test_invalid_gold_has_unreadable_gold_status(gold):
    assert {grade(response, gold).status for response in ("", format_boxed(""), format_boxed("1"))} == {
        Status.UNREADABLE_GOLD
    }


@pytest.mark.parametrize(
    ("gold", "answer", "rules"),
    [
        ("234", "1234", {"modulus": 1000}),
        ("100", "101", {"rel_tol": 0.01}),
        ("0", "-0.5", {"abs_tol": 0.5}),
        ("0.47", "0.4667", {"rounding": 2}),
        (r"\frac13", "0.333", {"rounding": None}),
        (r"25\%", "25", {"percent": "fraction"}),
        (r"5 \text{ cm}", "5", {"units": "require"}),
        (r"5 \text{ cm}", r"5 \text{ m}", {"units": "ignore"}),
        ("1, 2", "2, 1", {"ordered": True}),
        ("68", "23 + 45", {"worked_out": False}),
    ],
)
def test_each_rule_changes_the_verdict(gold, answer, rules):
    assert grade(format_boxed(answer), gold, **rules).correct != grade(format_boxed(answer), gold).correct


@pytest.mark.parametrize(
    ("name", "value"),
    [("percent", "both"), ("units", "si"), ("rel_tol", -1), ("abs_tol", float("nan")), ("rounding", 0), ("modulus", 0)],
)
def test_invalid_rule_error_names_parameter_and_value(name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r} must be"):
        grade(format_boxed("1"), "1", **{name: value})


def test_grading_works_from_a_thread_and_a_subprocess_without_torch():
    expensive_case = (
        format_boxed("2^{300000} - 2^{300000} + 1"),
        "1",
    )  # exceeds the default budget, so runs in a worker
    with ThreadPoolExecutor(4) as executor:
        assert all(
            executor.map(
                lambda case: grade(*case).correct, [(format_boxed(r"\frac{2}{8}"), "0.25"), expensive_case] * 4
            )
        )
    code = f"import rewards, sys; assert rewards.grade(*{expensive_case!r}).correct; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_internal_exception_has_error_status(monkeypatch):
    monkeypatch.setattr(grading, "match_answer", lambda *_: 1 / 0)
    assert grade(format_boxed("1"), "2").status is Status.ERROR


@pytest.mark.parametrize("answer", ["7^{7^{7^{7}}}", "(10^{9})!", r"\sum_{k=1}^{10^8} \sqrt{k}", "1e999999999"])
def test_expensive_answer_times_out_and_later_answers_are_graded(answer):
    start_time = time.monotonic()
    assert grade(format_boxed(answer), "1").status is Status.TIMEOUT
    assert time.monotonic() - start_time < 20  # without limits, these take years
    assert all(grade(format_boxed(f"\\frac{{{2 * n}}}{{2}}"), str(n)).correct for n in range(500))


def test_model_text_is_not_executed(tmp_path):
    output_path = tmp_path / "written"
    for code in (
        f"open({str(output_path)!r}, 'w').write('1')",
        f"__import__('pathlib').Path({str(output_path)!r}).touch()",
    ):
        for response in (format_boxed(code), code, format_boxed(f"1 \\text{{ {code} }}")):
            assert not grade(response, r"7 \text{ cm}").correct
    assert not output_path.exists()


def test_unit_registry_failure_has_error_status(monkeypatch):
    def raise_type_error():
        raise TypeError("pint 0.24.0 raises this with a newer flexparser")

    monkeypatch.setattr("rewards.checker.units._get_registry", raise_type_error)
    assert grade(r"\boxed{5 \text{ furlong}}", r"5 \text{ fathom}").status is Status.ERROR
