"""The model and the servers that the vLLM tests share, since a server is slow to start."""

from contextlib import ExitStack
from typing import NamedTuple

import pytest
from psutil import Process
from transformers import GenerationConfig

from tests.helpers.models import EOS, VOCABULARY, save_model
from tests.helpers.processes import BIN_DIRECTORY, find_free_port, have_exited, start_process
from tests.vllm.recipes import ADAPTER_DTYPE, GPU_COUNT, SERVER, SIZES, write_vllm_recipe

SERVER_SETTINGS = {
    "full": {"lora": None},
    "lora": {"lora": {"rank": 4}, "rollout.fold_adapter": False, "model.dtype": ADAPTER_DTYPE},
    "bfloat16": {"lora": None, "model.dtype": "bfloat16"},
}


class Server(NamedTuple):
    url: str
    process: Process
    settings: dict  # of a recipe that samples from it


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A model with a tied LM head, padding rows in it, and a generation config that must be ignored."""
    path = save_model(tmp_path_factory.mktemp("model"), vocab_size=len(VOCABULARY) + 13, **SIZES)
    GenerationConfig(do_sample=True, top_p=0.1, repetition_penalty=5.0, eos_token_id=EOS).save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def get_server(model, tmp_path_factory):
    """A function that returns the `grpo vllm` server for a key of SERVER_SETTINGS. It starts one if none is alive."""
    servers = {}

    def get_running_server(name):
        if name not in servers or have_exited([servers[name].process]):
            directory, port = tmp_path_factory.mktemp(f"server-{name}"), find_free_port()
            recipe = write_vllm_recipe(directory, model, **SERVER_SETTINGS[name])
            # NCCL rejects two ranks on one GPU, unless they appear to be on different hosts.
            variables = {"NCCL_HOSTID": "server"} if GPU_COUNT == 1 else {}
            command = [BIN_DIRECTORY / "grpo", "vllm", f"recipe={recipe}", "--devices", SERVER, "--port", str(port)]
            process = stack.enter_context(start_process(command, directory / "server.log", **variables))
            stack.callback(process.kill)
            url = f"http://127.0.0.1:{port}"
            servers[name] = Server(url, Process(process.pid), SERVER_SETTINGS[name] | {"rollout.servers": url})
        return servers[name]

    with ExitStack() as stack:
        yield get_running_server
