"""System metrics of a step: peak memory and GPU utilization."""

import resource
import statistics
import threading
from contextlib import suppress

import torch


class SystemMonitor:
    """Polls the utilization of a CUDA device from a background thread."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._readings, self._closed = device, list[int](), threading.Event()
        if device.type == "cuda":
            threading.Thread(target=self._poll_gpu_utilization, daemon=True).start()

    def _poll_gpu_utilization(self) -> None:
        with suppress(Exception):  # NVML gives no reading on some GPUs, such as MIG slices
            while not self._closed.wait(0.5):
                self._readings.append(torch.cuda.utilization(self._device))

    def read_metrics(self) -> dict[str, float]:
        """Return this process's peak memory, and the mean GPU utilization since the previous call."""
        if self._device.type != "cuda":
            return {"system/peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
        readings, self._readings = self._readings, []
        utilization = {"system/gpu_use": statistics.fmean(readings) / 100} if readings else {}
        return {"system/peak_gib": torch.cuda.max_memory_allocated(self._device) / 2**30} | utilization

    def close(self) -> None:
        """Stop the polling thread."""
        self._closed.set()
