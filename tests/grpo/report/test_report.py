"""The diagnostics and HTML reports of runs, evaluations and comparisons."""

from html.parser import HTMLParser

import pytest

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.errors import TrainingError
from grpo.report.eval_page import report_evaluation
from grpo.report.history import read_history
from grpo.run.directory import RunDirectory, write_recipe
from tests.helpers.models import make_recipe_settings, write_jsonl
from tests.helpers.runs import write_fake_run

MARKUP = '</pre><script>alert(1)</script><img src="http://127.0.0.1/x" onerror="alert(2)"> {{ 7*7 }}'
RISING_REWARDS = [step / 20 for step in range(20)]
HEALTHY_METRICS = {
    "reward": RISING_REWARDS,
    "entropy": [1.0] * 20,
    "frac_reward_zero_std": [0.3] * 20,
    "loss": [1.0] * 20,
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def assert_no_active_content(self):
        assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in self.tags}
        images = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        assert images and all(source.startswith("data:image/svg+xml") for source in images)


@pytest.mark.parametrize(
    ("accuracies", "columns", "settings", "phrases"),
    [
        ([0.1, 0.3, 0.5], {}, {}, []),
        ([0.1, 0.3, 0.5], {"frac_reward_zero_std": [0.9] * 20}, {}, ["zero reward variance", "rollout.group_size"]),
        ([0.1, 0.3, 0.5], {"frac_reward_zero_std": [1] * 20}, {"algorithm": "ppo"}, []),
        ([0.1, 0.3, 0.5], {"completions/clipped_ratio": [0.8] * 20}, {}, ["truncated", "rollout.max_tokens"]),
        ([0.1, 0.3, 0.5], {"entropy": [1.0] * 10 + [0.05] * 10}, {}, ["Entropy is collapsing", "train.lr"]),
        ([0.1, 0.12, 0.1], {}, {}, ["Training reward is rising, but held-out accuracy is not"]),
        ([0.1, 0.6, 0.3], {}, {}, ["accuracy has fallen"]),
        ([0.1, 0.3, 0.5], {"loss": [0.002] * 20}, {"algorithm.beta": 0.1}, ["near 0 is normal", "expected to rise"]),
        ([0.1, 0.3, 0.5], {"critic/explained_variance": [-1] * 20}, {"algorithm": "ppo"}, ["critic_warmup"]),
    ],
)
def test_diagnostics_detect_each_condition(tmp_path, accuracies, columns, settings, phrases):
    diagnostics = read_history(
        write_fake_run(tmp_path / "run", accuracies, settings, **HEALTHY_METRICS | columns)
    ).list_diagnostics()
    assert len(diagnostics) == bool(phrases) and all(phrase in str(diagnostics) for phrase in phrases)


@pytest.mark.reports
def test_stopped_run_has_a_report_with_escaped_text(tiny, tmp_path):
    def fail_after_two_steps(completion, trainer_state):
        return len(completion) if trainer_state.global_step < 2 else MARKUP

    data = write_jsonl(tmp_path / "d.jsonl", [{"problem": MARKUP, "answer": MARKUP}])
    with pytest.raises(TrainingError):
        grpo.train(
            make_recipe_settings(tiny()),
            data={"train": data},
            rewards=[fail_after_two_steps],
            train={"steps": 5},
            output_dir=tmp_path / "run",
        )
    page = Page(tmp_path / "run" / "report.html")
    page.assert_no_active_content()
    assert MARKUP in page.text and "The run stopped" in page.text


@pytest.mark.reports
def test_report_of_a_killed_run_skips_the_incomplete_line(tmp_path, capsys):
    run = write_fake_run(
        tmp_path / "run", [0.1, 0.1, 0.1], {"data.system": MARKUP}, status="running", **HEALTHY_METRICS
    )
    RunDirectory(run).append_records("samples.jsonl", [{"step": 1, "group": 0, "prompt": "p", "completion": MARKUP}])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "rew')
    assert main(["report", str(run)]) == 0 and "Training reward is rising" in capsys.readouterr().out
    page = Page(run / "report.html")
    page.assert_no_active_content()
    assert "Still running, or killed" in page.text and page.text.count("alert(1)") == 2
    assert main(["report", str(tmp_path)]) == 2


