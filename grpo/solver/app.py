"""The solver's Flask application: its routes, security headers, and Host and Origin checks."""

import ipaddress
import json
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, jsonify, render_template, request
from werkzeug.exceptions import HTTPException

from grpo.errors import InputError
from grpo.solver.events import stream_events
from grpo.solver.request_body import MAX_BODY_BYTES, parse_request_body
from grpo.solver.request_queue import QueueFullError, RequestQueue

if TYPE_CHECKING:
    from grpo.solver.models import Solver

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
EXAMPLES = {  # label: (problem, answer)
    "Sum": ("What is 47 + 38?", "85"),
    "Equation": ("Solve $3x + 7 = 22$ for $x$.", "5"),
    "Fractions": (r"Compute $\frac{2}{3} + \frac{1}{6}$.", r"\frac{5}{6}"),
    "Word problem": ("A cyclist travels 14 miles each hour. How many miles does she travel in 3 hours?", "42"),
}


def create_app(solvers: Mapping[str, "Solver"], queue: RequestQueue, host_names: Collection[str] = ()) -> Flask:
    """Create the application. `host_names` are the Host headers to accept besides localhost and IP addresses."""
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.before_request(partial(_check_host_and_origin, {"localhost", *map(str.lower, host_names)}))

    @app.get("/")
    def render_page() -> str:
        return render_template("solver.html", solvers=list(solvers.values()), examples=EXAMPLES)

    @app.get("/api/status")
    def get_status() -> dict[str, Any]:
        models = [
            {"name": name, "max_tokens": solver.sampling.max_tokens, "temperature": solver.sampling.temperature}
            | {"images": solver.takes_images}
            for name, solver in solvers.items()
        ]
        return {"models": models, "queue": queue.get_status()}

    @app.post("/api/solve")
    def solve_problem() -> Response | tuple[Response, int]:
        if not request.is_json:  # a cross-site request with this content type needs a CORS preflight
            abort(415, "Send JSON, with the header Content-Type: application/json.")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            abort(413, f"The request is over the limit of {MAX_BODY_BYTES:,} bytes.")
        body = parse_request_body(request.get_data())
        solver = solvers.get(next(iter(solvers)) if body.model is None else body.model)
        if solver is None:
            abort(404, f"model={body.model!r} is not being served. The models are: {', '.join(solvers)}.")
        prepared = solver.prepare_request(body)
        has_disconnected = request.environ.get("waitress.client_disconnected", lambda: False)
        handle = queue.submit_request(solver.engine, prepared.engine_request, prepared.sampling)
        events = stream_events(solver, prepared, handle, lambda: has_disconnected() or handle not in queue)
        if body.stream:
            response = Response((json.dumps(event) + "\n" for event in events), mimetype="application/x-ndjson")
            response.call_on_close(partial(queue.release_request, handle))
            return response
        try:
            result = next(events, {"event": "error", "error": "The request was aborted."})
        finally:
            queue.release_request(handle)
        is_done = result.pop("event") == "done"
        return jsonify(result), 200 if is_done else 500

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    app.register_error_handler(InputError, lambda error: ({"error": str(error)}, 400))
    app.register_error_handler(QueueFullError, lambda error: ({"error": str(error)}, 503, {"Retry-After": "5"}))
    return app


def _check_host_and_origin(host_names: Collection[str]) -> None:
    """Reject DNS rebinding and cross-site requests."""
    host = request.headers.get("Host", "").lower()
    if not _is_allowed_host(host, host_names):
        abort(403, "The Host header is not allowed. To allow it, start the server with --allow-host NAME.")
    if request.headers.get("Origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
        abort(403, "The Origin header does not match the Host header. Cross-site requests are not allowed.")


def _is_allowed_host(host: str, host_names: Collection[str]) -> bool:
    """An IP address is always allowed, since it cannot be rebound."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in host_names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
