"""A pool of worker processes that run calls under a timeout and a memory limit.

`run_in_worker` is thread-safe. A worker is started only when none is idle. It is a new interpreter, because a fork
would copy the trainer's threads and CUDA state.
"""

import atexit
import importlib
import os
import pickle
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

MEMORY_LIMIT_BYTES = 2**30  # in addition to the worker's address space when a call starts
STARTUP_TIMEOUT = 120  # seconds for process start and imports, which do not count towards a call's timeout
_WORKER_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[2:]; from rewards.workers import serve_calls; serve_calls(int(sys.argv[1]))"
)


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use, which a job scheduler can restrict."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


_idle_workers: "queue.SimpleQueue[_Worker]" = queue.SimpleQueue()
# With more concurrent calls than cores, a call could time out while it waits for a core.
_worker_semaphore = threading.BoundedSemaphore(count_available_cores())


class ResourceLimitError(Exception):
    """A call exceeded its timeout or the memory limit."""


class _Worker:
    def __init__(self) -> None:
        self.connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        command = [sys.executable, "-P", "-c", _WORKER_SCRIPT, str(descriptor), *sys.path]
        self.process = subprocess.Popen(command, pass_fds=[descriptor], stdin=subprocess.DEVNULL, process_group=0)
        child_connection.close()

    def receive_result(self, timeout: float, timeout_error: Exception) -> tuple[Any, Exception | None]:
        if not self.connection.poll(timeout):
            raise timeout_error
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the worker process died with status {self.process.wait()}") from None

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # the process group includes the call's subprocesses
        self.process.wait()
        self.connection.close()


def run_in_worker[Result](call: Callable[[], Result], timeout: float, preload: Sequence[str] = ()) -> Result:
    """Return the result of `call`, which must be picklable. Re-raise its exception, or raise ResourceLimitError.

    The worker imports the modules named in `preload` before the `timeout`, in seconds, starts.
    """
    message = (pickle.dumps(call), timeout, preload)
    with _worker_semaphore:
        worker = _acquire_worker()
        try:
            worker.connection.send(message)
            result, error = worker.receive_result(STARTUP_TIMEOUT, RuntimeError("the worker process did not start"))
            if error is None:
                result, error = worker.receive_result(timeout, ResourceLimitError(f"it took over {timeout:g} s"))
        except BaseException:
            worker.kill()
            raise
        _idle_workers.put(worker)
    if isinstance(error, MemoryError):
        raise ResourceLimitError(f"it took over {MEMORY_LIMIT_BYTES / 2**30:g} GiB")
    if error is not None:
        raise error
    return result


def _acquire_worker() -> _Worker:
    while True:
        try:
            worker = _idle_workers.get_nowait()
        except queue.Empty:
            return _Worker()
        if worker.process.poll() is None:
            return worker


def serve_calls(descriptor: int) -> None:
    """Run a worker's main loop on the pipe `descriptor`, until the parent closes it."""
    import psutil

    connection = Connection(descriptor)
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    while True:
        try:
            pickled_call, timeout, preload = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            for module_name in preload:
                importlib.import_module(module_name)
            call = pickle.loads(pickled_call)
            connection.send((None, None))  # the parent starts the timeout when it receives this
            signal.setitimer(signal.ITIMER_REAL, timeout + 10)  # terminates a hung call even if the parent has exited
            if sys.platform == "linux" and original_limits[1] == resource.RLIM_INFINITY:
                soft_limit = psutil.Process().memory_info().vms + MEMORY_LIMIT_BYTES
                resource.setrlimit(resource.RLIMIT_AS, (soft_limit, original_limits[1]))
            connection.send((call(), None))
        except (Exception, SystemExit) as error:
            connection.send((None, error))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            resource.setrlimit(resource.RLIMIT_AS, original_limits)


@atexit.register
def stop_idle_workers() -> None:
    """Kill the idle workers, so that the next call starts a new process."""
    while not _idle_workers.empty():
        _idle_workers.get().kill()


def _reset_worker_pool() -> None:
    """Give a forked child an empty pool, as it must not use its parent's pipes."""
    global _idle_workers, _worker_semaphore
    _idle_workers, _worker_semaphore = queue.SimpleQueue(), threading.BoundedSemaphore(count_available_cores())


os.register_at_fork(after_in_child=_reset_worker_pool)
