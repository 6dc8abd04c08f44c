"""Continuous batching: admits waiting requests into the KV cache between decoding steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from rollouts.local.kv_cache import MAX_PAGE_SIZE, KVCache
from rollouts.local.sampler import Sampler, SamplingBatch, SequenceState
from rollouts.model.attention import compute_kv_bytes_per_token
from rollouts.model.device import Hardware, copy_to_device
from rollouts.model.kernel_dispatch import has_fused_attention
from rollouts.model.loading import ModelSource
from rollouts.types import Request

MAX_BATCH_SIZE = {"cpu": 128, "cuda": 512}
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
# The host reads sampled tokens back after this many steps. A sequence that ends in between wastes the others.
TOKENS_PER_SYNC = {"cpu": 1, "cuda": 8}
MAX_RETAINED_CACHE_FRACTION = 0.15  # of the free memory


@dataclass
class RequestState:
    """A pending request. It has no sequences while it waits."""

    request: Request
    sampler: Sampler
    sequences: list[SequenceState] = field(default_factory=list)

    @property
    def group_size(self) -> int:
        return self.sampler.params.group_size

    @property
    def max_cached_tokens(self) -> int:
        """The most tokens that the cache may have to hold for this request from now on, in whole pages."""
        row_count = sum(not sequence.is_done for sequence in self.sequences) if self.sequences else self.group_size
        prompt_tokens = len(self.request.prompt_ids) + MAX_PAGE_SIZE
        return prompt_tokens + row_count * (self.sampler.params.max_tokens + MAX_PAGE_SIZE)

    @property
    def is_done(self) -> bool:
        return bool(self.sequences) and all(sequence.is_done for sequence in self.sequences)


class Batcher:
    """The request queues of the local engine, first in, first out. A subclass runs the model."""

    def __init__(self) -> None:
        self.waiting: dict[int, RequestState] = {}  # by request id
        self.running: dict[int, RequestState] = {}

    def add_request(self, request_id: int, state: RequestState) -> None:
        """Append a request to the waiting queue."""
        self.waiting[request_id] = state

    def remove_request(self, request_id: int) -> None:
        """Remove a request, if it is present, and free the memory of its sequences."""
        self.waiting.pop(request_id, None)
        self.running.pop(request_id, None)

    def reset_state(self) -> None:
        """Discard all requests and cached keys and values, which an interrupted step leaves inconsistent."""
        self.waiting.clear()
        self.running.clear()

    def run_step(self, version: str | None) -> None:
        """Start waiting requests or extend unfinished sequences, with tokens from the weights of `version`."""
        raise NotImplementedError

    def release_memory(self) -> None:
        """Free memory that is retained between requests."""

    def _start_next_request(self) -> RequestState:
        request_id = next(iter(self.waiting))
        state = self.running[request_id] = self.waiting.pop(request_id)
        state.sequences = state.sampler.create_sequences(state.request)
        return state


class ContinuousBatcher(Batcher):
    """Decodes the sequences of all running requests in one batch, for the architectures of the fast path.

    A request is admitted only if the cache could hold every sequence at its max_tokens, so none is ever preempted.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        source: ModelSource,
        hardware: Hardware,
        max_rows: int | None,
        create_cache: Callable[[], KVCache],
    ) -> None:
        super().__init__()
        self._model, self._source, self._hardware, self._create_cache = model, source, hardware, create_cache
        self._max_rows = max_rows or MAX_BATCH_SIZE[hardware.device.type]
        self._is_memory_limited = max_rows is None
        self._max_tokens: float | None = None  # in the cache; None when it must be measured again
        self._use_fused_attention = has_fused_attention(source, hardware)
        self._cache = create_cache()
        self._sequences: list[SequenceState] = []  # the unfinished ones, in the order of the cache's rows

    def remove_request(self, request_id: int) -> None:
        if (state := self.running.get(request_id)) and not state.is_done:
            for sequence in state.sequences:
                sequence.is_done = True
            self._remove_done_sequences()
        super().remove_request(request_id)

    def reset_state(self) -> None:
        super().reset_state()
        self._cache, self._sequences = self._create_cache(), []

    def release_memory(self) -> None:
        """Free an empty cache, unless it is small. Retaining it also retains its CUDA graphs."""
        self._max_tokens = None  # the update may keep memory, such as the optimizer's state
        if not self._sequences and self._cache.nbytes > self._hardware.get_free_memory() * MAX_RETAINED_CACHE_FRACTION:
            self._cache.release_memory()

    def run_step(self, version: str | None) -> None:
        if batches := self._admit_requests():
            for batch in batches:
                self._prefill_requests(batch, version)
        else:
            self._decode_sequences(version)
        self._remove_done_sequences()

    def _admit_requests(self) -> list[list[RequestState]]:
        """Start the waiting requests that fit, and return them in batches of about PREFILL_TOKENS."""
        # A prefill costs a full forward pass, so wait until it can fill several rows.
        if not self.waiting or len(self._sequences) > self._max_rows * 3 // 4:
            return []
        if not self._sequences or self._max_tokens is None:
            self._max_tokens = self._measure_max_tokens()
        reserved_tokens = sum(state.max_cached_tokens for state in self.running.values())
        batches: list[list[RequestState]] = []
        batch_tokens = math.inf
        while self.waiting:
            state = next(iter(self.waiting.values()))
            reserved_tokens += state.max_cached_tokens
            fits = len(self._sequences) + state.group_size <= self._max_rows and reserved_tokens <= self._max_tokens
            if self._sequences and not fits:
                break
            if batch_tokens >= PREFILL_TOKENS[self._hardware.device.type]:
                batches.append([])
                batch_tokens = 0
            batches[-1].append(self._start_next_request())
            self._sequences += state.sequences
            batch_tokens += len(state.request.prompt_ids)
        return batches

    def _measure_max_tokens(self) -> float:
        """Return the number of tokens that fit in half of the available memory, unless `max_rows` was given."""
        if not self._is_memory_limited:
            return math.inf
        token_bytes = compute_kv_bytes_per_token(self._model.config, self._hardware.dtype)
        return (self._hardware.get_free_memory() + self._cache.nbytes) / 2 / token_bytes

    def _prefill_requests(self, states: list[RequestState], version: str | None) -> None:
        requests = [state.request for state in states]
        images = [self._source.embed_images(each.prompt_ids, each.images, self._hardware) for each in requests]
        prompts, group_sizes = [each.prompt_ids for each in requests], [state.group_size for state in states]
        hidden = self._cache.prefill_prompts(prompts, group_sizes, self._use_fused_attention, images)
        batch = SamplingBatch([sequence for state in states for sequence in state.sequences], 1, hidden.device)
        batch.sample_tokens(self._model.get_output_embeddings()(hidden))
        batch.append_tokens(version)

    def _decode_sequences(self, version: str | None) -> None:
        sequences, device = self._sequences, self._hardware.device
        remaining = min(each.sampler.params.max_tokens - len(each.completion.token_ids) for each in sequences)
        step_count = min(TOKENS_PER_SYNC[device.type], remaining)
        decode_tokens, batch = self._cache.prepare_decoding(step_count), SamplingBatch(sequences, step_count, device)
        token_ids = copy_to_device(torch.tensor([each.completion.token_ids[-1] for each in sequences]), device)
        for _ in range(step_count):
            token_ids = batch.sample_tokens(self._model.get_output_embeddings()(decode_tokens(token_ids)))
        batch.append_tokens(version)

    def _remove_done_sequences(self) -> None:
        if any(sequence.is_done for sequence in self._sequences):
            self._cache.retain_rows([not sequence.is_done for sequence in self._sequences])
            self._sequences = [sequence for sequence in self._sequences if not sequence.is_done]
