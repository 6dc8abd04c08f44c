"""The layer operators, as Triton kernels and as PyTorch operations, against autograd through their formulas in fp64."""

import pytest
import torch

from rollouts.model.device import Hardware
from rollouts.model.kernel_dispatch import LAYER_TRIALS, compute_relative_error
from rollouts.model.layer_operators import ACTIVATIONS, apply_gate, apply_rms_norm, apply_rotary
from rollouts.model.loading import open_model
from rollouts.model.rounding import add_stochastically

TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def create_tensors(device, dtype, *shapes):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def assert_matches_formula(operator, formula, inputs):
    """Compare the outputs and the gradients of both implementations of `operator` with those of `formula`."""
    exact_inputs = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    expected = formula(*exact_inputs)
    weights = [torch.randn_like(output).to(inputs[0].dtype) for output in expected]

    def append_gradients(outputs, tensors):
        trainable = [tensor for tensor in tensors if tensor.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs, trainable, [weight.to(outputs[0]) for weight in weights])]

    expected = append_gradients(expected, exact_inputs)
    for fused in (False, True):
        outputs = operator(*inputs, fused)
        assert all(output.dtype == inputs[0].dtype for output in outputs)
        assert compute_relative_error(append_gradients(outputs, inputs), expected) < TOLERANCES[inputs[0].dtype]


@each_dtype
@pytest.mark.parametrize(("row_count", "width"), [(1, 8), (150, 96), (19, 1536), (3, 5120)])
@pytest.mark.parametrize(("offset", "is_trainable"), [(0.0, False), (1.0, True)])
def test_rms_norm_matches_formula(device, dtype, row_count, width, offset, is_trainable):
    torch.manual_seed(width)
    inputs, weight = create_tensors(device, dtype, (2, row_count, width), (width,))
    assert_matches_formula(
        lambda x, w, fused: [apply_rms_norm(x.transpose(0, 1), w, offset, 0.3, fused).transpose(0, 1)],
        lambda x, w: [x / (x.square().mean(-1, keepdim=True) + 0.3).sqrt() * (w + offset)],
        [inputs, weight.requires_grad_(is_trainable)],
    )


@each_dtype
@pytest.mark.parametrize("seed", range(4))
def test_rotary_matches_complex_multiplication(device, dtype, seed):
    torch.manual_seed(seed)
    length, (head_count, kv_head_count, half) = seed + 1, [(1, 1, 4), (9, 3, 32), (28, 4, 64), (40, 20, 48)][seed]
    query, key = create_tensors(device, dtype, *[(1, count, length, 2 * half) for count in (head_count, kv_head_count)])
    angles = torch.randn(1, length, half, device=device).repeat(1, 1, 2)
    cos, sin = (values.to([dtype, torch.float32][seed % 2]) for values in (angles.cos(), angles.sin()))

    def rotate(states):
        product = torch.complex(*states.chunk(2, -1)) * torch.complex(cos.double(), sin.double())[..., :half]
        return torch.cat([product.real, product.imag], -1)

    assert_matches_formula(
        lambda q, k, fused: apply_rotary(q, k, cos, sin, fused), lambda q, k: [rotate(q), rotate(k)], [query, key]
    )


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gate_matches_formula(device, dtype, activation):
    torch.manual_seed(0)
    gate, up = create_tensors(device, dtype, *[(1, 3, 1100)] * 2)
    gate.detach()[0, 0, :2] = torch.tensor([-3000, 30])  # the sigmoid's exponential overflows
    assert_matches_formula(
        lambda g, u, fused: [apply_gate(g, u, activation, fused)],
        lambda g, u: [ACTIVATIONS[activation](g) * u],
        [gate, up],
    )


@each_dtype
def test_sum_kernel_equals_reference(device, dtype):
    torch.manual_seed(0)
    outputs, update = (torch.randn(1, 9, 8000).mul(scale).to(device, dtype) for scale in (1, 1e-3))
    outputs[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    results = (add_stochastically(outputs, update, fused) for fused in (True, False))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_kernels_compile_for_gpus_and_no_length_recompiles_them(tiny, simulator, monkeypatch):
    source, hardware = open_model(tiny()), Hardware(torch.device("cpu"), torch.bfloat16)
    source.config.update({"hidden_size": 1536, "head_dim": 128, "intermediate_size": 2560})
    counts = set()
    for length in (5, 1, 16):  # Triton specializes on 1 and on multiples of 16
        monkeypatch.setattr("rollouts.model.kernel_dispatch.LAYER_TRIAL_TOKENS", length)
        for build_trial in LAYER_TRIALS.values():
            trial = build_trial(source, hardware)
            assert compute_relative_error(trial(True), trial(False)) < 0.01
        counts.add(len(simulator.binaries))
    assert len(counts) == 1 and len(set(simulator.launches)) == 5
    for binary in simulator.binaries.values():
        assert "ld.global.v4" in binary.asm["ptx"], f"{binary.name} has no 16-byte loads"
