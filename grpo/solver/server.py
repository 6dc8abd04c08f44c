"""The solver's HTTP server: the listening socket and Waitress."""

import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from waitress import wasyncore
from waitress.server import create_server

from grpo.errors import InputError
from grpo.solver.app import create_app
from grpo.solver.request_body import MAX_BODY_BYTES
from grpo.solver.request_queue import CAPACITY, RequestQueue

if TYPE_CHECKING:
    from grpo.solver.models import Solver

log = logging.getLogger(__name__)
SPARE_THREADS = 12  # to serve the page and status 503 while the queue is full


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 selects a free port."""
    if not 0 <= port < 2**16:
        raise InputError(f"--port should be from 0 to 65535, but is {port}.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from None
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("There is no password: anyone who can reach port %s of this machine can use the models.", port)
    return listener


@contextmanager
def serve_in_background(
    solvers: Mapping[str, "Solver"], listener: socket.socket, host_names: Collection[str]
) -> Iterator[str]:
    """Serve on a background thread, and yield the page's URL."""
    queue, channels = RequestQueue(), dict[int, Any]()
    server: Any = create_server(
        create_app(solvers, queue, host_names),
        map=channels,
        sockets=[listener],
        threads=CAPACITY + SPARE_THREADS,
        channel_request_lookahead=1,  # read the socket during a response, to detect a disconnect
        max_request_body_size=4 * MAX_BODY_BYTES,  # below this, our own error states the limit
        asyncore_use_poll=True,
    )
    thread = threading.Thread(target=server.run, name="waitress", daemon=True)
    thread.start()
    host, port = listener.getsockname()[:2]
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        queue.close()
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))  # on the thread that owns them
        thread.join()


def serve_until_stopped(solvers: Mapping[str, "Solver"], listener: socket.socket, host_names: Collection[str]) -> None:
    """Serve until SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serve_in_background(solvers, listener, host_names) as address:
        try:
            print(f"Serving {', '.join(solvers)} at {address} (Ctrl+C stops it)", flush=True)
            threading.Event().wait()
        except KeyboardInterrupt:
            return
