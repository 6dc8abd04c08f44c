"""The weight sync by broadcast, from the learner to the servers' workers: NCCL between GPUs, and Gloo between CPUs."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from rollouts.model.weights import NamedTensors

HEADER_BYTES = 1024
CLEAN_UP_ONLY = "2"  # NCCL's watchdog aborts the communicator, and leaves the process running


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    previous, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


class WeightBroadcastGroup:
    """A separate process group, since each side already has a default one. The learner is rank 0."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, device: torch.device, timeout: timedelta) -> None:
        self._store, self._device = store, device
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            # By default NCCL's watchdog kills the process on an error, before the run can save a checkpoint.
            with _set_environment_variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", CLEAN_UP_ONLY):
                self._group = dist.ProcessGroupNCCL(store, rank, world_size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, world_size, timeout)
        self._broadcast_header(None)  # NCCL connects in its first collective, which `abort` cannot interrupt

    @classmethod
    def create_group(
        cls, listener: socket.socket, world_size: int, device: torch.device, timeout_seconds: float
    ) -> Self:
        """Create the group as rank 0, with its store on `listener`."""
        host, port = listener.getsockname()[:2]
        timeout, descriptor = timedelta(seconds=timeout_seconds), listener.detach()
        store = dist.TCPStore(host, port, world_size, True, timeout, master_listen_fd=descriptor, use_libuv=False)
        return cls(store, 0, world_size, device, timeout)

    @classmethod
    def join_group(
        cls, host: str, port: int, rank: int, world_size: int, device: torch.device, timeout_seconds: float
    ) -> Self:
        """Join the group whose store listens on `host` and `port`."""
        timeout = timedelta(seconds=timeout_seconds)
        store = dist.TCPStore(host, port, world_size, False, timeout, use_libuv=False)
        return cls(store, rank, world_size, device, timeout)

    def send_tensors(self, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
        """Broadcast each named tensor in `dtype`, and then an end marker."""
        for name, tensor in tensors:
            self._broadcast_header([name, list(tensor.shape)])
            self._broadcast_tensor(tensor.to(self._device, dtype).contiguous())
        self._broadcast_header(None)

    def receive_tensors(self, dtype: torch.dtype) -> NamedTensors:
        """Yield the tensors of one `send_tensors` call."""
        while header := self._broadcast_header(None):
            name, shape = header
            yield name, self._broadcast_tensor(torch.empty(shape, dtype=dtype, device=self._device))

    def abort(self) -> None:
        """Make the current and all later broadcasts fail. Any thread may call this."""
        self._group.abort()

    def _broadcast_header(self, content: list | None) -> list | None:
        """Return the `content` of rank 0."""
        encoded = list(json.dumps(content).encode().ljust(HEADER_BYTES))
        received = self._broadcast_tensor(torch.tensor(encoded, dtype=torch.uint8, device=self._device))
        return json.loads(bytes(received.tolist()))

    def _broadcast_tensor(self, tensor: Tensor) -> Tensor:
        self._group.broadcast(tensor, 0).wait()
        return tensor
