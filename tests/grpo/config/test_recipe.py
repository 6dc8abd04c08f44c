"""Loading and validation of recipes, and the built-in recipes."""

import re
import subprocess
import sys

import pytest

import grpo
from grpo.cli import main
from grpo.config import dump_recipe_yaml, list_recipe_names, load_recipe, parse_override
from grpo.config.algorithms import ALGORITHMS
from grpo.config.documentation import SECTIONS
from grpo.config.schema import SourceConfig
from grpo.data.named_datasets import NAMED_DATASETS
from grpo.errors import InputError
from tests.helpers.models import read_jsonl, save_model, write_jsonl


def load_quickstart(*arguments):
    return load_recipe("quickstart", map(parse_override, arguments))


def test_layers_merge_and_later_ones_take_precedence(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: quickstart\ntrain: {lr: 1e-6, seed: 3}\nrewards: [boxed_format]")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nlora: null\ntrain:\n  epochs: 2\nrollout.stop: no")
    recipe = load_recipe(tmp_path / "mine.yaml", [("train.seed", 4), ("data.train", {"digits": 3})])
    assert (recipe.train.lr, recipe.train.seed, recipe.train.steps, recipe.train.epochs) == (1e-6, 4, None, 2)
    assert (recipe.lora, recipe.rollout.stop, [term.name for term in recipe.rewards]) == (
        None,
        ["no"],
        ["boxed_format"],
    )
    assert recipe.data.train.model_extra == {"operators": "+", "digits": 3}


def test_string_overrides_are_verbatim_and_round_trip_through_yaml(tmp_path):
    template = r"Q: {problem} # use ${\boxed{}}$"
    recipe = load_quickstart(
        f"data.template={template}", "data.system=007", "output_dir=1.10", 'rollout.stop=["\\n\\n"]'
    )
    assert (recipe.data.template, recipe.data.system, recipe.output_dir) == (template, "007", "1.10")
    (tmp_path / "saved.yaml").write_text(dump_recipe_yaml(recipe))
    assert load_recipe(tmp_path / "saved.yaml", [("output_dir", "1.10")]) == recipe


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipe_with_a_byte_order_mark_and_crlf_loads(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes("extends: quickstart\r\ndata:\r\n  system: Réponds.\r\n".encode(encoding))
    assert load_recipe(tmp_path / "r.yaml").data.system == "Réponds."


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", "Did you mean train.steps?"),
        ("train.patience=3", "Did you mean train.reward_abort_timeout?"),
        ("eval.judge=text", "eval.judge should hold `key: value` settings."),
        ("eval.rules=3", "eval.rules should hold `key: value` settings, but is 3."),
        ("lora.lora_alpha=8", "Did you mean lora.alpha?"),
        ("lr=3", "Did you mean train.lr?"),
        ("train.group_size=3", "Did you mean rollout.group_size?"),
        ("rollout.top_k=2", "full distribution"),
        ("rollout.group_size=1", "at least 2"),
        ("rollout.temperature=0", "eval.temperature=0"),
        ("algorithm.minibatches=100", "cannot exceed train.prompts"),
        ("train.lr=fast", "train.lr='fast'"),
        ("train.lr=.nan", "finite"),
        ("train.steps=true", "should be a number"),
        ("train=3", "train should hold"),
        ("rewards.0.weight=2", "give all of it"),
        ("rewards=[accuracy", "not valid YAML"),
        ("data.template=Solve it", "{problem}"),
        ("steps", "key=value"),
        ("algorithm.name=dr-grpo", "did you mean dr_grpo?"),
        ("algorithm.gae_lambda=0.9", "not a setting of this algorithm, but of ppo"),
        ("algorithm.clpi=0.9", "Did you mean algorithm.clip?"),
        ("algorithm.loss=mine", "file.py:function"),
        ("algorithm={name: cispo, clip_high: 0.3}", "must exceed 1"),
        ("algorithm={name: ppo, critic: shared, critic_lr: 1}", "learns at train.lr"),
        ("train.completions=5", "less than one step's 48"),
    ],
)
def test_invalid_override_reports_the_cause(argument, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_quickstart(argument)


@pytest.mark.parametrize(
    ("text", "message"),
    [("extends: r.yaml", "extends itself"), ("train: {}\ntrain: {}", "duplicate key"), ("", "key: value")],
)
def test_invalid_file_reports_the_cause(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize("name", list_recipe_names())
def test_dry_run_prints_the_recipe_and_writes_no_file(name, tiny, tmp_path, monkeypatch, capsys):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.load_dataset", raise_connection_error)
    tiny()
    capsys.readouterr()  # saving the first model may print
    assert main(["train", f"recipe={name}", f"model.name={tiny()}", "dry_run=true"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(dump_recipe_yaml(load_recipe(name, [("model.name", tiny())]))) and "GiB: weights" in output
    assert list(tmp_path.iterdir()) == [] and ("NOT checked" in output) == (
        name == "writer" or name.startswith(("wireless", "gsm8k"))
    )


COVERED_BY_OTHER_TESTS = ("math", "quickstart", "stability", "writer", "writer_small")


@pytest.mark.parametrize("name", [name for name in list_recipe_names() if name not in COVERED_BY_OTHER_TESTS])
def test_builtin_recipe_trains_a_tiny_model_of_its_architecture(name, tiny, tmp_path):
    recipe = load_recipe(name)
    families = {"qwen": "qwen2", "gpt2": "gpt2", "mistral-": "mistral", "mixtral": "mixtral", "smollm2": "llama"}
    families["smolvlm"] = "idefics3"
    architecture = next(model_type for word, model_type in families.items() if word in recipe.model.name.lower())
    sizes = {"hidden_size": 64, "max_position_embeddings": 8192}
    row = {"question": "what?", "answer": "7", "type": "t"}
    for directory in {dataset.directory_name for dataset in NAMED_DATASETS.values()}:
        (tmp_path / directory).mkdir()
        for split in ("train", "test"):
            write_jsonl(tmp_path / directory / f"{split}.jsonl", [row | {"question": f"{split} {n}"} for n in range(4)])
    overrides = {
        "model.name": tiny(architecture)
        if recipe.model.image_size
        else save_model(tmp_path / "model", architecture, **sizes),
        "model.image_size": recipe.model.image_size and 16,
        "data": {"root": tmp_path, "holdout": recipe.data.holdout and 2},
        "train": {"steps": 2, "prompts": 2, "warmup_steps": 0},
        "rollout.max_tokens": 4,
        "eval.max_tokens": 4,
    }
    overrides |= {"data.eval.limit": 4} if isinstance(recipe.data.eval, SourceConfig) else {}
    assert grpo.train(name, output_dir=tmp_path / "run", **overrides)["status"] == "finished"
    assert len(read_jsonl(tmp_path / "run" / "metrics.jsonl")) == 2 * (len(recipe.stages) or 1)


@pytest.mark.parametrize("argument", ["train.stpes=1", "rewards=[acuracy]", "data.train=none.jsonl"])
def test_errors_are_raised_before_torch_is_imported(argument):
    code = f"import sys, grpo.cli; assert grpo.cli.main(['train', 'recipe=quickstart', {argument!r}]) == 2\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_key_descriptions_are_sentences():
    config_classes = [config_class for config_class, _ in SECTIONS.values()] + list(ALGORITHMS.values())
    descriptions = {field.description for each in config_classes for field in each.model_fields.values()} - {None}
    assert [text for text in descriptions if not re.fullmatch(r"[A-Z`]\S*( [^|\s]+){3,}\.", text)] == []
