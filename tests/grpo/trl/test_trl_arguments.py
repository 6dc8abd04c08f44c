"""Compares every argument that reward functions receive from TRL and from grpo.train, on fixed completions."""

import copy

import pytest
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import think_format_reward

import grpo
from tests.helpers.engines import stub_completions
from tests.helpers.models import (
    EOS,
    TEMPLATE,
    VOCABULARY,
    make_recipe_settings,
    make_tokenizer,
    read_jsonl,
    save_model,
    write_jsonl,
)

COMPLETIONS = ["<think>is it 4?</think> 12</s>", " so</think>\n7<tool> ", "</s>"]
COLUMNS = [
    {"answer": 12, "score": 0.5, "hard": True, "numbers": [5, 7], "info": {"level": 1, "tags": ["a"]}, "Note": " a "},
    {"answer": -3, "score": 1e-7, "hard": False, "numbers": [], "info": {"level": 2, "tags": []}, "Note": None},
]
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "a:",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": "</s>", "content": "text"},
    },
}
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "what is 5+7?"}]
# By name: the prompt, the end of the chat template, whether thinking tags are special tokens, the response template.
CASES = {
    "text": ("what is 5+7?", "", False, None),
    "text that opens thinking": ("what is 5+7?\n<think>", "", False, None),
    "chat": (CHAT, "", False, None),
    "template that opens thinking": (CHAT, "<think>", False, None),
    "special thinking tokens": (CHAT, "", True, None),
    "response template": (CHAT, "", True, RESPONSE_TEMPLATE),
}


def make_recorder(calls):
    def record_arguments(trainer_state, log_extra, log_metric, **arguments):
        state = {"global_step": trainer_state.global_step, "max_steps": trainer_state.max_steps}
        for index in range(len(arguments["completions"])):
            calls.append(state | {name: copy.deepcopy(values[index]) for name, values in arguments.items()})
        return [0.0] * len(arguments["completions"])

    return record_arguments


@pytest.mark.parametrize("case", CASES)
def test_reward_arguments_match_trl(tmp_path, monkeypatch, case):
    prompt, template_end, are_tags_special, response_template = CASES[case]
    tokenizer = make_tokenizer(chat_template=TEMPLATE + template_end)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=are_tags_special)
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.response_template = response_template
    model = save_model(tmp_path / "model", vocab_size=len(VOCABULARY) + 3)
    tokenizer.save_pretrained(model)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt} | columns for columns in COLUMNS])
    token_ids = [tokenizer.encode(completion, add_special_tokens=False) for completion in COMPLETIONS]
    uses_messages = not isinstance(prompt, str)

    class FixedTrainer(GRPOTrainer):
        def _generate_single_turn(self, *_):
            return token_ids * len(COLUMNS), None, None

    expected, actual = [], []
    sizes = {
        "per_device_train_batch_size": len(COLUMNS) * len(COMPLETIONS),
        "num_generations": len(COMPLETIONS),
        "max_steps": 2,
    }
    options = {"use_cpu": True, "bf16": False, "shuffle_dataset": False, "logging_steps": 1, "save_strategy": "no"}
    config = GRPOConfig(str(tmp_path / "trl"), report_to="none", **sizes, **options)
    dataset = load_dataset("json", data_files=data, split="train", cache_dir=str(tmp_path / "cache"))
    format_rewards = [think_format_reward] if uses_messages else []
    trainer = FixedTrainer(model, [make_recorder(expected), *format_rewards], config, dataset)
    trainer.train()

    stub_completions(monkeypatch, token_ids, EOS)
    grpo.train(
        make_recipe_settings(model) | {"data": {"train": data}},
        rewards=[make_recorder(actual), *format_rewards],
        rollout={"group_size": len(COMPLETIONS)},
        train={"prompts": len(COLUMNS), "shuffle": False, "max_logprob_gap": 1e9},
        output_dir=tmp_path / "run",
    )
    assert len(actual) == len(expected) == 2 * len(COLUMNS) * len(COMPLETIONS)
    for actual_call, expected_call in zip(actual, expected, strict=True):
        assert actual_call.keys() - expected_call.keys() == {"finished"}
        assert {name: repr(actual_call.get(name)) for name in expected_call} == {
            name: repr(value) for name, value in expected_call.items()
        }
    if uses_messages:
        name = "rewards/think_format_reward/mean"
        assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[0][name] == pytest.approx(
            trainer.state.log_history[0][name]
        )
