"""The generation requests in flight on vLLM servers. They run on an event loop, so that each can be cancelled."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple
from uuid import uuid4

from rollouts.errors import EngineError
from rollouts.images import encode_normalized_data_url
from rollouts.types import Completion, Request, RequestResult, SamplingParams
from rollouts.vllm.client import ServerClient
from rollouts.vllm.config import VllmConfig

MAX_OPEN_REQUESTS = 256  # over all servers; each is an entire group


class _PendingRequest(NamedTuple):
    server_index: int
    future: Future[list[Completion]]


class RequestPool:
    """Sends each request to the server with the fewest pending ones. Only `close` may be called from another thread."""

    def __init__(self, config: VllmConfig, clients: Sequence[ServerClient]) -> None:
        self._config, self._clients = config, clients
        self.pending: dict[int, _PendingRequest] = {}  # by request id
        self._pending_counts = [0] * len(clients)
        self._done_ids: SimpleQueue[int] = SimpleQueue()
        self._request_ids = count()
        self.renew_cache_salt()
        self._semaphore = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._is_closed, self._close_lock = False, threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm-requests", daemon=True)
        self._thread.start()

    def renew_cache_salt(self) -> None:
        """Keep the requests that are sent from now on from sharing a cached prefix with earlier ones, of any run."""
        self._cache_salt = uuid4().hex

    def submit_request(self, request: Request, sampling: SamplingParams, model_names: Sequence[str]) -> int:
        """Start a request, and return its id. `model_names` has the model or adapter to use on each server."""
        with self._close_lock:
            if self._is_closed:
                raise EngineError("The connection to the vLLM servers is closed.")
            request_id, index = next(self._request_ids), self._pending_counts.index(min(self._pending_counts))
            coroutine = self._fetch_completions(self._clients[index], model_names[index], request, sampling)
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            self.pending[request_id] = _PendingRequest(index, future)
            self._pending_counts[index] += 1
        future.add_done_callback(lambda _: self._done_ids.put(request_id))
        return request_id

    def poll_results(self, block: bool) -> list[RequestResult]:
        """Return the finished requests, waiting for one if `block` is set. An error aborts all requests."""
        results: list[RequestResult] = []
        try:
            while self.pending and ((block and not results) or not self._done_ids.empty()):
                request_id = self._done_ids.get()
                if future := self._remove_request(request_id):  # None if it was aborted
                    if future.cancelled():
                        raise EngineError("The connection to the vLLM servers was closed during generation.")
                    results.append(RequestResult(request_id, future.result()))
        except BaseException:
            for request_id in list(self.pending):
                self.abort_request(request_id)
            raise
        return results

    def abort_request(self, request_id: int) -> None:
        """Cancel a request, if it is pending."""
        if future := self._remove_request(request_id):
            future.cancel()

    def close(self) -> None:
        """Cancel all requests, and stop the event loop. A blocked `poll_results` raises `EngineError`."""
        with self._close_lock:
            if self._is_closed:
                return
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _remove_request(self, request_id: int) -> Future[list[Completion]] | None:
        if (pending := self.pending.pop(request_id, None)) is None:
            return None
        self._pending_counts[pending.server_index] -= 1
        return pending.future

    async def _fetch_completions(
        self, client: ServerClient, model_name: str, request: Request, sampling: SamplingParams
    ) -> list[Completion]:
        body: dict[str, Any] = {
            "model": model_name,
            "token_ids": self._config.collapse_image_tokens(request),
            "sampling_params": self._config.build_sampling_arguments(request, sampling),
            "return_token_ids": True,
        }
        async with self._semaphore:
            if request.images:
                urls = [await asyncio.to_thread(encode_normalized_data_url, image.file) for image in request.images]
                body["content_parts"] = [{"type": "image_url", "url": url} for url in urls]
            body["cache_salt"] = self._cache_salt
            response = (await client.post_json_async("/inference/v1/generate", body)).json()
        self._config.check_prompt(request, response["prompt_token_ids"])
        return list(map(self._build_completion, sorted(response["choices"], key=lambda choice: choice["index"])))

    def _build_completion(self, choice: dict[str, Any]) -> Completion:
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        spans = choice.get("weight_versions") or ()
        return self._config.build_completion(choice["token_ids"], logprobs, choice["finish_reason"], spans)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
