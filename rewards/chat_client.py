"""HTTP client for OpenAI-compatible chat completion endpoints, with retries and a concurrency limit."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar
from urllib.parse import urlsplit

from rewards.redaction import RedactedError, redact_message, register_secrets
from rewards.thinking import strip_thinking

log = logging.getLogger(__name__)
RETRYABLE_STATUS_CODES = {408, 409, 429, *range(500, 600)}
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 120.0
TRUNCATED_FINISH_REASONS = ("length", "content_filter", "abort", "error")
_client_lock = threading.Lock()


class ChatError(RedactedError, RuntimeError):
    """The endpoint returned no usable response. The message never contains the API key."""


@dataclass(frozen=True)
class Reply:
    """One chat completion."""

    text: str
    finished: bool  # False if it was truncated
    tokens: int | None  # the completion length, if the endpoint reports it


@dataclass(frozen=True)
class Endpoint:
    """The settings of a chat endpoint, with methods that send requests to it."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    url: str  # the base URL, without /chat/completions
    model: str
    key_env: str | None = None  # the environment variable with the API key; if None, no key is sent
    concurrency: int = 8
    retries: int = 4
    timeout: float = 60.0
    max_tokens: int = 1024

    def __post_init__(self) -> None:
        # These messages do not quote `url` or `key_env`, either of which may contain the API key by mistake.
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url should start with http:// or https://")
        if "@" in parts.netloc or parts.query:
            raise ValueError("url is saved with the run, so it cannot contain a password or a query; use key_env")
        if self.key_env is not None and not self._read_api_key():
            raise ValueError("key_env should name an environment variable that is set")
        register_secrets({"url": self.url, "key_env": self.key_env})
        if self.concurrency < 1 or self.retries < 0 or self.timeout <= 0:
            raise ValueError(
                f"concurrency={self.concurrency} and timeout={self.timeout:g} should be positive, and "
                f"retries={self.retries} at least 0"
            )

    def _read_api_key(self) -> str:
        return os.environ.get(self.key_env or "", "").strip()

    def query_judge(self, instructions: str, case: dict[str, Any], image_urls: Sequence[str] = ()) -> str:
        """Send `case` as JSON, and return the greedy response without its thinking, or "" if it was truncated."""
        # With < escaped, the text cannot contain a chat template's special tokens, and is still the same JSON.
        case_json = json.dumps(case).replace("<", "\\u003c")
        content: Any = case_json
        if image_urls:
            content = [*map(build_image_part, image_urls), {"type": "text", "text": case_json}]
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": content}]
        reply = self.request_completion(messages)
        return strip_thinking(reply.text) if reply.finished else ""

    def request_completion(self, messages: list[dict[str, Any]], **sampling_params: Any) -> Reply:
        """Request one chat completion, retrying transient failures with exponential backoff. Raise ChatError."""
        import httpx

        with _client_lock:
            client, semaphore = _get_client(self)
        url = self.url.rstrip("/") + "/chat/completions"
        body = {"model": self.model, "messages": messages, "temperature": 0, "max_tokens": self.max_tokens}
        body |= sampling_params
        headers = {"Authorization": f"Bearer {self._read_api_key()}"} if self.key_env else {}
        attempt = 0
        while True:
            backoff = INITIAL_BACKOFF_SECONDS * 2**attempt
            try:
                with semaphore:
                    response = client.post(url, json=body, headers=headers)
            except (httpx.HTTPError, UnicodeError) as error:
                failure = type(error).__name__  # the exception's message can quote the headers
            else:
                if not response.is_success and _adapt_rejected_parameter(body, response, sampling_params):
                    continue
                if response.is_success and (reply := _parse_completion(response)):
                    return reply
                failure = self._describe_failure(response)
                # Status 200 is retried too, as gateways report an upstream failure that way, with no choices.
                if not response.is_success and response.status_code not in RETRYABLE_STATUS_CODES:
                    break
                if re.fullmatch(r"\d+(\.\d+)?", response.headers.get("Retry-After", "")):
                    backoff = float(response.headers["Retry-After"])
            if attempt == self.retries:
                break
            time.sleep(min(backoff, MAX_BACKOFF_SECONDS))
            attempt += 1
        raise ChatError(f"{url} failed after {attempt + 1} tries with {failure}")

    def _describe_failure(self, response: Any) -> str:
        description = f"status {response.status_code}"
        if response.is_success:
            description += " but no chat completion"
        if response.status_code not in (401, 403):  # servers echo part of an API key that they reject
            text = response.text.replace(self._read_api_key(), "***") if self.key_env else response.text
            description += f": {redact_message(text[:4000])[:200]}"
        if response.is_redirect:
            description += f" It has moved to {response.headers.get('Location')}"
        return description


def build_image_part(url: str) -> dict[str, Any]:
    """Return the content part of a chat message for the image at `url`."""
    return {"type": "image_url", "image_url": {"url": url}}


def _adapt_rejected_parameter(body: dict[str, Any], response: Any, explicit_params: dict[str, Any]) -> bool:
    """Rename or remove in `body` the parameter that `response` rejects, and return whether `body` changed.

    OpenAI's reasoning models rename the token limit and reject a temperature, which is removed unless it is in
    `explicit_params`. Other providers reject `seed`, each with a different error format.
    """
    try:
        name = response.json()["error"]["param"]
    except (ValueError, LookupError, TypeError):
        name = None
    if name == "max_tokens" and name in body:
        body["max_completion_tokens"] = body.pop(name)
        return True
    if name == "temperature":
        return name not in explicit_params and body.pop(name, None) is not None
    if "seed" in body and response.status_code in (400, 422) and re.search(r"\bseed\b", response.text, re.IGNORECASE):
        del body["seed"]
        log.warning("The endpoint of %s rejects `seed`, so its samples are not reproducible.", body["model"])
        return True
    return False


def _parse_completion(response: Any) -> Reply | None:
    try:
        body = response.json()
        choice, token_count = body["choices"][0], (body.get("usage") or {}).get("completion_tokens")
        content = choice["message"]["content"] or ""
        if not isinstance(content, str):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        return Reply(content, choice.get("finish_reason") not in TRUNCATED_FINISH_REASONS, token_count)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


@cache
def _get_client(endpoint: Endpoint) -> tuple[Any, threading.Semaphore]:
    """Return the HTTP client of `endpoint`, and the semaphore that limits its concurrent requests."""
    import httpx

    is_local = urlsplit(endpoint.url).hostname in ("localhost", "127.0.0.1", "::1")  # a proxy cannot reach these
    try:
        client = httpx.Client(timeout=endpoint.timeout, transport=httpx.HTTPTransport() if is_local else None)
    except (ImportError, ValueError) as error:
        raise ChatError(f"The HTTP proxy set in the environment cannot be used ({type(error).__name__})") from None
    return client, threading.Semaphore(endpoint.concurrency)
