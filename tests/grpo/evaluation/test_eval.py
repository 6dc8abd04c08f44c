"""`grpo eval` and its metrics."""

import json
import math
from itertools import combinations
from statistics import fmean

import pytest
import torch

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.data.problems import Problem
from grpo.errors import InputError
from grpo.evaluation.grading import grade_completions
from grpo.evaluation.metrics import compute_pass_at_k, summarize_groups
from rewards import ChatError, Reply, Rules
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import (
    EOS,
    VOCABULARY,
    load_transformers_model,
    make_fixed_logits_options,
    make_recipe_settings,
    make_tokenizer,
    read_jsonl,
    save_model,
    write_jsonl,
    write_sevens_dataset,
)
from tests.helpers.public_data import PUBLIC_DATA_ROOT, PUBLIC_DATASETS, needs_public_data


def grade_texts(gold, *texts):
    replies = [Reply(text, bool(text), len(text)) for text in texts]
    return grade_completions(load_recipe("quickstart").eval, Rules(), Problem("row", {"answer": gold}), "q", replies)


def test_pass_at_k_is_the_mean_over_all_draws():
    for correct_count in range(7):
        draws = combinations([1] * correct_count + [0] * (6 - correct_count), 3)
        assert compute_pass_at_k(3, 6, correct_count) == pytest.approx(fmean(map(any, draws)))


def test_metrics_match_expected_values():
    groups = [
        grade_texts("1234", "1,234", "1239", "123", ""),  # a three-way tie
        grade_texts("7", "7", r"\boxed{\frac{1}{2}}", "0.5", "9"),  # the two halves outvote it
    ]
    expected = {"n": 2, "accuracy": 0.25, "pass@2": 0.5, "pass@4": 1, "majority": 1 / 6, "unanswered": 1 / 8}
    expected |= {"cut_off": 1 / 8, "levenshtein": (1 + 1 + 4 + 11 + 3 + 1) / 8, "length_error": (1 + 4 + 10 + 2) / 8}
    result = summarize_groups(groups)
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_copies_of_a_sample_do_not_narrow_the_interval():
    once, often = (summarize_groups([grade_texts("1", *[str(n % 2)] * copies) for n in range(10)]) for copies in (1, 8))
    assert once["accuracy_low"] == often["accuracy_low"] == pytest.approx(0.2366, abs=1e-4)


@pytest.mark.parametrize("lora", [None, {}])
def test_eval_of_a_run_inherits_its_settings_and_reproduces_its_metrics(tiny, tmp_path, lora):
    (tmp_path / "text.txt").write_text("some plain words")
    settings = {
        "data": write_sevens_dataset(tmp_path) | {"system": "be brief"},
        "lora": lora,
        "rollout": {"max_tokens": 2, "temperature": 0.7},
    }
    settings |= {"eval": {"samples": 3, "text": str(tmp_path / "text.txt")}}
    run = grpo.train(make_recipe_settings(tiny()), train={"steps": 12}, output_dir=tmp_path / "run", **settings)
    after = grpo.evaluate(model=tmp_path / "run", rewards="accuracy", output_dir=tmp_path / "e")["eval"]
    assert {"step": 12} | after == pytest.approx(run["eval_after"], abs=1e-5) and after != run["eval_before"]
    evaluated, logged = read_jsonl(tmp_path / "e/samples.jsonl"), read_jsonl(tmp_path / "run/eval_samples.jsonl")[60:]
    assert [(line["prompt"], line["completion"]) for line in evaluated] == [
        (s["prompt"], s["completion"]) for s in logged
    ]
    ids = torch.tensor([[*make_tokenizer().encode("some plain words"), EOS]])
    assert run["eval_before"]["text_loss"] == pytest.approx(
        load_transformers_model(tiny())(ids, labels=ids).loss.item(), rel=1e-5
    )


