"""Distributed training: the process group, and collectives over Python objects. With one process they are no-ops."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from grpo.errors import USER_ERRORS, StopRequested, TrainingError

INLINE_BYTES = 1024  # of each rank's message in `all_gather`, which is enough for most to need one collective
LENGTH_BYTES = 8


@dataclass
class DistributedContext:
    """This process's rank, and the collectives. Every rank must call them in the same order."""

    rank: int = 0
    world_size: int = 1
    group: Any = None  # Gloo, so that messages need no accelerator memory

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    def all_gather[Result](self, value: Result) -> list[Result]:
        """Return each rank's `value`, on every rank.

        The rest of a long message is broadcast, because `all_gather_object` would pad every rank's to the longest.
        """
        if self.world_size == 1:
            return [value]
        payload = pickle.dumps(value)
        own_message = bytearray(len(payload).to_bytes(LENGTH_BYTES) + payload).ljust(INLINE_BYTES)
        heads = [bytearray(INLINE_BYTES) for _ in range(self.world_size)]
        dist.all_gather(list(map(_view_bytes, heads)), _view_bytes(own_message)[:INLINE_BYTES], group=self.group)
        values = []
        for rank, head in enumerate(heads):
            length = LENGTH_BYTES + int.from_bytes(head[:LENGTH_BYTES])
            message = own_message if rank == self.rank else head.ljust(length)
            if length > INLINE_BYTES:
                dist.broadcast(_view_bytes(message)[INLINE_BYTES:], rank, group=self.group)
            values.append(pickle.loads(memoryview(message)[LENGTH_BYTES:length]))
        return values

    def run_on_all_ranks[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Return each rank's result of `function`. If it raises a user error on any rank, every rank raises that."""
        result: Any
        try:
            result = function()
        except (*USER_ERRORS, StopRequested) as error:
            result = error
        results = self.all_gather(result)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def run_on_main_rank[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 only, and return its result, or raise its user error, on every rank."""
        results: list[Any] = self.run_on_all_ranks(lambda: function() if self.is_main_rank else None)
        return results[0]


def _view_bytes(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


@contextmanager
def initialize_distributed(
    device: torch.device, timeout_seconds: float, needs_process_group: bool
) -> Iterator[DistributedContext]:
    """Join the launcher's process group. DeepSpeed and vLLM need one even in a single process."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 and not needs_process_group:
        yield DistributedContext()
        return
    if "WORLD_SIZE" not in os.environ:  # they read these, but nothing listens on that port
        os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if os.environ["MASTER_ADDR"] in ("127.0.0.1", "localhost"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    timeout = timedelta(seconds=timeout_seconds)
    if not dist.is_initialized():
        # The usual store listens on every interface, with no password.
        single_process: Any = (
            {"store": dist.HashStore(), "rank": 0, "world_size": 1} if os.environ["WORLD_SIZE"] == "1" else {}
        )
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout, **single_process)
    context = DistributedContext(dist.get_rank(), dist.get_world_size())
    try:
        context.group = dist.new_group(backend="gloo", timeout=timeout)
        yield context
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise TrainingError(
            f"Another rank died, or was silent for {timeout_seconds:g} s (train.timeout). "
            f"Its own output gives the cause. The last checkpoint is intact. This rank saw: {str(error)[:300]}"
        ) from error
    finally:
        # This ends the group's threads. One that still holds a message when Python exits aborts the process.
        if context.group is not None and dist.is_initialized():
            dist.destroy_process_group(context.group)
        context.group = None
