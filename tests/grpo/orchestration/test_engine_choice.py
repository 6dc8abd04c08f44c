"""Engine selection, and whether the weight sync merges the adapter. tests/vllm queries the real vLLM."""

from dataclasses import replace

import pytest
import torch

import grpo
from grpo.config import load_recipe
from grpo.config.schema import RolloutConfig
from grpo.errors import InputError
from grpo.orchestration import engine_factory
from grpo.training.factory import build_engine_requirements
from rollouts import EngineError
from rollouts.local.engine import LocalEngine
from rollouts.model.loading import open_model
from rollouts.vllm.colocated import _translate_vllm_errors
from tests.helpers.processes import assert_same_run, write_recipe


@pytest.fixture
def fake_vllm(monkeypatch):
    """Simulate a vLLM that has no LoRA layers for GPT-2."""

    def find_model_incompatibility(source, device_type, with_lora, engine_arguments):
        return "no LoRA layers" if with_lora and source.config.model_type == "gpt2" else None

    monkeypatch.setattr(engine_factory, "find_spec", lambda name: True)
    monkeypatch.setattr(engine_factory, "find_vllm_install_error", lambda: None)
    monkeypatch.setattr(engine_factory, "find_device_incompatibility", lambda device_type: None)
    monkeypatch.setattr(engine_factory, "find_model_incompatibility", find_model_incompatibility)


@pytest.mark.parametrize(
    ("architecture", "overrides", "expected"),
    [
        ("llama", {}, "vllm"),
        ("llama", {"rollout.temperature": 3}, "local"),
        ("gpt2", {}, "vllm"),
        ("gpt2", {"rollout.fold_adapter": False}, "local"),
        ("gpt2", {"lora": None}, "vllm"),
        ("gpt2", {"rollout.engine": "vllm"}, "vllm"),
    ],
)
def test_auto_selects_vllm_only_where_it_works(tiny, fake_vllm, architecture, overrides, expected):
    recipe = load_recipe("quickstart", overrides.items())
    source = open_model(tiny(architecture))
    assert engine_factory.choose_engine(build_engine_requirements(recipe), "cuda", True, source) == expected


@pytest.mark.parametrize(("architecture", "expected"), [("llama", "local"), ("qwen3", "vllm")], ids=["tied", "untied"])
def test_auto_selects_local_engine_if_the_adapter_unties_the_head(tiny, fake_vllm, architecture, expected):
    requirements = replace(build_engine_requirements(load_recipe("quickstart")), unties_head=True)
    assert engine_factory.choose_engine(requirements, "cuda", True, open_model(tiny(architecture))) == expected


@pytest.mark.parametrize(
    ("adapter_rank", "fold_adapter", "dtype", "device_type", "is_colocated", "expected"),
    [
        pytest.param(4, None, torch.float32, "cpu", True, None, id="colocated-cpu"),
        pytest.param(4, False, torch.float32, "cpu", True, 4, id="colocated-cpu-unmerged"),
        pytest.param(4, None, torch.float32, None, False, 4, id="url-fp32"),
        pytest.param(4, None, torch.bfloat16, None, False, None, id="url-bf16"),
        pytest.param(None, False, torch.bfloat16, "cuda", True, None, id="modules-to-save"),
    ],
)
def test_lora_rank_depends_on_engine_placement(
    tiny, fake_vllm, adapter_rank, fold_adapter, dtype, device_type, is_colocated, expected
):
    arguments = RolloutConfig(fold_adapter=fold_adapter), open_model(tiny()), dtype, device_type, is_colocated
    assert engine_factory.choose_lora_rank(adapter_rank, *arguments) == expected


@pytest.mark.parametrize(
    ("architecture", "dtype", "device_type", "expected", "can_apply"),
    [
        ("llama", torch.bfloat16, "cuda", None, True),
        ("llama", torch.float16, "cuda", None, True),
        ("llama", torch.float32, "cpu", 4, True),
        ("llama", torch.float32, "cuda", None, False),
        ("gpt2", torch.float32, "cpu", None, False),
    ],
)
def test_adapter_is_merged_unless_vllm_applies_it_exactly(
    tiny, fake_vllm, architecture, dtype, device_type, expected, can_apply
):
    arguments = open_model(tiny(architecture)), dtype, device_type
    assert engine_factory.choose_lora_rank(4, RolloutConfig(fold_adapter=None), *arguments) == expected
    assert engine_factory.choose_lora_rank(4, RolloutConfig(fold_adapter=True), *arguments) is None
    if can_apply:
        assert engine_factory.choose_lora_rank(4, RolloutConfig(fold_adapter=False), *arguments) == 4
    else:
        with pytest.raises(InputError, match="fold_adapter=false cannot be honoured"):
            engine_factory.choose_lora_rank(4, RolloutConfig(fold_adapter=False), *arguments)


@pytest.mark.parametrize(
    ("message", "is_about_memory"),
    [("No available memory for the cache blocks", True), ("Unsupported head size", False)],
)
def test_vllm_error_advises_on_memory_only_if_memory_is_the_cause(message, is_about_memory):
    with pytest.raises(EngineError, match=message) as failure, _translate_vllm_errors("did not start"):
        raise ValueError(message)
    assert ("gpu_memory_utilization" in str(failure.value)) == is_about_memory


def test_failed_weight_sync_saves_the_applied_step(tiny, tmp_path, monkeypatch):
    settings = {"train.steps": 4, "eval.every": 2, "data.eval": {"name": "arithmetic", "size": 3}}
    recipe, update_weights = write_recipe(tmp_path, tiny(), **settings), LocalEngine.update_weights

    def fail_after_step_2(engine, weights, version):
        if "step 2" in version:
            raise EngineError("the server is unreachable")
        update_weights(engine, weights, version)

    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(LocalEngine, "update_weights", fail_after_step_2)
        grpo.train(recipe, output_dir=tmp_path / "resumed")
    assert [path.name for path in (tmp_path / "resumed").glob("checkpoints/*")] == ["step-000002"]
    for run in ("resumed", "uninterrupted"):
        grpo.train(recipe, output_dir=tmp_path / run)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
