"""ZeRO's host memory and traffic, deferred parameters, and checkpoints that all ranks write."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from grpo.config import load_recipe
from grpo.learner import tensor_files
from grpo.learner.state import LearnerState
from grpo.training.factory import build_learner, build_policy
from rollouts.model.deferred import get_stored_value
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model
from tests.helpers.models import make_learner, make_recipe_settings, save_model
from tests.helpers.processes import build_train_command, run_process

LARGE_MODEL = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 12}


@pytest.mark.skipif(sys.platform != "linux", reason="measures memory through glibc and /proc")
def test_two_ranks_load_sharded_and_communicate_little(tiny, tmp_path):
    path = save_model(tmp_path / "large", edit=lambda model: model.bfloat16(), **LARGE_MODEL)
    model_bytes, script = 4 * open_model(path).count_parameters(), Path(__file__).with_name("sharding_worker.py")
    run_process(build_train_command(tiny("qwen2"), path, tmp_path, ranks=2, launcher=["--multi_gpu"], script=script))
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        print(f"rank {rank}, fp32 model of {model_bytes} bytes: {results}")
        memory, traffic = results["memory"], results["traffic"]
        for peaks in (memory["fresh"], memory["resumed"]):
            assert peaks["unsharded"] < 0.1 * model_bytes
            assert peaks["sharded"] < model_bytes  # half of the policy and of the 16-bit reference is 0.75
        assert memory["save"] < 0.3 * model_bytes
        assert traffic["zero3"]["gather"] < 0.62 * traffic["zero3, fp32 gathers"]["gather"]
        for layout in ("zero2", "zero3"):
            assert traffic[f"{layout}, reduce_once"]["reduce"] == pytest.approx(traffic[layout]["reduce"] / 4, rel=0.01)


@pytest.mark.parametrize(
    ("architecture", "stored_dtype", "dtype", "lora"),
    [
        ("gemma2", torch.bfloat16, "float32", None),
        ("qwen2", torch.float16, "bfloat16", None),
        ("gpt2", torch.float32, "bfloat16", None),
        ("mixtral", torch.bfloat16, "bfloat16", None),
        ("qwen3", torch.float32, "bfloat16", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", torch.bfloat16, "float32", {}),
    ],
)
def test_deferred_networks_equal_loaded_ones(tmp_path, architecture, stored_dtype, dtype, lora):
    path = save_model(tmp_path, architecture, edit=lambda model: model.to(stored_dtype))

    def read_networks(zero_stage):
        settings = {"lora": lora, "algorithm": {"name": "ppo", "beta": 0.1}, "train.zero_stage": zero_stage}
        recipe = load_recipe(make_recipe_settings(path), settings.items())
        torch.manual_seed(0)
        learner = build_learner(recipe, build_policy(recipe, open_model(path), select_hardware("cpu", dtype)), 1, None)
        return [
            {name: get_stored_value(value).to(value.dtype) for name, value in network.named_parameters()}
            | dict(network.named_buffers())
            for network in (learner.policy, learner.reference, learner.critic.network)
        ]

    torch.testing.assert_close(read_networks(3), read_networks(None), rtol=0, atol=0)


@pytest.mark.parametrize("file_bytes", [2**30, 5000])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "idefics3"])
def test_saved_model_equals_that_of_transformers(tiny, tmp_path, monkeypatch, architecture, file_bytes):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", file_bytes)
    learner = make_learner(tiny(architecture), lora=None)
    LearnerState(learner).save_model(tmp_path / "saved")
    learner.policy.model.save_pretrained(tmp_path / "expected")
    files = list((tmp_path / "saved").glob("model*.safetensors"))
    saved = {name: value for file in files for name, value in load_file(file).items()}
    torch.testing.assert_close(saved, load_file(tmp_path / "expected" / "model.safetensors"), rtol=0, atol=0)
    assert (len(files) > 1) == (file_bytes == 5000)
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "saved" / name).read_text() == (tmp_path / "expected" / name).read_text()
    LearnerState(learner).load_model(tmp_path / "saved")
