"""Helpers that start `grpo` in subprocesses, as users do, and compare the resulting runs."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.helpers.models import make_recipe_settings, read_jsonl

ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
}
# Without these, ZeRO-3 keeps a tiny model's parameters gathered, which hides ranks with mismatched collectives.
STRICT_ZERO3 = dict.fromkeys(
    [
        f"stage3_{name}"
        for name in ("max_reuse_distance", "max_live_parameters", "prefetch_bucket_size", "param_persistence_threshold")
    ],
    0,
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_recipe(directory, model, /, **overrides):
    """Write a recipe whose reward has nonzero variance, and uses the global RNG if `noise` is set. Return its path."""
    from grpo.config import dump_recipe_yaml, load_recipe

    (directory / "varied.py").write_text(
        "import random\n"
        "def varied(completion, completion_ids, noise=0):\n"
        "    return sum(completion_ids) % 97 / 97 + noise * random.random()\n"
    )
    settings = {"rewards": [f"{directory}/varied.py:varied"], "train.zero_options": STRICT_ZERO3} | overrides
    (directory / "recipe.yaml").write_text(dump_recipe_yaml(load_recipe(make_recipe_settings(model), settings.items())))
    return directory / "recipe.yaml"


def build_train_command(*arguments, ranks=1, launcher=("--use_deepspeed",), script=ROOT / "launch" / "grpo.py"):
    """Return the command line of a training run, under `accelerate launch` if `ranks` is above 1."""
    if ranks == 1:
        return [BIN_DIRECTORY / "grpo", "train", *arguments]
    topology = ["--num_processes", str(ranks), "--num_machines", "1", "--main_process_port", str(find_free_port())]
    return [BIN_DIRECTORY / "accelerate", "launch", *launcher, *topology, script, *arguments]


def run_process(arguments, status=0, timeout=600):
    """Run a command, assert its exit status, and return its stdout and stderr."""
    result = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, timeout=timeout)
    output = result.stdout + result.stderr
    assert result.returncode == status, output[-6000:]
    return output


def start_process(arguments, log, **environment):
    """Start a command in the background, with its output in the file `log`."""
    with log.open("w") as output:
        return subprocess.Popen(arguments, env=ENVIRONMENT | environment, stdout=output, stderr=output)


def wait_until(condition, process=None, seconds=300):
    """Poll `condition`. Fail after `seconds`, or if `process` exits first."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.002)


def have_exited(processes):
    def has_exited(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_exited, processes))


def count_logged_steps(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def read_deterministic_metrics(run):
    return [
        {name: value for name, value in record.items() if "time" not in name and "system/" not in name}
        for record in read_jsonl(run / "metrics.jsonl")
    ]


def load_final_weights(run):
    (file,) = (run / "model").glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def assert_same_run(run, expected):
    """Assert that two runs have identical metrics, samples, evaluations and final weights."""
    assert read_deterministic_metrics(run) == read_deterministic_metrics(expected)
    assert read_jsonl(run / "samples.jsonl") == read_jsonl(expected / "samples.jsonl")
    evaluations = [json.loads((path / "summary.json").read_text()).get("evals") for path in (run, expected)]
    assert evaluations[0] == evaluations[1]
    assert torch.equal(load_final_weights(run), load_final_weights(expected))


def read_doctor_statuses(output):
    """Return the status of each check that `grpo doctor` printed, by name."""
    return {
        line[5:26].strip(): line[:5].strip() for line in output.splitlines() if line[:5] in ("ok   ", "skip ", "FAIL ")
    }
