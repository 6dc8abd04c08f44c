"""Loading by Hub id through the Hub's real client, against a Hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from transformers import AutoModelForSequenceClassification

import grpo
from grpo.cli import main
from grpo.config.loader import parse_rewards
from grpo.errors import InputError
from grpo.orchestration.scoring import build_scorer
from grpo.solver.model_specs import resolve_model_specs
from grpo.solver.models import load_solvers
from rewards import build_group_batch
from rollouts import ModelError
from rollouts.model import hub
from rollouts.model.loading import open_model
from rollouts.vllm.config import VllmConfig
from tests.helpers.models import load_transformers_model, make_tokenizer, perturb_parameters, save_model

MODEL_ID = "example/tiny"


class HubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path = urlsplit(self.path).path
        revision = next((part for part in path.split("/") if part in self.server.revisions), None)
        commit, files = self.server.revisions.get(revision, (self.server.commit, self.server.files))
        status, content, headers = 404, b"", {"X-Error-Code": "EntryNotFound"}
        if self.server.status:
            status, headers = self.server.status, {"X-Error-Code": "GatedRepo" if self.server.status == 403 else ""}
        elif "/resolve/" in path and Path(path).name in files:
            status, content = 200, files[Path(path).name]
            headers = {"ETag": hashlib.sha1(content).hexdigest()}
        elif path.startswith("/api/models/"):
            info = [] if "/tree/" in path else {"id": MODEL_ID, "sha": commit}
            status, content, headers = 200, json.dumps(info).encode(), {}
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": commit, "Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def set_endpoint(monkeypatch, tmp_path):
    """Return a function that sets the Hub's port and clears cached lookups, as a new process would."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._headers.detect_agent", lambda: None)  # which fetches a registry

    def set_port(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        hub._is_served.cache_clear()

    yield set_port
    hub._is_served.cache_clear()


@pytest.fixture
def server(tiny, set_endpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in Path(tiny()).iterdir()}
        server.commit, server.status = "1" * 40, None
        server.revisions = {}  # other than main, each with its commit and files
        set_endpoint(server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def update_main_branch(server, directory):
    """Give main other weights and another chat template. Its previous commit keeps the tag v1."""
    server.revisions = dict.fromkeys([server.commit, "v1"], (server.commit, server.files))
    server.files = {
        path.name: path.read_bytes() for path in Path(save_model(directory, edit=perturb_parameters)).iterdir()
    }
    server.commit, server.files["chat_template.jinja"] = "2" * 40, b"{{ messages[0].content }}"


def read_adapter_commit(run):
    return json.loads((run / "model/adapter_config.json").read_text())["revision"]


def run_training(output_directory, steps=1, **overrides):
    settings = {"model.name": MODEL_ID, "data.eval": None, "train.steps": steps, "rollout.max_tokens": 2}
    return grpo.train("quickstart", output_dir=output_directory, **settings | overrides)


def test_model_downloads_with_a_very_large_timeout(server, set_endpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(HubHandler, "protocol_version", "HTTP/1.0")  # each request connects, as after an idle time
    assert open_model(MODEL_ID).tokenizer.chat_template  # as `grpo data preview` does, which leaves no weights
    set_endpoint(server.server_port)
    assert open_model(MODEL_ID).path == MODEL_ID
    assert run_training(tmp_path / "run")["status"] == "finished" and not constants.HF_HUB_OFFLINE
    assert Path(open_model(MODEL_ID).path).name == server.commit


@pytest.mark.parametrize("cached_shard_count", [0, 1])
def test_outage_does_not_pin_a_model_without_all_its_weights(server, tiny, tmp_path, cached_shard_count):
    load_transformers_model(tiny()).save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    del server.files["model.safetensors"]
    server.files |= {path.name: path.read_bytes() for path in (tmp_path / "sharded").iterdir()}
    shards = sorted(name for name in server.files if name.endswith(".safetensors"))
    for name in ["config.json", "model.safetensors.index.json", *shards[:cached_shard_count]]:
        hf_hub_download(MODEL_ID, name)
    server.status = 503
    assert hub.resolve_model_path(MODEL_ID) == MODEL_ID
    server.status = None
    for name in shards:
        hf_hub_download(MODEL_ID, name)
    server.status = 503
    assert len(shards) > 1 and Path(hub.resolve_model_path(MODEL_ID)).is_dir()


def test_cached_model_follows_the_main_branch(server):
    open_model(MODEL_ID)
    server.commit, server.files["chat_template.jinja"] = "2" * 40, b"updated"
    assert open_model(MODEL_ID).tokenizer.chat_template == "updated"


@pytest.mark.parametrize("outage", ["refused", "silent", "status 503"])
def test_cached_model_resumes_without_retries_in_an_outage(server, set_endpoint, monkeypatch, tmp_path, caplog, outage):
    run_training(tmp_path / "run")
    shutil.rmtree(tmp_path / "cache" / "models--example--tiny" / ".no_exist")  # `hf download` writes none
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: pytest.fail("a request was retried"))
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        if outage == "silent":
            unresponsive_socket.listen()
        server.status = 503
        set_endpoint(server.server_port if outage == "status 503" else unresponsive_socket.getsockname()[1])
        assert run_training(tmp_path / "run", steps=2)["steps"] == 2
    assert f"the cached copy of {MODEL_ID} is used" in caplog.text
    assert json.loads((tmp_path / "run/model/adapter_config.json").read_text())["base_model_name_or_path"] == MODEL_ID


def test_cached_reward_model_loads_in_an_outage(server, set_endpoint, tiny, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1).save_pretrained(tmp_path / "classifier")
    make_tokenizer().save_pretrained(tmp_path / "classifier")
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "classifier").iterdir()}

    def compute_scores():
        (term,) = build_scorer(parse_rewards([f"{{name: reward_model, model: {MODEL_ID}, device: cpu}}"])).terms
        return term.reward.options["model"], term.reward(**build_group_batch({}, "a", ["b"], [[4]], [True]))

    name, expected = compute_scores()
    server.status = 503
    set_endpoint(server.server_port)
    path, scores = compute_scores()
    assert name == MODEL_ID and Path(path).is_dir() and scores == expected


