"""Runs each page's commands and snippets in order. A recipe is validated as written, then shrunk to a tiny model."""

import doctest
import importlib.util
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from string import Template

import pytest
import trl
from accelerate.commands.launch import launch_command_parser

from grpo.cli import main
from grpo.cli.arguments import split_settings
from grpo.config import documentation, load_recipe, loader
from grpo.config.fields import ensure_list
from grpo.config.keys import get_key_types
from grpo.config.schema import SourceConfig
from grpo.data.generators import GENERATORS
from grpo.data.named_datasets import NAMED_DATASETS, get_named_dataset
from grpo.doctor.runner import DEFAULT_RECIPE
from grpo.solver.request_body import SolveRequest
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import read_jsonl, save_model, write_jsonl
from tests.helpers.papers import RATES_SECTION
from tests.helpers.processes import ROOT
from tests.helpers.vision import make_image_rows, save_vision_model

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
ROWS = [{"problem": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(12)]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the models, datasets and runs that the pages refer to."""
    directory = tmp_path_factory.mktemp("docs")
    save_model(directory / "text-model", max_position_embeddings=8192)
    save_vision_model(directory / "vision-model", max_position_embeddings=8192)
    write_jsonl(directory / "problems.jsonl", ROWS[:8])
    write_jsonl(directory / "held_out.jsonl", ROWS[8:])
    write_jsonl(directory / "problems_with_images.jsonl", make_image_rows())
    for name in ("problems", "competition", "competition_test"):
        (directory / f"{name}.csv").write_text("problem,answer\nWhat is 1 + 1?,2\nWhat is 2 + 1?,3\n")
    (directory / "english.txt").write_text("the cat sat on the mat")
    (directory / "papers").mkdir()
    (directory / "papers" / "one.tex").write_text(RATES_SECTION)
    for dataset in NAMED_DATASETS.values():
        (directory / "public" / dataset.directory_name).mkdir(parents=True, exist_ok=True)
        gsm8k_rows = [row | {"answer": f"<<1*1=1>> #### {row['answer']}"} for row in ROWS]
        write_jsonl(
            directory / "public" / dataset.directory_name / f"{dataset.prefix}test.jsonl",
            gsm8k_rows if dataset.transform_row else ROWS,
        )
    for seed, name in enumerate(("first", "second")):
        settings = [f"model.name={directory}/text-model", "train.steps=1", "data.eval.size=3", f"train.seed={seed}"]
        assert main(["train", "recipe=quickstart", *settings, f"output_dir={directory}/runs/{name}"]) == 0
    return directory


def shrink_recipe(recipe, example_directory):
    """Return `recipe` with a tiny model, local data, and the fewest steps."""

    def shrink_source(source):
        if dataset := get_named_dataset(source.name):
            return source.model_copy(
                update={"path": str(example_directory / "public" / dataset.directory_name), "split": "test"}
            )
        return SourceConfig(**source.model_dump() | {"size": 6}) if source.name in GENERATORS else source

    data, name = recipe.data, recipe.model.name
    sources = {
        key: list(map(shrink_source, ensure_list(value))) for key in ("train", "eval") if (value := getattr(data, key))
    }
    model = name if Path(name).exists() else str(example_directory / ("vision-model" if "VL" in name else "text-model"))
    steps = 1 + (recipe.algorithm.get_option("critic_warmup") or 0)
    overrides = {
        "model": {"name": model, "dtype": "float32", "image_size": None, "quantize": None},
        "data": sources | {"holdout": data.holdout and 2, "max_prompt_tokens": None, "max_length": None},
        "rollout": {"group_size": 2, "max_tokens": 3},
        "train": {"steps": steps, "epochs": None, "completions": None, "prompts": 3, "warmup_steps": 0},
        "eval": {"max_tokens": None},
    }
    if recipe.derive and recipe.algorithm.name == "dpo":  # a random model samples no correct completion
        recipe = recipe.model_copy(update={"algorithm": load_recipe("budget_sft_gpt2").algorithm})
        overrides["derive"] = {"tasks": ["solve"]}
    return recipe.model_copy(
        update={key: getattr(recipe, key).model_copy(update=values) for key, values in overrides.items()}
    )


def run_command(argv):
    """Return the exit status. A command that needs a network, several GPUs or benchmark data is only validated."""
    match argv:
        case ["grpo", "--version"]:
            with pytest.raises(SystemExit, match="0"):
                main(argv[1:])
        case ["grpo", "write", *_]:
            assert main(argv[1:]) == 0
            write_jsonl(Path(argv[-1]) / "problems.jsonl", ROWS)  # a random model writes no valid problem
            assert main(argv[1:]) == 2  # an edited file is not overwritten
        case ["grpo", "doctor", *settings]:  # test_doctor.py runs the checks
            name, overrides = split_settings(settings)
            load_recipe(name or DEFAULT_RECIPE, overrides)
        case ["grpo", *arguments]:
            return main(arguments)
        case ["accelerate", "launch", *arguments]:
            parsed = launch_command_parser().parse_args(arguments)
            assert parsed.no_python or (ROOT / parsed.training_script).is_file()
            assert (ROOT / (parsed.config_file or ".")).exists()
            settings = parsed.training_script_args
            if parsed.num_processes:
                settings.append("dry_run=true")
            return main(settings if parsed.no_python else ["train", *settings])
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
        case ["pip", *arguments]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert all(set(names.split(",")) <= extras.keys() for names in re.findall(r"\[(.+)\]", " ".join(arguments)))
        case ["curl", *_, "-d", body]:
            SolveRequest(**json.loads(body))
        case _ if "-m" in argv:
            assert importlib.util.find_spec(argv[argv.index("-m") + 1])
        case _:
            assert argv == [".", ".venv/bin/activate"]
    return 0


def run_shell(block):
    variables = {}
    for line in block.replace("\\\n", "").splitlines():
        argv = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(argv) == 1 and "=" in argv[0]:
            variables.update([argv[0].split("=", 1)])
        elif argv:
            assert run_command(argv) == ("# exits with 1" in line), line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=lambda page: page.stem
)
def test_page_commands_and_snippets_run(page, example_directory, tmp_path, monkeypatch, capsys):
    text = page.read_text(encoding="utf-8")
    created_by_page = shutil.ignore_patterns(*re.findall(r"output_dir=runs/(first)", text))
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work", ignore=created_by_page))
    monkeypatch.syspath_prepend(Path.cwd())
    validate_recipe = loader._validate_recipe
    trl_trainer = trl.GRPOTrainer if page.stem == "trl" else None

    def validate_and_shrink(settings):
        if settings["train"].get("completions"):  # a grid computed this budget from a shrunk recipe
            settings = settings | {"train": settings["train"] | {"completions": 10**6}}
        return shrink_recipe(validate_recipe(settings), example_directory)

    monkeypatch.setattr(loader, "_validate_recipe", validate_and_shrink)
    monkeypatch.setattr("grpo.compare.launcher.run_grid", run_grid_in_process)
    monkeypatch.setattr("grpo.report.plots.Chart.save", lambda *_: None)
    monkeypatch.setattr("grpo.solver.server.serve_until_stopped", lambda *_: None)
    monkeypatch.setattr("grpo.solver.server.create_listener", lambda *_: (example_directory / "english.txt").open())
    if trl_trainer:
        monkeypatch.setattr(
            trl, "GRPOTrainer", lambda _, **options: trl_trainer(str(example_directory / "text-model"), **options)
        )
    with start_chat_server(lambda body: '{"sound": 3}') as (url, _):
        for language, block in CODE_BLOCK.findall(text.replace("http://127.0.0.1:8000/v1", url)):
            if file_header := re.match(r"# (\w+\.(?:py|yaml))\n", block):
                Path(file_header[1]).write_text(block, encoding="utf-8")
            if language == "sh":
                capsys.readouterr()
                run_shell(block)
            elif language == "text" and page.stem != "README":  # the README shows a real model's output
                printed = capsys.readouterr().out
                assert all(line in printed for line in block.splitlines() if line != "...")
            elif language == "yaml":
                load_recipe({"extends": "quickstart"} | loader.parse_yaml(block, page.name))
            elif language == "json":
                json.loads(block)
            elif block.startswith(">>>"):
                example = doctest.DocTestParser().get_doctest(block, {}, page.name, None, 0)
                assert doctest.DocTestRunner().run(example).failed == 0
            elif language == "python":
                Path("example.py").write_text(block, encoding="utf-8")
                runpy.run_path("example.py", run_name="__main__")
    sys.modules.pop("task", None)
    if trl_trainer:
        assert "rewards/brevity/mean" in read_jsonl(Path("runs/ported/metrics.jsonl"))[0]
    if page.stem == "python-api":
        assert "rewards/mentions_total/mean" in read_jsonl(Path("runs/api/metrics.jsonl"))[0]
        assert Path("adapter/adapter_config.json").is_file()


def run_grid_in_process(run_specs, *_):
    return [spec.directory for spec in run_specs if main(["train", *spec.arguments])]


def test_keys_page_matches_the_schema():
    assert (ROOT / "docs" / "keys.md").read_text(encoding="utf-8") == documentation.render_keys_page() + "\n"
    section_keys = [key for key in get_key_types() if key.count(".") == 1]
    assert [key for key in section_keys if f"`{key}`" not in documentation.render_keys_page()] == []


def test_trl_settings_table_lists_existing_grpo_config_fields():
    rows = re.findall(r"^\| (`.+?) \|", (ROOT / "docs" / "trl.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) - trl.GRPOConfig.__dataclass_fields__.keys() == {
        "peft_config",
        "train_dataset",
        "eval_dataset",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_links_keys_and_paths_exist(page):
    prose = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file
    keys = re.findall(r"`((?:model|lora|data|algorithm|rollout|train|eval|derive|log)\.\w+)", prose)
    assert {key for key in keys if not key.endswith((".py", ".jsonl"))} <= get_key_types().keys()
    paths = re.findall(r"`((?:grpo|rollouts|tests|benchmarks|launch)/[\w/.]*)`", prose)
    assert [path for path in paths if not (ROOT / path).exists()] == []
