"""A vLLM server subprocess. It listens on loopback by default, and exits with its parent process."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import torch

from rollouts.errors import ModelError
from rollouts.vllm.config import VllmConfig, get_environment_defaults
from rollouts.vllm.server_addresses import parse_gpu_indices

GPU_MEMORY_FRACTION = 0.8  # of each GPU; the weight sync needs the rest
DRAIN_TIMEOUT = 5  # seconds to wait for the last output of a server that has exited

# The leader of the server's process group. Its stdin closes when the parent exits, even by SIGKILL.
_SUPERVISOR_SCRIPT = """
import os, signal, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (server.wait(), os.killpg(0, signal.SIGKILL))).start()
sys.stdin.read()
os.killpg(0, signal.SIGKILL)
"""
_LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "GROUP_",
    "ROLE_",
)


def get_visible_gpu_indices(server: str) -> list[int]:
    """Return the GPU indices of a `rollout.servers` entry. Raises `ModelError` if one of them does not exist."""
    indices = parse_gpu_indices(server)
    if indices and max(indices) >= torch.cuda.device_count():
        raise ModelError(
            f"There is no cuda:{max(indices)}: this process sees {torch.cuda.device_count()} GPUs, counted from 0."
        )
    return indices


class ServerProcess:
    """Starts a server on construction, without waiting for it to be ready."""

    def __init__(
        self, config: VllmConfig, devices: str, log_path: Path | None, host: str = "127.0.0.1", port: int = 0
    ) -> None:
        """`devices` is "cpu" or, for example, "cuda:2,3" in this process's numbering, for tensor parallelism of 2."""
        device_type, indices = devices.partition(":")[0], get_visible_gpu_indices(devices)
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
        variables |= get_environment_defaults(device_type) | {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        }
        if host == "127.0.0.1":
            variables.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if indices:
            visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(
                visible_ids.split(",")[i] if visible_ids else str(i) for i in indices
            )
        variables.pop("VLLM_API_KEY", None)  # it would reject our client, and not protect the weight endpoints
        try:
            with socket.create_server((host, port)) as probe:
                port = probe.getsockname()[1]
        except (OSError, OverflowError) as error:
            raise ModelError(
                f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
            ) from None
        defaults = {"gpu_memory_utilization": GPU_MEMORY_FRACTION} if indices else {}
        arguments = (
            defaults | config.build_engine_arguments(device_type, len(indices) or 1) | {"host": host, "port": port}
        )
        arguments["enable_scale_out"] = True  # enables the endpoint that takes and returns token ids
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.launchers.api_server.entry", *_format_flags(arguments)]
        self.url, self._log_path = f"http://{host}:{port}", log_path
        output = log_path.open("w", encoding="utf-8") if log_path else None
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-c", _SUPERVISOR_SCRIPT, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,  # Ctrl-C must reach only the learner, which then saves a checkpoint
        )
        self._output_thread = threading.Thread(
            target=_copy_output, args=(self._supervisor, output, config.redact), daemon=True
        )
        self._output_thread.start()

    def read_exit_log(self) -> str | None:
        """Return a message with the last 5 error lines of the server log, or None if the process is still running."""
        if self._supervisor.poll() is None:
            return None
        self._output_thread.join(DRAIN_TIMEOUT)
        lines = self._log_path.read_text(errors="replace").splitlines() if self._log_path else []
        errors = [line for line in lines if "Error" in line or "error:" in line]
        return "\n".join([f"It has exited. From its log, {self._log_path}:", *(errors or lines)[-5:]])

    def wait(self) -> None:
        """Wait for the server to exit, and for its remaining output."""
        self._supervisor.wait()
        self._output_thread.join(DRAIN_TIMEOUT)

    def stop(self) -> None:
        """Kill the server's process group, and wait for it to exit."""
        if self._supervisor.poll() is None:
            os.killpg(self._supervisor.pid, signal.SIGKILL)
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        self.wait()


def _copy_output(process: subprocess.Popen, log: IO[str] | None, redact: Callable[[str], str]) -> None:
    """Copy to `log`, or to stderr if that is None. Reading continues after a write error, or the server would block."""
    assert process.stdout is not None
    with suppress(OSError), process.stdout, log or nullcontext(sys.stderr) as output:
        for line in process.stdout:
            with suppress(OSError):
                print(redact(line.decode(errors="replace")), end="", file=output, flush=True)


def _format_flags(arguments: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return flags
