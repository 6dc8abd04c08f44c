"""The chunked output head: token log-probabilities from hidden states, without materializing all logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rollouts.model.attention import apply_softcap

# Maximum number of logits in memory at once. The CPU allocator reuses a block only if it is under 32 MiB.
CHUNK_LOGITS = {"cpu": 3 * 2**22, "cuda": 2**27}
# Maximum number of fp32 logits at once, except in the compiled kernel. On a CPU they must fit the cache.
FP32_BLOCK_LOGITS = {"cpu": 2**19, "cuda": 2**26}
# Relative to the largest logit. Lower ones would give subnormal gradients, which make a CPU's matmul 25 times slower.
MIN_LOGIT = -60.0


@dataclass(frozen=True)
class LogitsProcessor:
    """The logit transform shared by sampling and training: truncation, scale, soft cap and temperature."""

    vocab_size: int  # later rows of the head are dropped
    temperature: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    banned_token_id: int | None = None  # the image placeholder, which is invalid in a completion

    def compute_logits(self, outputs: Tensor) -> Tensor:
        """Convert the output layer's result [N, rows of the head] to the model's fp32 logits [N, vocab_size]."""
        logits = outputs[:, : self.vocab_size].float()
        return apply_softcap(logits if self.scale == 1 else logits * self.scale, self.softcap)

    def apply_temperature(self, logits: Tensor) -> Tensor:
        """Divide `logits` [N, vocab_size] by the temperature, and mask the banned token."""
        if self.banned_token_id is None:
            return logits if self.temperature == 1 else logits / self.temperature
        scaled_logits = logits / self.temperature
        scaled_logits[:, self.banned_token_id] = -torch.inf
        return scaled_logits


def gather_token_values(values: Tensor, token_ids: Tensor) -> Tensor:
    """Select from `values` [N, V] the entry of each of `token_ids` [N]."""
    return values.gather(-1, token_ids[:, None]).squeeze(-1)


def compute_token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    processor: LogitsProcessor,
    fused: bool = False,
) -> Tensor:
    """Return the log-probabilities [N] of `targets` [N] given `hidden` [N, hidden], without saving any logits."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        needs_grad = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        return _ChunkedLogprobs.apply(hidden.to(dtype), weight, bias, targets, processor, fused, needs_grad)


