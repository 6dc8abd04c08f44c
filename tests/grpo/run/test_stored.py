"""The current code reads and resumes the run directories that a release wrote."""

import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest

import grpo
from grpo.cli import main
from grpo.solver.model_specs import resolve_model_specs
from grpo.solver.models import load_solvers
from tests.helpers.models import load_transformers_model, read_jsonl

FORMAT_1 = Path(__file__).parents[2] / "stored" / "format1"


@pytest.fixture(autouse=True)
def copy_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "moved"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))


@pytest.mark.parametrize(
    ("run", "length_override"), [("single", "train.steps=4"), ("staged", "stages.rl.train.steps=4")]
)
def test_stored_run_resumes_to_the_steps_of_its_release(run, length_override):
    assert main(["train", f"recipe={run}.yaml", f"output_dir={run}", length_override]) == 0
    *before, third, fourth = read_jsonl(Path(run) / "metrics.jsonl")
    assert before == read_jsonl(FORMAT_1 / run / "metrics.jsonl")
    for record, expected in zip([third, fourth], json.loads(Path("next_steps.json").read_text())[run], strict=True):
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.reports
@pytest.mark.parametrize("run", ["single", "staged"])
def test_each_command_reads_a_stored_run(run):
    stored = json.loads(Path(run, "summary.json").read_text())["eval_after"]
    result = grpo.evaluate(model={"name": run}, output_dir="again")["eval"]
    assert result == pytest.approx({name: value for name, value in stored.items() if name != "step"})
    assert main(["report", run]) == 0 and "Held-out accuracy" in Path(run, "report.html").read_text()
    assert main(["export", run, "merged"]) == 0 and load_transformers_model("merged").config.hidden_size == 8
    assert list(load_solvers(resolve_model_specs([run], None, [], trust_rewards=False))) == [run, f"{run} (start)"]


def test_stored_runs_and_evaluations_can_be_compared():
    assert main(["compare", "single", "staged", "output_dir=both"]) == 0
    assert len(json.loads(Path("both/comparison.json").read_text())["arms"]) == 2
    assert main(["eval", "staged", "output_dir=new", "--against", "evaluation"]) == 0
    assert json.loads(Path("new/summary.json").read_text())["paired"]["n"] == 3
    assert main(["eval", "model.name=single", "output_dir=evaluation"]) == 0
    assert read_jsonl(Path("evaluation/samples.jsonl")) == read_jsonl(FORMAT_1 / "evaluation" / "samples.jsonl")
