"""The events of one solver request: streamed text, and the graded result."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

from grpo.solver.rendering import IncrementalRenderer, render_answer, render_markdown, split_thinking
from grpo.solver.request_queue import RequestHandle
from rollouts import Completion

if TYPE_CHECKING:
    from grpo.solver.models import PreparedRequest, Solver

log = logging.getLogger(__name__)
Event = dict[str, Any]
POLL_INTERVAL = 0.05  # minimum seconds between text events, and between checks for a disconnect
RENDER_BACKOFF_FACTOR = 10  # sleep this multiple of the rendering time, so that a long paragraph cannot starve decoding


def stream_events(
    solver: "Solver", request: "PreparedRequest", handle: RequestHandle, is_cancelled: Callable[[], bool]
) -> Iterator[Event]:
    """Yield the API's events. The last is `done` or `error`, unless `is_cancelled` returns True first."""
    body, prompt = request.body, request.prompt
    if body.stream:
        yield {"event": "accepted", "prompt": prompt.text, "problem_html": render_markdown(body.problem)}
    renderers, sent_text = {"thinking": IncrementalRenderer(), "solution": IncrementalRenderer()}, ""
    while not handle.result.done() and not is_cancelled():
        if not handle.updated.wait(POLL_INTERVAL):
            continue
        handle.updated.clear()
        start_time, token_ids = time.thread_time(), list(handle.partial_completion.token_ids)
        if body.stream:
            text = prompt.decode_completion(solver.tokenizer, token_ids).rstrip("\ufffd")  # an incomplete character
            if len(text) > len(sent_text):
                html = {name: renderers[name].update(part) for name, part in split_thinking(text).items()}
                yield {"event": "text", "text": text[len(sent_text) :], "tokens": len(token_ids), "html": html}
                sent_text = text
        wait([handle.result], max(POLL_INTERVAL, RENDER_BACKOFF_FACTOR * (time.thread_time() - start_time)))
    if is_cancelled():
        return
    try:
        yield {"event": "done"} | _build_result(solver, request, handle.result.result())
    except Exception as error:  # a stream has already sent its HTTP status, so the error must be an event
        log.error("%s failed: %r", solver.name, error)
        yield {"event": "error", "error": f"{solver.name} failed: {error}"}


def _build_result(solver: "Solver", request: "PreparedRequest", completion: Completion) -> Event:
    episode, grades = solver.grade_completion(request, completion)
    parts = split_thinking(episode.text)
    html = {name: render_markdown(part) for name, part in parts.items()}
    html["answer"] = render_answer(grades["answer"] or "")
    inputs = {"model": solver.name, "prompt": request.prompt.text, "seed": request.seed}
    outputs = {"text": episode.text, "tokens": episode.length, "finished": not episode.is_truncated}
    return inputs | outputs | parts | grades | {"html": html}