class _ChunkedLogprobs(torch.autograd.Function):
    """Computes the gradient for `hidden` in the forward pass, as each log-probability depends on one hidden state.

    Backward recomputes the logits only if the head is trainable.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        processor: LogitsProcessor,
        fused: bool,
        needs_grad: bool,
    ) -> Tensor:
        layer = _OutputLayer(weight, bias, hidden, processor, fused)
        logprobs, grad_hidden = [], []
        for chunk, chunk_targets in layer.split_chunks(hidden, targets):
            chunk_logprobs, grad_logits = layer.compute_logprobs(chunk, chunk_targets, needs_grad)
            logprobs.append(chunk_logprobs)
            if needs_grad:
                grad_hidden.append(grad_logits @ layer.weight)
        if needs_grad:
            ctx.settings = processor, fused
            head_inputs = (hidden, weight, bias, targets) if weight.requires_grad else ()
            ctx.save_for_backward(torch.cat(grad_hidden), *head_inputs)
        return torch.cat(logprobs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *head_inputs = ctx.saved_tensors
        grad_output = grad_output[:, None] / _get_gradient_scale(grad_hidden)
        grad_weight = grad_bias = None
        if head_inputs:
            hidden, weight, bias, targets = head_inputs
            layer = _OutputLayer(weight, bias, hidden, *ctx.settings)
            grad_weight, grad_bias = torch.zeros_like(weight), None if bias is None else torch.zeros_like(bias)
            row_count, block_size = len(layer.weight), CHUNK_LOGITS[hidden.device.type] // hidden.shape[1] + 1
            for chunk, chunk_targets, grad_chunk in layer.split_chunks(hidden, targets, grad_output):
                grad_logits = layer.compute_logprobs(chunk, chunk_targets, True)[1].T
                scaled_hidden = (chunk * grad_chunk).to(chunk.dtype)
                blocks = zip(grad_weight[:row_count].split(block_size), grad_logits.split(block_size), strict=True)
                for grad_weight_block, grad_logits_block in blocks:
                    grad_weight_block += grad_logits_block @ scaled_hidden
                if grad_bias is not None:
                    grad_bias[:row_count] += (grad_logits @ grad_chunk.to(chunk.dtype))[:, 0]
        return (grad_hidden * grad_output).to(grad_hidden.dtype), grad_weight, grad_bias, None, None, None, None


class _OutputLayer:
    """The output layer in the dtype of `hidden`, without most of its padding rows."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, hidden: Tensor, processor: LogitsProcessor, fused: bool
    ) -> None:
        row_count = processor.vocab_size + -processor.vocab_size % 64  # fast GPU matmuls need aligned sizes
        self.weight = weight[:row_count].to(hidden.dtype)
        self._bias = None if bias is None else bias[:row_count].to(hidden.dtype)
        self._processor, self._fused = processor, fused
        self._chunk_size = max(1, CHUNK_LOGITS[hidden.device.type] // len(self.weight))
        self._block_size = max(1, FP32_BLOCK_LOGITS[hidden.device.type] // len(self.weight))

    def split_chunks(self, *tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
        return zip(*(tensor.split(self._chunk_size) for tensor in tensors), strict=True)

    def compute_logprobs(self, hidden: Tensor, targets: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
        """Return log-probabilities [N] and, if `needs_grad`, their gradients for this layer's outputs [N, V]."""
        outputs = linear(hidden, self.weight, self._bias)
        if self._fused and len(outputs) > 1:  # Dynamo would compile another graph for a single row
            return _run_compiled_kernel(outputs, targets, self._processor, needs_grad), outputs
        blocks = zip(outputs.split(self._block_size), targets.split(self._block_size), strict=True)
        logprobs = [_compute_logprobs_and_gradients(*block, self._processor, needs_grad) for block in blocks]
        return torch.cat(logprobs), outputs


def _compute_logprobs_and_gradients(
    outputs: Tensor, targets: Tensor, processor: LogitsProcessor, needs_grad: bool
) -> Tensor:
    """Return log-probabilities [N]. `outputs` [N, V] is overwritten: with their gradients, if `needs_grad`."""
    logits = processor.compute_logits(outputs)
    softcap_slopes = 1 - (logits / processor.softcap).square() if processor.softcap and needs_grad else None
    logits = processor.apply_temperature(logits)
    logits -= logits.amax(-1, keepdim=True)  # in place from here on, so that a block stays in the cache
    target_logits = gather_token_values(logits, targets)
    exponentials = logits.clamp_(min=MIN_LOGIT).exp_()
    totals = exponentials.sum(-1)
    if needs_grad:
        differences = gather_token_values(exponentials, targets) - totals
        grad_logits = exponentials.scatter_(-1, targets[:, None], differences[:, None])
        if softcap_slopes is not None:
            grad_logits *= softcap_slopes
        factor = -_get_gradient_scale(outputs) * processor.scale / processor.temperature
        outputs[:, : processor.vocab_size] = grad_logits.mul_(factor / totals[:, None])
        outputs[:, processor.vocab_size :] = 0
    return target_logits - totals.log()


def _get_gradient_scale(gradients: Tensor) -> int:
    """Return the factor on stored gradients, which would underflow in fp16 before the loss scale is applied."""
    return 256 if gradients.dtype == torch.float16 else 1


def _run_compiled_kernel(outputs: Tensor, targets: Tensor, processor: LogitsProcessor, needs_grad: bool) -> Tensor:
    """Run the kernel with inputs that satisfy the guards of the two graphs that the self-test verified."""
    targets = targets.clone()  # Dynamo guards on a view's base and offset
    for tensor in (outputs, targets):
        torch._dynamo.mark_dynamic(tensor, 0)
    kernel = _compile_kernel(processor, outputs.shape[1], outputs.dtype)
    # Dynamo guards on the settings of autocast even while it is disabled.
    with torch.autocast(outputs.device.type, torch.float16, enabled=False, cache_enabled=False):
        return kernel(outputs, targets, processor, needs_grad)


@cache
def _compile_kernel(*specialization: object) -> Callable[..., Tensor]:
    """Dynamo allows 8 graphs for a code object and then silently stops compiling, so each model gets its own copy."""
    return torch.compile(FunctionType(_compute_logprobs_and_gradients.__code__.replace(), globals()), dynamic=False)
