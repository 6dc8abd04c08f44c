"""Opening untrusted files executes no code and sends no request, and the files of a run contain no secret."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import grpo
from grpo.cli import main
from grpo.config import load_recipe
from grpo.errors import InputError
from rollouts.model.loading import build_meta_model, read_config, read_model
from tests.helpers.chat_server import start_chat_server
from tests.helpers.models import perturb_parameters, save_model
from tests.helpers.processes import ENVIRONMENT, write_recipe

SECRET = "sk-not-a-real-key"
MARKER_CODE = "open('ran', 'w')"


@pytest.fixture(autouse=True)
def assert_no_code_executed(tmp_path, monkeypatch):
    """Answer yes to any confirmation prompt, and check afterwards that MARKER_CODE did not run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    yield
    assert not Path("ran").exists()


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("model_type", ["distilbert", "unheard-of"])
def test_remote_model_code_is_never_executed(tiny, model_type):
    shutil.copytree(tiny(), "model")
    Path("model/own.py").write_text(MARKER_CODE)
    edit_json(
        "model/config.json", model_type=model_type, auto_map={"AutoModelForCausalLM": "own.A", "AutoConfig": "own.B"}
    )
    assert main(["eval", "model.name=model", "data.eval=arithmetic", "rollout.max_tokens=2"]) == 2
    assert main(["train", "recipe=quickstart", "model.name=model", "dry_run=true"]) == 0


@pytest.mark.parametrize("architecture", ["llama", "idefics3"])
def test_model_config_cannot_select_a_kernel(tiny, architecture):
    shutil.copytree(tiny(architecture), "model")
    config, choice = json.loads(Path("model/config.json").read_text()), {"attn_implementation": "some/kernel"}
    parts = {key: config[key] | choice for key in ("text_config", "vision_config") if key in config}
    edit_json("model/config.json", **parts, **choice)
    for model in (read_model("model"), build_meta_model(read_config("model"))):
        assert {m.config._attn_implementation for m in model.modules() if hasattr(m, "config")} == {"sdpa"}


class MarkerPickle:
    def __reduce__(self):
        return exec, (MARKER_CODE,)


def test_opening_a_run_executes_no_code(tiny, tmp_path, monkeypatch, capsys):
    recipe = write_recipe(tmp_path, tiny(), **{"data.eval": {"name": "arithmetic", "size": 2}})
    grpo.train(recipe, output_dir="run")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(MarkerPickle(), "run/checkpoints/step-000002/random.pt")
    edit_json("run/checkpoints/step-000002/state.json", checksums={})
    with pytest.raises(InputError, match="is corrupt"):
        grpo.train(recipe, output_dir="run")
    Path("varied.py").write_text(MARKER_CODE)
    assert main(["eval", "model.name=run"]) == main(["report", "run"]) == main(["export", "run", "merged"]) == 0
    edit_json("run/model/adapter_config.json", peft_type="SHADOW", shadow_model="elsewhere")
    assert main(["eval", "model.name=run"]) == main(["export", "run", "other"]) == 2
    assert capsys.readouterr().err.count("Only plain LoRA") == 2


def test_stored_judge_is_queried_only_when_configured_again(tiny, tmp_path):
    with start_chat_server(lambda body: '{"clear": 4}') as (url, bodies):
        judge = {"url": url, "model": "j"}
        settings = {
            "data.eval": {"name": "arithmetic", "size": 2},
            "eval": {"judge": judge, "rubric": {"clear": "Is."}},
        }
        grpo.train(write_recipe(tmp_path, tiny(), **settings), output_dir="run")
        bodies.clear()
        assert "rubric/clear" not in grpo.evaluate(model={"name": "run"})["eval"] and not bodies
        assert grpo.evaluate(model={"name": "run"}, eval={"judge": judge})["eval"]["rubric/clear"] == 4


@pytest.mark.reports
def test_secret_is_passed_to_its_reward_and_not_stored(tiny, tmp_path):
    Path("paid.py").write_text("def paid(completion, api_key): return api_key.startswith('sk-')")
    recipe = write_recipe(tmp_path, tiny())
    for steps, key in [(1, SECRET), (2, "sk-its-successor")]:
        grpo.train(recipe, rewards=[{"name": "paid.py:paid", "api_key": key}], train={"steps": steps}, output_dir="run")
        assert not any(key.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert Path("run/metrics.jsonl").read_text().count('"reward": 1.0') == 2
    with pytest.raises(InputError, match="Put back the value"):
        grpo.train("run/recipe.yaml")


@pytest.mark.parametrize(
    "setting",
    [
        {"eval.judge": {"key_env": SECRET, "url": "http://127.0.0.1/v1", "model": "m"}},
        {"rollout.servers": f"http://me:{SECRET}@127.0.0.1"},
    ],
)
def test_rejected_secret_is_not_in_the_error_message(setting):
    with pytest.raises(InputError) as raised:
        load_recipe("quickstart", setting.items())
    assert SECRET not in str(raised.value)


def test_adapter_is_rejected_on_different_base_weights(tiny, tmp_path, capsys):
    recipe = write_recipe(tmp_path, tiny())
    grpo.train(recipe, output_dir="run")
    mismatched = [f"model.name={save_model(tmp_path / 'other', edit=perturb_parameters)}", "model.adapter=run/model"]
    assert main(["eval", *mismatched, "data.eval=arithmetic"]) == main(["train", f"recipe={recipe}", *mismatched]) == 2
    assert capsys.readouterr().err.count("are not those that") == 2


def test_single_process_group_listens_only_on_loopback():
    program = (
        "import psutil, torch; from grpo.distributed import initialize_distributed\n"
        "with initialize_distributed(torch.device('cpu'), 30, True):\n"
        "    print({c.laddr.ip for c in psutil.Process().net_connections() if c.status == 'LISTEN'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=ENVIRONMENT, text=True) == "{'127.0.0.1'}\n"
