"""Token sampling (temperature, top-k, top-p and repetition penalty) and stop conditions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rollouts.errors import NonFiniteLogitsError
from rollouts.model.device import copy_to_device
from rollouts.model.lm_head import FP32_BLOCK_LOGITS, gather_token_values
from rollouts.model.loading import ModelSource
from rollouts.types import Completion, Request, SamplingParams

VOCABULARY_BLOCK_SIZE = 256  # see _sample_inverse_cdf


@dataclass
class SequenceState:
    """One sample while it is being generated."""

    sampler: "Sampler"
    rng: np.random.Generator
    completion: Completion = field(default_factory=Completion)
    is_done: bool = False
    seen_tokens: Tensor | None = None  # [vocabulary], a mask for the repetition penalty


class Sampler:
    """Samples tokens for the sequences that share one `SamplingParams`."""

    def __init__(self, source: ModelSource, params: SamplingParams) -> None:
        self.params, self.vocab_size, self._source = params, source.vocab_size, source
        self._logits_processor = source.build_logits_processor(params.temperature)
        self._stop_texts = (*params.stop, *source.stop_texts)
        # A token decodes to at least one byte. Add one token, since some decoders drop a leading space.
        self._stop_window = max((len(stop.encode()) + 1 for stop in self._stop_texts), default=0)

    def create_sequences(self, request: Request) -> list[SequenceState]:
        """Return `group_size` empty sequences, each with a separate random number generator."""
        seeds = ([*request.seed, index] for index in range(self.params.group_size))
        sequences = [SequenceState(self, np.random.default_rng(seed)) for seed in seeds]
        if self.params.repetition_penalty != 1:
            for sequence in sequences:
                sequence.seen_tokens = torch.zeros(self.vocab_size, dtype=torch.bool)
                sequence.seen_tokens[request.prompt_ids] = True
        return sequences

    def sample_tokens(self, outputs: Tensor, uniforms: Tensor, seen_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return token ids [N] and their probabilities [N] for the LM head's `outputs` [N, head size].

        `uniforms` [N] are in [0, 1). The sampled tokens are added to `seen_tokens` [N, vocabulary].
        """
        probs = self._compute_probs(outputs, seen_tokens)
        token_ids = _sample_inverse_cdf(probs, uniforms) if self.params.temperature else probs.argmax(-1)
        if seen_tokens is not None:
            seen_tokens.scatter_(1, token_ids[:, None], True)
        return token_ids, gather_token_values(probs, token_ids)

    def append_token(self, sequence: SequenceState, token_id: int, logprob: float, version: str | None) -> None:
        """Append a token to `sequence`, and check the stop conditions."""
        if not math.isfinite(logprob):
            raise NonFiniteLogitsError(
                "The model's logits are not finite. If this began during training, lower train.lr. "
                "If it happens from the start, set model.dtype to bfloat16 or float32."
            )
        completion = sequence.completion
        completion.token_ids.append(token_id)
        completion.logprobs.append(logprob)
        completion.weight_versions.append(version)
        completion.finished = token_id in self._source.stop_ids or self._has_stop_text(completion.token_ids)
        sequence.is_done = completion.finished or len(completion.token_ids) == self.params.max_tokens

    def _compute_probs(self, outputs: Tensor, seen_tokens: Tensor | None) -> Tensor:
        """Apply the repetition penalty, temperature, top-k and top-p, in the order of transformers and vLLM."""
        params, logits = self.params, self._logits_processor.compute_logits(outputs)
        if seen_tokens is not None:
            penalty = params.repetition_penalty
            logits = torch.where(seen_tokens, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        logits = self._logits_processor.apply_temperature(logits)
        if not params.temperature or not (params.top_k or params.top_p < 1):
            return logits.softmax(-1)
        top_logits, top_ids = logits.topk(min(params.top_k or logits.shape[1], logits.shape[1]))
        probs = top_logits.softmax(-1)
        if params.top_p < 1:
            probs = top_logits.masked_fill(probs.cumsum(-1) - probs >= params.top_p, -torch.inf).softmax(-1)
        return torch.zeros_like(logits).scatter_(-1, top_ids, probs)

    def _has_stop_text(self, token_ids: list[int]) -> bool:
        if not self._stop_window:
            return False
        suffix = self._source.tokenizer.decode(token_ids[-self._stop_window :])
        return any(stop in suffix for stop in self._stop_texts)


class _Block(NamedTuple):
    """Adjacent rows that share a sampler, and are few enough for their fp32 logits to be in memory together."""

    sampler: Sampler
    rows: slice
    seen_tokens: Tensor | None  # [rows, vocabulary]


class SamplingBatch:
    """Samples `step_count` tokens for each of N sequences on the device. Only `append_tokens` waits for the device."""

    def __init__(self, sequences: Sequence[SequenceState], step_count: int, device: torch.device) -> None:
        self._sequences = sequences
        uniforms = np.stack([sequence.rng.random(step_count) for sequence in sequences], axis=1)
        self._uniforms = copy_to_device(torch.from_numpy(uniforms), device)  # [steps, N]
        self._steps: list[tuple[Tensor, Tensor]] = []  # token ids [N] and their probabilities [N]
        self._blocks: list[_Block] = []
        start = 0
        for sampler, run in groupby(sequences, key=lambda sequence: sequence.sampler):
            for block in batched(run, max(1, FP32_BLOCK_LOGITS[device.type] // sampler.vocab_size)):
                self._blocks.append(_Block(sampler, slice(start, start + len(block)), _stack_masks(block, device)))
                start += len(block)

    def sample_tokens(self, outputs: Tensor) -> Tensor:
        """Return the next token ids [N] for the LM head's `outputs` [N, head size]."""
        uniforms = self._uniforms[len(self._steps)]
        results = [sampler.sample_tokens(outputs[rows], uniforms[rows], seen) for sampler, rows, seen in self._blocks]
        token_ids, probs = map(torch.cat, zip(*results, strict=True))
        self._steps.append((token_ids, probs))
        return token_ids

    def append_tokens(self, version: str | None) -> None:
        """Append the sampled tokens to each sequence, up to its end. `version` is that of the model's weights."""
        token_ids, probs = (torch.stack(steps, dim=1) for steps in zip(*self._steps, strict=True))
        for sequence, *columns in zip(self._sequences, token_ids.tolist(), probs.log().tolist(), strict=True):
            for token_id, logprob in zip(*columns, strict=True):
                if not sequence.is_done:
                    sequence.sampler.append_token(sequence, token_id, logprob, version)


def _stack_masks(sequences: Sequence[SequenceState], device: torch.device) -> Tensor | None:
    """Return the `seen_tokens` of N sequences as [N, vocabulary], of which each becomes a view."""
    masks = [sequence.seen_tokens.to(device) for sequence in sequences if sequence.seen_tokens is not None]
    if not masks:
        return None
    stacked = torch.stack(masks)
    for sequence, mask in zip(sequences, stacked, strict=True):
        sequence.seen_tokens = mask
    return stacked


def _sample_inverse_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    """probs [N, V], uniforms [N] in [0, 1) -> token ids [N], with one random number for each sequence.

    A cumulative sum over the entire vocabulary is slow, so this selects a block of tokens and then a token in it.
    """
    if padding := -probs.shape[1] % VOCABULARY_BLOCK_SIZE:
        probs = pad(probs, (0, padding))
    blocks = probs.unflatten(1, (-1, VOCABULARY_BLOCK_SIZE))
    block_indices, uniforms = _invert_cdf(blocks.sum(-1), uniforms)
    offsets, _ = _invert_cdf(blocks[torch.arange(len(blocks), device=blocks.device), block_indices], uniforms)
    return block_indices * VOCABULARY_BLOCK_SIZE + offsets


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin [N] of `weights` [N, M] that each uniform selects, and its fraction [N] of that bin in [0, 1)."""
    cdf = weights.cumsum(-1, dtype=torch.float64)
    thresholds = uniforms * cdf[:, -1]
    indices = (cdf[:, :-1] <= thresholds[:, None]).sum(-1)
    fractions = 1 - (gather_token_values(cdf, indices) - thresholds) / gather_token_values(weights, indices)
    return indices, fractions.clamp(0, 1 - 1e-12)
