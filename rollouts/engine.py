"""The rollout engine protocol: request submission, result polling and the weight sync."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Protocol

from rollouts.errors import EngineError
from rollouts.types import Completion, Request, RequestResult, SamplingParams

if TYPE_CHECKING:
    from rollouts.model.weights import ModelWeights


class Engine(Protocol):
    """Takes requests one at a time, and returns results as they finish. Use it from one thread at a time."""

    @property
    @abstractmethod
    def pending_count(self) -> int:
        """The number of submitted requests that have been neither returned nor aborted."""

    @abstractmethod
    def submit_request(self, request: Request, sampling: SamplingParams) -> int:
        """Queue `sampling.group_size` samples of the prompt, and return the request id."""

    @abstractmethod
    def poll_results(self, block: bool = True) -> list[RequestResult]:
        """Generate until at least one pending request finishes, and return the finished ones.

        With block=False, run one decoding step, or a few on a GPU, and never wait for a server.
        If this raises, every pending request has been aborted.
        """

    @abstractmethod
    def abort_request(self, request_id: int) -> None:
        """Stop generating a request, which then has no result. An id that is not pending is ignored."""

    @abstractmethod
    def update_weights(self, weights: ModelWeights, version: str) -> None:
        """Run the weight sync. Pending requests continue, and their later tokens are sampled from the new weights.

        An engine may keep the cached keys and values of their earlier tokens, or recompute them. Either way, a token's
        log-probability is that of the distribution from which it was sampled.
        All ranks must call this together, because sharded weights are gathered while they are read.
        """

    @abstractmethod
    def get_weight_versions(self) -> set[str | None]:
        """Return the weight versions that the engine's workers report."""

    @abstractmethod
    def release_memory(self) -> None:
        """Free accelerator memory that the learner needs, until the next `update_weights`. Pending requests remain."""

    @abstractmethod
    def close(self) -> None:
        """Abort all pending requests, and free the engine's resources."""

    def generate(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Generator[tuple[int, list[Completion]]]:
        """Submit `requests` to an idle engine, and yield (index in `requests`, completions) as each one finishes.

        An exception, or closing the generator, aborts the unfinished requests.
        """
        self.check_idle("generate")
        indices: dict[int, int] = {}  # by request id
        try:
            for index, request in enumerate(requests):
                indices[self.submit_request(request, sampling)] = index
            while indices:
                for request_id, completions in self.poll_results():
                    yield indices.pop(request_id), completions
        finally:
            for request_id in indices:
                self.abort_request(request_id)

    def check_idle(self, method_name: str) -> None:
        """Raise `EngineError` if a request is pending."""
        if self.pending_count:
            raise EngineError(
                f"{method_name} needs an idle engine, but pending_count={self.pending_count}. "
                "Poll or abort those requests first."
            )
