"""An exported model retains a small update in the dtype that it is loaded in."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import grpo
from grpo.cli import main
from rollouts.model.loading import open_model
from tests.helpers.models import load_transformers_model, make_recipe_settings, save_model


@pytest.fixture
def train_on_bf16_base(tmp_path, monkeypatch):
    """Return a function that trains, and returns the base and trained state dicts in fp32."""
    monkeypatch.chdir(tmp_path)
    base = save_model(tmp_path / "base", edit=lambda model: model.bfloat16(), hidden_size=128)

    def run_training(lr, **overrides):
        rewards = [lambda completion, completion_ids: sum(completion_ids) % 5]
        grpo.train(make_recipe_settings(base), rewards=rewards, train={"lr": lr}, output_dir="run", **overrides)
        if "lora" in overrides:
            return load_transformers_model(base).float().state_dict(), load_transformers_model("run/model").state_dict()
        adapted = AutoPeftModelForCausalLM.from_pretrained("run/model", dtype=torch.float32)
        return load_transformers_model(base).float().state_dict(), adapted.merge_and_unload().state_dict()

    return run_training


def compute_retained_fraction(actual, base, trained):
    changes = [(value.float() - base[name], trained[name] - base[name]) for name, value in actual.items()]
    projection = sum((retained * expected).sum() for retained, expected in changes)
    return (projection / sum(expected.square().sum() for _, expected in changes)).item()


@pytest.mark.parametrize(
    ("overrides", "options"),
    [({"lr": 1e-4}, []), ({"lr": 3e-5, "lora": None}, ["--dtype", "bfloat16"])],
    ids=["adapter", "full weights"],
)
def test_bf16_export_retains_a_small_update(train_on_bf16_base, overrides, options):
    base, trained = train_on_bf16_base(**overrides)
    assert main(["export", "run", "merged", *options]) == 0
    exported = load_file("merged/model.safetensors")
    assert {value.dtype for value in exported.values()} == {torch.bfloat16}
    assert compute_retained_fraction({name: trained[name].bfloat16() for name in exported}, base, trained) < 0.5
    assert compute_retained_fraction(exported, base, trained) == pytest.approx(1, abs=0.15)
    assert open_model("merged").resolve_dtype("auto") == "auto"


def test_fp32_export_is_exact_and_is_computed_in_fp32(train_on_bf16_base):
    _, trained = train_on_bf16_base(1e-4)
    assert main(["export", "run", "merged", "--dtype", "float32"]) == 0
    for name, value in load_file("merged/model.safetensors").items():
        assert torch.allclose(value, trained[name], rtol=0, atol=1e-7)
    source = open_model("merged")
    assert (source.resolve_dtype("auto"), source.resolve_dtype("bfloat16")) == ("float32", "bfloat16")
