"""`grpo compare`: grid expansion, launching, summary metrics and significance tests."""

import csv
import json
import shlex
from pathlib import Path

import psutil
import pytest

from grpo.cli import main
from grpo.compare.comparison import compare_runs
from grpo.compare.grid import expand_grid, split_values
from grpo.compare.launcher import _build_job_environments
from grpo.errors import InputError
from grpo.run.directory import RunDirectory, read_state
from tests.helpers.models import write_sevens_dataset
from tests.helpers.processes import (
    BIN_DIRECTORY,
    count_logged_steps,
    have_exited,
    start_process,
    wait_until,
    write_recipe,
)
from tests.helpers.runs import write_fake_run


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-5,2e-5", ["1e-5", "2e-5"]),
        ("[a,b],[c]", ["[a,b]", "[c]"]),
        ("{rank: 4,alpha: 8},null", ["{rank: 4,alpha: 8}", "null"]),
        ("Think, then answer. Don't guess,", ["Think, then answer. Don't guess,"]),
        ('["],"],x', ['["],"]', "x"]),
    ],
)
def test_values_split_at_top_level_commas(text, values):
    assert split_values(text) == values


def test_grid_has_one_budget_and_per_algorithm_settings(tmp_path):
    arguments = "recipe=quickstart algorithm.name=sft,gspo,ppo rollout.group_size=8,4 train.seed=0,1"
    arguments += " algorithm.gae_lambda=0.9 ppo:train.lr=1e-3,2e-3"
    specs = expand_grid(arguments.split(), tmp_path)
    recipes = [spec.recipe for spec in specs]
    assert len({spec.directory for spec in specs}) == 16 and [r.train.seed for r in recipes] == [0] * 8 + [1] * 8
    assert {(r.train.completions, r.eval.every * r.completions_per_batch) for r in recipes} == {(1920, 192)}
    actual = {
        (r.algorithm.name, r.train.lr, r.algorithm.get_option("clip"), r.algorithm.get_option("gae_lambda"))
        for r in recipes
    }
    assert actual == {
        ("sft", 1.5e-4, None, None),
        ("gspo", 1.5e-4, 3e-4, None),
        ("ppo", 1e-3, 0.2, 0.9),
        ("ppo", 2e-3, 0.2, 0.9),
    }
    extended = expand_grid(
        [*arguments.split(), "train.seed=0,1,2", "train.steps=80", "ppo:train.lr=1e-3,2e-3,4e-3"], tmp_path
    )
    assert {spec.directory for spec in specs} < {spec.directory for spec in extended}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("ppo:train.lr=1", "not among those compared"),
        ("algorithm.gamma=1", "but of ppo"),
        ("train.lr=1e-5,fast", "train.lr='fast'"),
        ("train.seed=" + ",".join(map(str, range(1001))), "over 1000 runs"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_grid_is_rejected_before_any_run(tmp_path, argument, message):
    with pytest.raises(InputError, match=message):
        expand_grid(["recipe=quickstart", argument], tmp_path)


def test_jobs_are_assigned_to_the_visible_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3,4,6,7")
    specs = expand_grid(["recipe=quickstart", "train.seed=0,1,2,3,4,5"], tmp_path)
    for jobs, gpus, expected in [(None, 1, "1 3 4 6 7"), (None, 2, "1,3 4,6"), (3, 2, "1,3 4,6 1,3")]:
        assert [
            environment["CUDA_VISIBLE_DEVICES"] for environment in _build_job_environments(specs, jobs, gpus)
        ] == expected.split()


@pytest.mark.slow
def test_grid_resumes_after_a_kill_and_reports_divergence_and_failure(tiny, tmp_path, capsys):
    settings = {"data": write_sevens_dataset(tmp_path), "rollout": {"group_size": 16, "max_tokens": 1}, "lora": None}
    recipe = write_recipe(tmp_path, tiny(), rewards=["accuracy"], train={"steps": 40}, **settings)
    directory = tmp_path / "study"
    arguments = ["compare", f"recipe={recipe}", "algorithm.name=grpo,ppo,rft", f"output_dir={directory}", "--jobs", "2"]
    arguments += ["ppo:train.lr=1e30", f"rft:model.name={tmp_path}/absent"]

    parent = start_process([BIN_DIRECTORY / "grpo", *arguments], tmp_path / "log")
    wait_until(lambda: any(count_logged_steps(run) > 1 for run in directory.glob("runs/grpo-*")), parent)
    children = psutil.Process(parent.pid).children()
    parent.kill()
    parent.wait()
    (run,) = directory.glob("runs/grpo-*")
    wait_until(lambda: have_exited(children), seconds=60)

    assert main(arguments) == 1
    output = capsys.readouterr()
    assert f"{tmp_path}/absent" in output.err and "Too few seeds" in output.out and count_logged_steps(run) == 40
    grpo, ppo = json.loads((directory / "comparison.json").read_text())["arms"]
    assert grpo["measures"]["accuracy"]["value"] > 0.8
    assert (ppo["runs"][0]["status"], ppo["measures"]["accuracy"]["value"]) == ("diverged", 0)
    assert (directory / "figures" / "accuracy_by_time.pdf").read_bytes().startswith(b"%PDF")

    assert main([*arguments, "--print"]) == 0  # only the failed run remains
    (line,) = capsys.readouterr().out.splitlines()
    assert main([*shlex.split(line)[1:], f"model.name={tiny()}", "train.completions=48"]) == 0


@pytest.mark.slow
def test_gpus_per_run_sets_the_rank_count(tiny, tmp_path):
    recipe = write_recipe(tmp_path, tiny(), **{"data.eval": {"name": "arithmetic", "size": 5}})
    assert main(["compare", f"recipe={recipe}", f"output_dir={tmp_path / 'study'}", "--gpus-per-run", "2"]) == 0
    (summary,) = tmp_path.glob("study/runs/*/summary.json")
    assert json.loads(summary.read_text())["ranks"] == 2


def test_summary_metrics_match_expected_values(tmp_path):
    norms = [1, 1, 0, 1, 1, 1, 6, 1, 4, 1] * 4
    run = write_fake_run(tmp_path / "a", [0.1, 0.5, 0.2, 0.7, 0.6], grad_norm=norms, entropy=[2] * 36 + [1] * 4)
    (group,) = compare_runs([run], threshold=0.4).groups
    expected = {"accuracy": 0.6, "best_accuracy": 0.7, "auc": (0.3 + 0.35 + 0.45 + 0.65) / 4, "drawdown": 0.3}
    expected |= {"collapses": 1, "samples_to_threshold": 360, "seconds_to_threshold": 15, "gradient_spikes": 4}
    expected |= {"entropy": 1, "completions": 1920, "seconds": 80, "tokens_per_second": 500}
    assert {name: group.estimates[name].value for name in expected} == pytest.approx(expected)


def test_confidence_intervals_and_pairwise_tests_over_seeds(tmp_path):
    final_scores = {
        "grpo": [0.60, 0.62, 0.64],
        "ppo": [0.45, 0.60, 0.66],
        "sft": [0.20, 0.22, 0.21],
        "rloo": [0.9, 0.9],
    }
    for name, values in final_scores.items():
        for seed, value in enumerate(values):
            settings = {"algorithm": name, "train.seed": seed, "train.save_every": seed + 1}
            write_fake_run(tmp_path / f"{name}{seed}", [0.0, value], settings)
    comparison = compare_runs([tmp_path])
    grpo = comparison.groups[0].estimates
    assert (grpo["accuracy"].high, grpo["spread"].value) == pytest.approx((0.62 + 4.30265 * 0.02 / 3**0.5, 0.02))
    assert comparison.threshold == 0.45 and comparison.groups[3].estimates["samples_to_threshold"].n == 0
    verdicts = {(v.higher, v.lower): v for v in comparison.verdicts}
    assert verdicts["grpo", "sft"].distinguishable and not verdicts["rloo", "sft"].distinguishable
    assert "Too few seeds to say which is more stable" in comparison.notes[-1]
    assert "Too few seeds to tell grpo from ppo" in verdicts["grpo", "ppo"].text


def test_runs_with_different_models_and_eval_data_are_not_ranked(tmp_path, capsys):
    runs = [
        write_fake_run(tmp_path / "a", [0.1, 0.5], {"model.name": "org/=big$x^$"}, **{"system/gpu_use": [0.8] * 10}),
        write_fake_run(tmp_path / "b", [0.1, 0.2, 0.3], {"data.eval.size": 7}),
        write_fake_run(tmp_path / "c", [0.1, 0.9], status="running"),
    ]
    assert main(["compare", *map(str, runs), f"output_dir={tmp_path / 'out'}"]) == 0
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("GPU utilization", "is excluded", "different problems", "Areas cover the first 480")
    )
    rows = list(csv.DictReader((tmp_path / "out" / "comparison.csv").open()))
    assert [(row["arm"], row["gpu_use"]) for row in rows] == [
        ("grpo =big$x^$", "0.8"),
        ("grpo SmolLM2-135M-Instruct", ""),
    ]
    assert main(["compare", str(runs[1]), f"output_dir={runs[0]}"]) == 2


