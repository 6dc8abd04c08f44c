"""Names a CPU or a GPU, and measures its memory bandwidth."""

import math
import platform
import re
from pathlib import Path

import torch

from benchmarks.speed.timing import read_clock

BANDWIDTH_BYTES = 2**30  # far more than any cache holds
ROUND_COUNT, ROUND_SECONDS = 3, 0.3


def describe_device(device):
    """Return the name of the GPU, or that of the CPU with the thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text(encoding="utf-8")) if cpu_info.exists() else None
    return f"{match[1] if match else platform.machine()}, {torch.get_num_threads()} threads"


def _measure_call_seconds(function):
    """Return the seconds per call in the fastest of a few rounds of back-to-back calls."""
    function()
    call_count, best_seconds = 1, math.inf
    for _ in range(1 + ROUND_COUNT):  # the first round determines `call_count`
        start_time = read_clock()
        for _ in range(call_count):
            function()
        best_seconds = min(best_seconds, (read_clock() - start_time) / call_count)
        call_count = math.ceil(ROUND_SECONDS / best_seconds)
    return best_seconds


def measure_bandwidth(device):
    """Return the bytes per second that the faster of a sum and a matrix-vector product reads."""
    matrix, vector = torch.ones(BANDWIDTH_BYTES // 4 // 1024, 1024, device=device), torch.ones(1024, device=device)
    return BANDWIDTH_BYTES / min(_measure_call_seconds(matrix.sum), _measure_call_seconds(lambda: matrix @ vector))
