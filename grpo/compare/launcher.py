"""Launcher of a grid's runs. Each runs in its own processes, which isolates its memory and its failures."""

import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from grpo.compare import ARGUMENTS_VARIABLE
from grpo.compare.grid import RunSpec
from grpo.config.secrets import redact_argument
from grpo.errors import InputError
from grpo.run.diagnostics import SCORE_FORMATS, get_score_metric
from grpo.run.directory import is_run_complete, read_state
from grpo.run.signals import StopRequest
from grpo.run.unseen_metrics import select_unseen_metrics
from rewards.workers import count_available_cores
from rollouts.vllm.server_addresses import is_url, parse_gpu_indices

log = logging.getLogger(__name__)
Environment = dict[str, str]


@dataclass(frozen=True)
class _ActiveRun:
    spec: RunSpec
    process: subprocess.Popen
    environment: Environment


def has_ended(spec: RunSpec) -> bool:
    """Return whether the run is complete or has diverged. A diverged run is not retried, as it would diverge again."""
    path = spec.directory / "summary.json"
    return path.exists() and (read_state(path)["status"].startswith("diverged") or is_run_complete(spec.recipe))


def format_shell_command(spec: RunSpec, gpus_per_run: int) -> str:
    """Return the shell command that trains the run, with its credentials redacted."""
    arguments = list(map(redact_argument, spec.arguments))
    if arguments != spec.arguments:
        log.warning("Credentials are redacted in these commands. To run them as printed, move those to a recipe file.")
    command = ["grpo", "train", *arguments]
    if (rank_count := _count_learner_ranks(spec, gpus_per_run)) > 1:
        command = ["torchrun", "--standalone", f"--nproc-per-node={rank_count}", "--no-python", *command]
    return shlex.join(command)


def run_grid(specs: Sequence[RunSpec], job_count: int | None, gpus_per_run: int) -> list[str]:
    """Train the runs that have not ended, and return a message for each that failed.

    On a signal, the active runs get SIGTERM, so that they save a checkpoint.
    """
    pending = deque(spec for spec in specs if not has_ended(spec))
    print(f"{len(specs)} runs, of which {len(specs) - len(pending)} have ended.", flush=True)
    idle_environments = _build_job_environments(pending, job_count, gpus_per_run) if pending else []
    active: list[_ActiveRun] = []
    failures, stop_request = [], StopRequest()
    try:
        with stop_request.handle_signals():
            while pending or active:
                while pending and idle_environments:
                    active.append(_start_run(pending.popleft(), idle_environments.pop(), gpus_per_run))
                time.sleep(0.1)
                stop_request.raise_if_requested()
                for run in [run for run in active if run.process.poll() is not None]:
                    active.remove(run)
                    idle_environments.append(run.environment)
                    outcome = f"{run.spec.directory.name}: {_format_outcome(run)}"
                    if not has_ended(run.spec):
                        failures.append(outcome)
                    print(f"[{len(specs) - len(pending) - len(active)}/{len(specs)}] {outcome}", flush=True)
    finally:
        for run in active:
            run.process.send_signal(signal.SIGTERM)
        for run in active:
            run.process.wait()
    return failures


def _count_learner_ranks(spec: RunSpec, gpus_per_run: int) -> int:
    """Return the GPUs that remain after those of the vLLM servers that the run starts."""
    server_gpu_count = sum(len(parse_gpu_indices(server)) for server in spec.recipe.rollout.servers)
    if server_gpu_count >= gpus_per_run:
        raise InputError(
            f"rollout.servers uses {server_gpu_count} GPUs, so --gpus-per-run={gpus_per_run} leaves none for the "
            f"learner. Set it to at least {server_gpu_count + 1}."
        )
    return gpus_per_run - server_gpu_count


def _build_job_environments(specs: Sequence[RunSpec], job_count: int | None, gpus_per_run: int) -> list[Environment]:
    """Return the environment variables of each concurrent job, which assign its GPUs and its thread count."""
    import torch

    gpu_count = torch.cuda.device_count() if any(spec.recipe.model.device != "cpu" for spec in specs) else 0
    if 0 < gpu_count < gpus_per_run:
        raise InputError(f"--gpus-per-run={gpus_per_run} exceeds the {gpu_count} visible GPUs.")
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    starts = range(0, gpu_count - gpus_per_run + 1, gpus_per_run)
    gpu_sets = [",".join(visible_gpus[start : start + gpus_per_run]) for start in starts]
    if any(is_url(server) for spec in specs for server in spec.recipe.rollout.servers):
        if job_count not in (None, 1):
            raise InputError(f"A URL in rollout.servers serves one run at a time, so --jobs={job_count} must be 1.")
        job_count = 1
    job_count = min(job_count or len(gpu_sets) or 1, len(specs))
    environment = dict(os.environ) | {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    if (process_count := job_count * gpus_per_run) > 1:
        environment.setdefault("OMP_NUM_THREADS", str(max(1, count_available_cores() // process_count)))
    if not gpu_sets:
        return [environment] * job_count
    return [environment | {"CUDA_VISIBLE_DEVICES": gpu_sets[index % len(gpu_sets)]} for index in range(job_count)]


def _start_run(spec: RunSpec, environment: Environment, gpus_per_run: int) -> _ActiveRun:
    command = [sys.executable]
    if (rank_count := _count_learner_ranks(spec, gpus_per_run)) > 1:
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={rank_count}"]
    command += ["-m", "grpo.cli.child", str(os.getpid())]
    variables = environment | {ARGUMENTS_VARIABLE: json.dumps(spec.arguments)}
    spec.directory.mkdir(parents=True, exist_ok=True)
    with (spec.directory / "output.log").open("a") as output:
        process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    return _ActiveRun(spec, process, environment)


def _format_outcome(run: _ActiveRun) -> str:
    if not has_ended(run.spec):
        log_path = run.spec.directory / "output.log"
        errors = [line for line in log_path.read_text(errors="replace").splitlines() if line.startswith("error: ")]
        reason = errors[-1].removeprefix("error: ") + " " if errors else ""
        return f"failed with status {run.process.returncode}. {reason}See {log_path}"
    summary = read_state(run.spec.directory / "summary.json")
    (result,) = select_unseen_metrics([summary["eval_after"] or {}])
    if metric := get_score_metric([result]):
        return f"{summary['status']}, with held-out {metric} {result[metric]:{SCORE_FORMATS[metric]}}"
    return summary["status"]
