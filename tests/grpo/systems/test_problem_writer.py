"""Derived rows, the three-stage writer recipe, `grpo write` and `grpo arena`."""

import json
import signal
from collections import Counter
from itertools import count

import pytest

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.errors import InputError, StopRequested
from grpo.learner.learner import Learner
from grpo.systems.problem_writer.parts import ProblemParts, parse_problem_parts
from grpo.systems.problem_writer.tasks import build_preference_pair
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import EOS, VOCABULARY, make_fixed_logits_options, read_jsonl, save_model, write_jsonl
from tests.helpers.processes import assert_same_run
from tests.helpers.vision import make_image, make_image_rows, save_vision_model

PROBLEMS = [
    {"problem": f"what is {n} + {7 - n}?", "answer": "7", "solution": "add them.", "level": 1}
    | {"knowledge_point_routes": ["Maths->Arithmetic->Sums"]}
    for n in range(6)
]
CHINESE_PROBLEM = {
    "problem": "三加四是几？",
    "answer_option_list": [[{"aoVal": "A", "content": "七 "}], [{"aoVal": "B", "content": "八 "}]],
    "answer_value": "A",
    "answer_analysis": ["相加。"],
    "knowledge_point_routes": ["计算->加法"],
}


@pytest.fixture(scope="module")
def guessing_model(tmp_path_factory):
    """A model that samples only 7, 8 and EOS."""
    logits = {VOCABULARY.index("7"): 0.0, VOCABULARY.index("8"): -0.5, EOS: 0.5}
    return save_model(tmp_path_factory.mktemp("guessing_model"), **make_fixed_logits_options(logits))


def derive_rows(directory, model, *settings, rows=(*PROBLEMS, CHINESE_PROBLEM)):
    """Run `grpo data derive`, and return the rows by task."""
    settings = [f"model.name={model}", f"data.train={write_jsonl(directory / 'set.jsonl', rows)}", *settings]
    assert main(["data", "derive", *settings, "rollout.max_tokens=6", "-o", str(directory / "out")]) == 0
    (file,) = (directory / "out").glob("*/rows.jsonl")
    by_task = {}
    for row in read_jsonl(file):
        by_task.setdefault(row.pop("task"), []).append(row)
    return by_task


def test_pretraining_tasks_produce_expected_texts(guessing_model, tmp_path):
    (tmp_path / "book.txt").write_text("A sum joins numbers.")
    (tmp_path / "news.txt").write_text("It rained.")
    texts = [f"derive.books={tmp_path / 'book.txt'}", f"derive.general={tmp_path / 'news.txt'}"]
    rows = derive_rows(tmp_path, guessing_model, "algorithm=pretrain", *texts)
    book, knowledge, arithmetic, general = ([row["text"] for row in task_rows] for task_rows in rows.values())
    assert book[:2] == ["A sum joins numbers.", "Example. what is 0 + 7?\nSolution. add them.\nAnswer: 7"]
    assert knowledge.count("Arithmetic is a topic within Maths. Sums is a topic within Arithmetic.") == 1
    assert knowledge[-2:] == ["加法属于计算。", "这道题考查加法：三加四是几？\nA. 七\nB. 八"]
    assert general == ["It rained."]
    lines = "\n".join(arithmetic).split("\n")
    assert len(lines) == 16 and all(eval(line.replace("=", "==")) for line in lines)


def test_sft_tasks_produce_expected_prompts_and_completions(guessing_model, tmp_path):
    rows = derive_rows(tmp_path, guessing_model, "algorithm=sft")
    assert rows["solve"][0] == {"problem": "what is 0 + 7?", "completion": "add them.\nAnswer: 7"}
    first, *_, chinese = rows["controlled"]
    assert "Knowledge points: Sums\nType: open\nDifficulty: 1\n" in first["prompt"][0]["content"]
    assert parse_problem_parts(first["completion"], True) == ProblemParts(
        "Test Sums.", "what is 0 + 7?", "add them.", "7"
    )
    assert "知识点：加法\n题型：选择题" in chinese["prompt"][0]["content"]
    assert parse_problem_parts(chinese["completion"], True) == ProblemParts(
        "考查加法。", "三加四是几？\nA. 七\nB. 八", "相加。", "A"
    )
    assert len(rows["analogy"]) == 5
    assert "0 + 7" in rows["analogy"][0]["prompt"][0]["content"] and "1 + 6" in rows["analogy"][0]["completion"]

    attempts = {line["completion"] for file in tmp_path.rglob("correct/samples.jsonl") for line in read_jsonl(file)}
    for row in rows["correct"][:4]:
        attempt = row["prompt"][0]["content"].split("\n")[3]
        assert attempt in attempts - {"7"} and row["completion"] == f"The answer is not {attempt}. add them.\nAnswer: 7"


