"""The options of peft's LoraConfig: conversion, and equivalence with peft in the learner, engines and saved files."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.config.lora import AdapterConfig, convert_peft_config
from grpo.errors import InputError
from grpo.learner.adapters import add_adapter
from grpo.learner.packing import PackedSequence
from grpo.training.memory_estimate import MemoryEstimate
from rollouts import ModelError
from rollouts.model.loading import open_model, read_config
from rollouts.model.weights import ModelWeights
from tests.helpers.models import (
    compute_padded_logprobs,
    compute_policy_logprobs,
    compute_relative_error,
    flatten_gradient,
    generate_completions,
    load_transformers_model,
    make_engine,
    make_learner,
    make_random_groups,
    perturb_parameters,
)
from tests.helpers.processes import assert_same_run, build_train_command, load_final_weights, run_process, write_recipe

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|tying|tied|fan_in_fan_out).*:UserWarning")
ALL_SAVED = ["norm", "input_layernorm", "embed_tokens", "lm_head"]
# The tiny llama ties its embeddings, and qwen3 does not.
CASES = {
    "defaults": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True, "r": 4, "target_modules": "all-linear"}),
    "regex": ("llama", {"target_modules": r".*\.1\.(mlp|self_attn)\..*_proj", "exclude_modules": r".*\.up_proj"}),
    "excluded": ("llama", {"target_modules": "all-linear", "exclude_modules": ["q_proj", "layers.0.mlp.up_proj"]}),
    "layers": ("llama", {"target_modules": ["o_proj"], "layers_to_transform": 0, "layers_pattern": "layers"}),
    "separate embeddings": ("qwen3", {"modules_to_save": ALL_SAVED}),
    "composite module": ("qwen2", {"target_modules": "all-linear", "modules_to_save": ["mlp"]}),
    "untied head": ("llama", {"modules_to_save": ["lm_head"]}),
    "untied embedding": ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    "tied": ("llama", {"modules_to_save": ALL_SAVED, "ensure_weight_tying": True}),
    "tied by the head": ("gemma2", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "conv1d": ("gpt2", {"modules_to_save": ["ln_f", "wte"]}),
    "no fast path": ("bloom", {"modules_to_save": ["ln_f", "lm_head"]}),
}
SAVED_MODULE_CASES = ["separate embeddings", "untied head", "tied"]
TOKEN_IDS = torch.tensor([[4, 5, 6, 7, 8]])


def convert_case(name):
    architecture, options = CASES[name]
    return architecture, convert_peft_config(LoraConfig(**options))


@pytest.mark.parametrize("name", CASES)
def test_gradient_reference_and_engine_match_peft(tiny, name):
    architecture, lora = convert_case(name)
    path, groups = tiny(architecture), make_random_groups(0)
    policy = make_learner(path, lora=lora).policy
    reference = policy.create_reference_model()
    perturb_parameters(policy)
    expected = get_peft_model(load_transformers_model(path), LoraConfig(**CASES[name][1], task_type="CAUSAL_LM")).eval()
    expected.load_state_dict(policy.trained.state_dict())

    logprobs, mask = compute_padded_logprobs(expected, groups)
    logprobs[mask].sum().backward()
    policy(PackedSequence(groups), recompute=True).logprobs.sum().backward()
    assert compute_relative_error(flatten_gradient(policy), flatten_gradient(expected)) < 1e-4
    base_logprobs, _ = compute_padded_logprobs(load_transformers_model(path), groups)
    assert torch.allclose(reference(PackedSequence(groups)).logprobs, base_logprobs[mask], atol=1e-4)
    assert (policy.adapter_rank is None) == ("modules_to_save" in lora)

    engine, weights = make_engine(path), ModelWeights(policy.model)
    engine.update_weights(weights, "new")
    ((completion,),) = generate_completions(engine, [[4, 5]])
    assert completion.logprobs == pytest.approx(compute_policy_logprobs(policy, [4, 5], completion.token_ids), abs=1e-4)
    merged = dict(weights.iterate_merged_weights(torch.float32))
    torch.testing.assert_close(merged, expected.merge_and_unload().state_dict())


@pytest.mark.parametrize("name", SAVED_MODULE_CASES)
def test_saved_modules_resume_export_and_reload(tiny, tmp_path, name):
    architecture, lora = convert_case(name)
    recipe = write_recipe(tmp_path, tiny(architecture), lora=lora, **{"algorithm.beta": 0.1})
    run, resumed = tmp_path / "run", tmp_path / "resumed"
    grpo.train(recipe, output_dir=run)
    for steps in (1, 2):
        grpo.train(recipe, output_dir=resumed, train={"steps": steps})
    assert_same_run(resumed, run)

    expected = AutoPeftModelForCausalLM.from_pretrained(run / "model")(TOKEN_IDS).logits
    assert not torch.allclose(load_transformers_model(tiny(architecture))(TOKEN_IDS).logits, expected, atol=0.01)
    assert main(["export", str(run), str(tmp_path / "merged")]) == 0
    assert torch.allclose(load_transformers_model(tmp_path / "merged")(TOKEN_IDS).logits, expected, atol=1e-4)
    continued = make_learner(tiny(architecture), **{"model.adapter": str(run / "model")}).policy
    assert torch.allclose(continued.trained(TOKEN_IDS).logits, expected, atol=1e-4)


def test_saved_modules_stay_fp32_in_a_bf16_model(tiny, tmp_path):
    overrides = {"lora.modules_to_save": ALL_SAVED, "model.dtype": "bfloat16"}
    policy = make_learner(tiny("qwen3"), **overrides).policy
    perturb_parameters(policy)
    assert {parameter.dtype for parameter in policy.get_trainable_parameters().values()} == {torch.float32}
    engine = make_engine(tiny("qwen3"), "bfloat16")
    engine.update_weights(ModelWeights(policy.model), "new")
    ((completion,),) = generate_completions(engine, [[4, 5]])
    assert completion.logprobs == pytest.approx(compute_policy_logprobs(policy, [4, 5], completion.token_ids), abs=0.2)

    policy.trained.save_pretrained(tmp_path)
    base = open_model(tiny("qwen3")).load_model(torch.device("cpu"), torch.bfloat16)
    reloaded = add_adapter(base, AdapterConfig(), str(tmp_path))
    torch.testing.assert_close(reloaded.state_dict(), policy.trained.state_dict(), rtol=0, atol=0)


def test_stages_with_saved_modules_publish_an_adapter_that_peft_loads(tiny, tmp_path):
    stages = {"a": {"lora": convert_case("untied head")[1]}, "b": {"lora": {"modules_to_save": ["norm", "lm_head"]}}}
    grpo.train(write_recipe(tmp_path, tiny()), stages=stages, output_dir=tmp_path / "run")
    portable, last = (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / path)(TOKEN_IDS).logits
        for path in ("run/model", "run/stages/b/model")
    )
    assert torch.allclose(portable, last, atol=1e-5)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_ppo_trains_with_tied_saved_modules(tiny, tmp_path, critic):
    recipe = write_recipe(tmp_path, tiny(), lora=convert_case("tied")[1], algorithm={"name": "ppo", "critic": critic})
    assert grpo.train(recipe, output_dir=tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["untied head", "tied"])
def test_saved_modules_on_two_zero3_ranks_match_one_process(tiny, tmp_path, name):
    path = write_recipe(tmp_path, tiny(), lora=convert_case(name)[1], train={"lr": 1e-3}, **{"algorithm.beta": 0.1})
    grpo.train(path, output_dir=tmp_path / "one")
    run_process(build_train_command(f"recipe={path}", f"output_dir={tmp_path / 'two'}", "train.zero_stage=3", ranks=2))
    assert compute_relative_error(load_final_weights(tmp_path / "two"), load_final_weights(tmp_path / "one")) < 1e-4


def test_vllm_streams_refuse_an_untied_head(tiny):
    lora = convert_case("untied head")[1]
    assert AdapterConfig(**lora).unties_head and not AdapterConfig(**convert_case("tied")[1]).unties_head
    with pytest.raises(ModelError, match="ensure_weight_tying"):
        ModelWeights(make_learner(tiny(), lora=lora).policy.model).select_streams(True, False, torch.float32)


@pytest.mark.parametrize("name", ["regex", "layers", "tied"])
def test_memory_estimate_counts_the_trainable_parameters(tiny, name):
    lora = convert_case(name)[1]
    parameters = make_learner(tiny(), lora=lora).policy.get_trainable_parameters().values()
    estimate = MemoryEstimate(load_recipe("quickstart", [("lora", lora)]), read_config(tiny()), 1, "local")
    assert estimate.estimate_device_bytes()["gradients"] == 4 * sum(parameter.numel() for parameter in parameters)


def test_all_linear_targets_can_be_limited_to_layers(tiny):
    names = ModelWeights(make_learner(tiny(), lora={"layers_to_transform": 1}).policy.model).lora_layers
    assert len(names) == 7 and all(".1." in name for name in names)


def test_exclusions_combine_with_the_frozen_vision_encoder(tiny):
    lora = {"exclude_modules": "q_proj", "exclude_regex": ".*mlp.*"}
    names = ModelWeights(make_learner(tiny("idefics3"), lora=lora).policy.model).lora_layers
    assert len(names) == 6 and all("text_model" in name for name in names)


@pytest.mark.parametrize(
    ("architecture", "lora", "message"),
    [
        ("llama", {"modules_to_save": "nrom"}, "modules_to_save.*nrom"),
        ("llama", {"modules_to_save": "layers"}, "No modules were targeted"),
        ("llama", {"exclude_modules": "dense"}, "exclude_modules.*dense"),
        ("llama", {"layers_to_transform": [0, 9]}, "layers_to_transform includes 9"),
        ("llama", {"target_regex": "q_proj"}, "target_regex"),
        ("llama", {"target_regex": "lm_head"}, "trains lm_head"),
        ("llama", {"target_regex": "("}, "regular expression"),
        ("llama", {"target_regex": ".*", "targets": "q_proj"}, "either targets or target_regex"),
        ("gpt2", {"modules_to_save": "lm_head", "ensure_weight_tying": True}, "ensure_weight_tying"),
        ("idefics3", {"modules_to_save": "connector"}, "vision encoder"),
    ],
)
def test_invalid_lora_settings_are_refused(tiny, architecture, lora, message):
    with pytest.raises(InputError, match=message):
        make_learner(tiny(architecture), lora=lora)


def test_conversion_keeps_peft_defaults():
    lora = AdapterConfig(**convert_peft_config(LoraConfig(task_type="CAUSAL_LM")))
    assert lora == AdapterConfig(rank=8, alpha=8, targets=["default"])


def test_every_other_field_is_refused_by_name():
    @dataclasses.dataclass
    class FutureConfig(LoraConfig):
        new_option: int = 0

    converted = """
    r lora_alpha lora_dropout use_rslora target_modules exclude_modules layers_to_transform layers_pattern
    modules_to_save ensure_weight_tying peft_type peft_version auto_mapping base_model_name_or_path fan_in_fan_out
    """
    assert convert_peft_config(FutureConfig()) == convert_peft_config(LoraConfig())
    for name in {field.name for field in dataclasses.fields(FutureConfig)} - set(converted.split()):
        config = FutureConfig()
        setattr(config, name, "other")
        with pytest.raises(InputError, match=f"peft_config.{name}='other'"):
            convert_peft_config(config)
    with pytest.raises(InputError, match="IA3Config"):
        convert_peft_config(IA3Config())


def test_lora_config_imports_without_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, grpo.config.lora; assert 'torch' not in sys.modules"], check=True
    )
