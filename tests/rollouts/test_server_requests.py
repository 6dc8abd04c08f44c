"""The server engine's request API, against fake completion servers on loopback. tests/vllm uses the real vLLM."""

import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from rollouts import EngineError, Request, SamplingParams
from rollouts.model.loading import open_model
from rollouts.model.weights import ModelWeights
from rollouts.vllm.client import ServerClient
from rollouts.vllm.config import VllmConfig
from rollouts.vllm.server_requests import RequestPool
from tests.helpers.models import load_transformers_model
from tests.helpers.solver import wait_until

ECHO, HANG, FAIL, UNLABELLED = 5, 6, 7, 8  # the only token of a prompt selects the server's behaviour


class CompletionHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        prompt_ids, params = body["token_ids"], body["sampling_params"]
        if prompt_ids == [HANG]:
            if select.select([self.connection], [], [], 60)[0]:
                self.server.disconnected.set()
            return
        length = params["max_tokens"]
        sample = {"token_ids": [ECHO] * length, "finish_reason": "length"}
        sample["logprobs"] = {"content": [{"logprob": -params["temperature"]}] * length}
        if prompt_ids != [UNLABELLED]:
            spans = [{"version": "default", "start": 0, "end": 1}, {"version": "1", "start": 1, "end": length}]
            sample["weight_versions"] = spans
        self.send_response(500 if prompt_ids == [FAIL] else 200)
        self.end_headers()
        choices = [sample | {"index": index} for index in range(params["n"])]
        self.wfile.write(json.dumps({"prompt_token_ids": prompt_ids, "choices": choices}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def servers():
    with ExitStack() as stack:
        started = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), CompletionHandler)) for _ in range(2)]
        for server in started:
            server.bodies, server.disconnected = [], threading.Event()
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
        yield started


@pytest.fixture
def pool(tiny, servers):
    with ExitStack() as stack:
        urls = [f"http://127.0.0.1:{server.server_port}" for server in servers]
        clients = [stack.enter_context(closing(ServerClient(url, 60))) for url in urls]
        yield stack.enter_context(
            closing(RequestPool(VllmConfig(open_model(tiny()), torch.float32, 64, None), clients))
        )


def submit_prompt(pool, token_id, group_size=1, max_tokens=1, temperature=1.0):
    sampling = SamplingParams(group_size, max_tokens, temperature)
    return pool.submit_request(Request([token_id], (0,)), sampling, ["first", "second"])


def test_results_return_as_they_finish_and_requests_go_to_the_least_loaded_server(pool, servers):
    submit_prompt(pool, HANG)
    assert pool.poll_results(block=False) == []
    for group_size, max_tokens, temperature in [(2, 3, 0.5), (3, 1, 1.5)]:
        request_id = submit_prompt(pool, ECHO, group_size, max_tokens, temperature)
        (result,) = pool.poll_results(block=True)
        assert result.request_id == request_id
        assert [each.logprobs for each in result.completions] == [[-temperature] * max_tokens] * group_size
        assert result.completions[0].weight_versions == [None] + ["1"] * (max_tokens - 1)
    assert [body["model"] for body in servers[1].bodies] == ["second"] * 2


def test_tokens_without_a_weight_version_are_rejected(pool):
    submit_prompt(pool, UNLABELLED, max_tokens=2)
    with pytest.raises(EngineError, match="2 tokens, 2 log-probabilities, 0 weight versions"):
        pool.poll_results(block=True)


def test_abort_closes_the_connection(pool, servers):
    request_id = submit_prompt(pool, HANG)
    wait_until(lambda: servers[0].bodies)
    pool.abort_request(request_id)
    assert servers[0].disconnected.wait(60)
    next_id = submit_prompt(pool, ECHO)
    assert [result.request_id for result in pool.poll_results(block=True)] == [next_id]


def test_server_error_aborts_the_other_requests(pool, servers):
    submit_prompt(pool, HANG)
    wait_until(lambda: servers[0].bodies)
    submit_prompt(pool, FAIL)
    with pytest.raises(EngineError, match="answered /inference/v1/generate with status 500"):
        pool.poll_results(block=True)
    assert not pool.pending and servers[0].disconnected.wait(60)


def test_close_unblocks_a_polling_thread(pool, servers):
    submit_prompt(pool, HANG)
    with ThreadPoolExecutor(1) as executor:
        poll = executor.submit(pool.poll_results, True)
        wait_until(lambda: servers[0].bodies)
        pool.close()
        with pytest.raises(EngineError, match="closed during generation"):
            poll.result(60)
    with pytest.raises(EngineError, match="is closed"):
        submit_prompt(pool, ECHO)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_written_adapter_keeps_its_scale(tiny, tmp_path, use_rslora):
    config = LoraConfig(r=4, lora_alpha=12, use_rslora=use_rslora, init_lora_weights=False)
    model = get_peft_model(load_transformers_model(tiny()), config).eval()
    adapter = ModelWeights(model.get_base_model()).iterate_adapter_weights()
    VllmConfig(open_model(tiny()), torch.float32, 64, 4).write_adapter(adapter, tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(load_transformers_model(tiny()), tmp_path / "adapter")
    token_ids = torch.tensor([[4, 5, 6]])
    torch.testing.assert_close(loaded(token_ids).logits, model(token_ids).logits, atol=1e-4, rtol=0)