def test_sweep_of_sampling_parameters_or_stages_uses_the_same_eval_settings(tmp_path):
    specs = expand_grid(["recipe=quickstart", "rollout.temperature=0.5,1", "rollout.max_tokens=8,16"], tmp_path)
    assert {(spec.recipe.eval.temperature, spec.recipe.eval.max_tokens) for spec in specs} == {(0.5, 16)}
    (tmp_path / "s.yaml").write_text("extends: quickstart\nstages: {a: {algorithm: sft, train.steps: 20}, b: {}}")
    single_stage, multi_stage = (
        c.recipe for c in expand_grid([f"recipe=quickstart,{tmp_path}/s.yaml", "grpo:train.lr=1"], tmp_path)
    )
    assert [(r.eval.every, r.train.lr) for r in (single_stage, *multi_stage.stages.values())] == [
        (4, 1),
        (2, 1.5e-4),
        (4, 1.5e-4),
    ]
    with pytest.raises(InputError, match=r"stages\.NAME"):
        expand_grid([f"recipe={tmp_path}/s.yaml", "sft:train.lr=1"], tmp_path)


def write_reward_runs(directory, final_rewards, settings=None, initial_reward=-2.0):
    """Write one run without accuracy for each seed of each algorithm in `final_rewards`."""
    for name, rewards in final_rewards.items():
        for seed, reward in enumerate(rewards):
            overrides = {"algorithm": name, "train.seed": seed} | (settings or {})
            write_fake_run(directory / f"{name}{seed}", [initial_reward, reward], overrides, score_metric="reward")


