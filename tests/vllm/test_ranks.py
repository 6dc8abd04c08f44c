"""Colocated vLLM engines on two ranks. A launch is slow, so it runs several recipes."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers.models import write_jsonl
from tests.helpers.processes import (
    build_train_command,
    run_process,
)
from tests.vllm.recipes import (
    ADAPTER_DTYPE,
    ADAPTER_TOLERANCE,
    STALE_SETTINGS,
    assert_engine_synced,
    assert_trained_with_staleness,
    require_gpus,
    train_on_two_ranks,
    write_vllm_recipe,
)

pytestmark = pytest.mark.vllm


@require_gpus(2)
def test_documented_command_trains_gsm8k_rows_on_two_zero3_ranks(model, tmp_path):
    """Colocated, with LoRA, on synthetic rows in GSM8K's format."""
    rows = [
        {
            "question": f"How many pens are in 3 boxes of {n}?",
            "answer": f"3*{n}=<<3*{n}={3 * n}>>\n#### {3 * n}",
        }
        for n in range(2, 6)
    ]
    write_vllm_recipe(tmp_path, model)  # for varied.py, since a random model's accuracy has zero variance
    source = f"{{name: gsm8k, path: {write_jsonl(tmp_path / 'rows.jsonl', rows)}}}"
    settings = [f"model.name={model}", "model.dtype=float32", f"data.train={source}", f"data.eval={source}"]
    settings += ["train.steps=3", "train.prompts=3", "train.lr=3e-3", "rollout.group_size=2", "rollout.max_tokens=4"]
    settings += [f"rewards=accuracy,{tmp_path}/varied.py:varied", f"output_dir={tmp_path / 'run'}"]
    output = run_process(
        build_train_command("recipe=gsm8k", *settings, "rollout.engine=vllm", "train.zero_stage=3", ranks=2)
    )
    assert "on 2 ranks with ZeRO-3, sampling from vLLM in each process" in output
    assert_engine_synced(tmp_path / "run")
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert re.fullmatch(r"0\.36\.\d+", summary["versions"]["vllm"]) and summary["eval_after"]["n"] == 4


@require_gpus(2)
def test_zero_ranks_train_full_weights_and_stages(model, tmp_path):
    stages = {"warm": {"algorithm": "sft"}, "rl": {"algorithm": {"name": "ppo", "minibatches": 2}}}
    staged = tmp_path / "staged" / "stages.yaml"
    base_recipe = write_vllm_recipe(staged.parent, model)
    staged.write_text(json.dumps({"extends": base_recipe.name, "stages": stages}))
    full = write_vllm_recipe(tmp_path / "full", model, lora=None, **{"train.zero_stage": 3})
    assert "on 2 ranks with ZeRO-3" in train_on_two_ranks(full, staged)
    assert_engine_synced(tmp_path / "full" / "run")
    assert json.loads((tmp_path / "full" / "run" / "summary.json").read_text())["eval_after"]["n"] == 3
    assert_engine_synced(tmp_path / "staged" / "run" / "stages" / "rl")


@require_gpus(2)
def test_tensor_parallel_engine_trains_and_continues_requests(model, tmp_path):
    settings = {"rollout.tensor_parallel": 2, "rollout.fold_adapter": False, "model.dtype": ADAPTER_DTYPE}
    adapters = {"full": None, "lora": {"rank": 4}}
    recipes = [write_vllm_recipe(tmp_path / name, model, lora=lora, **settings) for name, lora in adapters.items()]
    recipes.append(write_vllm_recipe(tmp_path / "stale", model, **settings | STALE_SETTINGS))
    script = Path(__file__).with_name("tensor_parallel_worker.py")
    run_process(build_train_command(model, *recipes, ranks=2, launcher=["--multi_gpu"], script=script))
    for name in adapters:
        assert_engine_synced(tmp_path / name / "run", tolerance=ADAPTER_TOLERANCE)
    assert_trained_with_staleness(tmp_path / "stale" / "run", 2, ADAPTER_TOLERANCE)
