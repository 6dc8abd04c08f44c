"""The learner's gradient against a padded batch through the unmodified transformers model."""

import pytest
import torch

from grpo.learner.packing import PackedSequence
from grpo.types import EpisodeGroup
from rollouts.model import lm_head, tiled_attention
from rollouts.model.attention import AttentionLayer
from rollouts.model.packed_layout import PackedLayout
from tests.helpers.models import (
    ARCHITECTURES,
    make_episode,
    make_learner,
    make_random_groups,
)
from tests.helpers.reference import assert_matches_reference


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("lora", "beta"), [(None, 0.0), (None, 0.3), ({"rank": 4}, 0.0), ({"rank": 4}, 0.3)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradient_matches_reference_for_each_architecture(tiny, architecture, lora, beta):
    assert_matches_reference(tiny(architecture), make_random_groups(0), beta, lora=lora)


@pytest.mark.parametrize("seed", range(12))
def test_gradient_is_independent_of_tiling_and_micro_batching(tiny, monkeypatch, seed):
    monkeypatch.setitem(tiled_attention.TILE_SIZE, "cpu", [1, 3, 7, 64][seed % 4])
    monkeypatch.setattr(tiled_attention, "MAX_SAVED_KEYS", [0, 32, 768][seed // 2 % 3])
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, "cpu", 1000)
    monkeypatch.setitem(lm_head.FP32_BLOCK_LOGITS, "cpu", 400)
    settings = {"train.token_budget": [1, 30, 60, 500][seed // 3], "train.checkpoint_activations": seed % 5 < 2}
    path = tiny(["mistral", "gemma2", "llama", "qwen2", "gpt2"][seed % 5])
    groups = make_random_groups(seed, 4, 6, 25, common_start=[0, 9, 2][seed % 3])
    assert_matches_reference(path, groups, 0.1 * (seed % 2), lora=[None, {}][seed // 2 % 2], **settings)


def test_gradient_with_equal_prompts_and_shared_prefixes(tiny):
    groups = make_random_groups(3, 4)
    for group, length in zip(groups, [9, 9, 4, 12], strict=True):
        group.prompt_ids[:] = range(5, 5 + length)
    assert_matches_reference(tiny("qwen2"), groups, 0.1, lora=None)


def test_lm_head_with_bias_and_padded_vocabulary():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(9, 4), (13, 4), (13,)]]
    targets, output_gradient = torch.arange(9), torch.randn(9)
    actual = lm_head.compute_token_logprobs(*inputs, targets, lm_head.LogitsProcessor(10, temperature=0.02))
    expected = (torch.nn.functional.linear(*inputs)[:, :10] / 0.02).log_softmax(-1)[targets, targets]
    assert expected.min() < -200  # a probability that underflows fp32
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(logprobs, inputs, output_gradient) for logprobs in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_lm_head_gradients_are_never_subnormal():
    outputs = -torch.arange(200.0)[None]
    lm_head._compute_logprobs_and_gradients(outputs, torch.tensor([1]), lm_head.LogitsProcessor(200), True)
    assert outputs.abs().min() > 1e6 * torch.finfo(torch.float32).tiny


@pytest.mark.parametrize(("softcap", "dropout"), [(None, 0.4), (1.5, 0.4), (1.5, 0.0)])
def test_tiled_attention_gradient_matches_finite_differences(monkeypatch, softcap, dropout):
    monkeypatch.setitem(tiled_attention.TILE_SIZE, "cpu", 4)
    layout = PackedLayout([([1, 2, 3], [[4] * 5, [5]]), ([1, 6], [[7] * 2])], torch.device("cpu"))
    torch.manual_seed(0)
    shapes = [(12, 2, 2, 3), (12, 2, 3), (12, 2, 3)]

    def compute_attention(*inputs):
        torch.manual_seed(1)
        return layout.compute_attention(AttentionLayer(0, 0.7, 4, softcap, dropout), *inputs)

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(compute_attention, inputs, fast_mode=True)


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("recompute", [False, True])
def test_bf16_gradient_is_within_tolerance(tiny, lora, recompute):
    settings = {"model.dtype": "bfloat16", "train.checkpoint_activations": recompute}
    assert_matches_reference(tiny(), make_random_groups(2), tolerance=0.1, lora=lora, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradient_matches_reference_on_gpu(tiny, architecture, dtype, tolerance):
    settings = {"model.device": "cuda", "model.dtype": dtype}
    assert_matches_reference(tiny(architecture), make_random_groups(0, longest=200), 0.1, tolerance, **settings)


def measure_saved_bytes(policy, length, recompute=False):
    """Return the bytes that autograd saves in a forward pass over four completions of `length` tokens."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        logprobs = policy(
            PackedSequence([EpisodeGroup([4] * 10, [make_episode([5] * length)] * 4)]), recompute
        ).logprobs
    assert logprobs.requires_grad
    return sum(storages.values())


def test_activation_memory_is_linear_in_length_and_reduced_by_checkpointing(tiny):
    policy = make_learner(tiny()).policy
    assert measure_saved_bytes(policy, 2000) < 10.5 * measure_saved_bytes(policy, 200)
    assert measure_saved_bytes(policy, 200, recompute=True) < measure_saved_bytes(policy, 200) / 3
