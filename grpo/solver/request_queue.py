"""The solver's request queue. One worker thread submits requests to the engines, polls them and aborts them."""

import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rollouts import Completion, Request, SamplingParams

if TYPE_CHECKING:
    from rollouts.local.engine import LocalEngine

MAX_RUNNING = 4
MAX_WAITING = 8
CAPACITY = MAX_RUNNING + MAX_WAITING


class QueueFullError(Exception):
    """The queue is at its capacity. The message is shown to the user."""


@dataclass(eq=False)
class RequestHandle:
    """A queued request for one sample, shared between its HTTP thread and the worker thread."""

    engine: "LocalEngine"
    request: Request
    sampling: SamplingParams
    partial_completion: Completion = field(default_factory=Completion)
    result: Future[Completion] = field(default_factory=Future)
    updated: threading.Event = field(default_factory=threading.Event)  # set after each token, and with the result


class RequestQueue:
    """Runs up to MAX_RUNNING requests, and queues up to MAX_WAITING more in order of arrival."""

    def __init__(self) -> None:
        self._condition = threading.Condition()  # guards the next three attributes
        self._handles: set[RequestHandle] = set()
        self._waiting: deque[RequestHandle] = deque()
        self._is_closed = False
        self._running: dict[RequestHandle, int] = {}  # to the engine's request id; for the worker thread only
        self._worker = threading.Thread(target=self._run_worker, name="solver", daemon=True)
        self._worker.start()

    def __contains__(self, handle: RequestHandle) -> bool:
        return handle in self._handles

    def get_status(self) -> dict[str, int]:
        """Return the `queue` field of /api/status."""
        with self._condition:
            running_count = sum(handle.result.running() for handle in self._handles)
            return {"taken": len(self._handles), "running": running_count, "places": CAPACITY}

    def submit_request(self, engine: "LocalEngine", request: Request, sampling: SamplingParams) -> RequestHandle:
        """Queue a request, which counts against the capacity until `release_request`."""
        handle = RequestHandle(engine, request, sampling)
        handle.result.add_done_callback(lambda _: handle.updated.set())
        with self._condition:
            if self._is_closed:
                raise QueueFullError("The server is shutting down.")
            if len(self._handles) >= CAPACITY:
                raise QueueFullError(
                    f"The server is busy: its queue of {CAPACITY} requests is full. Try again shortly."
                )
            self._handles.add(handle)
            self._waiting.append(handle)
            self._condition.notify()
        return handle

    def release_request(self, handle: RequestHandle) -> None:
        """Remove a request from the queue. If it is running, it is aborted before its next token."""
        with self._condition:
            self._handles.discard(handle)
            if handle in self._waiting:
                self._waiting.remove(handle)
                handle.result.cancel()

    def close(self) -> None:
        """Abort all requests, and wait for the worker thread to exit."""
        with self._condition:
            for handle in list(self._handles):
                self.release_request(handle)
            self._is_closed = True
            self._condition.notify()
        self._worker.join()

    def _run_worker(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._running or self._waiting or self._is_closed)
                if self._is_closed and not self._running:
                    return
                while self._waiting and len(self._running) < MAX_RUNNING:
                    self._start_request(self._waiting.popleft())
            # Each model has a separate engine. They step in turn, since they share the cores or the GPU.
            for engine in dict.fromkeys(handle.engine for handle in self._running):
                try:
                    self._step_engine(engine)
                except Exception as error:  # such as running out of memory; the worker must survive it
                    for request_id, handle in self._find_handles(engine).items():
                        del self._running[handle]
                        with suppress(Exception):
                            engine.abort_request(request_id)
                        handle.result.set_exception(error)

    def _start_request(self, handle: RequestHandle) -> None:
        handle.result.set_running_or_notify_cancel()
        try:
            self._running[handle] = handle.engine.submit_request(handle.request, handle.sampling)
        except Exception as error:
            handle.result.set_exception(error)

    def _step_engine(self, engine: "LocalEngine") -> None:
        """Abort the released requests, generate one token for the others, and notify their HTTP threads."""
        handles = self._find_handles(engine)
        for request_id, handle in handles.items():
            if handle not in self:
                engine.abort_request(request_id)
                self._finish_request(handle, handle.partial_completion)
        for request_id, (completion,) in engine.poll_results(block=False):
            self._finish_request(handles[request_id], completion)
        for request_id, handle in handles.items():
            if completions := engine.peek_completions(request_id):
                (handle.partial_completion,) = completions
                handle.updated.set()

    def _finish_request(self, handle: RequestHandle, completion: Completion) -> None:
        del self._running[handle]
        handle.result.set_result(completion)

    def _find_handles(self, engine: "LocalEngine") -> dict[int, RequestHandle]:
        return {request_id: handle for handle, request_id in self._running.items() if handle.engine is engine}
