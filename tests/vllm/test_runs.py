"""Training and evaluation with a colocated vLLM engine, in the process of the test, which imports vLLM once."""

import json

import pytest

import grpo
from grpo.cli import main
from rollouts.model.loading import open_model
from rollouts.vllm.support import find_model_incompatibility
from tests.helpers.models import read_jsonl, save_model, write_jsonl
from tests.helpers.processes import (
    BIN_DIRECTORY,
    read_doctor_statuses,
    run_process,
)
from tests.helpers.vision import make_image_rows, save_vision_model
from tests.vllm.recipes import (
    ADAPTER_DTYPE,
    ADAPTER_TOLERANCE,
    ENGINE_ARGUMENTS,
    GPU_COUNT,
    SERVER,
    SIZES,
    STALE_SETTINGS,
    assert_engine_synced,
    assert_trained_with_staleness,
    write_vllm_recipe,
)

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("architecture", ["smollm3", "gpt2"])
def test_fp32_lora_trains(tmp_path, architecture):
    """vLLM runs SmolLM3 through the transformers class that the learner uses, and has no LoRA layers for GPT-2."""
    model = save_model(tmp_path / "model", architecture, scale_attn_by_inverse_layer_idx=False, **SIZES)
    grpo.train(write_vllm_recipe(tmp_path, model))
    assert_engine_synced(tmp_path / "run")


def test_vllm_reports_which_models_it_supports(tiny):
    def find_incompatibility(architecture, with_lora):
        return find_model_incompatibility(open_model(tiny(architecture)), SERVER.partition(":")[0], with_lora, {})

    assert find_incompatibility("llama", True) is None and find_incompatibility("gpt2", False) is None
    assert find_incompatibility("gpt2", True) == "vLLM has no LoRA layers for gpt2"
    assert "vLLM cannot load openai-gpt" in find_incompatibility("openai-gpt", False)


def test_doctor_passes():
    statuses = read_doctor_statuses(run_process([BIN_DIRECTORY / "grpo", "doctor"]))
    assert statuses["vLLM start"] == statuses["vLLM wake and sync"] == "ok"
    assert statuses["vLLM sleep"] == ("ok" if GPU_COUNT else "skip")


def test_qlora_trains_with_an_unmerged_adapter(model, tmp_path):
    settings = {"model.quantize": "nf4", "model.dtype": ADAPTER_DTYPE, "rollout.fold_adapter": False}
    grpo.train(write_vllm_recipe(tmp_path, model, **settings))
    assert_engine_synced(tmp_path / "run", tolerance=ADAPTER_TOLERANCE)


@pytest.mark.skipif(not GPU_COUNT, reason="memory is planned only on a GPU")
@pytest.mark.parametrize("arguments", [{}, {"enable_sleep_mode": True}], ids=["awake", "sleeping"])
def test_planned_engine_trains(model, tmp_path, caplog, arguments):
    caplog.set_level("INFO", "grpo")
    rollout = {"engine": "vllm", "group_size": 4, "max_tokens": 32, "vllm": arguments}
    grpo.train(write_vllm_recipe(tmp_path, model, rollout=rollout, **{"model.dtype": "float16"} | STALE_SETTINGS))
    assert_trained_with_staleness(tmp_path / "run", 2, tolerance=0.01)
    assert f"vLLM {'sleeps' if arguments else 'stays awake'} during updates, and has a KV cache" in caplog.text


def test_stale_samples_train(model, tmp_path):
    grpo.train(write_vllm_recipe(tmp_path, model, **STALE_SETTINGS | {"eval.every": 2}))
    assert_trained_with_staleness(tmp_path / "run", 2)


def test_vision_model_trains(tmp_path):
    data = {"train": write_jsonl(tmp_path / "rows.jsonl", make_image_rows())}
    recipe = write_vllm_recipe(tmp_path, save_vision_model(tmp_path / "model", **SIZES), lora=None, data=data)
    grpo.train(recipe)
    assert_engine_synced(tmp_path / "run")
    grpo.train(recipe, output_dir=tmp_path / "stale", **STALE_SETTINGS)  # pending images outlive the encoder cache
    assert_trained_with_staleness(tmp_path / "stale", 2)


def test_run_and_its_export_evaluate_as_with_the_local_engine(model, tmp_path):
    grpo.train(write_vllm_recipe(tmp_path, model, rollout={"engine": "local", "group_size": 4, "max_tokens": 8}))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged")]) == 0

    def evaluate_model(name, *settings):
        directory = tmp_path / f"{name}-{len(settings)}"
        settings += ("eval.top_k=1", "eval.repetition_penalty=1.5", "model.dtype=float32", f"output_dir={directory}")
        source = f"recipe={tmp_path / 'recipe.yaml'}"
        assert main(["eval", source, f"model.name={tmp_path / name}", *settings]) == 0
        return read_jsonl(directory / "samples.jsonl")

    for name in ("run", "merged"):
        through_vllm = evaluate_model(name, "rollout.engine=vllm", f"rollout.vllm={json.dumps(ENGINE_ARGUMENTS)}")
        assert through_vllm == evaluate_model(name, "rollout.engine=local")
