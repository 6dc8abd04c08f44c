"""The gated activation of an MLP, activation(gate) * up, and its gradient, each in one pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_WIDTH = 1024
# Both activations are x * sigmoid(a * x + b * x^3), because (1 + tanh(u)) / 2 = sigmoid(2 * u).
COEFFICIENTS = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


@triton.jit
def _load_block(gate, up, linear, cubic, width, block_width: tl.constexpr):
    columns = tl.program_id(1) * block_width + tl.arange(0, block_width)
    indices, mask = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    gates, ups = tl.load(gate + indices, mask).to(tl.float32), tl.load(up + indices, mask).to(tl.float32)
    return gates, ups, tl.sigmoid(gates * (linear + cubic * gates * gates)), indices, mask


@triton.jit
def _activate_kernel(gate, up, outputs, linear, cubic, width: tl.constexpr, block_width: tl.constexpr):
    gates, ups, sigmoids, indices, mask = _load_block(gate, up, linear, cubic, width, block_width)
    tl.store(outputs + indices, gates * sigmoids * ups, mask)


@triton.jit
def _differentiate_kernel(
    gate, up, grad_outputs, grad_gate, grad_up, linear, cubic, width: tl.constexpr, block_width: tl.constexpr
):
    gates, ups, sigmoids, indices, mask = _load_block(gate, up, linear, cubic, width, block_width)
    gradient = tl.load(grad_outputs + indices, mask).to(tl.float32)
    slopes = sigmoids * (1 + (1 - sigmoids) * gates * (linear + 3 * cubic * gates * gates))
    tl.store(grad_gate + indices, gradient * ups * slopes, mask)
    tl.store(grad_up + indices, gradient * gates * sigmoids, mask)


def _launch_kernel(kernel: triton.JITFunction, activation: str, *tensors: Tensor) -> None:
    width = tensors[0].shape[-1]
    grid = tensors[0].numel() // width, -(-width // BLOCK_WIDTH)
    kernel[grid](*tensors, *COEFFICIENTS[activation], width, BLOCK_WIDTH)


def compute_outputs(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """Return activation(gate) * up, for contiguous tensors [..., width]."""
    outputs = torch.empty_like(gate)
    _launch_kernel(_activate_kernel, activation, gate, up, outputs)
    return outputs


def compute_gradients(gate: Tensor, up: Tensor, activation: str, grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients for `gate` and `up`. All tensors are contiguous, [..., width]."""
    gradients = torch.empty_like(gate), torch.empty_like(up)
    _launch_kernel(_differentiate_kernel, activation, gate, up, grad_outputs, *gradients)
    return gradients
