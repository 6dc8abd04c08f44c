"""Prompt templates, tokenization and length limits."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from grpo.cli import main
from grpo.config.schema import DataConfig, SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.templates import PromptTemplate, infer_meta_token
from grpo.data.tokenization import PromptDataset, PromptEncoder
from grpo.errors import InputError
from rewards import grade, think_format
from rollouts.model.loading import open_model
from tests.helpers.data_loading import write_numbered_rows
from tests.helpers.models import BOS, TEMPLATE, make_tokenizer, write_jsonl


def encode_rows(source, rows, max_tokens=8, **settings):
    with tempfile.TemporaryDirectory() as directory:
        data = DataConfig(train=write_jsonl(Path(directory) / "d.jsonl", rows), **settings)
        return list(
            PromptDataset(
                load_problems(data.train, "train"), PromptEncoder(PromptTemplate.from_config(data), source), max_tokens
            )
        )


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        (True, "<s>s:z\nu:q 1+1? \na:2\nu:q [equation] x = 1? A. 1\na:"),
        (False, "z\n\nq 1+1? 2\n\nq [equation] x = 1? A. 1"),
    ],
)
def test_prompt_includes_shots_options_and_meta_tokens(tiny, chat, expected):
    settings = {"system": "z", "shots": [{"problem": "1+1", "solution": 2}], "template": "q {problem}? {options}"}
    (prompt,) = encode_rows(
        open_model(tiny()), [{"problem": "x = 1", "options": [1]}], chat=chat, meta_tokens=True, **settings
    )
    assert prompt.text == expected


def test_template_never_inserts_the_gold(tiny):
    (prompt,) = encode_rows(
        open_model(tiny()), [{"problem": "{options}", "answer": 5}], chat=False, template=r"{problem} \boxed{answer}"
    )
    assert prompt.text == r"{options} \boxed{answer}"


def test_meta_token_matches_each_generated_type():
    for problem in load_problems(SourceConfig(name="school", size=500), "train"):
        assert infer_meta_token(problem.statement) == f"[{problem.columns['type']}]".replace("[arithmetic]", "")


def test_preview_and_stats_commands_print_tokenized_data(tiny, tmp_path, capsys):
    settings = [
        "recipe=math",
        f"model.name={tiny()}",
        f"data.train={write_numbered_rows(tmp_path, 'a', 20)}",
        "data.template={problem}",
    ]
    assert main(["data", "preview", *settings, "--rows", "1", "algorithm=sft"]) == 0
    assert "--- prompt, 9 tokens\n<s>u:a 0\na:\n--- trained, 3 tokens\n0\n</s>" in capsys.readouterr().out
    assert main(["data", "stats", *settings, "data.max_prompt_tokens=3"]) == 0
    assert re.search(r"train: prompt +20 +10 +9 +10 +10 +10 +10", capsys.readouterr().out)


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")])
def test_prompt_has_one_bos_token_if_the_model_uses_one(tiny, template):
    source = replace(open_model(tiny()), tokenizer=make_tokenizer(chat_template=template))
    rows = [{"problem": "x"}, {"prompt": "x"}, {"prompt": "<s>x"}, {"prompt": [{"role": "user", "content": "x"}]}]
    for chat in (True, False):
        for prompt in encode_rows(source, rows, chat=chat):
            assert prompt.token_ids[0] == BOS and prompt.token_ids.count(BOS) == 1
    assert (
        BOS
        not in encode_rows(replace(source, tokenizer=make_tokenizer(adds_bos=False)), [{"prompt": "x"}])[0].token_ids
    )


def test_template_applies_to_problem_but_not_prompt_column(tiny):
    prompts = encode_rows(
        open_model(tiny()), [{"question": "{1}"}, {"prompt": "p"}], template="{problem} in {}", system="z"
    )
    assert [prompt.text for prompt in prompts] == ["<s>s:z\nu:{1} in {}\na:", "p"]


def test_prompt_one_token_over_the_limit_is_rejected_or_dropped(tiny, caplog):
    source, rows = open_model(tiny()), [{"prompt": "x" * 23}, {"prompt": "x" * 24}]
    for limit in ({"max_tokens": 1000}, {"max_prompt_tokens": 24}):
        with pytest.raises(InputError, match=r"such as .* line 2, with 25"):
            encode_rows(source, rows, **limit)
        assert [len(prompt.token_ids) for prompt in encode_rows(source, rows, drop_long=True, **limit)] == [24]
    assert "1 of 2 prompts" in caplog.text


def test_prefilled_think_tag_is_part_of_the_completion(tiny):
    tokenizer = make_tokenizer(chat_template=TEMPLATE + "<think>")
    (prompt,) = encode_rows(replace(open_model(tiny()), tokenizer=tokenizer), [{"problem": r"is it \boxed{12}"}])
    closed, unfinished = (
        prompt.decode_completion(tokenizer, tokenizer.encode(text)) for text in ("so</think>12", "it is 12")
    )
    assert think_format.function(closed) and grade(closed, "12").correct
    assert not grade(unfinished, "12").correct
