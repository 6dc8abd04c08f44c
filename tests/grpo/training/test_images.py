"""Training, sampling and evaluation with a vision model."""

import io
import random
from collections import Counter

import PIL.Image
import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.errors import InputError
from grpo.learner.packing import PackedSequence
from grpo.training.factory import encode_job
from grpo.training.preflight import prepare_job
from grpo.types import EpisodeGroup
from rollouts import SamplingParams
from rollouts.images import encode_data_url
from rollouts.model.loading import open_model
from rollouts.model.vision import VisionEncoder
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import (
    compute_relative_error,
    encode_examples,
    make_engine,
    make_episode,
    make_learner,
    make_random_ids,
    make_recipe_settings,
    perturb_parameters,
    read_jsonl,
    run_update,
    write_jsonl,
)
from tests.helpers.processes import build_train_command, load_final_weights, run_process, write_recipe
from tests.helpers.vision import make_image, make_image_rows, save_vision_model

RED, BLUE = make_image("red"), make_image("blue")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("idefics3")


def encode_prompts(model, directory):
    recipe = load_recipe(
        make_recipe_settings(model), [("data.train", write_jsonl(directory / "rows.jsonl", make_image_rows()))]
    )
    return list(encode_job(prepare_job(recipe), open_model(model))[0])


def compute_reference_logprobs(reference, processor, prompt, token_ids, masks_placeholder=True):
    """Compute the log-probabilities from the text and the images with transformers' own forward pass."""
    images = [[PIL.Image.open(io.BytesIO(file)) for file in prompt.problem.images]] if prompt.images else None
    inputs = processor(text=[prompt.text], images=images, add_special_tokens=False, return_tensors="pt")
    assert inputs.pop("attention_mask").all() and inputs["input_ids"][0].tolist() == prompt.token_ids
    inputs["input_ids"] = torch.tensor([prompt.token_ids + token_ids[:-1]])
    logits = reference(**inputs).logits[0, -len(token_ids) :]
    logits = logits.index_fill(1, torch.tensor([processor.image_token_id]), -torch.inf) if masks_placeholder else logits
    return logits.log_softmax(-1)[range(len(token_ids)), token_ids]


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize(("algorithm", "token_budget"), [("grpo", None), ("grpo", 1), ("sft", None), ("dpo", None)])
def test_gradient_matches_transformers(model, tmp_path, lora, algorithm, token_budget):
    learner = make_learner(model, lora=lora, algorithm=algorithm, **{"train.token_budget": token_budget})
    perturb_parameters(learner.policy)
    prompts, generator = encode_prompts(model, tmp_path), random.Random(0)
    if algorithm == "grpo":
        episode_lists = [
            [make_episode(make_random_ids(generator, n), generator.gauss()) for n in (1, 9, 4)] for _ in prompts
        ]
        groups = [EpisodeGroup(p.token_ids, each, p.images) for p, each in zip(prompts, episode_lists, strict=True)]
    else:
        groups = encode_examples(model, make_image_rows(), tmp_path, algorithm=algorithm)
        learner.assign_advantages(groups)

    initial, reference = (AutoModelForImageTextToText.from_pretrained(model) for _ in range(2))
    reference = get_peft_model(reference, learner.policy.trained.peft_config["default"]) if lora else reference
    reference.load_state_dict(learner.policy.trained.state_dict())
    processor, losses = AutoProcessor.from_pretrained(model), []
    for prompt, group in zip(prompts, groups, strict=True):
        sums, initial_sums = (
            [
                compute_reference_logprobs(m, processor, prompt, s.token_ids.tolist(), algorithm == "grpo").sum()
                for s in group.episodes
            ]
            for m in (reference, initial)
        )
        if algorithm == "dpo":
            losses.append(
                -(0.1 * (sums[0] - initial_sums[0] - sums[1] + initial_sums[1])).sigmoid().log() / len(groups)
            )
        else:
            tokens = sum(episode.length for each in groups for episode in each.episodes)
            losses += [-episode.advantage * total / tokens for episode, total in zip(group.episodes, sums, strict=True)]
    sum(losses).backward()
    trained = sorted(name for name, p in learner.policy.trained.named_parameters() if p.requires_grad)
    assert not any("vision" in name or "connector" in name for name in trained)
    expected = torch.cat([reference.get_parameter(name).grad.flatten() for name in trained])
    assert compute_relative_error(run_update(learner, groups)[1][0], expected) < 1e-4


def test_logprobs_depend_on_the_image_and_each_image_is_encoded_once(model, tmp_path, monkeypatch):
    encoded, encode = [], VisionEncoder._encode_image
    monkeypatch.setattr(
        VisionEncoder, "_encode_image", lambda *arguments: encoded.append(arguments[1]) or encode(*arguments)
    )
    red, _, _, blue = encode_prompts(model, tmp_path)
    assert red.token_ids == blue.token_ids
    pack = PackedSequence(
        [EpisodeGroup(prompt.token_ids, [make_episode([5, 6, 7])], prompt.images) for prompt in (red, blue, red)]
    )
    first, other, again = make_learner(model).policy(pack).logprobs.split(3)
    assert torch.allclose(first, again, atol=1e-5) and (first - other).abs().max() > 0.05

    encoded.clear()
    settings = {"data.train": str(tmp_path / "rows.jsonl"), "algorithm.beta": 0.1, "train.prompts": 4}
    grpo.train(make_recipe_settings(model), output_dir=tmp_path / "run", **settings)
    assert sorted(Counter(encoded).values()) == [1, 1, 1]


