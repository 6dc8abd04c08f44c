"""Equation extraction from LaTeX papers, problem generation, and the review workflow of `grpo data build`."""

import csv
import json
import re

import pytest

from grpo.cli import main
from grpo.config import load_recipe
from grpo.config.schema import SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.splits import load_splits
from grpo.errors import InputError
from grpo.systems.equations.papers import read_paper
from grpo.training.preflight import build_data_consumers
from rewards import grade, is_provably_different, split_gold
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import read_jsonl
from tests.helpers.papers import RATES_SECTION

PAPER = r"""
\documentclass{article}
\newcommand{\mat}[1]{\mathbf{#1}}
\def\noise{\sigma^2}
\DeclareMathOperator{\diag}{diag}
\begin{document}
\section{Model}
A surface with phases $\bm{\theta}$ reflects the signal~\cite{someone}. % x = secret
The user receives
\begin{equation}\label{eq:y}
y = \mat{h}^H \diag(\bm{\theta}) \mat{G} \mat{w} s + n,
\end{equation}
where $\mat{G}$ is the channel and $n$ is noise of power $\noise$. Then we go on to
\input{rates}
\input{../outside}
\end{document}
"""


@pytest.fixture
def paper(tmp_path):
    (directory := tmp_path / "paper").mkdir()
    (directory / "main.tex").write_text(PAPER)
    (directory / "rates.tex").write_text(RATES_SECTION)
    (tmp_path / "outside.tex").write_text(r"$$ z = q r + t $$")
    return directory


def build_problems(paper, *options):
    assert main(["data", "build", str(paper), "-o", str(paper.parent / "out.jsonl"), *options]) == 0
    return read_jsonl(paper.parent / "out.jsonl")


def remove_whitespace(text):
    return "".join(text.split())


def test_equations_have_self_contained_backgrounds(paper):
    signal, ratio, rate, *rest = read_paper(paper / "main.tex")
    assert signal.right == r"\mathbf{h}^H \mathrm{diag}(\boldsymbol{\theta}) \mathbf{G} \mathbf{w} s + n"
    assert signal.background.endswith(r"is noise of power $\sigma^2$.")
    assert not re.search("cite|secret", signal.background)
    assert signal.right in ratio.background and ratio.right.endswith(r"\sigma^2}")
    assert remove_whitespace(rate.right) == r"B\log_2\left(1+\gamma_k\right)-c_0"
    assert [equation.left for equation in rest] == ["K =", "L ="]
    assert rest[0].right == "4"


def test_every_problem_has_exactly_one_correct_answer(paper, capsys):
    rows = build_problems(paper)
    assert re.search(
        "1 equations excluded: answer leaked.*1 equations excluded: fewer than 2", capsys.readouterr().out, re.S
    )
    assert {row["type"] for row in rows} == {
        "multiple_choice",
        "fill_in_25",
        "fill_in_50",
        "fill_in_75",
        "full_equation",
    }
    right_sides = {
        row["equation_number"]: split_gold(row["answer"])[0] for row in rows if row["type"] == "full_equation"
    }
    for row, problem in zip(
        rows, load_problems(SourceConfig(name=str(paper.parent / "out.jsonl")), "eval"), strict=True
    ):
        right = right_sides[row["equation_number"]]
        assert row["background"] in problem.statement and "[MASK]" in problem.statement
        if "options" in row:
            assert [
                letter for letter, text in row["options"].items() if grade(f"\\boxed{{{text}}}", right).correct
            ] == [row["answer"]]
        else:
            golds = iter(split_gold(row["answer"]))
            assert remove_whitespace(right) in remove_whitespace(
                re.sub(r"\[MASK\]", lambda _, golds=golds: next(golds), row["equation"])
            )
            assert grade(row["answer"], problem.gold).correct and next(golds, None) is None
    assert rows == build_problems(paper) != build_problems(paper, "--seed", "1")


def test_provable_difference_requires_two_evaluable_expressions():
    assert is_provably_different(r"\mathbf{A}\mathbf{B}", r"\mathbf{B}\mathbf{A}")
    assert is_provably_different("a + b", "a - b")
    assert not any(is_provably_different("a b", other) for other in ("b a", r"\frac{a}{", "some words here"))


def test_review_decisions_survive_spreadsheet_export_and_rebuild(paper):
    rows, review = build_problems(paper), paper.parent / "out.review.csv"
    review_rows = list(csv.reader(review.open(encoding="utf-8-sig")))
    review_rows[1][1], review_rows[2][1] = "Reject", " accept"
    with review.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [[*review_rows[0], "note"], [*review_rows[1], "unclear"], *review_rows[2:]]
        )
    assert build_problems(paper) == rows[1:]
    (paper / "main.tex").write_text(PAPER.replace("A surface", "A large surface"))
    assert len(rows := [None, *build_problems(paper)]) == len(review_rows) - 1
    build_problems(paper, "--seed", "5")
    assert build_problems(paper, "--accepted-only") == rows[1:2] and "unclear" in review.read_text(encoding="utf-8")


