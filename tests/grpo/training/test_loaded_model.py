"""Models and tokenizers that are passed as objects: their files, and their use as ordinary models during training."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from grpo.config import load_recipe
from grpo.distributed import DistributedContext
from grpo.errors import InputError
from grpo.learner.packing import PackedSequence
from grpo.training.factory import build_learner, build_policy
from grpo.training.loaded_model import REQUIRED_QUANTIZATION, resolve_model_files
from rollouts.model.device import select_hardware
from rollouts.model.loading import open_model
from rollouts.model.weights import ModelWeights
from tests.helpers.models import (
    compute_policy_logprobs,
    generate_completions,
    make_engine,
    make_learner,
    make_random_groups,
    make_recipe_settings,
    perturb_parameters,
    save_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(tied|fan_in_fan_out).*:UserWarning")
load_model = AutoModelForCausalLM.from_pretrained
PADDED_BATCH = {
    "input_ids": torch.tensor([[1, 1, 4, 5, 6, 7, 8], [4, 5, 6, 7, 8, 9, 10]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7]),
}


def start_learner(model, directory, **overrides):
    """Return a learner for the object `model`, and the files that were resolved for it."""
    files = resolve_model_files(model, None, directory)
    overrides = {"train.max_logprob_gap": 1e9} | files.overrides | overrides
    recipe = load_recipe(make_recipe_settings(files.name), overrides.items())
    hardware = select_hardware("cpu", recipe.model.dtype)
    policy = build_policy(recipe, open_model(files.name), hardware, files.adapter, loaded_model=model)
    learner = build_learner(recipe, policy, 2, DistributedContext())
    learner.start()
    return learner, files


def assert_engine_matches(policy, path):
    engine = make_engine(path)
    engine.update_weights(ModelWeights(policy.model), "new")
    ((completion,),) = generate_completions(engine, [[4, 5]])
    assert completion.logprobs == pytest.approx(compute_policy_logprobs(policy, [4, 5], completion.token_ids), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "lora", "dtype"),
    [
        ("qwen2", None, "float32"),
        ("gemma2", {}, "float32"),
        ("gpt2", {}, "bfloat16"),
        ("qwen3", {"modules_to_save": ["norm", "embed_tokens", "lm_head"]}, "bfloat16"),
    ],
)
def test_trained_model_behaves_like_a_reloaded_copy(tiny, tmp_path, architecture, lora, dtype):
    overrides = {"model.dtype": dtype, "train.checkpoint_activations": True}
    learner = make_learner(tiny(architecture), lora=lora, **overrides)
    learner.update(make_random_groups(0))
    model = learner.policy.trained
    model.save_pretrained(tmp_path)
    if lora is None:
        reloaded = load_model(tmp_path)
    else:
        reloaded = PeftModel.from_pretrained(load_model(tiny(architecture), dtype=dtype), tmp_path)
    torch.testing.assert_close(model(**PADDED_BATCH).logits, reloaded(**PADDED_BATCH).logits, atol=1e-4, rtol=0)
    assert torch.equal(*(each.generate(**PADDED_BATCH, max_new_tokens=6) for each in (model, reloaded)))


def test_user_changes_of_mode_do_not_affect_the_policy(tmp_path):
    policy = make_learner(save_model(tmp_path, attention_dropout=0.5)).policy
    perturb_parameters(policy)
    expected, logits = compute_policy_logprobs(policy, [4, 5], [6, 7]), policy.trained(**PADDED_BATCH).logits
    policy.trained.merge_adapter()
    assert torch.allclose(policy.trained(**PADDED_BATCH).logits, logits, atol=1e-4)
    policy.trained.unmerge_adapter()
    policy.trained.train().set_attn_implementation("eager")
    assert compute_policy_logprobs(policy, [4, 5], [6, 7]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lora", [None, {}])
def test_unedited_model_is_trained_in_place_without_a_snapshot(tiny, tmp_path, lora):
    model, groups = load_model(tiny()), make_random_groups(0)
    model.config.use_cache = False
    model.activation_checkpointing_enable()
    torch.manual_seed(0)
    before = model(**PADDED_BATCH).logits
    learner, files = start_learner(model, tmp_path, lora=lora)
    assert (files.name, files.is_snapshot) == (tiny(), False) and learner.policy.model is model
    learner.policy.train()(PackedSequence(groups)).logprobs.sum().backward()
    learner.policy.eval()
    learner.update(groups)
    assert not torch.allclose(model(**PADDED_BATCH).logits, before, atol=0.01)


def scale_norm(model):
    model.model.norm.weight.data *= 2


def add_embedding_rows(model):
    model.resize_token_embeddings(64, mean_resizing=False)


@pytest.mark.parametrize("edit", [scale_norm, add_embedding_rows, lambda model: setattr(model.config, "note", 1)])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_edited_model_gets_a_deterministic_snapshot_that_engines_load(tiny, tmp_path, edit, has_adapter):
    edit(model := load_model(tiny()))
    if has_adapter:
        perturb_parameters(model := get_peft_model(model, LoraConfig(modules_to_save=["norm"])))
    again = open_model(resolve_model_files(model, None, tmp_path / "again").name)
    learner, files = start_learner(model, tmp_path)
    assert files.is_snapshot and (learner.policy.trained is model) == has_adapter
    source = learner.policy.source
    assert (source.compute_fingerprint(), source.compute_digests()) == (
        again.compute_fingerprint(),
        again.compute_digests(),
    )
    assert_engine_matches(learner.policy, files.name)


def test_model_without_files_needs_a_tokenizer(tiny, tmp_path):
    model = load_model(tiny())
    model.name_or_path = ""
    with pytest.raises(InputError, match="tokenizer is required"):
        resolve_model_files(model, None, tmp_path)
    files = resolve_model_files(model, AutoTokenizer.from_pretrained(tiny()), tmp_path)
    torch.testing.assert_close(load_model(files.name).state_dict(), model.state_dict())


@pytest.mark.parametrize("is_name", [False, True])
def test_only_a_tokenizer_edit_that_affects_prompts_needs_a_snapshot(tiny, tmp_path, is_name):
    model, tokenizer = tiny() if is_name else load_model(tiny()), AutoTokenizer.from_pretrained(tiny())
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.unk_token, "left"
    tokenizer(["a", "123"], padding=True, truncation=True, max_length=2)
    assert not resolve_model_files(model, tokenizer, tmp_path).is_snapshot
    tokenizer.chat_template = "{{ messages[0].content }}"
    assert (
        open_model(resolve_model_files(model, tokenizer, tmp_path).name).tokenizer.chat_template
        == tokenizer.chat_template
    )


def test_vision_model_takes_its_processor(tiny, tmp_path):
    model, processor = (each.from_pretrained(tiny("idefics3")) for each in (AutoModelForImageTextToText, AutoProcessor))
    assert not resolve_model_files(model, processor, tmp_path).is_snapshot
    with pytest.raises(InputError, match="processor"):
        resolve_model_files(model, processor.tokenizer, tmp_path)
    processor.image_processor.do_image_splitting = False
    source = open_model(resolve_model_files(model, processor, tmp_path).name)
    assert not source.vision.processor.image_processor.do_image_splitting


def test_adapter_digest_ignores_only_an_initialization_without_effect(tiny, tmp_path):
    first, second = (get_peft_model(load_model(tiny()), LoraConfig()) for _ in range(2))

    def count_digests():
        return len({resolve_model_files(model, None, tmp_path).adapter_digest for model in (first, second)})

    assert count_digests() == 1
    perturb_parameters(first)
    perturb_parameters(second)
    assert count_digests() == 2


def test_second_learner_takes_the_peft_model_and_refuses_its_base(tiny, tmp_path):
    model = load_model(tiny())
    with pytest.raises(InputError, match="lm_head"):
        start_learner(model, tmp_path, lora={"target_regex": "lm_head"})
    first, _ = start_learner(model, tmp_path)
    first.update(make_random_groups(0))
    with pytest.raises(InputError, match="already contains adapter layers"):
        start_learner(model, tmp_path)
    second, files = start_learner(first.policy.trained, tmp_path)
    assert not files.is_snapshot and second.update(make_random_groups(1))["grad_norm"] > 0
    assert_engine_matches(second.policy, files.name)
    assert not resolve_model_files(second.policy.trained.unload(), None, tmp_path).is_snapshot


def test_adapter_loaded_for_inference_is_trained(tiny, tmp_path):
    get_peft_model(load_model(tiny()), LoraConfig(modules_to_save=["norm"])).save_pretrained(tmp_path / "saved")
    learner, _ = start_learner(PeftModel.from_pretrained(load_model(tiny()), tmp_path / "saved"), tmp_path)
    assert len(learner.policy.get_trainable_parameters()) == 9


def test_frozen_parameters_keep_their_values_and_dtype(tiny, tmp_path):
    model = load_model(tiny("qwen3"))
    model.model.requires_grad_(False)
    overrides = {"lora": None, "algorithm.beta": 0.1, "model.dtype": "bfloat16"}
    assert start_learner(model, tmp_path, **overrides)[0].update(make_random_groups(0))["grad_norm"] > 0
    torch.testing.assert_close(model.model.state_dict(), load_model(tiny("qwen3")).model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_in_bf16_accepts_either_weight_dtype(tiny, tmp_path, dtype):
    model = load_model(tiny()).to(dtype)
    learner, files = start_learner(model, tmp_path, **{"model.dtype": "bfloat16"})
    assert files.overrides == ({} if dtype == torch.float32 else {"model.dtype": "bfloat16"}) and not files.is_snapshot
    assert learner.update(make_random_groups(0))["grad_norm"] > 0 and model.dtype == dtype
    assert torch.equal(model.model.rotary_emb.inv_freq, load_model(tiny()).model.rotary_emb.inv_freq)


def test_nf4_model_implies_quantization(tmp_path):
    path = save_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    expected = compute_policy_logprobs(make_learner(path, model={"quantize": "nf4"}).policy, [4, 5], [6, 7])
    model = load_model(path, quantization_config=BitsAndBytesConfig(**REQUIRED_QUANTIZATION), device_map="cpu")
    learner, files = start_learner(get_peft_model(prepare_model_for_kbit_training(model), LoraConfig()), tmp_path)
    assert files.overrides["model.quantize"] == "nf4" and not files.is_snapshot
    assert compute_policy_logprobs(learner.policy, [4, 5], [6, 7]) == pytest.approx(expected, abs=1e-4)
    scale_norm(model)
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        resolve_model_files(learner.policy.trained, None, tmp_path)
    with pytest.raises(InputError, match="bnb_4bit_quant_type='fp4'"):
        resolve_model_files(load_model(path, quantization_config=BitsAndBytesConfig(load_in_4bit=True)), None, tmp_path)


def replace_module(path, name, module):
    model = load_model(path)
    model.set_submodule(name, module)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda path: torch.nn.Linear(1, 1), "is a Linear"),
        (AutoModelForSequenceClassification.from_pretrained, "LlamaForSequenceClassification"),
        (lambda path: load_model(path).to("meta"), "on meta"),
        (lambda path: replace_module(path, "model.norm", torch.nn.Identity()), r"model\.norm is a Identity"),
        (lambda path: replace_module(path, "lm_head", torch.nn.Linear(32, 9, False)), r"lm_head\.weight has the shape"),
        (lambda path: get_peft_model(load_model(path), LoraConfig(), "mine"), "'mine'"),
        (lambda path: get_peft_model(load_model(path), LoraConfig(use_dora=True)), "Only plain LoRA"),
        (lambda path: get_peft_model(load_model(path), LoraConfig(init_lora_weights="pissa")), "init_lora_weights"),
    ],
)
def test_unsupported_model_is_refused(tiny, tmp_path, build, message):
    with pytest.raises(InputError, match=message):
        resolve_model_files(build(tiny()), None, tmp_path)
