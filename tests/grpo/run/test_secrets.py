"""No credential reaches a file, a page, a log, the console or wandb."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import grpo
from grpo.cli import main
from grpo.compare.grid import expand_grid
from grpo.config import dump_recipe_yaml, load_recipe
from grpo.errors import InputError, TrainingError
from rewards.redaction import redact_message
from rollouts.vllm.server_process import ServerProcess
from tests.helpers.models import make_recipe_settings, read_jsonl, write_jsonl
from tests.helpers.processes import BIN_DIRECTORY, ENVIRONMENT, write_recipe

SECRET = "Zq7x"
REWARDS = """
def score(completion_ids, completion, **options):
    return sum(completion_ids) % 7

def fail(completion, token):
    print("calling with", token)
    raise PermissionError(f"{token} was refused")
"""


@pytest.fixture(autouse=True)
def prepare_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rewards.redaction._registered_secrets", set())
    Path("graded.py").write_text(REWARDS)


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb.teardown()
    yield wandb
    wandb.teardown()


def find_leaks(directory, secret=SECRET):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".safetensors")
    return [str(path) for path in files if secret.encode() in path.read_bytes()]


def disable_redaction(patch):
    """Store values in plaintext, as did the releases that redacted only options such as `api_key`."""
    patch.setattr("grpo.config.fields.redact_settings", lambda settings: settings)
    patch.setattr("grpo.config.secrets.redact_settings", lambda settings: settings)
    patch.setattr("rewards.redaction._replace_spans", lambda text, spans: text)


@pytest.mark.reports
def test_run_and_evaluation_store_no_credential(tiny, monkeypatch, capsys, offline_wandb):
    monkeypatch.setenv("GRADER_TOKEN", f"{SECRET}-env")
    reward = {
        "name": "graded.py:score",
        "url": f"http://me:{SECRET}-url@127.0.0.1/v1",
        "pattern": "a+",
        "max_tokens": 9,
    }
    arguments = [
        f"rewards={json.dumps([reward])}",
        f"train.zero_options={{store: {{sas: {SECRET}-zero}}}}",
        f"data.system=use {SECRET}-env",
        "data.eval={name: arithmetic, size: 2}",
    ]
    command = ["train", f"recipe={write_recipe(Path.cwd(), tiny())}", *arguments]
    monkeypatch.setattr(sys, "argv", ["grpo", *command])
    offline_wandb.teardown()
    assert main([*command, "dry_run=true"]) == main([*command, "log.wandb=tests", "output_dir=out/run"]) == 0
    assert main(["eval", *command[1:], "output_dir=out/eval"]) == 0
    assert main(["compare", "out/run", "output_dir=out/comparison"]) == 0
    offline_wandb.teardown()
    assert find_leaks("out") == [] and SECRET not in str(capsys.readouterr())
    assert all(text in Path("out/run/recipe.yaml").read_text() for text in ("pattern: a+", "@127.0.0.1/v1"))
    assert main(["train", "recipe=out/run/recipe.yaml"]) == main(["eval", "out/run"]) == 2
    assert capsys.readouterr().err.count("Put back the value that data.system gives") == 2


@pytest.mark.reports
def test_reward_exception_and_output_are_redacted(tiny, capsys, caplog):
    rewards = [{"name": "graded.py:fail", "token": SECRET}]
    with pytest.raises(TrainingError, match="<withheld> was refused"):
        grpo.train(make_recipe_settings(tiny()), rewards=rewards, train={"max_reward_failures": 0.15}, output_dir="run")
    assert "<withheld> was refused" in read_jsonl(Path("run/samples.jsonl"))[0]["failures"]["fail"]
    assert find_leaks("run") == [] and SECRET not in str(capsys.readouterr()) + caplog.text


@pytest.mark.parametrize(
    "argument",
    [
        f"rewards=[{{name: a, unforeseen: {SECRET}",
        f"rewards=[{{name: a, token: {SECRET}, token: {SECRET}2}}]",
        f"rollout.vllm=[{{padding: {'x' * 45}, hf_token: {SECRET}-truncated-by-the-message}}]",
        f"data.train=https://me:{SECRET}@127.0.0.1/rows.jsonl",
        f"data.train={{name: arithmetic, token: {SECRET}}}",
        f"rollout.servers=ftp://127.0.0.1?code={SECRET}",
    ],
)
def test_validation_error_contains_no_credential(tiny, argument, capsys):
    assert main(["train", f"recipe={write_recipe(Path.cwd(), tiny())}", argument]) == 2
    assert SECRET not in str(capsys.readouterr())


def test_every_serialized_form_of_a_recipe_is_redacted(tiny):
    recipe = load_recipe(make_recipe_settings(tiny()), [("stages.only.rollout.vllm.hf_token", SECRET)])
    assert SECRET not in dump_recipe_yaml(recipe) + recipe.model_dump_json() + repr(recipe.model_dump(mode="json"))
    assert recipe.stages["only"].rollout.vllm == {"hf_token": SECRET}


def test_saved_recipe_without_credentials_loads_unchanged(tiny):
    options = {"answer_key": "gold", "stop_token": "</s>", "url": "http://127.0.0.1/v1?format=json", "key_env": "HOME"}
    recipe = load_recipe(make_recipe_settings(tiny()), [("rewards", [{"name": "graded.py:score"} | options])])
    Path("saved.yaml").write_text(dump_recipe_yaml(recipe))
    assert load_recipe("saved.yaml") == recipe


@pytest.mark.reports
def test_report_redacts_credentials_that_were_stored_in_plaintext(tiny, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(TrainingError):
        disable_redaction(patch)
        rewards = [{"name": "graded.py:fail", "token": SECRET}]
        grpo.train(make_recipe_settings(tiny()), rewards=rewards, train={"max_reward_failures": 0.15}, output_dir="run")
    assert "run/report.html" in find_leaks("run")
    monkeypatch.setattr("rewards.redaction._registered_secrets", set())
    capsys.readouterr()
    assert main(["report", "run"]) == 0
    assert "run/report.html" not in find_leaks("run") and SECRET not in str(capsys.readouterr())


@pytest.mark.parametrize("is_plaintext", [False, True])
def test_stages_resume_with_a_rotated_credential_but_no_other_change(tiny, monkeypatch, is_plaintext):
    rows = [{"problem": f"what is {n}?", "answer": str(n), "solution": "count"} for n in range(4)]
    write_jsonl(Path("rows.jsonl"), rows)

    def train_stages(token, pattern, steps):
        stages = {
            "first": {"train": {"steps": 1}},
            "derived": {"algorithm": "sft", "derive": {"tasks": ["solve"]}, "train": {"steps": 1}},
            "last": {"train": {"steps": steps}},
        }
        rewards = [{"name": "graded.py:score", "judges": [{"token": token, "pattern": pattern}]}]
        settings = make_recipe_settings(tiny()) | {
            "stages": stages,
            "data": {"train": "rows.jsonl"},
            "rewards": rewards,
        }
        return grpo.train(settings, output_dir="run")

    with monkeypatch.context() as patch:
        if is_plaintext:
            disable_redaction(patch)
        train_stages(SECRET, "a+", 1)
    assert bool(find_leaks("run")) == is_plaintext
    if is_plaintext:
        for path in Path("run").rglob("run.json"):
            state = json.loads(path.read_text())
            state.pop("inputs", None)  # those releases did not write it
            path.write_text(json.dumps(state))
    monkeypatch.setattr("rewards.redaction._registered_secrets", set())
    assert train_stages("Rotated-2", "a+", 2)["stages"]["last"]["steps"] == 2
    assert find_leaks("run", "Rotated-2") == []
    with pytest.raises(InputError, match="other settings") as raised:
        train_stages("Rotated-2", "b+", 2)
    assert SECRET not in str(raised.value)


def test_grid_keeps_credentials_out_of_commands_and_logs(tiny):
    Path("command.py").write_text(
        "import psutil\n"
        "def record(completion, token):\n"
        "    print(token, psutil.Process().cmdline())\n"
        "    open('grid/command', 'w').write(repr(psutil.Process().cmdline()))\n"
        f"    return float(token == {SECRET!r})\n"
    )
    arguments = [
        f"recipe={write_recipe(Path.cwd(), tiny())}",
        f"rewards=[{{name: command.py:record, token: {SECRET}}}]",
    ]
    for flags in (["--print"], []):
        command = [BIN_DIRECTORY / "grpo", "compare", *arguments, "output_dir=grid", *flags]
        output = subprocess.check_output(command, env=ENVIRONMENT, stderr=subprocess.STDOUT, text=True)
        assert SECRET not in output
    (metrics,) = Path("grid").glob("runs/*/metrics.jsonl")
    assert read_jsonl(metrics)[0]["reward"] == 1 and find_leaks("grid") == []


def test_grid_finds_runs_that_an_earlier_release_named(tiny):
    arguments = [f"recipe={write_recipe(Path.cwd(), tiny())}", "train.lr=1e-4,1e-3"]
    first, second = expand_grid(arguments, Path("grid"))
    stored = Path("grid/runs/grpo-seed0-00000000")
    stored.mkdir(parents=True)
    (stored / "recipe.yaml").write_text(dump_recipe_yaml(second.recipe))
    assert [spec.directory for spec in expand_grid(arguments, Path("grid"))] == [first.directory, stored]


def test_server_log_is_redacted(monkeypatch):
    monkeypatch.setattr(
        "rollouts.vllm.server_process._SUPERVISOR_SCRIPT", "import sys; sys.exit(f'error: {sys.argv[1:]}')"
    )
    settings = SimpleNamespace(
        source=SimpleNamespace(vision=None),
        build_engine_arguments=lambda *_: {"hf_token": SECRET},
        redact=redact_message,
    )
    server = ServerProcess(settings, "cpu", Path("vllm.log"))
    server.wait()
    assert "--hf-token=<withheld>" in server.read_exit_log() and SECRET not in Path("vllm.log").read_text()
    server.stop()


def test_callers_wandb_run_stays_open_and_keeps_its_config(tiny, offline_wandb):
    run = offline_wandb.init(project="mine", dir=".", config={"model": "mine"})
    for steps in (1, 2):
        rewards = [{"name": "graded.py:score", "token": SECRET}]
        grpo.train(make_recipe_settings(tiny()), rewards=rewards, train={"steps": steps}, log={"wandb": "mine"})
        assert offline_wandb.run is run and run.config["train"]["steps"] == steps
    assert run.config["model"] == "mine" and run.config["grpo_model"]["name"] == str(tiny())
    run.log({"afterwards": 1})
    offline_wandb.teardown()
    assert find_leaks("wandb") == [] and find_leaks("wandb", "grad_norm")
