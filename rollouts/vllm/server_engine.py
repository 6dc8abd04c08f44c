"""One or more vLLM servers as a rollout engine, and their weight sync. Only the main rank connects to them."""

import logging
import shutil
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import torch

from rollouts.engine import Engine
from rollouts.errors import EngineError
from rollouts.model.weights import ModelWeights, NamedTensors, drain_on_error, drain_tensors, write_tensors
from rollouts.types import Request, RequestResult, SamplingParams
from rollouts.vllm.client import ServerClient
from rollouts.vllm.config import VllmConfig
from rollouts.vllm.server_addresses import is_url
from rollouts.vllm.server_process import ServerProcess
from rollouts.vllm.server_requests import RequestPool
from rollouts.vllm.weight_broadcast import WeightBroadcastGroup

log = logging.getLogger(__name__)


class ServerEngine(Engine):
    """The servers generate from the moment that a request is submitted. Call `connect` first."""

    def __init__(
        self, config: VllmConfig, servers: Sequence[str], directory: Path, timeout: float, is_main_rank: bool
    ) -> None:
        """Each of `servers` is a URL, or devices to start a server on. Logs and weight files go in `directory`."""
        self._config, self._timeout = config, timeout
        # Deleted recursively, so its name must not be one that a user would choose.
        self._sync_directory = directory.resolve() / "sync.grpo.partial"
        self._executor = ThreadPoolExecutor(len(servers), thread_name_prefix="vllm")
        self._broadcast_group: WeightBroadcastGroup | None = None
        self._base_model_names: list[str] = []
        self._adapter_name: str | None = None
        self._has_synced = False
        self.sends_adapter = config.lora_rank is not None  # every rank then sets the main rank's result of `connect`
        self._has_original_base = not any(map(is_url, servers))
        self._clients: list[ServerClient] = []
        if is_main_rank:
            for index, address in enumerate(servers):
                server = address if is_url(address) else ServerProcess(config, address, directory / f"vllm-{index}.log")
                self._clients.append(ServerClient(server, timeout))
        self._requests = RequestPool(config, self._clients)

    def connect(self, device: torch.device, sync_method: str) -> bool:
        """Wait for the servers, validate their settings, and set up the weight sync by `sync_method` (rollout.sync).

        Returns whether the servers take the adapter. Otherwise they receive merged weights.
        """
        self._base_model_names = [client.wait_until_ready() for client in self._clients]
        vocabulary = self._config.vocabulary_arguments
        server_workers = [client.call_workers("grpo_prepare", *vocabulary) for client in self._clients]
        sends_adapter = self.sends_adapter and any(workers[0]["takes_adapters"] for workers in server_workers)
        if self.sends_adapter and not sends_adapter:
            log.info("The servers were started without LoRA layers, so they receive merged weights.")
        required = {
            "dtype": str(self._config.dtype),
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
            "takes_adapters": sends_adapter,
        }
        for client, (worker, *_) in zip(self._clients, server_workers, strict=True):
            for name, value in required.items():
                if worker[name] != value:
                    raise EngineError(
                        f"The vLLM server at {client.url} has {name}={worker[name]}, but this run needs {value}."
                    )
        is_all_cuda = {device.type, *(workers[0]["device"] for workers in server_workers)} == {"cuda"}
        if sync_method == "broadcast" or (sync_method == "auto" and is_all_cuda and not sends_adapter):
            self._create_broadcast_group(device, list(map(len, server_workers)))
        return sends_adapter

    def _create_broadcast_group(self, device: torch.device, worker_counts: list[int]) -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:  # sends nothing: it finds our address on the route
            probe.connect((urlsplit(self._clients[0].url).hostname, 1))
            listener = socket.create_server((probe.getsockname()[0], 0))
        address = listener.getsockname()
        *first_ranks, world_size = accumulate(worker_counts, initial=1)
        calls = [
            self._executor.submit(client.call_workers, "grpo_join", *address, first_rank, world_size, self._timeout)
            for client, first_rank in zip(self._clients, first_ranks, strict=True)
        ]
        self._broadcast_group = _run_with_server_calls(
            calls, lambda: WeightBroadcastGroup.create_group(listener, world_size, device, self._timeout)
        )

    @property
    def pending_count(self) -> int:
        return len(self._requests.pending)

    def submit_request(self, request: Request, sampling: SamplingParams) -> int:
        model_names = [self._adapter_name or name for name in self._base_model_names]
        return self._requests.submit_request(request, sampling, model_names)

    def poll_results(self, block: bool = True) -> list[RequestResult]:
        return self._requests.poll_results(block)

    def abort_request(self, request_id: int) -> None:
        self._requests.abort_request(request_id)

    def update_weights(self, weights: ModelWeights, version: str) -> None:
        """Run the weight sync: pause the servers, send the full weights or the adapter, and resume their requests."""
        if self.sends_adapter and not self._has_synced:  # earlier requests would continue without the adapter
            self.check_idle("The first update_weights")
        # A server given by URL may hold the weights of an earlier run, so it receives the base once even with LoRA.
        needs_base_once = weights.is_quantized or not self._has_original_base
        sends_base = not self.sends_adapter or (needs_base_once and not self._has_synced)
        base, adapter = weights.select_streams(sends_base, self.sends_adapter, self._config.dtype)
        self._has_synced = True
        if not self._clients:
            drain_tensors(chain(base, adapter))
            return
        shutil.rmtree(self._sync_directory, ignore_errors=True)
        name = uuid4().hex  # unique, so that neither the file system nor vLLM can serve a cached version
        with drain_on_error(base, adapter):
            if sends_base:
                self._send_base(base, version, self._sync_directory / f"base-{name}")
            if self.sends_adapter:
                self._send_adapter(adapter, version, self._sync_directory / name)
        self._post_to_servers("/update_weight_version", {"new_version": version})
        self._requests.renew_cache_salt()
        self._post_to_servers("/resume")

    def _pause_generation(self) -> None:
        """Return when no server has a step in flight. Requests keep their KV cache, unless the model takes images."""
        # A reload clears the workers' encoder cache, but not the scheduler's index. Only clear_cache resets both.
        self._post_to_servers(f"/pause?mode=keep&clear_cache={self._config.source.vision is not None}")

    def _send_base(self, tensors: NamedTensors, version: str, directory: Path) -> None:
        if group := self._broadcast_group:
            self._pause_generation()
            calls = [self._executor.submit(client.call_workers, "grpo_load", version, "") for client in self._clients]
            for call in calls:  # NCCL does not detect a dead peer, but the HTTP request to its server fails
                call.add_done_callback(lambda call: group.abort() if call.exception() else None)
            _run_with_server_calls(calls, lambda: group.send_tensors(tensors, self._config.dtype))
        else:
            write_tensors(tensors, directory, self._config.dtype)
            self._pause_generation()
            self._map_clients(lambda client: client.call_workers("grpo_load", version, directory))
            shutil.rmtree(directory)

    def _send_adapter(self, adapter: NamedTensors, version: str, directory: Path) -> None:
        self._config.write_adapter(adapter, directory)
        self._pause_generation()
        if self._adapter_name is None:  # registers the name and the id, which all later versions keep
            self._post_to_servers("/v1/load_lora_adapter", {"lora_name": directory.name, "lora_path": str(directory)})
            self._adapter_name = directory.name
        self._map_clients(lambda client: client.call_workers("grpo_load_adapter", version, directory))

    def _post_to_servers(self, path: str, body: dict[str, Any] | None = None) -> None:
        self._map_clients(lambda client: client.post_json(path, body))

    def _map_clients(self, function: Callable[[ServerClient], Any]) -> list[Any]:
        return list(self._executor.map(function, self._clients))

    def get_weight_versions(self) -> set[str | None]:
        return set(chain(*self._map_clients(lambda client: client.call_workers("grpo_version"))))

    def release_memory(self) -> None:
        """Free nothing, since a server does not share its devices with the learner."""

    def close(self) -> None:
        if self._broadcast_group:
            self._broadcast_group.abort()
        self._requests.close()
        for client in self._clients:
            client.close()
        self._executor.shutdown(wait=False, cancel_futures=True)
        if self._clients:
            shutil.rmtree(self._sync_directory, ignore_errors=True)


def _run_with_server_calls(calls: list[Future], run_collective: Callable[[], Any]) -> Any:
    """Run the learner's side of the collective that the servers run in `calls`. A server's error takes precedence."""
    try:
        result = run_collective()
    except RuntimeError as error:
        for call in calls:
            with suppress(TimeoutError):
                call.result(timeout=5)
        raise EngineError(f"The weight broadcast failed: {error}. Set rollout.sync=files to avoid it.") from error
    for call in calls:
        call.result()
    return result
