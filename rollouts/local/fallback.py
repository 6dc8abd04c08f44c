"""Generation for architectures outside the fast path, with transformers' cache and the local engine's sampler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from rollouts.local.batching import Batcher, RequestState
from rollouts.local.sampler import SamplingBatch, SequenceState


class FallbackBatcher(Batcher):
    """Runs a separate forward pass for each running request in each step, so nothing is padded.

    Concurrent requests add memory but no throughput, so only one runs at a time unless `max_rows` allows more.
    """

    def __init__(self, model: PreTrainedModel, max_rows: int | None) -> None:
        super().__init__()
        self._model = model
        # A stateful model may store its recurrent state in its layers, where concurrent requests would overwrite it.
        self._max_rows = 0 if max_rows is None or getattr(model, "_is_stateful", False) else max_rows
        self._decoders: dict[int, Iterator[Tensor]] = {}  # by request id

    def remove_request(self, request_id: int) -> None:
        super().remove_request(request_id)
        self._decoders.pop(request_id, None)

    def reset_state(self) -> None:
        super().reset_state()
        self._decoders.clear()

    def run_step(self, version: str | None) -> None:
        while self.waiting and self._can_admit(next(iter(self.waiting.values()))):
            self._start_next_request()
        for request_id, state in self.running.items():
            if request_id not in self._decoders:
                self._decoders[request_id] = self._create_decoder(state)
            logits = next(self._decoders[request_id])
            rows = [row for row, sequence in enumerate(state.sequences) if not sequence.is_done]
            batch = SamplingBatch([state.sequences[row] for row in rows], 1, logits.device)
            batch.sample_tokens(logits[rows])
            batch.append_tokens(version)

    def _can_admit(self, state: RequestState) -> bool:
        row_count = sum(running.group_size for running in self.running.values())
        return row_count == 0 or row_count + state.group_size <= self._max_rows

    def _create_decoder(self, state: RequestState) -> Iterator[Tensor]:
        """`generate` prepares the cache and the other inputs of any architecture, and then returns our loop."""

        def start_loop(model: Any, input_ids: Tensor, **arguments: Any) -> Iterator[Tensor]:
            del arguments["logits_processor"], arguments["stopping_criteria"]
            return _iterate_logits(model, input_ids, state.sequences, arguments.pop("generation_config"), arguments)

        input_ids = torch.tensor([state.request.prompt_ids] * state.group_size, device=self._model.device)
        # Ignore the checkpoint's decoding defaults, such as beam search.
        original_config, self._model.generation_config = self._model.generation_config, GenerationConfig()
        try:
            return self._model.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=state.sampler.params.max_tokens,
                custom_generate=start_loop,
            )
        finally:
            self._model.generation_config = original_config


def _iterate_logits(
    model: Any,
    input_ids: Tensor,
    sequences: list[SequenceState],
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
) -> Iterator[Tensor]:
    """Yield next-token logits [sequences, vocabulary]. The caller appends a token to `sequences` after each yield.

    This is transformers' sampling loop as a generator. A finished sequence repeats its last token.
    """
    outputs = model._prefill(input_ids, generation_config, model_kwargs)
    while True:
        model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs)
        logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        del outputs  # may hold the logits of the entire prompt
        yield logits
        token_ids = input_ids.new_tensor([sequence.completion.token_ids[-1:] for sequence in sequences])
        input_ids = torch.cat([input_ids, token_ids], dim=-1)
        length = 1 if model_kwargs["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=length, **model_kwargs)
        outputs = model(**inputs, return_dict=True)
