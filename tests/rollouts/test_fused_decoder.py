"""The local engine's fused decoder layers, and its merged and prepacked linear layers."""

import pytest
import torch

from rollouts.local import merged_linear
from rollouts.model.weights import ModelWeights
from tests.helpers.engines import assert_same_completions
from tests.helpers.models import generate_completions, load_transformers_model, make_engine, save_model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_standard_layers_are_fused(tiny, dtype):
    for architecture in ("llama", "mistral", "qwen2", "qwen3"):
        engine = make_engine(tiny(architecture), dtype)
        assert engine.fused_layer_count == engine._model.config.num_hidden_layers, architecture
    for architecture in ("gpt2", "gemma2", "cohere", "olmo2"):
        assert make_engine(tiny(architecture), dtype).fused_layer_count == 0, architecture


@pytest.mark.parametrize(
    ("architecture", "options", "expected_count"),
    [
        ("granite", {"residual_multiplier": 0.99}, 0),
        ("llama", {"hidden_act": "gelu"}, 0),
        ("smollm3", {"no_rope_layers": [1, 0]}, 1),
    ],
)
def test_layer_with_a_small_difference_is_not_fused(tmp_path, architecture, options, expected_count):
    assert make_engine(save_model(tmp_path, architecture, **options), "bfloat16").fused_layer_count == expected_count


@pytest.mark.parametrize("min_prepacked_weights", [0, 10**9])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gemma2"])
def test_weight_sync_reaches_merged_layers(tiny, tmp_path, monkeypatch, architecture, min_prepacked_weights):
    def perturb_weights(model):
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)

    path, prompts = save_model(tmp_path, architecture, perturb_weights), [[4, 5, 6], [7]]
    expected = generate_completions(make_engine(path), prompts, 2)
    monkeypatch.setattr(merged_linear, "MIN_PREPACKED_FP32_WEIGHTS", min_prepacked_weights)
    engine = make_engine(tiny(architecture))
    for _ in range(2):
        generate_completions(engine, prompts)
        engine.update_weights(ModelWeights(load_transformers_model(path)), "1")
    assert_same_completions(generate_completions(engine, prompts, 2), expected)
