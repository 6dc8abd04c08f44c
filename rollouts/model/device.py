"""Select the device and the compute dtype, and manage device memory."""

import ctypes
import os
import platform
from dataclasses import dataclass

import psutil
import torch

from rollouts.errors import ModelError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
DEFAULT_POOL_ID = (0, 0)  # of PyTorch's CUDA allocator


@dataclass(frozen=True)
class Hardware:
    """The device and the compute dtype of this process."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context, which is disabled in fp32.

        Its cache is off: that would hold a 16-bit copy of all trained weights even with activation checkpointing.
        """
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def retain_freed_memory(self) -> None:
        """Stop glibc from returning large blocks to the system, which costs page faults in every micro-batch."""
        if self.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            for option, value in {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}.items():
                ctypes.CDLL(None).mallopt(option, value)

    def get_free_memory(self) -> int:
        """Return the number of bytes available for new tensors."""
        if self.device.type != "cuda":
            return psutil.virtual_memory().available
        # Free blocks in a private pool, such as a CUDA graph's or a sleeping vLLM's, cannot hold other tensors.
        cached_bytes = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == (self.device.index or 0) and tuple(segment["segment_pool_id"]) == DEFAULT_POOL_ID
        )
        return torch.cuda.mem_get_info(self.device)[0] + cached_bytes


def select_hardware(device: str = "auto", dtype: str = "auto") -> Hardware:
    """Return the device and dtype for this rank. "auto" selects the fastest that the machine supports."""
    if device == "auto":
        use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        device = "cuda" if torch.cuda.is_available() and not use_cpu else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise ModelError("model.device is cuda, but PyTorch sees no CUDA device. Set model.device=cpu.")
    if device == "cuda":
        index = int(os.environ.get("LOCAL_RANK", "0"))
        if index >= torch.cuda.device_count():
            raise ModelError(
                f"There are more processes than the {torch.cuda.device_count()} GPUs. Lower --num_processes."
            )
        device = f"cuda:{index}"
        torch.cuda.set_device(device)
    return Hardware(torch.device(device), getattr(torch, _select_fastest_dtype(device) if dtype == "auto" else dtype))


def _select_fastest_dtype(device: str) -> str:
    if device != "cpu":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if has_cpu_bf16() else "float32"


def has_cpu_bf16() -> bool:
    """Return whether this CPU has native bf16 matrix multiplication."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def copy_to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to `device` without the synchronization that a blocking copy causes."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def round_up_to_bucket(size: int, step: int, sizes_per_doubling: int = 8) -> int:
    """Round `size` up to one of few values, as each distinct shape needs its own kernel, CUDA graph or call."""
    step = max(step, 2 ** (size.bit_length() - 1) // sizes_per_doubling)
    return -(-size // step) * step