def test_preference_pairs_use_sampled_completions_and_sampling_resumes(guessing_model, tmp_path, capsys):
    settings = "algorithm=dpo", "derive.tasks=prefer", "rollout.group_size=24"
    rows = derive_rows(tmp_path, guessing_model, *settings, rows=PROBLEMS)
    assert len(rows["prefer"]) > 3 and all(row["chosen"] == "7" != row["rejected"] for row in rows["prefer"])
    (file,) = tmp_path.rglob("prefer/samples.jsonl")
    file.write_bytes(file.read_bytes()[:-900])  # simulates a kill during a write
    assert derive_rows(tmp_path, guessing_model, *settings, rows=PROBLEMS) == rows
    assert "for each of 1 requests" in capsys.readouterr().out


def test_solutions_and_topics_are_read_from_public_column_formats(guessing_model, tmp_path):
    rows = [
        {"question": "a?", "answer": "So 2*3=<<2*3=6>>6.\n#### 6", "Knowledge Points": '["Sums", "Products"]'},
        *({"question": "b?", "answer": "1", "answer_analysis": [text]} for text in ("N/A. ", "$$N.A$$ ", "略． ")),
    ]
    (row,) = derive_rows(tmp_path, guessing_model, "derive.tasks=controlled", rows=rows)["controlled"]
    assert parse_problem_parts(row["completion"], True) == ProblemParts("Test Sums, Products.", "a?", "So 2*3=6.", "6")


def test_overlong_problem_is_excluded_from_non_chat_preference_pairs(guessing_model, tmp_path):
    settings = "algorithm=dpo", "rollout.group_size=24", "data.chat=false", "data.drop_long=true"
    rows = [{"problem": "long " * 300, "answer": "8"}, *PROBLEMS]
    pairs = derive_rows(tmp_path, guessing_model, *settings, rows=rows)["prefer"]
    assert len(pairs) > 3 and all(row["chosen"] == "7" and "long" not in row["problem"] for row in pairs)


def test_write_with_image_parses_options_and_preserves_existing_files(tmp_path, capsys):
    (tmp_path / "red.png").write_bytes(make_image("red"))
    (tmp_path / "problems.jsonl").write_text("mine")
    draft = ProblemParts("Colours.", "How many colours?\nA. 2\nB. 9", "Look.", "A").format_text("en")
    with start_chat_server(lambda body: draft if "Write" in json.dumps(body) else "Answer: 2") as (url, bodies):
        command = ["write", f"eval.endpoint={{url: '{url}', model: m}}", "--image", str(tmp_path / "red.png")]
        assert (
            main([*command, "-o", str(tmp_path)]) == 2 and "already contains problems.jsonl" in capsys.readouterr().err
        )
        assert main([*command, "--count", "1", "-o", str(tmp_path / "out")]) == 0
    (row,) = read_jsonl(tmp_path / "out" / "problems.jsonl")
    assert row["options"] == {"A": "2", "B": "9"} and row["images"]
    assert (tmp_path / "problems.jsonl").read_text() == "mine"
    assert len(bodies) == 5 and all("data:image/png" in json.dumps(body) for body in bodies)


def test_rubric_score_breaks_ties_in_preference_pairs():
    def build_pairs(*attempts):
        records = [
            {"completion": text, "finished": True, "complete": is_complete, "rubric": {"good": score}}
            for text, is_complete, score in attempts
        ]
        return [(row["chosen"], row["rejected"]) for row in build_preference_pair({}, records)]

    assert build_pairs(("a", True, 3), ("b", True, 5), ("c", True, None)) == [("b", "a")]
    assert build_pairs(("a", True, 1), ("b", False, 5)) == [("a", "b")]
    assert build_pairs(("a", True, 3), ("b", True, 3)) == build_pairs(("a", False, 1), ("b", False, 5)) == []