def test_judge_rewrites_and_scores_each_equation_once(paper):
    def build_response(body):
        equation = json.loads(body["messages"][-1]["content"])["equation"]
        return json.dumps(
            {"background": equation if equation[0] == "R" else "Better.", "score": 2 if equation[0] == "y" else 4}
        )

    with start_chat_server(build_response) as (url, bodies):
        judge = ["--judge", f"{{url: '{url}', model: m}}"]
        rows = build_problems(paper, *judge)
        assert build_problems(paper, *judge) == rows and len(bodies) == 3
    assert {(row["equation_number"], row["background"] == "Better.") for row in rows} == {(2, True), (3, False)}


@pytest.mark.parametrize(
    "text",
    [r"\def\a{\b\b\b\b\b\b\b\b\b}\def\b{" + "x" * 5000 + r"\a\a\a\a\a\a\a\a\a} \a", r"\input{main}"],
    ids=["macros", "inputs"],
)
def test_unbounded_expansion_is_rejected(tmp_path, text):
    (tmp_path / "main.tex").write_text(text)
    with pytest.raises(InputError, match="over"):
        list(read_paper(tmp_path / "main.tex"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (r"p &= a d + c & q &= e g + f", ["p = a d + c", "q = e g + f"]),
        (r"u = a c + d \text{ and } v = e f + g", ["u = a c + d"]),
        (r"E &= a + b \\ &\ge c + d \\ &= m q + 2", ["E = a + b"]),
        (r"T &=& a k + b m \\ U &\leq& c k + d", ["T = a k + b m"]),
        (r"x &= a (b + c) \\ &= a b + a c \approx 2", ["x = a b + a c"]),
        (r"x \le a = b c", []),
    ],
)
def test_only_stated_equalities_are_extracted(tmp_path, body, expected):
    (tmp_path / "p.tex").write_text(rf"\iffalse $$ z = q r $$ \fi \begin{{align}} {body} \end{{align}}")
    assert [f"{equation.left} {equation.right}" for equation in read_paper(tmp_path / "p.tex")] == expected


def test_holdout_keeps_problems_of_one_equation_together(paper):
    build_problems(paper)
    recipe = load_recipe("math", [("data", {"train": paper.parent / "out.jsonl", "holdout": 2})])
    data = load_splits(build_data_consumers(recipe), lambda problem: None)
    seen, unseen = (
        {problem.columns["equation_number"] for problem in split} for split in (data.train, data.eval["holdout"])
    )
    assert len(seen) == 2 and len(unseen) == 1 and not seen & unseen


def test_unparsable_judge_response_is_requested_again_after_a_kill(paper):
    responses = iter(["no idea"] * 3 + ['{"score": 4}'] * 3)
    with start_chat_server(lambda body: next(responses)) as (url, bodies):
        judge = ["--judge", f"{{url: '{url}', model: m}}"]
        assert build_problems(paper, *judge) == []
        with (paper.parent / "out.judged.jsonl").open("a") as cache:
            cache.write('{"case": "half a li')
        assert (rows := build_problems(paper, *judge)) and build_problems(paper, *judge) == rows and len(bodies) == 6


def edit_review(path, row_index, **cells):
    rows = list(csv.DictReader(path.open(encoding="utf-8-sig")))
    rows[row_index] |= cells
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


@pytest.mark.parametrize("has_baseline", [True, False])
def test_edits_in_both_files_survive_later_builds(paper, has_baseline):
    rows, review, output = build_problems(paper), paper.parent / "out.review.csv", paper.parent / "out.jsonl"
    if not has_baseline:
        (paper.parent / "out.baseline.jsonl").unlink()
    edit_review(review, 0, background="=Reworded.", answer=r"\boxed{z}")
    rows[1] |= {"background": "Also reworded.", "hint": "h"}
    added = {"problem": "My own.", "answer": "1"}
    output.write_text("".join(json.dumps(row) + "\n" for row in [*rows, added]))
    expected = [rows[0] | {"background": "=Reworded.", "answer": r"\boxed{z}"}, *rows[1:], added]
    assert build_problems(paper) == expected and build_problems(paper) == expected
    assert build_problems(paper, "--accepted-only") == [added] and build_problems(paper) == expected
    assert "Also reworded." in review.read_text(encoding="utf-8")
    edit_review(review, 0, background="", answer="")
    assert build_problems(paper)[0] == rows[0]


def test_changed_paper_updates_only_unedited_problems(paper):
    rows, review = build_problems(paper), paper.parent / "out.review.csv"
    edit_review(review, 0, background="Reworded.")
    (paper / "main.tex").write_text(PAPER.replace("A surface", "A large surface"))
    expected = [row["background"].replace("A surface", "A large surface") for row in rows]
    assert [row["background"] for row in build_problems(paper)] == ["Reworded.", *expected[1:]] and "large" in expected[
        1
    ]


def test_deleted_problem_is_rejected_and_conflicting_edits_are_refused(paper, capsys):
    rows, review, output = build_problems(paper), paper.parent / "out.review.csv", paper.parent / "out.jsonl"
    output.write_text("".join(json.dumps(row) + "\n" for row in rows[1:]))
    assert build_problems(paper) == rows[1:] == build_problems(paper)
    edit_review(review, 1, background="One wording.")
    output.write_text(text := "".join(json.dumps(row | {"background": "Another."}) + "\n" for row in rows[1:]))
    assert main(["data", "build", str(paper), "--output", str(output)]) == 2
    assert "edited differently" in capsys.readouterr().err and output.read_text() == text
