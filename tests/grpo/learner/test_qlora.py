"""QLoRA: gradients, fp16 training, export and the memory estimate."""

import sys

import pytest
import torch

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.training.memory_estimate import MemoryEstimate
from rollouts.local.engine import LocalEngine
from rollouts.model.weights import ModelWeights
from tests.helpers.models import (
    compute_policy_logprobs,
    compute_relative_error,
    generate_completions,
    load_transformers_model,
    make_learner,
    make_random_groups,
    perturb_parameters,
    read_jsonl,
    run_update,
    save_model,
)
from tests.helpers.processes import build_train_command, run_process, write_recipe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {"hidden_size": 64, "intermediate_size": 128}  # large enough for the CPU kernel that repacks weights


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_after_sampling_matches_the_dequantized_model(tmp_path, device):
    path = save_model(tmp_path / "model", **SIZES)
    learner = make_learner(path, model={"quantize": "nf4", "device": device})
    policy = learner.policy
    dequantized_path = save_model(
        tmp_path / "dequantized",
        edit=lambda m: m.load_state_dict(dict(ModelWeights(policy.model).iterate_base_weights())),
        **SIZES,
    )
    dequantized = make_learner(dequantized_path)
    perturb_parameters(policy)
    dequantized.policy.load_state_dict({k: v for k, v in policy.state_dict().items() if "lora_" in k}, strict=False)

    engine = LocalEngine(policy.source, policy.hardware, shared=policy.model)
    frozen = {name: p.data.clone() for name, p in policy.named_parameters() if not p.requires_grad}
    for _ in range(200):
        engine.update_weights(learner.weights, "new")
    ((completion,),) = generate_completions(engine, [[4, 5]])
    assert completion.logprobs == pytest.approx(
        compute_policy_logprobs(dequantized.policy, [4, 5], completion.token_ids), abs=1e-3
    )
    assert (
        compute_relative_error(*(run_update(each, make_random_groups(0))[1][0] for each in (learner, dequantized)))
        < 1e-3
    )
    assert all(torch.equal(policy.get_parameter(name).data, value) for name, value in frozen.items())


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_with_loss_scaling_trains_and_exports(tmp_path, device):
    path = save_model(tmp_path / "model", **SIZES)
    recipe = write_recipe(
        tmp_path, path, model={"quantize": "nf4", "dtype": "float16", "device": device}, train={"steps": 8}
    )
    grpo.train(recipe, output_dir=tmp_path / "run")
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["grad_norm"] > 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged")]) == 0
    settings = {"quantize": "nf4", "dtype": "float16", "adapter": str(tmp_path / "run" / "model")}
    trained = compute_policy_logprobs(make_learner(path, model=settings).policy, [4, 5], [6])
    logits = load_transformers_model(tmp_path / "merged")(torch.tensor([[4, 5]])).logits[0, -1]
    assert logits.log_softmax(-1)[6].item() == pytest.approx(trained[0], abs=0.02)


@pytest.mark.slow
def test_qlora_in_fp16_on_two_zero2_ranks(tmp_path):
    path = save_model(tmp_path / "model", **SIZES)
    recipe = write_recipe(tmp_path, path, model={"quantize": "nf4", "dtype": "float16"}, train={"steps": 10})
    assert "ZeRO-2" in run_process(build_train_command(f"recipe={recipe}", f"output_dir={tmp_path / 'run'}", ranks=2))
    assert 0 < read_jsonl(tmp_path / "run" / "metrics.jsonl")[-1]["grad_norm"] < 100


def test_memory_estimate_of_a_7b_model():
    from transformers import Qwen2Config

    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    config = Qwen2Config(num_attention_heads=28, num_key_value_heads=4, **sizes)

    def estimate_gibibytes(world_size=1, **overrides):
        parts = MemoryEstimate(
            load_recipe("quickstart", ({"rollout.max_tokens": 1024} | overrides).items()), config, world_size, "local"
        ).estimate_device_bytes()
        return {name: size / 2**30 for name, size in parts.items()}

    assert estimate_gibibytes()["weights"] == pytest.approx(7.62e9 * 2 / 2**30, rel=0.02)
    assert estimate_gibibytes(8, lora=None, **{"train.zero_stage": 3})["optimiser"] == pytest.approx(
        7.62e9 * 8 / 8 / 2**30, rel=0.02
    )
    assert sum(estimate_gibibytes(model={"quantize": "nf4", "dtype": "float16"}).values()) < 15


def test_run_on_local_files_opens_no_connection(tiny, tmp_path):
    """By default, bitsandbytes asks the Hub for a kernel when it is imported."""
    script = (
        "import sys, grpo\n"
        "def reject_connection(event, arguments):\n"
        "    if event in ('socket.getaddrinfo', 'socket.connect'):\n"
        "        print('connecting to', arguments); raise OSError\n"
        "sys.addaudithook(reject_connection)\n"
        "grpo.train(sys.argv[1], output_dir=sys.argv[2])"
    )
    recipe = write_recipe(tmp_path, tiny(), **{"model.quantize": "nf4"})
    output = run_process(["env", "-u", "HF_HUB_OFFLINE", sys.executable, "-c", script, recipe, tmp_path / "run"])
    assert "connecting to" not in output and "kernels" not in output
