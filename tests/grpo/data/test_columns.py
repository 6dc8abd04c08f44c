"""Every column and message field reaches the model or a reward, or is reported by name."""

import json
import logging
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from datasets import load_dataset

import grpo
from grpo.config import load_recipe
from grpo.config.schema import RewardConfig, SourceConfig
from grpo.data.dataset import load_problems
from grpo.data.reward_inputs import build_reward_inputs
from grpo.errors import InputError
from grpo.orchestration.scoring import build_scorer
from grpo.training.encoding import encode_training
from grpo.training.preflight import prepare_job
from grpo.types import EpisodeGroup
from rewards import build_group_batch
from rewards.batch import RESOLVED_KEY
from rollouts.images import encode_data_url
from rollouts.model.loading import open_model
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import TEMPLATE, write_jsonl
from tests.helpers.vision import make_image

TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}tool:{{ tool | tojson }}\n{% endfor %}{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.thinking and loop.last %}({{ m.thinking }}){% endif %}{{ m.content }}"
    "{% if 'tool_calls' in m %}call:{{ m.tool_calls[0].function | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CALL = {"name": "add", "arguments": {"x": 1}}
CALL_TEXT = f"call:{json.dumps(CALL)}</s>"
CONCATENATED_CALL = """{"name": "add", "arguments": {{ m.tool_calls[0].function.arguments + '}' }}"""
TOOLS, TOOLS_TEXT = [{"name": "add"}], 'tool:{"name": "add"}\n'


def build_user_message(content, **fields):
    return {"role": "user", "content": content} | fields


def build_assistant_message(content, **fields):
    return {"role": "assistant", "content": content} | fields


def build_tool_call(call=CALL):
    return build_assistant_message(None, tool_calls=[{"type": "function", "function": call}])


