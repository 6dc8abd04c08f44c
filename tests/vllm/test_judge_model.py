"""The judge's client against a real OpenAI-compatible server."""

import pytest
import torch

from rewards import Endpoint, Status, grade
from rollouts.model.loading import open_model
from rollouts.vllm.client import ServerClient
from rollouts.vllm.config import VllmConfig
from rollouts.vllm.server_process import ServerProcess
from tests.helpers.models import EOS, VOCABULARY, save_model
from tests.vllm.recipes import ENGINE_ARGUMENTS

pytestmark = pytest.mark.vllm


def force_no_answer(model):
    """Zero the layer outputs, so that each token depends only on the previous one: ":", "n", "o", end of sequence."""
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(VOCABULARY), 128))
    model.lm_head.weight.zero_()
    for previous, following in [(":", VOCABULARY.index("n")), ("n", VOCABULARY.index("o")), ("o", EOS)]:
        model.lm_head.weight[following, VOCABULARY.index(previous)] = 1


def test_judge_returns_a_verdict_and_an_error_after_the_server_stops(tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "tie_word_embeddings": False}
    path = save_model(tmp_path / "model", edit=force_no_answer, **sizes)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    config = VllmConfig(open_model(path), torch.float32, 1024, None, ENGINE_ARGUMENTS | {"max_model_len": 1024})
    client = ServerClient(ServerProcess(config, device, tmp_path / "log"), 300)
    try:
        judge = Endpoint(f"{client.url}/v1", client.wait_until_ready(), max_tokens=8, retries=0)
        verdict = grade(r"\boxed{n = 2k}", "n is odd", judge=judge)
        assert (verdict.status, verdict.reason) == (Status.WRONG, "judge")
    finally:
        client.close()
    assert grade(r"\boxed{n = 4k}", "n is odd", judge=judge).status is Status.ERROR