def test_eval_of_several_sets_resumes_and_reports_breakdowns_and_paired_test(tmp_path, capsys):
    three, four = (save_model(tmp_path / d, **make_fixed_logits_options({VOCABULARY.index(d): 0})) for d in "34")
    rows = [{"problem": f"p{n}", "answer": 3 if n < 9 else 4, "level": 9 + n % 2} for n in range(10)]
    other = write_jsonl(tmp_path / "b.jsonl", [{"problem": "x", "answer": 5}])
    sets = f"data.eval={write_jsonl(tmp_path / 'a.jsonl', rows)},{other}"
    arguments = ["eval", sets, "eval.max_tokens=1", "eval.samples=2", "eval.by=level"]
    assert main([*arguments, f"model.name={four}", f"output_dir={tmp_path / 'four'}"]) == 0
    arguments += [f"model.name={three}", f"output_dir={tmp_path / 'three'}"]
    assert main(arguments) == 0
    samples = tmp_path / "three" / "samples.jsonl"
    complete_text = samples.read_text()
    samples.write_text(complete_text[: len(complete_text) // 3])  # as a kill leaves it
    assert main([*arguments, "--against", str(tmp_path / "four")]) == 0 and samples.read_text() == complete_text

    summary = json.loads((tmp_path / "three" / "summary.json").read_text())
    result, levels = summary["eval"], summary["eval"]["sets"]["a"]["by"]["level"]
    assert (result["n"], result["accuracy"], result["mean_of_sets"]) == pytest.approx((11, 9 / 11, 0.45))
    assert [(level, part["accuracy"]) for level, part in levels.items()] == [("9", 1), ("10", 0.8)]
    assert [summary["paired"][key] for key in ("better", "worse", "difference", "p")] == pytest.approx(
        [9, 1, 8 / 11, 22 / 1024]
    )
    assert "better on 9" in capsys.readouterr().out and (tmp_path / "three/figures/accuracy_a_by_level.pdf").exists()
    assert main([*arguments, "eval.top_k=2"]) == 2 and "other settings" in capsys.readouterr().err


def test_endpoint_evaluation_with_a_judge_resumes_after_an_outage(tmp_path):
    rows = [{"problem": f"{n} squared", "answer": n * n} for n in range(6)] + [{"problem": "say hello"}]
    is_down = True

    def reply(body):
        text = body["messages"][-1]["content"]
        if body["model"] == "judge":
            return "no idea" if "3 squared" in text else 'Well {"x"... {"clear": 4, "error_class": "Slip"}'
        return None if is_down and text[0] == "4" else "hello" if text[0] == "s" else f"It is {2 * int(text[0])}"

    with start_chat_server(reply) as (url, bodies):
        settings = {"endpoint": {"url": url, "model": "a/b/c", "concurrency": 1}, "top_p": 0.9, "max_tokens": 50}
        settings |= {
            "judge": {"url": url, "model": "judge"},
            "rubric": {"clear": "?"},
            "error_classes": ["slip", "other"],
        }
        arguments = {"data": {"eval": write_jsonl(tmp_path / "e.jsonl", rows)}, "output_dir": tmp_path / "out"}
        with pytest.raises(ChatError, match="status 400"):
            grpo.evaluate(eval=settings, **arguments)
        is_down = False
        result = grpo.evaluate(eval=settings, **arguments)["eval"]
    model_requests = [body for body in bodies if body["model"] == "a/b/c"]
    assert (
        len(model_requests) == 8
        and (model_requests[0]["top_p"], model_requests[0]["max_tokens"]) == (0.9, 50)
        and "top_k" not in model_requests[0]
    )
    expected = {"accuracy": 2 / 6, "rubric/clear": 4, "rubric/clear/unscored": 1 / 7, "errors/slip": 0.75}
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_eval_refuses_a_training_run_as_output_dir(tiny, tmp_path):
    grpo.train(make_recipe_settings(tiny()), data=write_sevens_dataset(tmp_path), output_dir=tmp_path / "run")
    before = (tmp_path / "run" / "samples.jsonl").read_bytes()
    with pytest.raises(InputError, match="other settings"):
        grpo.evaluate(model=tmp_path / "run", output_dir=tmp_path / "run")
    assert (tmp_path / "run" / "samples.jsonl").read_bytes() == before


@needs_public_data
def test_eval_runs_on_each_public_dataset(tmp_path):
    model = save_model(tmp_path / "m", max_position_embeddings=16384)
    sets = [{"name": str(PUBLIC_DATA_ROOT / file), "limit": 8} for file, _, _ in PUBLIC_DATASETS.values()]
    result = grpo.evaluate(model=model, data={"eval": sets}, eval={"max_tokens": 2}, output_dir=tmp_path / "e")["eval"]
    assert [part["n"] for part in result["sets"].values()] == [8] * 10 and math.isfinite(result["accuracy"])
