"""CUDA graphs for decoding, where launching a step's thousand small kernels takes longer than running them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class CudaGraphRunner:
    """Captures one graph for each row count, and replays it."""

    def __init__(self) -> None:
        self._captured: dict[int, tuple[list[Tensor], Callable[[], Tensor]]] = {}  # by row count
        self._memory_pool: Any = None

    def run_step(self, step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `step(*inputs)`, where the first input is [rows].

        `step` must be idempotent. It runs as Python only when the shapes differ from the last ones with that row
        count, so any other tensor that it reads may be reallocated only together with a change of those shapes.
        """
        row_count = len(inputs[0])
        static_inputs = self._captured[row_count][0] if row_count in self._captured else []
        if [tensor.shape for tensor in static_inputs] != [tensor.shape for tensor in inputs]:
            static_inputs = [tensor.clone() for tensor in inputs]
            self._captured[row_count] = static_inputs, self._capture_graph(step, static_inputs)
        torch._foreach_copy_(static_inputs, list(inputs))
        return self._captured[row_count][1]()

    def _capture_graph(self, step: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[[], Tensor]:
        step(*inputs)  # warm-up: libraries initialize in their first call, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # restores the current stream if the capture fails
            torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"),  # NCCL runs other threads
        ):
            output = step(*inputs)
        self._memory_pool = graph.pool()  # shared, since graphs never run concurrently

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph
