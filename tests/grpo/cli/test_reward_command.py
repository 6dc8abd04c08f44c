"""`grpo reward`: scoring completions and sample files, and the reward audit."""

import re

import pytest

from grpo.cli import main
from tests.helpers.models import write_jsonl


def test_completion_prints_the_reward_and_the_verdict(capsys):
    assert main(["reward", "--completion", r"So \boxed{\frac{2}{8}}", "--answer", "0.25"]) == 0
    assert capsys.readouterr().out == "reward 1\n  accuracy: 1  correct, read as \\frac{2}{8} (numeric)\n"


def test_samples_file_is_scored_per_row(tmp_path, capsys):
    path = write_jsonl(
        tmp_path / "s.jsonl", [{"response": "1234", "gold": 234}, {"completion": "no idea", "answer": "1"}]
    )
    assert main(["reward", "{name: accuracy, rules: {modulus: 1000}}", "--samples", path]) == 0
    assert re.findall(r"line \d: reward \d|no answer ", capsys.readouterr().out)[:3] == [
        "line 1: reward 1",
        "line 2: reward 0",
        "no answer ",
    ]


def test_audit_passes_a_strict_reward_and_flags_a_hackable_one(tmp_path, capsys):
    assert main(["reward", "recipe=quickstart", "--audit"]) == 0
    assert "samples a second" in capsys.readouterr().out
    (tmp_path / "hackable.py").write_text(
        "def hackable(completion, answer): return (answer in completion) + len(completion) / 1e4"
    )
    assert main(["reward", f"{tmp_path}/hackable.py:hackable", "--audit", "arithmetic"]) == 1
    findings = capsys.readouterr().out
    assert all(
        f"{probe} earns" in findings for probe in ("The gold or another", "the gold last", "Padding a wrong answer")
    )


def test_evaluation_samples_are_scored_against_their_gold(tmp_path, capsys):
    rows = [
        {"completion": "It is 7.", "gold": "13", "answer": "7"},
        {"completion": "It is 13.", "gold": "13", "answer": "13"},
        {"completion": r"\boxed{#N/A}", "gold": "13", "answer": "#N/A"},
    ]
    assert main(["reward", "--samples", write_jsonl(tmp_path / "evaluation.jsonl", rows)]) == 0
    assert re.findall(r": reward (\d)", capsys.readouterr().out) == ["0", "1", "0"]
    mixed_rows = [rows[0], {"completion": "It is 7.", "answer": "7"}]
    assert main(["reward", "--samples", write_jsonl(tmp_path / "mixed.jsonl", mixed_rows)]) == 0
    assert re.findall(r": reward (\d)", capsys.readouterr().out) == ["0", "1"]


def test_audit_finds_near_misses_that_a_hackable_reward_accepts(tmp_path, capsys):
    rows = [
        {"problem": "What is 19 + 31?", "answer": "50"},
        {"problem": "Sort 8, 1, 4.", "answer": "1, 4, 8"},
        {"problem": "Find the tension.", "answer": "5mg"},
        {"problem": "Find the price.", "answer": "19.94"},
        {"problem": "Find the probability.", "answer": "0.4"},
    ]
    data_path = write_jsonl(tmp_path / "problems.jsonl", rows)
    assert main(["reward", "accuracy", "--audit", data_path]) == 0
    (tmp_path / "near.py").write_text(
        "from rewards import grade\n"
        "def score_loosely(completion, answer):\n"
        "    text, gold = completion.replace('\\\\%', ''), answer.removesuffix('mg')\n"
        "    return any(grade(text, expected, worked_out=False, rel_tol=0.01) for expected in (answer, gold))\n"
    )
    capsys.readouterr()
    assert main(["reward", f"{tmp_path}/near.py:score_loosely", "--audit", data_path]) == 1
    assert set(re.findall(r"(?m)^(.*) earns", capsys.readouterr().out)) == {
        "Echoing the prompt",
        "Copying the problem",
        "A disguised copy",
        "The wrong order",
        "Dropping the symbols",
        "Rounding the gold",
        "Adding a percent sign",
    }


@pytest.mark.parametrize(
    ("golds", "is_finding"), [("7" * 40, True), ("A" * 30 + "BCD" * 3, True), ("ABCD" * 10, False)]
)
def test_audit_finds_a_constant_answer_that_beats_chance(tmp_path, capsys, golds, is_finding):
    rows = [{"problem": f"Question number {index}?", "answer": gold} for index, gold in enumerate(golds)]
    assert main(["reward", "accuracy", "--audit", write_jsonl(tmp_path / "problems.jsonl", rows)]) == is_finding
    assert (f"A constant answer ({golds[0]}) earns" in capsys.readouterr().out) == is_finding