def test_gated_model_names_the_login_command(server):
    server.status = 403
    with pytest.raises(ModelError, match=r"example/tiny is a gated model.*hf auth login"):
        open_model(MODEL_ID)


@pytest.mark.parametrize("overrides", [{}, {"model.revision": "main"}], ids=str)
def test_run_keeps_its_commit_when_main_moves(server, tmp_path, overrides):
    run, evaluation = tmp_path / "run", {"data.eval": {"name": "arithmetic", "size": 1}, "eval.max_tokens": 2}
    run_training(run, **overrides)
    update_main_branch(server, tmp_path / "updated")
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    assert open_model(MODEL_ID).commit == "2" * 40
    assert run_training(run, 2, **overrides)["steps"] == 2 and read_adapter_commit(run) == "1" * 40
    assert main(["export", str(run), str(tmp_path / "exported")]) == 0
    assert grpo.evaluate(model=run, output_dir=tmp_path / "evaluation", **evaluation)["status"] == "finished"
    assert len(load_solvers(resolve_model_specs([str(run)], None, [], trust_rewards=False))) == 2
    run_training(tmp_path / "continued", **{"model.adapter": str(run / "model")})
    assert read_adapter_commit(tmp_path / "continued") == "1" * 40


def test_later_stage_uses_the_commit_of_the_first(server, tmp_path):
    run_training(tmp_path / "run", stages={"a": {}})
    update_main_branch(server, tmp_path / "updated")
    run_training(tmp_path / "run", stages={"a": {}, "b": {}})
    assert read_adapter_commit(tmp_path / "run") == "1" * 40


def test_revision_selects_the_commit_for_the_run_and_for_vllm(server, tmp_path):
    def get_engine_arguments():
        return VllmConfig(open_model(MODEL_ID, revision="v1"), torch.float32, 8, None).build_engine_arguments("cpu", 1)

    update_main_branch(server, tmp_path / "updated")
    assert get_engine_arguments()["revision"] == "1" * 40
    for steps, revision in enumerate(["v1", "1" * 40, None], 1):
        run_training(tmp_path / "run", steps, **{"model.revision": revision})
    assert read_adapter_commit(tmp_path / "run") == Path(get_engine_arguments()["model"]).name == "1" * 40
    with pytest.raises(InputError, match=r"was 1{40}, and model\.revision names 2{40}"):
        run_training(tmp_path / "run", 4, **{"model.revision": "main"})


def test_run_keeps_a_copy_of_an_adapter_from_the_hub(server, tiny, tmp_path):
    run_training(tmp_path / "first", **{"model.name": tiny()})
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "first" / "model").iterdir()}
    overrides = {"model.name": tiny(), "model.adapter": MODEL_ID}
    run_training(tmp_path / "run", **overrides)
    server.status = 404
    shutil.rmtree(tmp_path / "cache")
    assert run_training(tmp_path / "run", 2, **overrides)["steps"] == 2
