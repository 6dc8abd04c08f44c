"""Measure the solver server's latency and throughput from a local client.

python -m benchmarks.solver RUN_OR_MODEL...
"""

import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from grpo.solver.app import EXAMPLES
from grpo.solver.rendering import IncrementalRenderer

STEP_TEMPLATE = (
    "Then we subtract, so that $3x = {n}$ and \\(x = \\frac{{{n}}}{{3}}\\). **Check** it against the problem.\n\n"
)


def measure_first_token(client: httpx.Client, model: str, problem: str) -> tuple[float, float]:
    """Return the time to first token in seconds, and the tokens per second after it."""
    body = {"model": model, "problem": problem, "stream": True, "max_tokens": 64, "seed": 0}
    start_time = time.perf_counter()
    with client.stream("POST", "/api/solve", json=body) as response:
        events = [(time.perf_counter() - start_time, json.loads(line)) for line in response.iter_lines()]
    (first_time, first_event), (last_time, last_event) = events[1], events[-1]
    return first_time, (last_event["tokens"] - first_event["tokens"]) / (last_time - first_time)


def measure_concurrent_requests(client: httpx.Client, model: str) -> None:
    def send_request(number: int) -> httpx.Response:
        body = {"model": model, "problem": f"What is {number} + 38?", "max_tokens": 64, "seed": number}
        return client.post("/api/solve", json=body)

    with ThreadPoolExecutor(20) as pool:
        responses = dict(enumerate(pool.map(send_request, range(20))))
    answered = {number: response for number, response in responses.items() if response.is_success}
    rejection_seconds = [
        response.elapsed.total_seconds() for response in responses.values() if response.status_code == 503
    ]
    identical_count = sum(response.json() == send_request(number).json() for number, response in answered.items())
    slowest = max(response.elapsed.total_seconds() for response in answered.values())
    print(
        f"20 concurrent: {len(answered)} answered within {slowest:.1f} s, {identical_count} equal to a serial request"
    )
    print(f"               {len(rejection_seconds)} got status 503 within {max(rejection_seconds, default=0):.2f} s")


def measure_disconnect(client: httpx.Client, model: str) -> None:
    body = {"model": model, "problem": "Write a long story.", "stream": True, "max_tokens": 512, "seed": 0}
    with client.stream("POST", "/api/solve", json=body) as response:
        next(line for line in response.iter_lines() if json.loads(line)["event"] == "text")
        start_time = time.perf_counter()
    while client.get("/api/status").json()["queue"]["taken"]:
        time.sleep(0.005)
    print(f"a disconnect frees its queue slot in {time.perf_counter() - start_time:.2f} s")


def measure_rendering() -> None:
    text, renderer, times = "".join(STEP_TEMPLATE.format(n=n) for n in range(400)), IncrementalRenderer(), []
    for end in range(0, len(text), 8):
        start_time = time.perf_counter()
        renderer.update(text[:end])
        times.append(1000 * (time.perf_counter() - start_time))
    early, late = statistics.fmean(times[100:300]), statistics.fmean(times[-200:])
    print(f"rendering an update of {len(text):,} characters: {early:.2f} ms at the start, {late:.2f} ms at the end")


def main() -> None:
    script = "import sys; from grpo.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "serve", *sys.argv[1:], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())[0]
            with httpx.Client(base_url=address, timeout=600, trust_env=False) as client:
                models = [model["name"] for model in client.get("/api/status").json()["models"]]
                for model in models:
                    latencies, rates = zip(
                        *(measure_first_token(client, model, problem) for problem, _ in EXAMPLES.values()), strict=True
                    )
                    rate = statistics.median(rates)
                    print(
                        f"{model}: first token in {min(latencies):.2f} to {max(latencies):.2f} s, "
                        f"then {rate:.0f} tokens/s"
                    )
                for size in (1000, 8000):
                    latency, _ = measure_first_token(
                        client, models[0], ("A train travels 40 miles in an hour. " * 300)[:size]
                    )
                    print(f"{models[0]}: first token after {size:,} characters in {latency:.2f} s")
                measure_concurrent_requests(client, models[-1])
                measure_disconnect(client, models[-1])
        finally:
            server.terminate()
    measure_rendering()


if __name__ == "__main__":
    main()
