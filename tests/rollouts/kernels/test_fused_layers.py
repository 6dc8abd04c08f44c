"""Which modules get a fused forward pass, and training through the Triton kernels."""

import copy
import pickle

import pytest
import torch
from transformers.models.llama import modeling_llama

from rollouts.model import kernel_dispatch
from rollouts.model.attention import compute_hidden_states
from rollouts.model.device import select_hardware
from rollouts.model.fused_layers import install_fused_layers
from rollouts.model.loading import FAST_ARCHITECTURES, open_model
from rollouts.model.packed_layout import PackedLayout
from tests.helpers.models import load_transformers_model, make_learner, make_random_groups, save_model
from tests.helpers.reference import assert_matches_reference

ALL_MODULES = {"norm", "self_attn", "mlp"}
EXPECTED_MODULES = {"cohere": {"mlp"}, "gpt2": set(), "lfm2": set()}  # a centered norm and interleaved pairs; neither


@pytest.fixture
def kernels(simulator, monkeypatch):
    """Enable the Triton kernels on the CPU, and no other GPU kernel."""
    simulator.compiles = False
    for module in ("rollouts.model.kernel_dispatch", "grpo.learner.lora"):
        monkeypatch.setattr(f"{module}.KERNEL_DEVICE_TYPES", {"cpu"})
    for name in ("attention", "head"):
        monkeypatch.setattr(kernel_dispatch, f"build_{name}_trial", lambda *_: None)
    return simulator


def load_fused_model(path, edit=lambda model: None):
    edit(model := load_transformers_model(path))
    install_fused_layers(model, open_model(path), select_hardware("cpu", "float32"))
    return model


def get_replaced_modules(model):
    names = (name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module))
    return {"norm" if "norm" in name else name for name in names}


@pytest.mark.parametrize("architecture", [*sorted(FAST_ARCHITECTURES), "lfm2"])
def test_kernels_replace_only_matching_modules(tiny, kernels, caplog, architecture):
    model, original = load_fused_model(tiny(architecture)), load_transformers_model(tiny(architecture))
    assert get_replaced_modules(model) == EXPECTED_MODULES.get(architecture, ALL_MODULES) and not caplog.text
    if architecture in FAST_ARCHITECTURES:
        layout = PackedLayout([([4, 5], [[6]])], model.device)
        with torch.inference_mode():
            torch.testing.assert_close(*(compute_hidden_states(each, layout) for each in (model, original)))


@pytest.mark.parametrize(
    ("architecture", "tolerance", "settings"),
    [
        ("qwen3", 1e-4, {"train.checkpoint_activations": True}),
        ("gemma3_text", 1e-4, {"lora": None}),
        ("olmo2", 0.1, {"lora": None, "model.dtype": "bfloat16"}),
        ("qwen2", 0.1, {"model.dtype": "bfloat16"}),
    ],
)
def test_gradient_through_kernels_matches_reference(tiny, kernels, architecture, tolerance, settings):
    assert_matches_reference(tiny(architecture), make_random_groups(0, 2, 2, 4), 0.0, tolerance, **settings)


def test_qlora_adds_its_update_in_the_sum_kernel(tiny, kernels):
    learner = make_learner(tiny(), **{"model.dtype": "bfloat16", "model.quantize": "nf4"})
    kernels.launches.clear()
    assert learner.update(make_random_groups(0, 2, 1, 2))["grad_norm"] > 0
    assert kernels.launches.count("_add_kernel") == 2 * 7


def test_modules_with_other_formulas_keep_their_forward(tmp_path, kernels, monkeypatch):
    def normalize_with_outer_epsilon(module, inputs):
        return module.weight * inputs / (inputs.square().mean(-1, keepdim=True).sqrt() + module.variance_epsilon)

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", normalize_with_outer_epsilon)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: states.flip(-1))
    assert not get_replaced_modules(load_fused_model(save_model(tmp_path, hidden_act="gelu")))


def test_incorrect_kernels_are_replaced_by_references(tiny, kernels, monkeypatch, caplog):
    monkeypatch.setattr("rollouts.kernels.rms_norm.compute_gradients", lambda *_: 1 / 0)
    monkeypatch.setattr("rollouts.kernels.rotary.rotate_pairs", lambda query, key, *_: (2 * query, key.clone()))
    monkeypatch.setattr("rollouts.kernels.gated_activation.COEFFICIENTS", {"silu": (1.0, 0.0), "gelu_tanh": (1.0, 0.0)})
    monkeypatch.setattr("rollouts.kernels.rounded_sum.add_with_noise", lambda first, second, *_: first + second)
    learner = make_learner(tiny(), **{"model.dtype": "bfloat16"})
    assert all(f"replaces the {name}" in caplog.text for name in kernel_dispatch.LAYER_TRIALS)
    kernels.launches.clear()
    assert learner.update(make_random_groups(0))["grad_norm"] > 0 and not kernels.launches


def test_model_remains_usable_and_copies_use_their_own_weights(tiny, kernels):
    random_state, ids = torch.get_rng_state(), torch.tensor([[4, 5, 6], [7, 8, 9]])
    model = load_fused_model(tiny())
    assert torch.equal(torch.get_rng_state(), random_state)
    kernels.launches.clear()
    assert torch.equal(model(ids).logits, load_transformers_model(tiny())(ids).logits) and not kernels.launches
    layout = PackedLayout([([4], [[5]])], model.device)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        clone.model.norm.weight.data *= 2
        kernels.launches.clear()
        doubled = compute_hidden_states(clone, layout)
        assert kernels.launches and torch.equal(doubled, 2 * compute_hidden_states(model, layout))


def test_user_forward_and_environment_variable_are_respected(tiny, monkeypatch):
    model = load_fused_model(tiny(), lambda model: setattr(model.model.norm, "forward", torch.tanh))
    assert model.model.norm.forward is torch.tanh and get_replaced_modules(model) == {"norm", "self_attn"}
    monkeypatch.setenv("GRPO_PLAIN_KERNELS", "1")
    assert not get_replaced_modules(load_fused_model(tiny()))
