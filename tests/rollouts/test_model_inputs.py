"""A model's chat template, tokenizer and configuration: their changes, their end of turn and their token ids."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import GenerationConfig

import grpo
from grpo.cli import main
from grpo.errors import InputError
from rollouts import ModelError
from rollouts.model.loading import open_model
from tests.helpers.chat_models import CHAT_TEMPLATE, EACH_MESSAGE, END, ROLE, save_chat_model
from tests.helpers.models import (
    EOS,
    VOCABULARY,
    encode_examples,
    generate_completions,
    make_engine,
    make_fixed_logits_options,
    make_recipe_settings,
    read_jsonl,
    write_jsonl,
)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda: Path("base/chat_template.jinja").write_text("{{ messages[0].content }}"), "chat template"),
        (lambda: edit_json("base/config.json", rms_norm_eps=0.1), "config.json"),
        (lambda: edit_json("base/tokenizer.json", normalizer={"type": "Lowercase"}), "tokenizer.json"),
        (lambda: edit_json("base/generation_config.json", eos_token_id=[1, 7]), "EOS token ids"),
    ],
)
def test_changed_model_file_is_refused(tiny, capsys, edit, name):
    shutil.copytree(tiny(), "base")
    evaluation = {"model.name": "base", "data.eval": {"name": "arithmetic", "size": 2}, "eval.max_tokens": 2}
    attempts = [
        lambda: grpo.train(make_recipe_settings("base"), output_dir="run"),
        lambda: grpo.train(make_recipe_settings("base") | {"stages": {"a": {}, "b": {}}}, output_dir="staged"),
        lambda: grpo.evaluate(output_dir="evaluation", **evaluation),
        lambda: grpo.evaluate(output_dir="of_run", **evaluation | {"model.name": "run"}),
    ]
    for attempt in attempts:
        attempt()
    edit()
    shutil.rmtree("of_run")
    for attempt in attempts:
        with pytest.raises(InputError, match=f"base have changed since .* began: its {name}"):
            attempt()
    assert main(["export", "run", "exported"]) == 2 and name in capsys.readouterr().err


def test_edits_that_change_no_token_are_accepted(tiny):
    shutil.copytree(tiny(), "base")
    grpo.train(make_recipe_settings("base"), output_dir="run")
    edit_json("base/config.json", transformers_version="9.0.0")
    edit_json("base/generation_config.json", temperature=0.3, do_sample=True)
    Path("base/README.md").write_text("A model card")
    assert grpo.train(make_recipe_settings("base"), output_dir="run", train={"steps": 3})["steps"] == 3


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, {END}),
        (EACH_MESSAGE % "<role>{{ m.content }} <end>" + "</s>", {END}),
        (EACH_MESSAGE % "<role>{{ m.content }}", {ROLE}),
        (EACH_MESSAGE % "{{ m.reasoning_content }}<role>{{ m.content }}<role><end>", {END}),
        (EACH_MESSAGE % "<role>{{ m.content }}{{ '</s>' if loop.last else '<end>' }}", set()),
        (EACH_MESSAGE % "{{ m.role }}: {{ m.content }}\n", set()),
        ("{{ raise_exception('a system message is required') }}", set()),
        (None, set()),
    ],
)
def test_stop_ids_include_the_end_of_turn(template, expected):
    model = save_chat_model(template)
    if template is None:
        Path("base/chat_template.jinja").unlink()
    assert open_model(model).stop_ids == {EOS} | expected


def test_sampling_and_the_saved_model_stop_at_the_end_of_turn():
    grpo.train(
        make_recipe_settings(save_chat_model(**make_fixed_logits_options({END: 0}))), lora=None, output_dir="run"
    )
    assert read_jsonl(Path("run/metrics.jsonl"))[0]["completions/mean_length"] == 1
    assert GenerationConfig.from_pretrained("run/model").eos_token_id == [EOS, END]


@pytest.mark.parametrize(
    ("message", "expected"), [("{{ m.content }}7777\n", "7777"), ("\n{{ m.role }}: {{ m.content }}", "\nuser:")]
)
def test_stop_string_ends_a_turn_if_the_template_has_no_token(message, expected):
    model = save_chat_model(
        EACH_MESSAGE % f"{{{{ '' }}}}{message}", **make_fixed_logits_options({VOCABULARY.index("7"): 0})
    )
    assert open_model(model).stop_texts == (expected,)
    ((completion,),) = generate_completions(make_engine(model), [[4]])
    assert (len(completion.token_ids), completion.finished) == ((4, True) if expected == "7777" else (8, False))


def test_supervised_target_still_ends_with_the_declared_eos(tmp_path):
    (example,) = encode_examples(save_chat_model(), [{"problem": "a", "completion": "b"}], tmp_path, algorithm="sft")
    assert [episode.token_ids.tolist() for episode in example.episodes] == [
        [VOCABULARY.index("b"), END, VOCABULARY.index("\n"), EOS]
    ]


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_token_past_the_embedding_is_refused_before_training(algorithm):
    rows = [{"problem": f"{index}", "answer": "1", "completion": "1"} for index in range(50)]
    settings = make_recipe_settings(save_chat_model("{{ messages[-1].content }}", row_count=END)) | {
        "algorithm": algorithm
    }
    assert grpo.train(settings, data={"train": write_jsonl(Path("rows.jsonl"), rows)})["status"] == "finished"
    rows[-1]["problem"] = "a <role>"
    with pytest.raises(ModelError, match=f"'<role>' has the id {ROLE}, which is past the {END} rows"):
        grpo.train(settings, data={"train": write_jsonl(Path("rows.jsonl"), rows)}, output_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"pad_token_id": 999}, r"pad_token_id in config\.json has the id 999"),
        ("tokenizer_config.json", {"eos_token": "<new>"}, "eos_token has the id"),
        ("config.json", {"vocab_size": 999}, r"embed_tokens.*config\.json gives \[999, 32\]"),
    ],
)
def test_inconsistent_vocabulary_is_refused(tiny, file, changes, message):
    edit_json(shutil.copytree(tiny(), Path("base")) / file, **changes)
    with pytest.raises(ModelError, match=message):
        grpo.train(make_recipe_settings("base"))
