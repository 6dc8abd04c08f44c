"""Targets, loss masks and losses of SFT, DPO and pretraining."""

import math

import pytest
import torch

import grpo
from grpo.errors import InputError
from grpo.types import EpisodeGroup
from rollouts.model import tiled_attention
from tests.helpers.models import (
    EOS,
    TEMPLATE,
    compute_relative_error,
    encode_examples,
    flatten_gradient,
    load_transformers_model,
    make_episode,
    make_learner,
    make_random_groups,
    make_recipe_settings,
    make_tokenizer,
    perturb_parameters,
    read_jsonl,
    run_update,
    save_model,
    write_jsonl,
)
from tests.helpers.processes import load_final_weights

STRIPS_THINKING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_THINKING = STRIPS_THINKING.replace("a:{%", "a:<think>{%")


def decode_examples(tmp_path, rows, template=TEMPLATE, **overrides):
    """Return the prompt and targets of each example, with _ for each masked token."""
    path, tokenizer = save_model(tmp_path / "model"), make_tokenizer(chat_template=template or TEMPLATE)
    tokenizer.save_pretrained(path)
    decoded = []
    for example in encode_examples(
        path, rows, tmp_path, **{"algorithm": "sft", "data.chat": None if template else False} | overrides
    ):
        pieces = [zip(e.token_ids.tolist(), e.loss_mask, strict=True) for e in example.episodes]
        targets = [
            "".join(tokenizer.decode([token]) if is_trained else "_" for token, is_trained in piece) for piece in pieces
        ]
        decoded.append((tokenizer.decode(example.prompt_ids), *targets))
    return decoded


