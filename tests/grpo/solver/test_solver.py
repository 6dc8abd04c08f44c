"""The solver's models, HTTP API and request queue, and the `grpo serve` command."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest
import torch
from peft import PeftModel

import grpo
from grpo.cli import main
from grpo.errors import InputError
from grpo.solver.request_body import MAX_BODY_BYTES, MAX_PROBLEM_CHARACTERS, SolveRequest
from grpo.solver.request_queue import CAPACITY, MAX_RUNNING, RequestQueue
from grpo.solver.server import create_listener
from rollouts import Completion
from rollouts.images import encode_data_url
from tests.helpers.models import (
    load_transformers_model,
    make_recipe_settings,
    make_tokenizer,
    save_model,
    write_sevens_dataset,
)
from tests.helpers.solver import (
    load_test_solvers,
    make_byte_tokenizer,
    start_solver_server,
    stub_generation,
    wait_until,
)
from tests.helpers.vision import make_image

CUSTOM_REWARD = """
from pathlib import Path
Path(__file__).with_suffix(".ran").touch()
def varied(completion):
    return len(set(completion))
"""


def train_run(path, directory, name="run", **overrides):
    settings = make_recipe_settings(path) | {"data": {"train": write_sevens_dataset(directory)["train"]}}
    overrides = {"rewards": [{"name": "format_regex", "pattern": "[a-e]"}], "train.lr": 0.1} | overrides
    grpo.train(settings, output_dir=directory / name, **overrides)
    return directory / name


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("solver")
    (directory / "custom.py").write_text(CUSTOM_REWARD)
    rewards = [
        {"name": "accuracy", "weight": 0.5},
        {"name": "boxed_format", "weight": 0.25},
        {"name": f"{directory}/custom.py:varied"},
        {"name": "think_format", "gate": "varied"},
    ]
    data = {"data.template": "q:{problem}?", "data.system": "be brief", "data.meta_tokens": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpo.report.run_page.write_report", lambda directory: None)
        return train_run(tiny(), directory, rewards=rewards, **data)


@pytest.fixture(scope="module")
def solvers(run, tiny):
    return load_test_solvers(run, tiny(), tiny("bloom"))


@pytest.fixture(scope="module")
def client(solvers):
    with (
        start_solver_server(solvers, ["Lab.test"]) as address,
        httpx.Client(base_url=address, timeout=60, trust_env=False) as client,
    ):
        yield client


def post_problem(client, problem="1+2", **fields):
    return client.post("/api/solve", json={"problem": problem} | fields)


def open_stream(client, **fields):
    return client.stream("POST", "/api/solve", json={"problem": "1+2", "stream": True} | fields)


def get_queue_status(client):
    return client.get("/api/status").json()["queue"]


def generate_greedy(solver):
    request = solver.prepare_request(SolveRequest(problem="1+2", temperature=0, max_tokens=8))
    ((_, (completion,)),) = solver.engine.generate([request.engine_request], request.sampling)
    return request.prompt.token_ids, completion


def block_polling(monkeypatch, engine, event):
    """Make `engine` generate nothing until `event` is set."""
    poll_results = engine.poll_results
    monkeypatch.setattr(engine, "poll_results", lambda block: poll_results(block) if event.wait(0.01) else [])


def assert_serves_model(solver, model):
    prompt, completion = generate_greedy(solver)
    logits = model(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert completion.logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


def test_trained_and_start_models_share_base_weights(solvers, run, tiny):
    trained, start, untrained, _ = solvers.values()
    assert (trained.name, start.name) == ("run", "run (start)")
    assert_serves_model(trained, PeftModel.from_pretrained(load_transformers_model(tiny()), run / "model"))
    assert_serves_model(start, load_transformers_model(tiny()))
    assert generate_greedy(trained)[1] != generate_greedy(start)[1]
    base = {weight.data_ptr() for name, weight in trained.model.named_parameters() if "lora_" not in name}
    assert base == {weight.data_ptr() for weight in start.model.parameters()}
    assert untrained.model is start.model


def test_start_model_includes_the_initial_adapter(run, tiny, tmp_path):
    later = train_run(tiny(), tmp_path, **{"model.adapter": str(run / "model")})
    assert_serves_model(
        load_test_solvers(later)["run (start)"],
        PeftModel.from_pretrained(load_transformers_model(tiny()), run / "model"),
    )


def test_start_model_of_a_staged_run_is_that_of_its_first_stage(tiny, tmp_path):
    staged = train_run(tiny(), tmp_path, lora=None, stages={"one": {}, "two": {}})
    solvers = load_test_solvers(staged, staged / "stages" / "two")
    assert_serves_model(solvers["run"], load_transformers_model(staged / "model"))
    assert_serves_model(solvers["run (start)"], load_transformers_model(tiny()))
    assert_serves_model(solvers["two (start)"], load_transformers_model(staged / "stages" / "one" / "model"))


def test_quantized_base_weights_are_shared(tiny, tmp_path):
    trained, start = load_test_solvers(train_run(tiny(), tmp_path, **{"model.quantize": "nf4"})).values()
    packed = [{p.data_ptr() for p in s.model.parameters() if p.dtype == torch.uint8} for s in (trained, start)]
    assert packed[0] == packed[1] != set()
    assert generate_greedy(trained)[1] != generate_greedy(start)[1]


def test_changed_base_is_an_error_for_an_adapter_and_is_skipped_for_a_full_model(tmp_path):
    base = save_model(tmp_path / "base")
    adapted, full = train_run(base, tmp_path, "adapted"), train_run(base, tmp_path, "full", lora=None)
    save_model(base, initializer_range=0.1)
    with pytest.raises(InputError, match="have changed"):
        load_test_solvers(adapted)
    assert list(load_test_solvers(full)) == ["full"]
    shutil.rmtree(base)
    assert list(load_test_solvers(full)) == ["full"]


def test_each_model_uses_its_prompt_template(client, solvers):
    prompts = [post_problem(client, "x + 1 = 2", model=name).json()["prompt"] for name in list(solvers)[:3]]
    assert prompts == ["<s>s:be brief\nu:q:[equation] x + 1 = 2?\na:"] * 2 + ["<s>u:x + 1 = 2\na:"]


@pytest.mark.parametrize("index", [0, 3], ids=["fast path", "fallback path"])
def test_streamed_result_equals_unstreamed_result_with_the_same_seed(client, solvers, index):
    fields = {"model": list(solvers)[index], "max_tokens": 40}
    unstreamed = post_problem(client, **fields, seed=1).json()
    with open_stream(client, **fields, seed=1) as response:
        accepted, *texts, done = map(json.loads, response.iter_lines())
    assert (accepted["event"], done) == ("accepted", unstreamed | {"event": "done"})
    assert unstreamed["text"].startswith("".join(event["text"] for event in texts))
    assert unstreamed["text"] != post_problem(client, **fields, seed=2).json()["text"]


def test_text_is_streamed_before_the_result(client, solvers, monkeypatch):
    may_finish = stub_generation(monkeypatch, solvers["run"], "<think>Is it 4?</think>Adding 1 and 2 gives 3.")
    with open_stream(client) as response:
        events = map(json.loads, response.iter_lines())
        next(events)
        assert next(events)["html"]["thinking"] == {"keep": 0, "blocks": ["<p>Is it 4?</p>\n"]}
        may_finish.set()
        (done,) = events
    assert (done["thinking"], done["solution"], done["answer"]) == ("Is it 4?", "Adding 1 and 2 gives 3.", "3")
    assert (done["verdict"], done["rewards"]) == (None, [])


@pytest.mark.parametrize(
    ("text", "answer"), [(r"\boxed{\text{no solution}}", r"\text{no solution}"), ("Hm.\nI give up.", None)]
)
def test_final_answer_is_extracted_without_an_expected_answer(client, solvers, monkeypatch, text, answer):
    stub_generation(monkeypatch, solvers["run"], text).set()
    assert post_problem(client).json()["answer"] == answer


@pytest.mark.parametrize(("expected", "status", "accuracy"), [(0.5, "correct", 1), ("2", "wrong", 0)])
def test_expected_answer_adds_verdict_and_reward_scores(client, solvers, monkeypatch, expected, status, accuracy):
    stub_generation(monkeypatch, solvers["run"], r"\boxed{\frac12}").set()
    result = post_problem(client, expected=expected).json()
    assert (result["answer"], result["verdict"]["status"], result["reward"]) == (r"\frac12", status, None)
    assert [(line["name"], line["score"], line["note"]) for line in result["rewards"]] == [
        ("accuracy", accuracy, None),
        ("boxed_format", 1, None),
        ("varied", None, "not run without --trust-rewards: it runs a Python file"),
        ("think_format", None, "not run: its gate is varied"),
    ]


def test_reward_file_runs_only_when_trusted_or_named(run, monkeypatch):
    def compute_total(**options):
        solver = load_test_solvers(run, **options)["run"]
        request = solver.prepare_request(SolveRequest(problem="1+2", expected="3"))
        monkeypatch.setattr(solver, "tokenizer", make_byte_tokenizer())
        episode, grades = solver.grade_completion(request, Completion(solver.tokenizer.encode("3.0"), [0.0] * 3))
        assert (episode.text, episode.is_truncated, grades["reward"] in (None, episode.reward)) == ("3.0", True, True)
        return grades["reward"]

    marker_file = run.parent / "custom.ran"
    marker_file.unlink()
    assert (compute_total(), marker_file.exists()) == (None, False)
    assert (compute_total(trust=True), marker_file.exists()) == (0.5 + 3, True)
    assert compute_total(rewards=[f"{run.parent}/custom.py:varied"]) == 3


def test_concurrent_requests_get_their_result_or_status_503(client, solvers, monkeypatch):
    def post_numbered_problem(number):
        return post_problem(client, f"{number}+1", model=names[number % 2], seed=number)

    names, may_start = ["run", "run (start)"], threading.Event()
    alone = [post_numbered_problem(number).json() for number in range(20)]
    for name in names:
        block_polling(monkeypatch, solvers[name].engine, may_start)
    with ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(post_numbered_problem, number) for number in range(20)]
        wait_until(lambda: sum(call.done() for call in calls) == 20 - CAPACITY)
        may_start.set()
    responses = [call.result() for call in calls]
    assert sorted(response.status_code for response in responses) == [200] * CAPACITY + [503] * (20 - CAPACITY)
    for response, expected in zip(responses, alone, strict=True):
        assert response.json() == expected if response.is_success else "busy" in response.json()["error"]


def test_disconnect_aborts_running_and_waiting_requests(client, solvers, monkeypatch):
    stub_generation(monkeypatch, solvers["run"], "without end")
    with ExitStack() as stack:
        responses = [stack.enter_context(open_stream(client)) for _ in range(CAPACITY)]
        wait_until(lambda: get_queue_status(client)["running"] == MAX_RUNNING)
        assert (post_problem(client).status_code, client.get("/").status_code) == (503, 200)
        responses[-1].close()
        wait_until(
            lambda: get_queue_status(client) == {"taken": CAPACITY - 1, "running": MAX_RUNNING, "places": CAPACITY}
        )
        responses[0].close()  # a waiting request must replace it
        wait_until(
            lambda: get_queue_status(client) == {"taken": CAPACITY - 2, "running": MAX_RUNNING, "places": CAPACITY}
        )
    wait_until(lambda: get_queue_status(client)["taken"] == 0)
    with pytest.raises(httpx.ReadTimeout):
        client.post("/api/solve", json={"problem": "not streamed"}, timeout=0.2)
    wait_until(lambda: get_queue_status(client)["taken"] == 0)
    wait_until(lambda: not solvers["run"].engine.pending_ids)
    assert post_problem(client, model="run (start)").is_success


def test_concurrent_requests_to_one_model_share_decoding_steps(solvers, monkeypatch):
    solver, may_start, batch_sizes = solvers["run (start)"], threading.Event(), []
    block_polling(monkeypatch, solver.engine, may_start)
    request = solver.prepare_request(SolveRequest(problem="1+2", temperature=0, max_tokens=8))
    head = solver.model.get_output_embeddings()
    with closing(RequestQueue()) as queue, head.register_forward_hook(lambda _, __, out: batch_sizes.append(len(out))):
        handles = [queue.submit_request(solver.engine, request.engine_request, request.sampling) for _ in range(6)]
        may_start.set()
        assert len({tuple(handle.result.result(60).token_ids) for handle in handles}) == 1
    assert max(batch_sizes) == MAX_RUNNING


def test_generation_error_is_reported_and_the_server_continues(client, solvers, monkeypatch):
    def raise_error(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(solvers["run"].engine, "poll_results", raise_error)
    assert (post_problem(client).status_code, post_problem(client).json()) == (
        500,
        {"error": "run failed: out of memory"},
    )
    assert json.loads(post_problem(client, stream=True).text.splitlines()[-1])["event"] == "error"
    assert solvers["run"].engine.pending_count == 0
    assert post_problem(client, model="run (start)").is_success


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"problem": " "}, 400, "problem: String should have at least 1"),
        ({"problem": "1" * (MAX_PROBLEM_CHARACTERS + 1)}, 400, "at most 8000 characters"),
        ({"problem": "1" * MAX_BODY_BYTES}, 413, "8,388,608 bytes"),
        ({"problem": "1" * 1024}, 400, "context length of run is 1,024"),
        ({"max_tokens": 1024}, 400, "max_tokens can be at most"),
        ({"temperature": -1}, 400, "temperature"),
        ({"expected": r"\boxed{}"}, 400, "is empty"),
        ({"image": "picture.png"}, 400, "image: String should match"),
        ({"image": "data:image/png;base64,AAAA"}, 400, "an image is none of PNG"),
        ({"image": encode_data_url(make_image("red"))}, 400, "cannot be shown"),
        ({"promt": "1"}, 400, "promt"),
        ({"model": "some/other"}, 404, "The models are: run, run (start)"),
    ],
)
def test_invalid_request_error_names_the_cause(client, fields, status, message):
    response = post_problem(client, **fields)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_vision_model_receives_the_image(tiny):
    with (
        start_solver_server(load_test_solvers(tiny("idefics3"))) as address,
        httpx.Client(base_url=address, trust_env=False) as client,
    ):
        red, again, blue = (
            post_problem(client, image=encode_data_url(make_image(color)), temperature=0, max_tokens=12).json()
            for color in ("red", "red", "blue")
        )
        assert "<image>" in red["prompt"] and red["text"] == again["text"] != blue["text"]
        assert (
            client.get("/api/status").json()["models"][0]["images"]
            and "<image>" not in post_problem(client).json()["prompt"]
        )


def test_body_must_be_json(client):
    assert client.post("/api/solve", content='{"problem": "1"}').status_code == 415
    invalid = client.post("/api/solve", content="{", headers={"Content-Type": "application/json"})
    assert (invalid.status_code, invalid.json()["error"][:22]) == (400, "The body: Invalid JSON")


def test_default_max_tokens_is_reduced_to_fit_the_context(tiny):
    (solver,) = load_test_solvers(tiny()).values()
    request = solver.prepare_request(SolveRequest(problem="1" * 1000))
    assert len(request.prompt.token_ids) + request.sampling.max_tokens == 1024
    assert request.prompt.token_ids == make_tokenizer().encode(f"u:{'1' * 1000}\na:")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "lab.test"}, 200),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(client, headers, status):
    page = client.get("/", headers=headers)
    assert page.status_code == client.post("/api/solve", json={"problem": "1"}, headers=headers).status_code == status
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")


def test_serve_command_reports_start_up_errors(run, tmp_path, capsys, monkeypatch):
    def run_failing_command(*arguments):
        assert main(["serve", *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert "There is no run directory or model directory" in run_failing_command(tmp_path / "missing")
    assert "Cannot load the model" in run_failing_command(tmp_path, "--port", 0)
    assert "Give each run or model as a positional argument" in run_failing_command(f"model.name={run}")
    with create_listener("127.0.0.1", 0) as listener:
        assert "Address already in use" in run_failing_command(run, "--port", listener.getsockname()[1])
    monkeypatch.setitem(sys.modules, "latex2mathml", None)
    assert "-m pip install 'flask>=3.1' 'latex2mathml>=" in run_failing_command(run)


def test_serve_command_listens_on_loopback_until_sigterm(run):
    start = "import sys; from grpo.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", start, "serve", run, "--port", "0", "eval.max_tokens=3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            models = httpx.get(f"{address}/api/status", trust_env=False).json()["models"]
            assert [(model["name"], model["max_tokens"]) for model in models] == [("run", 3), ("run (start)", 3)]
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