def test_runs_without_accuracy_are_compared_by_held_out_reward(tmp_path, capsys):
    write_reward_runs(tmp_path, {"grpo": [3.9, 4.0, 4.1], "ppo": [0.9, 1.0, 1.1]})
    assert main(["compare", str(tmp_path), f"output_dir={tmp_path / 'out'}", "--threshold", "0"]) == 0
    output, result = capsys.readouterr().out, read_state(tmp_path / "out" / "comparison.json")
    assert "grpo ends above ppo by 3 in held-out reward, which is significant" in output
    assert "ccuracy" not in output.partition("Wrote")[0]
    expected = {"eval_reward": 4, "best_eval_reward": 4, "spread": 0.1, "auc": 1, "samples_to_threshold": 160}
    estimates = result["arms"][0]["measures"]
    assert result["score"] == "reward" and {name: estimates[name]["value"] for name in expected} == pytest.approx(
        expected
    )
    assert estimates["auc"]["high"] > 1  # a reward's interval is not clipped to [0, 1]
    assert {"eval_reward_by_samples", "eval_reward_by_time"} == {path.stem for path in tmp_path.glob("out/figures/*")}
    assert [row["reward"] for row in csv.DictReader((tmp_path / "out" / "curves.csv").open())][:2] == ["-2.0", "3.9"]
    assert compare_runs([tmp_path]).threshold == pytest.approx(1)


def test_diverged_run_scores_the_lowest_reward_and_null_rewards_are_skipped(tmp_path):
    write_fake_run(tmp_path / "a", [-3.0, None, -1.0], score_metric="reward")
    write_fake_run(tmp_path / "b", [-2.0, -0.5], {"algorithm": "ppo"}, "diverged: NaN", score_metric="reward")
    assert main(["compare", str(tmp_path), f"output_dir={tmp_path / 'out'}"]) == 0
    finished, diverged = (group.estimates for group in compare_runs([tmp_path]).groups)
    assert (finished["eval_reward"].value, diverged["eval_reward"].value, diverged["collapses"].value) == (-1, -3, 1)


@pytest.mark.parametrize("score_metric", ["reward", "accuracy"])
def test_different_rewards_are_ranked_only_by_accuracy(tmp_path, score_metric):
    for weight in (1, 2):
        settings = {"rewards": [{"name": "length_penalty", "weight": weight}]}
        write_fake_run(tmp_path / str(weight), [0.1, weight / 4], settings, score_metric=score_metric, reward=[1] * 10)
    comparison = compare_runs([tmp_path])
    assert "their rewards are not comparable" in str(comparison.notes)
    assert bool(comparison.verdicts) == (comparison.threshold is not None) == (score_metric == "accuracy")


@pytest.mark.parametrize(("ignored_variables", "group_count"), [([], 2), (["rewards.0.scale"], 1)])
def test_seeds_whose_reward_variables_differ_are_not_averaged(tmp_path, ignored_variables, group_count):
    write_reward_runs(tmp_path, {"grpo": [1, 2]})
    for path in tmp_path.iterdir():
        state = {"inputs": {"rewards.0.scale": path.name}, "ignored_variables": ignored_variables}
        RunDirectory(path).update_run_state(state)
    comparison = compare_runs([tmp_path])
    assert len(comparison.groups) == group_count and not comparison.verdicts


def test_threshold_is_range_checked_only_for_accuracy(tmp_path, capsys):
    for score_metric, status in [("reward", 0), ("accuracy", 2)]:
        run = write_fake_run(tmp_path / score_metric, [0.1, 0.5], score_metric=score_metric)
        assert main(["compare", str(run), f"output_dir={tmp_path / 'out'}", "--threshold", "50"]) == status
    assert (
        main(["compare", "recipe=quickstart", f"output_dir={tmp_path / 'grid'}", "--threshold", "50", "--print"]) == 2
    )
    assert capsys.readouterr().err.count("--threshold=50 is an accuracy") == 2


def test_seeds_are_grouped_across_releases_and_notebook_kernels(tmp_path):
    for seed in (0, 1):
        path = Path(write_fake_run(tmp_path / str(seed), [0.1, 0.5], {"train.seed": seed}), "recipe.yaml")
        text = path.read_text().replace("name: accuracy", f"name: /tmp/ipykernel_{seed}/123.py:score")
        assert "ipykernel" in text and "  drop_unanswered: false\n" in text
        path.write_text(text.replace("  drop_unanswered: false\n", "") if seed else text)
    assert [len(group.runs) for group in compare_runs([tmp_path]).groups] == [2]