def test_comparison_report_escapes_text(tmp_path):
    for index, system in enumerate([MARKUP[:38], r"$\frac{$ [/bold]"]):
        write_fake_run(tmp_path / str(index), [0.1, 0.5], {"data.system": system})
    assert main(["compare", str(tmp_path), f"output_dir={tmp_path / 'out'}"]) == 0
    page = Page(tmp_path / "out" / "report.html")
    page.assert_no_active_content()
    assert MARKUP[:38] in page.text


@pytest.mark.parametrize(
    ("rewards", "titles"),
    [
        ([-4, 0, 5], []),
        ([5, 5.1, 5], ["Training reward is rising, but held-out reward is not"]),
        ([-4, 9, 2], ["Held-out reward has fallen"]),
        ([1, 2, None], []),
    ],
)
def test_diagnostics_use_the_held_out_reward_without_accuracy(tmp_path, rewards, titles):
    run = write_fake_run(tmp_path / "run", rewards, score_metric="reward", **HEALTHY_METRICS)
    assert [diagnostic.title for diagnostic in read_history(run).list_diagnostics()] == titles


def build_reward_result(reward, problem_count=4):
    components = {"rewards/solved/mean": reward + 1, "rewards/length/mean": -1.0}
    return {"n": problem_count, "cut_off": 0.0, "reward": reward, "reward_failures": 2} | components


@pytest.mark.reports
def test_run_report_shows_the_reward_on_unseen_problems(tmp_path):
    run = write_fake_run(tmp_path / "run", [0, 0], score_metric="reward")
    evals = [
        build_reward_result(9.0, 10) | {"step": step, "unseen_n": 4, "unseen": build_reward_result(reward)}
        for step, reward in [(0, -0.5), (10, 2.0)]
    ]
    RunDirectory(run).write_state("summary.json", {"status": "finished", "evals": evals})
    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert "Held-out reward-0.500 → 2.000" in page.text and "On the others, reward is 2.000" in page.text
    assert "Held-out reward against step" in str(page.tags) and "Held-out accuracy" not in page.text


def test_evaluation_report_without_accuracy(tmp_path, capsys):
    by_level = {"by": {"level": {"easy": build_reward_result(2.5), "hard": build_reward_result(-1.5)}}}
    sets = {"a": build_reward_result(0.5) | by_level, "b": build_reward_result(0.0) | {"reward": None}}
    result = build_reward_result(0.25, 8) | {"sets": sets, "unseen_n": 3, "unseen": build_reward_result(0.125, 3)}
    result["unseen_reward"] = 0.125
    directory = RunDirectory(tmp_path)
    directory.write_state("summary.json", {"eval": result, "overlap": {"a": 5}, "model": "model"})
    sample = {"set": "a", "index": 0, "sample": 0, "prompt": "p", "completion": "c", "gold": None, "reward": 1.5}
    directory.append_records("samples.jsonl", [sample])
    report_evaluation(tmp_path)
    page, output = Page(tmp_path / "report.html"), capsys.readouterr().out
    assert "Reward0.1250.5000.250" in page.text and "Reward: solved1.125" in page.text and "(reward 1.5)" in page.text
    assert "-1.500" in output and "ccuracy" not in output + page.text and "interval" not in output
    assert "Reward failures2222" in page.text and "unseen_reward" not in page.text
    assert {path.stem for path in tmp_path.glob("figures/*")} == {"reward_by_set", "reward_a_by_level"}


@pytest.mark.parametrize(("first_weight", "expected"), [(1, [1, 2, 3, 4]), (5, [None, None, 3, 4])])
def test_multi_stage_history_has_only_the_last_stages_rewards(tmp_path, first_weight, expected):
    directory = RunDirectory(tmp_path)
    write_recipe(directory, load_recipe("quickstart", [("stages", {"a": {}, "b": {}})]))
    directory.write_state("run.json", {"identity": {}})
    directory.write_state("summary.json", {"status": "finished"})
    (tmp_path / "stages").mkdir()
    for name, weight, rewards in [("a", first_weight, [1, 2]), ("b", 1, [3, 4])]:
        settings = {"rewards": [{"name": "length_penalty", "weight": weight}]}
        write_fake_run(tmp_path / "stages" / name, rewards, settings, score_metric="reward")
    evals = read_history(tmp_path).evals
    assert [result.get("reward") for result in evals] == expected and evals[-1]["step"] == 20
