"""The HTTP client of one vLLM server. Every error names the server and the cause."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from rollouts.errors import EngineError
from rollouts.vllm.server_process import ServerProcess
from rollouts.vllm.worker import unwrap_results


class ServerClient:
    """Connects to a URL, or to a `ServerProcess`, which it stops on `close`. `timeout` is in seconds."""

    def __init__(self, server: str | ServerProcess, timeout: float) -> None:
        self.process = server if isinstance(server, ServerProcess) else None
        self.url = server.url if isinstance(server, ServerProcess) else server.rstrip("/").removesuffix("/v1")
        self._timeout = timeout
        # No keep-alive, since the server can close an idle connection just as it is reused. No proxy either.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        options: dict[str, Any] = {"base_url": self.url, "timeout": timeout, "limits": limits, "trust_env": False}
        self._http, self._async_http = httpx.Client(**options), httpx.AsyncClient(**options)

    def wait_until_ready(self) -> str:
        """Wait for the server to start, and return the name under which it serves the base model."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                models = self._http.get("/v1/models").raise_for_status().json()["data"]
                return next(model["id"] for model in models if not model.get("parent"))
            except httpx.HTTPError as error:
                has_exited = self.process is not None and self.process.read_exit_log() is not None
                if has_exited or not isinstance(error, httpx.ConnectError) or time.monotonic() > deadline:
                    raise self._build_error(f"did not start ({error})") from None
            time.sleep(0.5)

    def post_json(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        """Post `body` to `path`, and return the successful response."""
        with self._translate_http_errors(path):
            return self._http.post(path, json=body).raise_for_status()

    async def post_json_async(self, path: str, body: dict[str, Any]) -> httpx.Response:
        """Like `post_json`. Cancelling it closes the connection, which makes vLLM abort the request."""
        with self._translate_http_errors(path):
            return (await self._async_http.post(path, json=body)).raise_for_status()

    def call_workers(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of `WeightReceiver` on each worker of the server, and return the results."""
        response = self.post_json("/collective_rpc", {"method": method, "args": list(map(str, arguments))})
        return unwrap_results(response.json()["results"], method, self._build_error)

    def close(self) -> None:
        """Close the client, and stop the server if this process started it."""
        if self.process:
            self.process.stop()
        self._http.close()

    @contextmanager
    def _translate_http_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            raise self._build_error(f"did not respond within train.timeout={self._timeout:g} s") from None
        except httpx.HTTPStatusError as error:
            description = f"answered {path} with status {error.response.status_code}: {error.response.text[:300]}"
            if self.process is None:
                description += " Start it with `grpo vllm`, which enables the endpoints that training needs"
            raise self._build_error(description) from None
        except httpx.HTTPError as error:
            raise self._build_error(f"is unreachable ({str(error) or type(error).__name__})") from None

    def _build_error(self, description: str) -> EngineError:
        exit_log = self.process.read_exit_log() if self.process else None
        return EngineError(f"The vLLM server at {self.url} {description}. {exit_log or ''}".strip())
