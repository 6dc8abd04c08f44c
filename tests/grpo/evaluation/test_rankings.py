"""Rankings and headline metrics use the unseen problems, and every problem with a gold answer counts."""

import json
from pathlib import Path

import pytest

import grpo
from grpo.cli import main
from grpo.compare.comparison import compare_runs
from grpo.data.problems import Problem
from grpo.errors import InputError
from grpo.evaluation.judging import find_last_object, parse_score
from grpo.run.unseen_metrics import select_unseen_metrics
from grpo.systems.problem_writer.parts import TASK, is_writing_request
from grpo.systems.problem_writer.tasks import build_analogy_request
from grpo.systems.problem_writer.templates import ProblemSpecification
from grpo.training.evaluator import Evaluator
from tests.helpers.models import VOCABULARY, make_fixed_logits_options, make_recipe_settings, save_model, write_jsonl
from tests.helpers.runs import write_fake_run

ROWS = [
    {"problem": f"what is {n}?", "answer": "7" if n < 4 else "8", "completion": "7" if n < 4 else "8"} for n in range(7)
]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """The model answers 7. Training holds 3 of the 7 evaluation problems, and 1 of the other 4 has the gold 7."""
    monkeypatch.chdir(tmp_path)
    for name, rows in {"seen": ROWS[:3], "unseen": ROWS[3:], "test": ROWS}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    model = save_model(tmp_path / "model", **make_fixed_logits_options({VOCABULARY.index("7"): 0}))
    data = {"train": "seen.jsonl", "eval": "test.jsonl"}
    return make_recipe_settings(model) | {"rollout": {"group_size": 2, "max_tokens": 1}, "data": data}


@pytest.mark.parametrize(("algorithm", "metric", "sign"), [("grpo", "accuracy", 1), ("sft", "loss", -1)])
def test_best_checkpoint_is_best_on_unseen_problems(settings, monkeypatch, algorithm, metric, sign):
    def evaluate(self, progress, display, trainer_state):
        step = progress.steps
        values = {metric: 0.5 + sign * step / 10, f"unseen_{metric}": 0.5 - sign * abs(step - 2) / 10}
        return {"n": 7, "unseen_n": 4, "cut_off": 0, "accuracy": 0, "unseen_accuracy": 0} | values, []

    monkeypatch.setattr(Evaluator, "evaluate", evaluate)
    train = {"steps": 4, "use_best": True, "keep_last": 1}
    summary = grpo.train(settings, algorithm=algorithm, train=train, eval={"every": 1})
    assert summary["model_from"] == "step-000002"


def test_unseen_loss_is_the_loss_on_the_unseen_problems_alone(settings, tiny):
    mixed, unseen = (
        grpo.train(settings, model=str(tiny()), algorithm="sft", data={"eval": name})["eval_after"]
        for name in ("test.jsonl", "unseen.jsonl")
    )
    assert mixed["unseen_loss"] == pytest.approx(unseen["loss"]) != mixed["loss"]


def test_unseen_loss_is_used_only_if_every_evaluation_has_it():
    assert [result["loss"] for result in select_unseen_metrics([{"loss": 1}, {"loss": 2, "unseen_loss": 3}])] == [1, 2]


@pytest.mark.reports
def test_headline_metrics_exclude_problems_in_the_training_data(settings, capsys):
    grpo.train(settings, data={"eval": ["test.jsonl", "seen.jsonl"]}, output_dir="run")
    assert "accuracy 25.0% of 4" in capsys.readouterr().out
    assert "25.0% → 25.0%" in Path("run/report.html").read_text()
    assert "6 of the 10 were trained on" in Path("run/report.html").read_text()
    assert compare_runs([Path("run")]).groups[0].estimates["accuracy"].value == 0.25
    assert main(["eval", "model", "data.eval=test.jsonl", "rollout.max_tokens=1", "output_dir=base"]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "data.eval=test.jsonl", "output_dir=trained", "--against", "base"]) == 0
    output = capsys.readouterr().out
    assert output.index("25.0%") < output.index("57.1%") and "on 4 shared problems that neither trained on" in output