@pytest.mark.parametrize(
    ("completion", "is_complete"),
    [
        ("**Design idea:** a\n\n## Stem: b\nc\nsolution idea：d\nANSWER: 5", True),
        ("<think>Stem: x</think>Design idea: a\nStem: b\nSolution idea: d\nAnswer: 5", True),
        ("Design idea: a\nStem:\nSolution idea: d\nAnswer: 5", False),
        ("Stem: b\nDesign idea: a\nSolution idea: d\nAnswer: 5", False),
        ("Design idea: a\nStem: b\nSolution idea: d\nAnswer: 5\nAnswer: 6", False),
    ],
)
def test_complete_problem_has_each_part_once_and_in_order(completion, is_complete):
    assert bool(parse_problem_parts(completion, True)) == is_complete
    assert parse_problem_parts(completion, False) is None


@pytest.mark.reports
def test_three_stages_resume_mid_stage_and_write_a_report(tmp_path, monkeypatch):
    def bias_toward_digits(model):
        model.model.text_model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight.mul_(0.1)[:, 0] = -3
        model.lm_head.weight[[VOCABULARY.index("7"), VOCABULARY.index("8"), EOS], 0] = 0

    rows = [*PROBLEMS, *({"solution": "look."} | row for row in make_image_rows()[::3])]
    files = {"train": write_jsonl(tmp_path / "t.jsonl", rows), "eval": write_jsonl(tmp_path / "e.jsonl", rows[5:7])}
    settings = {
        "model": {
            "name": save_vision_model(tmp_path / "model", bias_toward_digits),
            "image_size": 16,
            "dtype": "float32",
        },
        "data": files,
        "train": {"steps": 2, "prompts": 4, "lr": 1e-4},
        "rollout": {"max_tokens": 3, "group_size": 16},
    }
    summary = grpo.train("writer_small", output_dir=tmp_path / "uninterrupted", **settings)
    assert list(summary["stages"]) == ["symbolic", "iconic", "direct"]
    assert all(stage["eval_after"].keys() >= {"accuracy", "complete"} for stage in summary["stages"].values())
    page = (tmp_path / "uninterrupted" / "report.html").read_text()
    assert page.count("<dt>Complete generated problems") == 3 and "Preference accuracy" in page
    (iconic,) = map(read_jsonl, (tmp_path / "uninterrupted" / "derived").glob("iconic-*/rows.jsonl"))
    assert Counter(row["task"] for row in iconic if "images" in row) == {"solve": 2, "controlled": 2, "correct": 2}

    original_update, update_indices = Learner.update, count()
    monkeypatch.setattr("grpo.report.run_page.write_report", lambda directory: None)
    with monkeypatch.context() as patch, pytest.raises(StopRequested):

        def stop_in_second_stage(*arguments, **options):
            if next(update_indices) == 2:
                signal.raise_signal(signal.SIGTERM)
            return original_update(*arguments, **options)

        patch.setattr(Learner, "update", stop_in_second_stage)
        grpo.train("writer_small", output_dir=tmp_path / "resumed", **settings)
    assert [line["stage"] for line in read_jsonl(tmp_path / "resumed" / "metrics.jsonl")][-2:] == ["symbolic", "iconic"]
    grpo.train("writer_small", output_dir=tmp_path / "resumed", **settings)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    with pytest.raises(InputError, match="iconic was trained with other settings"):
        grpo.train("writer_small", output_dir=tmp_path / "resumed", **settings, **{"stages.iconic.derive.attempted": 3})
    command = ["write", f"model.name={tmp_path / 'uninterrupted'}", "--points", "Sums", "--count", "2"]
    assert main([*command, "-o", str(tmp_path / "written")]) == 0
    assert len(read_jsonl(tmp_path / "written" / "all.jsonl")) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages.iconic.derive.tasks": "book"}, "the tasks for sft are solve"),
        ({"stages.symbolic.derive.tasks": "general"}, "needs a text corpus"),
        ({"stages.direct.algorithm": "grpo"}, "and not for grpo"),
    ],
)
def test_derive_task_must_match_the_stage_algorithm(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe("writer_small", overrides.items())


def test_write_verifies_drafts_and_excludes_near_duplicates(tmp_path, capsys):
    stems = ["What is 2 + 3?", "what is  2 + 3 ?", "Halve ten.", "How many legs have two cats?", "What is 0 + 7?"]
    drafts = iter(
        [*(ProblemParts("Sums.", stem, "A secret.", "5").format_text("en") for stem in stems), "Stem: half of one"]
    )

    def build_response(body):
        request = body["messages"][-1]["content"]
        if request.startswith("Write"):
            return next(drafts)
        return "Answer: 8" if "cats" in request else "Answer: 5"

    with start_chat_server(build_response) as (url, bodies):
        settings = [f"eval.endpoint={{url: '{url}', model: m, concurrency: 1}}"]
        settings += ["--points", "Sums", "--difficulty", "2"]
        settings += ["--count", "6", "--known", write_jsonl(tmp_path / "known.jsonl", PROBLEMS)]
        for _ in range(2):  # the second invocation sends no requests
            assert main(["write", *settings, "-o", str(tmp_path / "out")]) == 0
            assert len(bodies) == 6 + 3 * 4
        assert main(["write", *settings, "--theme", "cats", "-o", str(tmp_path / "out")]) == 2
    assert "Knowledge points: Sums\nType: open\nDifficulty: 2" in bodies[0]["messages"][0]["content"]
    assert "secret" not in json.dumps(bodies) and "other settings" in capsys.readouterr().err
    statuses = [draft["status"] for draft in read_jsonl(tmp_path / "out" / "all.jsonl")]
    assert statuses == ["agreed", "copy", "agreed", "disputed", "copy", "incomplete"]
    metrics = json.loads((tmp_path / "out" / "summary.json").read_text())["written"]
    assert [metrics[name] for name in ("complete", "copies", "agreement")] == pytest.approx([5 / 6, 2 / 5, 2 / 3])
    problems_path = tmp_path / "out" / "problems.jsonl"
    assert main(["train", "recipe=math", f"data.train={problems_path}", "dry_run=true", "model.name=x"]) == 0
    assert "# 2 training and" in capsys.readouterr().out


def test_arena_judges_both_orders_and_caches_verdicts(tmp_path, capsys):
    data = {"eval": write_jsonl(tmp_path / "set.jsonl", [*PROBLEMS, make_image_rows()[0]])}
    for name in ("candidate", "baseline"):
        with start_chat_server(lambda body: body["model"]) as (url, _):
            grpo.evaluate(data=data, eval={"endpoint": {"url": url, "model": name}}, output_dir=str(tmp_path / name))

    def build_verdict(body):
        content = body["messages"][1]["content"]
        query = json.loads(content if isinstance(content, str) else content[1]["text"])
        candidate, baseline = ("first", "second") if query["first"] == "candidate" else ("second", "first")
        verdicts = {"0": baseline, "1": "first", "2": "tie", "3": "no idea"}
        return json.dumps({"better": verdicts.get(query["request"][8], candidate)})

    with start_chat_server(build_verdict) as (url, bodies):
        command = [
            "arena",
            str(tmp_path / "candidate"),
            str(tmp_path / "baseline"),
            "--judge",
            f"{{url: '{url}', model: j}}",
        ]
        assert main(command) == 0 and len(bodies) == 14
        assert sum("data:image/png" in json.dumps(body) for body in bodies) == 2
        assert main(command) == 0 and len(bodies) == 16  # only the pair without a verdict is resent
    result = json.loads((tmp_path / "candidate" / "arena.json").read_text())
    assert [result[name] for name in ("wins", "losses", "ties", "by_order", "unjudged")] == [3, 1, 1, 1, 1]
    assert [result[name] for name in ("win_rate", "low", "high")] == pytest.approx([0.6667, 0.3000, 0.9032], abs=1e-4)
    assert "wins 66.7% of 6" in capsys.readouterr().out