def build_conversation(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


@pytest.mark.parametrize(
    ("row", "template", "overrides", "expected"),
    [
        ({"problem": "x", "answer": 5}, TEMPLATE, {}, [("<s>u:x\na:", "5\n</s>")]),
        ({"problem": "x", "answer": 5, "solution": "so 5"}, None, {}, [("<s>x", " so 5</s>")]),
        ({"problem": "x", "answer": 5}, None, {"data.target": "it is {answer}"}, [("<s>x", " it is 5</s>")]),
        ({"prompt": "a", "completion": "b</s>"}, TEMPLATE, {}, [("<s>a", "b</s>")]),  # not the token "ab"
        ({"problem": "x", "answer": 5}, None, {"algorithm.mask_prompt": False}, [("<s>", "x 5</s>")]),
        (
            {"messages": build_conversation("x", "<think>y</think>z")},
            STRIPS_THINKING,
            {},
            [("<s>u:x\na:", "<think>y</think>z\n</s>")],
        ),
        (
            {"messages": build_conversation("x", "<think>y</think>z")},
            OPENS_THINKING,
            {},
            [("<s>u:x\na:<think>", "y</think>z\n</s>")],
        ),
        (
            {"messages": build_conversation("x", "<think>y</think>z")},
            OPENS_THINKING.replace("a:<think>", "a:<thinking>"),
            {},
            [("<s>u:x\na:<thinking>", "y</thinking>z\n</s>")],
        ),
        (
            {"messages": build_conversation("x", "z")},
            OPENS_THINKING,
            {},
            [("<s>u:x\na:<think>", "</think>\n\nz\n</s>")],
        ),
        ({"prompt": build_conversation("x", "so "), "completion": "z"}, TEMPLATE, {}, [("<s>u:x\na:so ", "z\n</s>")]),
        (
            {"messages": build_conversation("x", "y", "z", "w")},
            TEMPLATE.replace("\n", "</s>"),
            {},
            [("<s>u:x</s>a:", "y</s>______w</s>")],
        ),
        (
            {"messages": build_conversation("x", "<think>y</think>1", "z", "2")},
            STRIPS_THINKING.replace("\n", "</s>"),
            {},
            [("<s>u:x</s>a:", "<think>y</think>1</s>"), ("<s>u:x</s>a:1</s>u:z</s>a:", "2</s>")],
        ),
        (
            {"text": "123456"},
            TEMPLATE,
            {"algorithm": "pretrain", "data.max_length": 4},
            [("<s>", "123"), ("3", "456"), ("6", "</s>")],
        ),
        (
            {"chosen": "it is 1", "rejected": "it is 2"},
            TEMPLATE,
            {"algorithm": "dpo"},
            [("<s>it is", " 1</s>", " 2</s>")],
        ),
        (
            {"prompt": "x", "chosen": build_conversation("x", "1"), "rejected": build_conversation("x", "2")},
            TEMPLATE,
            {"algorithm": "dpo"},
            [("<s>u:x\na:", "1\n</s>", "2\n</s>")],
        ),
    ],
)
def test_supervised_rows_encode_to_expected_targets(tmp_path, row, template, overrides, expected):
    assert decode_examples(tmp_path, [row], template, **overrides) == expected


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([{"problem": "x"}], {}, "line 1 has none of completion"),
        ([{"problem": "x", "solution": "y"}, {"problem": "x", "answer": 1}], {}, "line 2 has no `solution`"),
        ([{"problem": "x", "completion": " "}], {}, "`completion` should be text"),
        ([{"completion": "y"}], {}, "has no prompt"),
        ([{"messages": build_conversation("x")}], {}, "no assistant reply"),
        ([{"problem": "x", "answer": "y" * 30}], {"data.max_length": 30}, "1 of 1 examples are over the limit of 30"),
        ([{"problem": "x", "answer": 1}], {"data.target": "{anwser}"}, "names no column"),
        (
            [{"chosen": build_conversation("x", "1"), "rejected": build_conversation("y", "2")}],
            {"algorithm": "dpo"},
            "only in their last message",
        ),
        ([{"problem": "x", "answer": 1}], {"algorithm": "pretrain"}, "has no `text`"),
    ],
)
def test_invalid_row_error_names_the_cause(tmp_path, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        decode_examples(tmp_path, rows, **overrides)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_sft_loss_equals_transformers_masked_cross_entropy(tiny, tmp_path, architecture):
    rows = [{"problem": "x" * n, "answer": "12" * (7 - n)} for n in range(1, 6)]
    examples = encode_examples(tiny(architecture), rows, tmp_path, algorithm="sft")
    width, model = max(example.max_sequence_length for example in examples), load_transformers_model(tiny(architecture))
    ids = torch.tensor(
        [e.prompt_ids + e.episodes[0].token_ids.tolist() + [EOS] * (width - e.max_sequence_length) for e in examples]
    )
    labels = torch.tensor(
        [
            [-100] * len(e.prompt_ids) + e.episodes[0].token_ids.tolist() + [-100] * (width - e.max_sequence_length)
            for e in examples
        ]
    )
    (loss := model(ids, labels=labels).loss).backward()

    learner, groups = make_learner(tiny(architecture), lora=None, algorithm="sft"), examples
    assert learner.evaluate_loss(groups)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    metrics, (gradient,) = run_update(learner, groups)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert compute_relative_error(gradient, flatten_gradient(model)) < 1e-4


@pytest.mark.parametrize("dropout_site", ["lora", "attention", "attention, recomputed"])
def test_only_sft_applies_dropout_and_activation_checkpointing_reuses_its_mask(tmp_path, monkeypatch, dropout_site):
    path = save_model(tmp_path, attention_dropout=0.5 * (dropout_site != "lora"))
    monkeypatch.setattr(tiled_attention, "MAX_SAVED_KEYS", 0 if "recomputed" in dropout_site else 768)

    def compute_gradient(algorithm, position=0, recompute=False):
        settings = {"lora.dropout": 0.5 * (dropout_site == "lora"), "train.checkpoint_activations": recompute}
        learner = make_learner(path, algorithm=algorithm, **settings)
        perturb_parameters(learner.policy)
        groups = [EpisodeGroup(g.prompt_ids, g.episodes[: 1 + (algorithm == "dpo")]) for g in make_random_groups(0)]
        eval_metrics = learner.evaluate_loss(groups)
        result = run_update(learner, groups, position=position)
        assert (eval_metrics["loss"] == pytest.approx(result[0]["loss"])) == (algorithm == "dpo")
        return result[1][0]

    assert compute_relative_error(compute_gradient("sft", 1), compute_gradient("sft")) > 0.1
    assert compute_relative_error(compute_gradient("sft", recompute=True), compute_gradient("sft")) < 1e-5
    assert torch.equal(compute_gradient("dpo", 1), compute_gradient("dpo"))


def test_dpo_from_a_trained_adapter_starts_at_ln_2(tiny, tmp_path):
    policy = make_learner(tiny()).policy
    perturb_parameters(policy)
    policy.trained.save_pretrained(tmp_path)
    learner = make_learner(tiny(), algorithm="dpo", **{"model.adapter": str(tmp_path), "train.token_budget": 1})
    assert learner.evaluate_loss([EpisodeGroup([4], [make_episode([5, 6]), make_episode([7])])])[
        "loss"
    ] == pytest.approx(math.log(2))


@pytest.mark.parametrize("algorithm", ["dpo", "pretrain"])
def test_validation_loss_decreases_without_an_engine(tiny, tmp_path, algorithm):
    rows = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no", "text": f"{n} is a number"} for n in range(30)]
    data = {"train": write_jsonl(tmp_path / "t.jsonl", rows[:24]), "eval": write_jsonl(tmp_path / "e.jsonl", rows[24:])}
    summary = grpo.train(
        make_recipe_settings(tiny()), algorithm=algorithm, data=data, train={"epochs": 2}, output_dir=tmp_path / "r"
    )
    assert summary["eval_after"]["loss"] < 0.6 * summary["eval_before"]["loss"] and summary["engine"] is None
    assert read_jsonl(tmp_path / "r" / "metrics.jsonl")[-1]["epoch"] == 2


def test_use_best_exports_the_checkpoint_with_the_lowest_validation_loss(tiny, tmp_path, caplog):
    data = {
        "train": write_jsonl(tmp_path / "t.jsonl", [{"prompt": "x", "completion": "11111111111"}]),
        "eval": write_jsonl(tmp_path / "e.jsonl", [{"prompt": "x", "completion": "11111112345"}]),
    }
    settings = {"algorithm": "sft", "lora": None, "train": {"steps": 30, "use_best": True}, "eval.every": 2}
    summary = grpo.train(make_recipe_settings(tiny()), data=data, output_dir=tmp_path / "run", **settings)
    best = min(summary["evals"], key=lambda result: result["loss"])["step"]
    assert 0 < best < 30 and summary["model_from"] == f"step-{best:06}" and "Validation loss is rising" in caplog.text
    assert torch.equal(
        load_final_weights(tmp_path / "run"), load_final_weights(tmp_path / "run/checkpoints" / f"step-{best:06}")
    )