@pytest.mark.parametrize(("unseen_counts", "expected"), [((100, 100), ["lr=0.002"]), ((100, 150), [])])
def test_comparison_ranks_on_the_same_unseen_problems(tmp_path, unseen_counts, expected):
    for rate, accuracy, unseen_count in zip((0.001, 0.002), (0.8, 0.6), unseen_counts, strict=True):
        path = write_fake_run(tmp_path / str(rate), [0.1, accuracy], {"train.lr": rate}) / "summary.json"
        summary = json.loads(path.read_text())
        for result in summary["evals"]:
            result |= {"unseen_n": unseen_count, "unseen_accuracy": 1 - accuracy}
        path.write_text(json.dumps(summary))
    assert [verdict.higher.split()[-1] for verdict in compare_runs([tmp_path]).verdicts] == expected


def test_task_named_like_a_writing_task_counts_in_accuracy(settings):
    tasks = ["analogy", "controlled", "sums"]
    write_jsonl(Path("tasks.jsonl"), [row | {"task": tasks[index % 3]} for index, row in enumerate(ROWS)])
    result = grpo.train(settings, data={"eval": "tasks.jsonl"})["eval_after"]
    assert (result["n"], result["accuracy"], result["unseen_n"]) == (7, 4 / 7, 4) and "complete" not in result
    write_jsonl(Path("tasks.jsonl"), [ROWS[0], {"problem": "hot is to cold as up is to?", "task": "analogy"}])
    with pytest.raises(InputError, match="line 2"):
        grpo.train(settings, data={"eval": "tasks.jsonl"})


def test_evaluation_grades_the_rows_that_an_earlier_release_did_not(settings, monkeypatch):
    write_jsonl(Path("tasks.jsonl"), [row | {"task": "analogy"} for row in ROWS])
    keys = {"model": "model", "data": {"eval": "tasks.jsonl"}, "rollout": {"max_tokens": 1}, "output_dir": "out"}
    with monkeypatch.context() as patch:
        patch.setattr("grpo.evaluation.grading.find_open_ended_task", lambda problem: TASK)
        assert "accuracy" not in grpo.evaluate(**keys)["eval"]
    assert grpo.evaluate(**keys)["eval"]["accuracy"] == 4 / 7


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        *((build_analogy_request(language, "1 + 1?"), True) for language in ("en", "zh")),
        *(
            ({"prompt": ProblemSpecification().format_request(language), "task": "controlled"}, True)
            for language in ("en", "zh")
        ),
        ({"prompt": "Create a short word problem on ratios.", "task": "controlled"}, True),
        ({"prompt": "Create a short word problem on ratios."}, False),
        ({"prompt": "Write one word: cat is to kitten as dog is to?", "task": "analogy", "answer": "puppy"}, False),
        ({"prompt": "Write the answer to this question.", "task": "analogy"}, False),
    ],
)
def test_writing_request_is_detected_by_task_and_text(row, expected):
    assert is_writing_request(Problem("a row", row)) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"a": 1} or rather\n```json\n{\n "a": 2, "b": {"c": "}"}}\n```', {"a": 2, "b": {"c": "}"}}),
        (r'\frac{1}{2} {"a": 3} and \boxed{}', {"a": 3}),
        ('{"a": ' * 2000, {}),
        ("no object", {}),
    ],
    ids=["nested", "latex", "unclosed", "absent"],
)
def test_last_json_object_is_found(reply, expected):
    assert find_last_object(reply) == expected


def test_score_must_be_an_integer_from_1_to_5():
    assert list(map(parse_score, [4, 4.0, "4", 4.5, 6, True, None])) == [4, 4, 4, None, None, None, None]
