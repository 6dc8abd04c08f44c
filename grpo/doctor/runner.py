"""Runs the checks in worker processes under a shared deadline, and prints their results."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from grpo.config import Recipe, load_recipe
from grpo.config.extras import find_vllm_install_error, list_required_extras
from grpo.doctor.installation import check_devices, check_versions
from grpo.doctor.results import MAX_ERROR_LENGTH, CheckResult, format_error
from grpo.errors import InputError
from rewards.redaction import MARKER
from rollouts.vllm.server_addresses import is_url

TIMEOUT_SECONDS = 115  # for the entire command
VLLM_RESERVED_SECONDS = 40  # remains for the vLLM checks if another group hangs
DEFAULT_RECIPE = {"model": {"name": "/no-model"}, "train": {"steps": 1}}
# By group: its checks in order, and the fix if its process hangs or crashes.
GROUPS = {
    "kernels": (
        (
            "test model",
            "attention kernel",
            "compiled head",
            "RMSNorm kernel",
            "rotary kernel",
            "gate kernel",
            "LoRA sum kernel",
            "paged attention",
            "CUDA graphs",
            "4-bit layers",
        ),
        "Check that `nvidia-smi` responds. GRPO_PLAIN_KERNELS=1 trains without our GPU kernels.",
    ),
    "collectives": (
        ("collectives", "ZeRO update"),
        "Rerun on an idle machine. With several GPUs, try NCCL_P2P_DISABLE=1, which avoids faulty peer-to-peer links.",
    ),
    "vllm": (
        ("vLLM start", "vLLM sleep", "vLLM wake and sync"),
        "Rerun, because the first start compiles kernels and caches them. If it recurs, set rollout.engine=local.",
    ),
}


def run_checks(recipe_name: str | None, overrides: list[tuple[str, Any]]) -> bool:
    """Print a line for each check, and return whether none failed."""
    started, statuses = time.monotonic(), []
    recipe = load_recipe(recipe_name or DEFAULT_RECIPE, overrides)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("Run `grpo doctor` without a launcher. It starts one process for each GPU itself.")
    for result in _iterate_results(recipe, started + TIMEOUT_SECONDS):
        print(result.format_line(), flush=True)
        statuses.append(result.status)
    counts = f"{statuses.count('ok')} ok, {statuses.count('skip')} skipped, {statuses.count('FAIL')} failed"
    print(f"{counts}, in {time.monotonic() - started:.0f} s")
    return "FAIL" not in statuses


def _iterate_results(recipe: Recipe, deadline: float) -> Iterator[CheckResult]:
    stages = list(recipe.stages.values()) or [recipe]
    yield from check_versions({extra for stage in stages for extra in list_required_extras(stage)})
    try:
        result, gpu_count = check_devices()
    except Exception as error:  # a broken torch build raises ImportError, OSError or RuntimeError
        yield CheckResult("devices", "FAIL", format_error(error), "Reinstall grpo-toolkit in a new environment.")
        return
    if recipe.model.device == "cuda" and not gpu_count:
        yield CheckResult("devices", "FAIL", f"model.device is cuda; {result.detail}", result.fix or "Set it to auto.")
        return
    yield result

    recipe = next((stage for stage in stages if stage.algorithm.uses_rollouts), stages[0])
    world_size = gpu_count if gpu_count and recipe.model.device != "cpu" else 2
    vllm_skip_reason = _find_vllm_skip_reason(recipe)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-doctor-")))
        world_sizes = {"kernels": 1, "collectives": world_size} | ({} if vllm_skip_reason else {"vllm": 1})
        groups = {name: WorkerGroup(name, size, recipe, directory, stack) for name, size in world_sizes.items()}
        for name, group in groups.items():
            is_before_vllm = name != "vllm" and "vllm" in groups
            yield from group.collect_results(deadline - VLLM_RESERVED_SECONDS if is_before_vllm else deadline)
    if vllm_skip_reason:
        yield CheckResult("vLLM start", "skip", vllm_skip_reason)


def _find_vllm_skip_reason(recipe: Recipe) -> str | None:
    if recipe.rollout.engine == "local":
        return "rollout.engine is local"
    if recipe.rollout.servers and all(map(is_url, recipe.rollout.servers)):
        return "the recipe's servers run elsewhere, so run `grpo doctor` on their hosts"
    return "needs vllm" if find_vllm_install_error() else None


class WorkerGroup:
    """One process for each rank of a group of checks. They are killed when `stack` closes."""

    def __init__(self, name: str, world_size: int, recipe: Recipe, directory: Path, stack: ExitStack) -> None:
        self._name, self._processes = name, list[subprocess.Popen]()
        self._directories = [directory / f"{name}-{rank}" for rank in range(world_size)]
        stack.callback(self._kill_processes)
        settings = recipe.model_dump(mode="json", include={"model", "lora", "rollout", "train"})
        for section, key in (("rollout", "vllm"), ("train", "zero_options")):
            settings[section][key] = {
                option: value for option, value in settings[section][key].items() if not MARKER.search(repr(value))
            }
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
        if name != "kernels":  # only that group needs to compile the GPU kernels
            environment["GRPO_PLAIN_KERNELS"] = "1"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        environment |= {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        for rank, rank_directory in enumerate(self._directories):
            rank_directory.mkdir()
            (rank_directory / "recipe.json").write_text(json.dumps(settings))
            with (rank_directory / "log").open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "grpo.doctor.worker", name, rank_directory],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    start_new_session=True,
                )
            self._processes.append(process)

    def collect_results(self, deadline: float) -> Iterator[CheckResult]:
        """Wait for the workers, and yield each check's result, which is a failure if it failed on any rank.

        A crash or a timeout is attributed to the first check that has no result.
        """
        for process in self._processes:
            assert process.stdin is not None
            process.stdin.close()
        while time.monotonic() < deadline and not self._has_exited():
            time.sleep(0.1)
        interruption = self._describe_interruption()
        self._kill_processes()
        results: dict[str, CheckResult] = {}
        for path in (directory / "results.jsonl" for directory in self._directories):
            if not path.exists():
                continue
            for line in path.read_text().splitlines():
                result = CheckResult(**json.loads(line))
                if result.name not in results or (result.status == "FAIL" != results[result.name].status):
                    results[result.name] = result
        yield from results.values()
        names, fix = GROUPS[self._name]
        if interruption and (missing := [name for name in names if name not in results]):
            yield CheckResult(missing[0], "FAIL", interruption, fix)

    def _has_exited(self) -> bool:
        """Return whether all ranks have exited, or one has crashed, which would block the others."""
        statuses = [process.poll() for process in self._processes]
        return None not in statuses or any(statuses)

    def _describe_interruption(self) -> str | None:
        for process, directory in zip(self._processes, self._directories, strict=True):
            if status := process.returncode:
                lines = (directory / "log").read_text(errors="replace").strip().splitlines() or ["no output"]
                last_error = next((line for line in reversed(lines) if "Error" in line), lines[-1])
                return f"its process exited with status {status}: {last_error[:MAX_ERROR_LENGTH]}"
        return None if self._has_exited() else "no result within the time limit"

    def _kill_processes(self) -> None:
        while self._processes:
            process = self._processes.pop()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the process group includes compiler subprocesses
            process.wait()
