"""The benchmarks still run against the current API, and count what they claim to. Nothing here asserts a duration."""

import importlib
import pkgutil
import random
import statistics
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import benchmarks
from benchmarks.speed import worked_sums
from benchmarks.speed.decoding import measure_step_seconds
from benchmarks.speed.models import MODEL_SHAPES, build_geometric_model
from benchmarks.speed.runs import measure_run
from benchmarks.speed.workloads import Workload, prepare_model
from rollouts.local.engine import LocalEngine
from rollouts.model.loading import open_model
from tests.helpers.models import write_jsonl

MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.fixture(scope="module")
def uneven_workload(tmp_path_factory):
    sizes = {"prompts": 2, "group_size": 2, "prompt_tokens": 5, "mean_length": 4, "max_tokens": 9, "rank": 2}
    return prepare_model(Workload(model="tiny", dtype="float32", **sizes), tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize("name", MODULES)
def test_module_imports_and_its_patch_targets_exist(name):
    for patcher in getattr(importlib.import_module(name), "PATCHES", {}).values():
        assert hasattr(patcher.getter(), patcher.attribute)


@pytest.mark.parametrize("method", ["grpo", "sft", "dpo", "eval"])
def test_measurement_counts_only_steps_after_warmup(tiny, tmp_path, method):
    write_jsonl(tmp_path / "gsm8k.jsonl", [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)])
    sizes = {"prompts": 2, "group_size": 2, "max_tokens": 3, "rank": 2, "steps": 1, "warmup_steps": 1}
    measurement = measure_run("run", "ours", Workload(method, str(tiny()), beta=0.1, **sizes), tmp_path / "gsm8k.jsonl")
    assert (len(measurement.lengths), measurement.step_count) == (2, 1)
    assert measurement.token_count == sum(measurement.lengths[1]) > 0


@pytest.mark.parametrize("settings", [{}, {"peer_continuous_batching": True}, {"method": "learner"}], ids=str)
def test_both_sides_train_on_the_same_lengths(uneven_workload, settings):
    workload = replace(uneven_workload, **settings)
    lengths = measure_run("ours", "ours", workload).lengths
    assert len({length for step in lengths for length in step}) > 2
    peer_lengths = measure_run("peer", "peer", replace(workload, peer_lengths=lengths)).lengths
    assert list(map(sorted, peer_lengths)) == list(map(sorted, lengths))


def test_stale_run_counts_every_episode_once(uneven_workload):
    measurement = measure_run("stale", "ours", replace(uneven_workload, max_staleness=2, steps=4))
    assert [len(step) for step in measurement.lengths] == [4] * 4
    assert measurement.token_count == sum(map(sum, measurement.lengths))


@pytest.mark.parametrize(("mean_length", "expected_probability"), [(16, 1 / 16), (0, 0)])
def test_geometric_model_has_constant_eos_probability(mean_length, expected_probability):
    model, tokenizer = build_geometric_model("tiny", mean_length)
    probs = model.float()(torch.arange(1, 40)[None]).logits.softmax(-1)[0, :, tokenizer.eos_token_id]
    assert probs.tolist() == pytest.approx([expected_probability] * 39, rel=0.03, abs=1e-9)


def test_model_shape_gives_the_flops_of_a_forward_pass():
    shape, token_count = MODEL_SHAPES["tiny"], 7
    model = build_geometric_model("tiny", 0)[0].float()
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, token_count, dtype=torch.long))
    weight_count = shape.layer_weight_count + shape.head_weight_count
    expected = 2 * weight_count * token_count + shape.attention_flops * token_count**2
    assert counter.get_total_flops() == pytest.approx(expected, rel=1e-3)


def test_decoding_profile_leaves_the_engine_idle(tmp_path):
    workload = prepare_model(Workload(model="tiny", mean_length=0), tmp_path)
    with closing(LocalEngine(open_model(workload.model), workload.hardware, max_rows=9)) as engine:
        assert measure_step_seconds(engine, row_count=9, prompt_tokens=5, step_count=2) > 0
        assert engine.pending_count == 0


def test_worked_sums_have_disjoint_splits_and_uneven_lengths(monkeypatch):
    splits = [worked_sums.generate_problems(split, 300) for split in ("train", "validation", "test")]
    prompt_sets = [{row["prompt"] for row in rows} for rows in splits]
    assert len(set().union(*prompt_sets)) == sum(map(len, prompt_sets))
    monkeypatch.setattr(worked_sums, "ERROR_RATE", 0)
    solutions = [worked_sums.write_solution(row["prompt"], random.Random(0)) for row in splits[0]]
    answers = [row["last_digit"] for row in splits[0]]
    assert set(worked_sums.score_answers(solutions, answers)) == {1}
    assert set(worked_sums.score_answers(solutions, [(answer + 1) % 10 for answer in answers])) == {0}
    lengths = [len(solution.split()) + 1 for solution in solutions]  # with EOS
    assert 3 * statistics.mean(lengths) < max(lengths) <= worked_sums.MAX_TOKENS