@pytest.fixture
def render_examples(tiny, tmp_path, monkeypatch):
    """Return a function that decodes each example to its prompt and its trained texts."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    monkeypatch.chdir(tmp_path)
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")

    def decode_item(item):
        if not isinstance(item, EpisodeGroup):
            return item.text
        trained = [episode.token_ids[episode.loss_mask].tolist() for episode in item.episodes]
        return tuple(map(tokenizer.decode, [item.prompt_ids, *trained]))

    def render_rows(rows, template=TOOL_TEMPLATE, source=None, **overrides):
        tokenizer.chat_template = template
        name = rows if isinstance(rows, str) else write_jsonl(Path("rows.jsonl"), rows)
        settings = {"model": tiny(), "train": {"steps": 1}, "rewards": ["boxed_format"]}
        job = prepare_job(
            load_recipe(settings | {"data": {"train": {"name": name} | (source or {})}}, overrides.items())
        )
        eos_ids = frozenset([tokenizer.eos_token_id])
        model = replace(
            open_model(tiny()), tokenizer=tokenizer, vocab_size=len(tokenizer), stop_ids=eos_ids, eos_ids=eos_ids
        )
        return list(map(decode_item, encode_training(job.recipe, job.data, job.targets, model)))

    return render_rows


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TOOL_TEMPLATE, "(so)so 2</s>"),
        (TEMPLATE, "<think>\nso\n</think>\n\nso 2\n</s>"),
        (TEMPLATE.replace("a:{%", "a:<think>{%"), "so\n</think>\n\nso 2\n</s>"),
    ],
    ids=["template field", "no field", "opened by the prompt"],
)
def test_reasoning_is_trained_under_any_field_name(render_examples, field, template, expected):
    reply = build_assistant_message("so 2", **{field: "so"})
    for row in (
        {"messages": [build_user_message("q"), reply]},
        {"prompt": [build_user_message("q")], "completion": [reply]},
    ):
        assert render_examples([row], template, algorithm="sft")[0][1] == expected


THINKING_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]


@pytest.mark.parametrize(("opening", "closing"), THINKING_TAGS)
@pytest.mark.parametrize("content", ["<think>so</think>2", "[THINK]so[/THINK]2"])
@pytest.mark.parametrize("is_opened_by_prompt", [True, False])
def test_inline_reasoning_is_not_trained_after_an_empty_thinking_block(
    render_examples, opening, closing, content, is_opened_by_prompt
):
    prefill = opening if is_opened_by_prompt else ""
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}" + opening + "{{ m.thinking }}" + closing
    ) + ("{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}a:" + prefill + "{% endif %}")
    expected = (f"u:q</s>a:{prefill}", f"{opening}so{closing}2</s>".removeprefix(prefill))
    assert render_examples(
        [{"messages": [build_user_message("q"), build_assistant_message(content)]}], template, algorithm="sft"
    ) == [expected]


@pytest.mark.parametrize(("opening", "closing"), THINKING_TAGS)
def test_reasoning_in_both_the_content_and_a_field_is_trained_once(render_examples, opening, closing):
    content = f"{opening}so{closing}2"
    row = {"messages": [build_user_message("q"), build_assistant_message(content, reasoning_content="so")]}
    assert render_examples([row], TEMPLATE, algorithm="sft")[0][1] == f"{content}\n</s>"


@pytest.mark.parametrize("value", [12, [3, 1]])
def test_non_text_input_is_rejected_unless_the_template_inserts_it(render_examples, value):
    rows = [{"instruction": "Use it.", "input": value}, {"instruction": "b", "input": float("nan")}]
    with pytest.raises(InputError, match="line 1: `input` looks like part of the problem"):
        render_examples(rows)
    assert render_examples(rows, **{"data.template": "{problem} {input}"})[0] == f"u:Use it. {value}</s>a:"
    assert render_examples(rows[1:]) == ["u:b</s>a:"]


def test_reasoning_after_a_closed_thinking_block_is_rejected(render_examples):
    row = {
        "messages": [build_user_message("q"), build_assistant_message("2", thinking="so")],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with pytest.raises(InputError, match="closes the thinking block"):
        render_examples([row], algorithm="sft")


@pytest.mark.parametrize(
    "message",
    [
        build_tool_call(),
        build_tool_call(CALL | {"arguments": '{"x": 1}'}),
        build_assistant_message("", function_call=CALL),
    ],
    ids=["mapping", "JSON text", "function_call"],
)
def test_tool_calls_are_trained_and_tools_are_in_the_prompt(render_examples, message):
    messages = [
        build_user_message("q"),
        message,
        {"role": "tool", "content": "3"},
        build_assistant_message("3!", tool_calls=None),
    ]
    prompt = f"{TOOLS_TEXT}u:q</s>a:"
    assert render_examples([{"messages": messages, "tools": TOOLS}], algorithm="sft") == [
        (prompt, f"{CALL_TEXT}3!</s>")
    ]
    pair = {
        "prompt": [build_user_message("q")],
        "chosen": [message],
        "rejected": [build_assistant_message("no")],
        "tools": json.dumps(TOOLS),
    }
    assert render_examples([pair], algorithm="dpo") == [(prompt, CALL_TEXT, "no</s>")]
    assert render_examples([{"prompt": messages[:3], "tools": TOOLS}]) == [f"{prompt}{CALL_TEXT}t:3</s>a:"]
    assert render_examples([{"problem": "q", "tools": TOOLS}]) == [prompt]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{{ m.tool_calls[0].function | tojson }}", CONCATENATED_CALL),
        ("{% if enable_thinking is false %}<think></think>", "{% if true %}[no thought]"),
    ],
    ids=["arguments must be text", "generation prompt has a suffix"],
)
def test_tool_call_is_passed_in_the_format_that_the_template_accepts(render_examples, old, new):
    template = TOOL_TEMPLATE.replace("{{ m.content }}", "").replace("</s>", "{{ m.content }}</s>")
    rows = [{"messages": [build_user_message("q"), build_tool_call(CALL | {"arguments": '{"x": 1}'})]}]
    assert render_examples(rows, template.replace(old, new), algorithm="sft")[0][1] == CALL_TEXT


def test_reasoning_after_a_tool_call_uses_the_template_format(render_examples):
    template = TOOL_TEMPLATE.replace("and loop.last", "and loop.index == 2")
    messages = [
        build_user_message("q"),
        build_tool_call(),
        {"role": "tool", "content": "3"},
        build_assistant_message("3!", thinking="so"),
    ]
    assert render_examples([{"messages": messages}], template, algorithm="sft")[0][1] == f"{CALL_TEXT}(so)3!</s>"


def test_tool_calls_round_trip_through_arrow(render_examples):
    import pyarrow.parquet

    calls = [CALL, {"name": "neg", "arguments": {"y": 2}}]
    rows = [{"messages": [build_user_message("q"), build_tool_call(call)]} for call in calls]
    expected = [("u:q</s>a:", f"call:{json.dumps(call)}</s>") for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "structs.parquet")
    dataset = load_dataset("json", data_files=write_jsonl(Path("in.jsonl"), rows), split="train", cache_dir="cache")
    dataset.to_parquet("json.parquet")
    dataset.save_to_disk("saved")
    for name in ("structs.parquet", "json.parquet", "saved"):
        assert render_examples(name, algorithm="sft") == expected


def test_field_omitted_by_the_template_is_rejected_or_logged(render_examples, caplog):
    with pytest.raises(InputError, match="has `tool_calls` to train on, but the model's chat template"):
        render_examples([{"messages": [build_user_message("q"), build_tool_call()]}], TEMPLATE, algorithm="sft")
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    rows = [
        {"prompt": [build_user_message("a")]},
        {"prompt": [build_user_message("q", name="Ann")], "tools": TOOLS, "system": "be brief"},
    ]
    render_examples(rows, template, **{"data.chat_template_kwargs": {"enable_thinkin": False}})
    for part in ("`tools`", "variable `enable_thinkin`", "`name` of a message", "`content` of a message with the role"):
        assert re.search(f"chat template does not use (the )?{part}", caplog.text)


def test_turn_with_weight_zero_is_not_trained(render_examples):
    messages = [
        build_user_message("a"),
        build_assistant_message("b", weight=0),
        build_user_message("c"),
        build_assistant_message("d", weight=1),
    ]
    assert render_examples([{"messages": messages}], algorithm="sft") == [("u:a</s>a:b</s>u:c</s>a:", "d</s>")]


def test_sharegpt_conversations_load_with_tools_and_preference_pairs(render_examples):
    turns = [("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "3"), ("gpt", "3!")]
    conversation = [{"from": speaker, "value": text} for speaker, text in turns]
    row = {"conversations": conversation, "system": "be brief", "tools": json.dumps(TOOLS)}
    assert render_examples([row], algorithm="sft") == [(f"{TOOLS_TEXT}s:be brief</s>u:q</s>a:", f"{CALL_TEXT}3!</s>")]
    pair = {"conversations": conversation[:1], "chosen": conversation[3], "rejected": {"from": "gpt", "value": "no"}}
    assert render_examples([pair], algorithm="dpo") == [("u:q</s>a:", "3!</s>", "no</s>")]
    with pytest.raises(InputError, match="a message from 'narrator'"):
        render_examples([{"conversations": [{"from": "narrator", "value": "x"}]}], algorithm="sft")


def test_target_is_the_conversation_unless_a_setting_names_another(render_examples):
    row = {"problem": "q", "solution": "2", "messages": [build_user_message("q"), build_assistant_message("1 + 1 = 2")]}
    assert render_examples([row], algorithm="sft")[0][1] == "1 + 1 = 2</s>"
    for source in ({"columns": {"solution": "solution"}}, {"metadata_columns": ["messages"]}):
        assert render_examples([row], source=source, algorithm="sft")[0][1] == "2</s>"
    assert render_examples([row | {"messages": [build_user_message("q")]}], algorithm="sft")[0][1] == "2</s>"
    with pytest.raises(InputError, match=re.escape("`columns: {completion: output}` or `columns: {messages: messa")):
        render_examples([row | {"output": "two"}], algorithm="sft")
    with pytest.raises(InputError, match="line 2 has a conversation to train on"):
        render_examples([row | {"messages": None}, row], algorithm="sft")


def test_template_kwargs_come_from_the_recipe_and_the_row(render_examples):
    rows = [{"problem": "q"}, {"problem": "q", "chat_template_kwargs": {"enable_thinking": True}}]
    setting = {"data.chat_template_kwargs": {"enable_thinking": False}}
    assert render_examples(rows, **setting) == ["u:q</s>a:<think></think>", "u:q</s>a:"]
    assert render_examples([{"problem": "q", "answer": 2}], algorithm="sft", **setting) == [
        ("u:q</s>a:<think></think>", "2</s>")
    ]
    with pytest.raises(InputError, match="sets chat_template itself"):
        render_examples([{"problem": "q", "chat_template_kwargs": {"chat_template": "x"}}])
    with pytest.raises(InputError, match="sets tokenize itself"):
        render_examples(rows, **{"data.chat_template_kwargs": {"tokenize": True}})


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"question": "q", "Passage": "p"}, {}, "u:p\n\nq</s>a:"),
        ({"instruction": "q", "context": ["p", "r"], "input": "i"}, {}, "u:p\n\nr\n\nq\n\ni</s>a:"),
        ({"question": "q", "instruction": "i"}, {}, "u:i\n\nq</s>a:"),
        ({"problem": "p. q", "context": "p.", "document": "a.pdf"}, {}, "u:p. q</s>a:"),
        ({"problem": "q", "system_prompt": "own"}, {"data.system": "all"}, "s:all\n\nown</s>u:q</s>a:"),
        ({"problem": "q", "history": [["x", "y"]]}, {}, "u:x</s>a:y</s>u:q</s>a:"),
        (
            {"prompt": "q", "system": "z", "history": json.dumps([build_user_message("x")])},
            {},
            "s:z</s>u:x</s>u:q</s>a:",
        ),
        ({"problem": "q", "passage": "p"}, {"data.template": "{problem} in {passage}"}, "u:q in p</s>a:"),
        (
            {"problem": "q", "a": 1, "Gold": 2},
            {"data.template": r"{problem}{a} \f{a}{a}{Gold}"},
            r"u:q1 \f{a}{a}{Gold}",
        ),
        ({"problem": "q"}, {"data.template": "{problem} \boxed{}", "data.system": "\alpha"}, r"s:\alpha</s>u:q \boxed"),
        ({"problem": "q"}, {"data.template": r"{problem}\nA \neq"}, "u:q\nA \\neq</s>a:"),
        ({"prompt": [build_user_message("1 \times 2")]}, {}, r"u:1 \times 2</s>a:"),
        ({"prompt": "q"}, {"data.chat": True}, "u:q</s>a:"),
        (
            {"prompt": [build_user_message("x"), build_assistant_message("y"), build_user_message("q")], "system": "z"},
            {"data.chat": False},
            "z\n\nx y\n\nq",
        ),
    ],
)
def test_prompt_includes_every_part_of_the_problem(render_examples, row, overrides, expected):
    (text,) = render_examples([row], **overrides)
    assert text.removesuffix("{}</s>a:").removesuffix("</s>a:") == expected.removesuffix("</s>a:")


def test_explicit_chat_applies_to_supervised_rows(render_examples):
    chat_off, chat_on = {"data.chat": False}, {"data.chat": True}
    assert render_examples(
        [{"messages": [build_user_message("q"), build_assistant_message("2")]}], algorithm="sft", **chat_off
    ) == [("q", " 2</s>")]
    assert render_examples([{"prompt": "q", "completion": "2"}], algorithm="sft", **chat_on) == [("u:q</s>a:", "2</s>")]
    pair = {
        "chosen": [build_user_message("q"), build_assistant_message("1")],
        "rejected": [build_user_message("q"), build_assistant_message("2")],
    }
    assert render_examples([pair], algorithm="dpo", **chat_off) == [("q", " 1</s>", " 2</s>")]
    with pytest.raises(InputError, match=r"data\.chat=true needs a prompt"):
        render_examples([{"chosen": "it is 1", "rejected": "it is 2"}], algorithm="dpo", **chat_on)


def test_passage_missing_from_a_prompt_column_is_rejected(render_examples):
    rows = [{"prompt": "p q", "passage": "p"}, {"prompt": "q", "passage": "p"}]
    with pytest.raises(InputError, match=r"line 2: `passage` looks like part .* `metadata_columns: \[passage\]`"):
        render_examples(rows)
    assert render_examples(rows, source={"metadata_columns": ["passage"]}) == ["p q", "q"]
    assert render_examples(rows, rewards=[lambda completion, passage: 0]) == ["p q", "q"]


def test_options_missing_from_a_prompt_column_are_rejected(render_examples):
    row = {"prompt": "Which is larger?", "choices": ["ten", "six"], "answer": "A"}
    with pytest.raises(InputError, match=r"`choices` looks like part .* `columns: \{problem: prompt\}`"):
        render_examples([row], rewards=["accuracy"])
    assert render_examples([row], source={"columns": {"problem": "prompt"}}) == [
        "u:Which is larger?\nA. ten\nB. six</s>a:"
    ]
    assert render_examples([row | {"prompt": "ten or six?"}]) == ["ten or six?"]


@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        ({"tools": [{"name": "x" * 300}]}, {}),
        ({"system": "x" * 300}, {}),
        ({"hint": "x" * 300}, {"data.template": "{problem}{hint}"}),
    ],
)
def test_prompt_context_counts_towards_the_token_limit(render_examples, columns, overrides):
    rows = [{"problem": "q", "system": "z"}] * 2 + [{"problem": "q"} | columns]
    with pytest.raises(InputError, match=r"1 of 3 prompts are over the limit of 300"):
        render_examples(rows, **overrides, **{"data.max_prompt_tokens": 300})


def test_run_logs_column_usage_and_the_first_example(render_examples, caplog):
    caplog.set_level(logging.INFO, "grpo")
    first = {"id": 1, "Question": "q\x1b[2J", "passage": "p", "final_answer": 2, "output": "so 2", "solution": "s"}
    rows = [first | {"tests": [1], "hard": True}, first | {"tests": [1], "hard": True, "hint": "h"}]
    rewards = [{"name": lambda completion, tests: 0, "when": {"hard": True}}]
    render_examples(rows, algorithm="sft", rewards=rewards)
    assert (
        "prompt: `Question`, `passage`; target: `output`; gold: `final_answer`; read by rewards or settings: `tests`, "
        "`hard`; metadata: `id`; not used: `solution`, `hint`."
    ) in caplog.text
    assert "u:p\n\nq\\x1b[2J</s>a:\n--- trained, 5 tokens\nso 2</s>" in caplog.text
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "the model is not shown `hint`, and no reward names it" in warning


def test_first_example_is_logged_with_a_gold_that_only_a_custom_reward_reads(render_examples, caplog):
    caplog.set_level(logging.INFO, "grpo")
    render_examples([{"problem": "q", "answer": {"target": 24}}], rewards=[lambda completion, answer: 0])
    assert "--- answer\n{'target': 24}" in caplog.text


def list_reward_columns(path, **source):
    rows = [
        build_reward_inputs(problem, "")[0]
        for problem in load_problems(SourceConfig(name=str(path), **source), "train")
    ]
    return [{name: value for name, value in row.items() if name != RESOLVED_KEY} for row in rows], rows


CELLS = [["007", "-3"], ["0.10", "2", "1e3"], ["true", "FALSE"], ["4", ""], ["a", " b", "NA", "5"], ["True", ""]]
VALUES = [[7, -3], [0.5, 2], [True, None], ["007", ""], [1, "a"], [[1, 2], []], [{"a": {"b": 0.25}}]]


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_reward_columns_equal_those_of_load_dataset(tmp_path, file_format):
    generator, pools = random.Random(0), CELLS if file_format == "csv" else VALUES
    names = ["answer", "solution", *(f"Column {number}" for number in range(len(pools) * 2 - 2))]
    rows = [{"question": f" q{n} ", "context": "c"} for n in range(12)]
    for name, pool in zip(names, pools * 2, strict=True):
        for row in rows:
            row[name] = generator.choice(pool)
    if file_format == "csv":
        (path := tmp_path / "rows.csv").write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])))
    else:
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
    expected = load_dataset(file_format, data_files=str(path), split="train", cache_dir=str(tmp_path / "cache"))
    for actual_row, expected_row in zip(list_reward_columns(path)[0], expected, strict=True):
        assert {name: repr(actual_row[name]) for name in expected_row} == {
            name: repr(value) for name, value in expected_row.items()
        }


def test_checker_gets_the_gold_literal_and_rewards_get_the_typed_value(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"problem": "q", "final_answer": 0.10}')
    (row,) = list_reward_columns(path)[1]
    assert [repr(row["answer"]), repr(row[RESOLVED_KEY]["gold"])] == ["0.1", "0.1"]
    assert row[RESOLVED_KEY]["columns"]["answer"] == "0.10"
    write_jsonl(path, [{"problem": "q", "choices": ["x", "y"], "answer": 1}])
    (row,) = list_reward_columns(path, columns={"answer_index": "answer"})[1]
    assert (row["answer"], row[RESOLVED_KEY]["gold"]) == (1, "B")
    write_jsonl(path, [{"problem": "q", "answer": 12007}])
    assert list_reward_columns(path, modulus=1000)[0][0]["answer"] == 7


def test_builtin_rewards_get_standardised_columns_and_custom_rewards_get_typed_ones(tmp_path):
    (path := tmp_path / "rows.csv").write_text("question,A,B,C,answer,level\nq,1,2,3,(b),01\n")
    received = []
    rewards = [{"name": "accuracy", "when": {"level": "01"}}, lambda completion, answer: received.append(answer)]
    rewards += [{"name": lambda completions, answer, level: [received.append((*answer, *level))], "label": "group"}]
    scorer = build_scorer(list(map(RewardConfig.model_validate, rewards)))
    problem = load_problems(SourceConfig(name=str(path)), "train")[0]
    (score,) = scorer.start_scoring(
        build_group_batch(*build_reward_inputs(problem, "q"), [r"\boxed{2}"], [[]], [True])
    )()
    assert (score.total, received) == (1, ["B", ("(b)", 1)])


def test_reward_gets_prompt_messages_unchanged(tmp_path):
    prompt = [
        build_user_message([{"type": "text", "text": "q"}], name="Ann"),
        build_tool_call(),
        build_user_message("r", score=0.5),
    ]
    (problem,) = load_problems(SourceConfig(name=write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt}])), "train")
    assert repr(build_reward_inputs(problem, problem.statement)[1]) == repr(prompt)


def test_float_or_date_column_leaves_image_bytes_intact(tmp_path):
    import datetime

    import pyarrow.parquet

    image = make_image("red", (8, 8))
    jsonl = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "q", "image": encode_data_url(image), "score": 0.5}])
    row = {"problem": "q", "image": {"bytes": image, "path": None}, "score": 0.5, "day": datetime.date(2020, 1, 2)}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    for name in (jsonl, str(tmp_path / "rows.parquet")):
        (problem,) = load_problems(SourceConfig(name=name), "train")
        assert (problem.images, problem.columns["score"]) == ([image], 0.5)
    columns, _ = build_reward_inputs(problem, "")
    assert (columns["day"], columns["image"].size) == (row["day"], (8, 8))


def test_endpoint_is_sent_tools_and_template_kwargs(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "q", "answer": 1, "tools": TOOLS}])
    data = {"eval": rows, "chat_template_kwargs": {"enable_thinking": False}}
    with start_chat_server(lambda body: "1") as (url, bodies):
        grpo.evaluate(data=data, eval={"endpoint": {"url": url, "model": "m"}}, output_dir=tmp_path / "out")
    assert (bodies[0]["tools"], bodies[0]["chat_template_kwargs"]) == (TOOLS, {"enable_thinking": False})
