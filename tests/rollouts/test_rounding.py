"""Stochastic rounding retains a small adapter's update in 16-bit weights and outputs."""

import pytest
import torch

from rollouts.model.rounding import NOISE_LENGTH, round_stochastically
from rollouts.model.weights import ModelWeights
from tests.helpers.models import make_engine, make_learner, perturb_parameters, save_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(3))
def test_rounding_is_unbiased_repeatable_and_exact_on_representable_values(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    base = torch.randn(3, NOISE_LENGTH + 17, generator=generator).to(dtype).float()
    change = base.abs() * torch.finfo(dtype).eps * 0.1 * (-1) ** seed
    rounded = round_stochastically(base + change, dtype)
    assert rounded.dtype == dtype and torch.equal(rounded, round_stochastically(base + change, dtype))
    assert ((rounded.float() - base).sum() / change.sum()).item() == pytest.approx(1, abs=0.05)
    assert ((base + change).to(dtype).float() - base).sum().abs() < 0.01 * change.sum().abs()
    assert torch.equal(round_stochastically(base.clone(), dtype), base.to(dtype))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_merged_weights_retain_a_small_adapter_update(tmp_path, architecture):
    path = save_model(tmp_path, architecture, hidden_size=128)
    policy = make_learner(path, **{"model.dtype": "bfloat16"}).policy
    perturb_parameters(policy, scale=2e-4)
    weights, engine = ModelWeights(policy.model), make_engine(path, "bfloat16", device="cpu")
    base, exact = dict(weights.iterate_base_weights()), dict(weights.iterate_trained_weights(torch.float32))

    def compute_retained_fraction(merged):
        changes = [(merged[name].float() - base[name], exact[name] - base[name]) for name in exact]
        return sum((actual * expected).sum() for actual, expected in changes) / sum(
            expected.square().sum() for _, expected in changes
        )

    assert compute_retained_fraction({name: value.bfloat16() for name, value in exact.items()}) < 0.6
    vllm_weights, _ = weights.select_streams(True, False, torch.bfloat16)
    assert compute_retained_fraction(vllm_weights := dict(vllm_weights)).item() == pytest.approx(1, abs=0.1)
    local_weights = dict(weights.iterate_trained_weights(engine._hardware.dtype))
    assert all(torch.equal(value, vllm_weights[name]) for name, value in local_weights.items())


def test_rounding_preserves_nan_and_infinity():
    values = torch.tensor([0x7FFFFFFF, 0x7FC00000, 0x7F800000], dtype=torch.int32).view(torch.float32)
    assert str(round_stochastically(values, torch.bfloat16).tolist()) == "[nan, nan, inf]"


@pytest.mark.parametrize("overrides", [{}, {"model.quantize": "nf4"}], ids=["fused", "unfused"])
def test_lora_forward_retains_a_small_adapter_update(tmp_path, overrides):
    policy = make_learner(save_model(tmp_path, hidden_size=128), **{"model.dtype": "bfloat16"} | overrides).policy
    perturb_parameters(policy, scale=2e-4)
    layer = next(iter(ModelWeights(policy.model).lora_layers.values()))
    inputs = torch.randn(4000, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        expected = inputs.float() @ layer.get_delta_weight("default").T
        with policy.hardware.autocast():
            change = layer(inputs).float() - layer.base_layer(inputs).float()
    assert ((change * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.1)