def test_engine_matches_transformers_and_masks_the_placeholder(tmp_path):
    def raise_placeholder_logit(model):
        model.model.text_model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[model.config.image_token_id, 0] = 5

    model = save_vision_model(tmp_path / "model", raise_placeholder_logit)
    prompts, reference = encode_prompts(model, tmp_path), AutoModelForImageTextToText.from_pretrained(model)
    assert reference(torch.tensor([[5]])).logits.argmax() == reference.config.image_token_id
    requests = [prompt.build_request(index) for index, prompt in enumerate(prompts)]
    processor = AutoProcessor.from_pretrained(model)
    for index, group in make_engine(model).generate(requests, SamplingParams(3, 6, 1.0)):
        for completion in group:
            expected = compute_reference_logprobs(reference, processor, prompts[index], completion.token_ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "ppo", "rewards": [{"name": "format_regex", "pattern": "[a-m]"}]},
        {"algorithm": "dpo", "lora": None},
        {"algorithm": "sft", "model.quantize": "nf4"},
    ],
    ids=str,
)
def test_run_with_images_resumes_evaluates_and_exports(model, tmp_path, settings):
    rows, run = write_jsonl(tmp_path / "rows.jsonl", make_image_rows()), tmp_path / "run"
    settings = settings | {"data.train": rows, "data.eval": rows, "model.image_size": 16, "train.lr": 1e-3}
    for steps in (1, 2):
        summary = grpo.train(make_recipe_settings(model), output_dir=run, **settings, **{"train.steps": steps})
        assert summary["steps"] == steps
    assert grpo.evaluate(model={"name": run}, output_dir=str(tmp_path / "eval"))["eval"]["n"] == 4
    assert "image_size: 16" in (tmp_path / "eval" / "recipe.yaml").read_text()
    assert main(["export", str(run), str(tmp_path / "merged"), "--dtype", "float32"]) == 0
    initial, merged = (AutoModelForImageTextToText.from_pretrained(path) for path in (model, tmp_path / "merged"))
    is_unchanged = {
        name: torch.equal(weight, merged.get_parameter(name)) for name, weight in initial.named_parameters()
    }
    assert all(is_unchanged[name] for name in is_unchanged if "text_model" not in name and "head" not in name)
    assert not all(is_unchanged.values())
    assert AutoProcessor.from_pretrained(tmp_path / "merged").chat_template


@pytest.mark.slow
def test_two_zero3_ranks_match_one_process(model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", make_image_rows())
    settings = {"data.train": rows, "lora": None, "train": {"prompts": 2, "lr": 1e-3}}
    recipe = f"recipe={write_recipe(tmp_path, model, **settings)}"
    assert main(["train", recipe, f"output_dir={tmp_path / 'one'}"]) == 0
    run_process(build_train_command(recipe, f"output_dir={tmp_path / 'two'}", "train.zero_stage=3", ranks=2))
    assert compute_relative_error(load_final_weights(tmp_path / "two"), load_final_weights(tmp_path / "one")) < 1e-3


def test_image_in_a_later_turn_starts_a_new_example(model, tmp_path):
    turns = ["<image>what?", "red", "sure?", "yes", "and <image>?", "blue"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    row = {"messages": messages, "images": [encode_data_url(RED), encode_data_url(BLUE)]}
    first, second = encode_examples(model, [row], tmp_path, algorithm="sft")
    assert [image.file for image in first.images] == [RED] and not all(first.episodes[0].loss_mask)
    assert [image.file for image in second.images] == [RED, BLUE]


def test_preference_pair_with_a_repeated_prompt_includes_the_image(model, tmp_path):
    prompt = [{"role": "user", "content": "what?"}]
    row = {name: [*prompt, {"role": "assistant", "content": name}] for name in ("chosen", "rejected")}
    (example,) = encode_examples(
        model, [row | {"prompt": prompt, "image": encode_data_url(RED)}], tmp_path, algorithm="dpo"
    )
    assert [image.file for image in example.images] == [RED]


def test_text_model_and_overlong_image_prompt_are_refused_before_training(tiny, model, tmp_path):
    settings = {
        "data.train": write_jsonl(tmp_path / "rows.jsonl", make_image_rows()[1:]),
        "output_dir": tmp_path / "run",
    }
    with pytest.raises(InputError, match=r"line 2 has an image, which .* cannot be shown"):
        grpo.train(make_recipe_settings(tiny()), **settings)
    with pytest.raises(InputError, match=r"over the limit of 45 tokens .* line 2"):
        grpo.train(make_recipe_settings(model), **settings, **{"data.max_prompt_tokens": 45})


def test_endpoint_and_judge_requests_include_the_images(tmp_path):
    data = {"eval": write_jsonl(tmp_path / "rows.jsonl", make_image_rows()[:1])}
    with start_chat_server(lambda body: '7 {"clear": 4}') as (url, bodies):
        endpoint = {"url": url, "model": "m"}
        settings = {"endpoint": endpoint, "judge": endpoint, "rubric": {"clear": "It is clear."}}
        assert grpo.evaluate(data=data, eval=settings, output_dir=str(tmp_path / "eval"))["eval"]["rubric/clear"] == 4
    assert [body["messages"][-1]["content"][0]["image_url"]["url"] for body in bodies] == [encode_data_url(RED)] * 2
    assert read_jsonl(tmp_path / "eval" / "samples.jsonl")[0]["images"] == 1
