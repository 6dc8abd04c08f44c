"""Differentiable RMSNorm, rotary embeddings and gated activation.

With `fused`, each pass is one Triton kernel. Otherwise it is a few PyTorch operations, which are the kernels'
reference, and make fewer passes over memory than autograd does through transformers' modules.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

ACTIVATIONS: dict[str, Any] = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}


def apply_rms_norm(inputs: Tensor, weight: Tensor, offset: float, epsilon: float, fused: bool) -> Tensor:
    """Normalize inputs [..., width], and scale by weight [width] + `offset`. Autocast sets the result's dtype."""
    device_type = inputs.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else inputs.dtype
    rows = inputs.contiguous().view(-1, inputs.shape[-1])
    return _RmsNorm.apply(rows, weight, offset, epsilon, dtype, fused).view(inputs.shape)


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, fused: bool) -> tuple[Tensor, Tensor]:
    """Rotate query [1, heads, N, D] and key [1, K, N, D] by cos and sin [1, N, D], whose two halves are equal."""
    query, key = (states.squeeze(0).transpose(0, 1) for states in (query, key))
    query, key = _Rotary.apply(query, key, cos[0].contiguous(), sin[0].contiguous(), fused)
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def apply_gate(gate: Tensor, up: Tensor, activation: str, fused: bool) -> Tensor:
    """Return activation(gate) * up, for tensors [..., width]."""
    if fused:
        return _FusedGate.apply(gate.contiguous(), up.contiguous(), activation)
    return ACTIVATIONS[activation](gate) * up


def _compute_inverse_rms(rows: Tensor, epsilon: float) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).square_().div_(rows.shape[1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    """Saves only its inputs, rows [N, width] and weight [width]. All arithmetic is in fp32."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, offset: float, epsilon: float, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.settings = offset, epsilon, fused
        if fused:
            from rollouts.kernels.rms_norm import normalize_rows

            return normalize_rows(rows, weight, offset, epsilon, dtype)
        rows, scale = rows.float(), weight.float() + offset if offset else weight.float()
        return (rows * _compute_inverse_rms(rows, epsilon)).mul_(scale).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (offset, epsilon, fused) = ctx.saved_tensors, ctx.settings
        if fused:
            from rollouts.kernels.rms_norm import compute_gradients

            gradients = compute_gradients(
                rows, weight, offset, epsilon, grad_output.contiguous(), ctx.needs_input_grad[1]
            )
            return *gradients, None, None, None, None
        rows, grad_output, scale = rows.float(), grad_output.float(), weight.float() + offset
        inverse_rms, products = _compute_inverse_rms(rows, epsilon), grad_output * rows
        with torch.autocast(rows.device.type, enabled=False):
            grad_weight = inverse_rms[:, 0] @ products if ctx.needs_input_grad[1] else None
            projection = (products @ scale)[:, None] * inverse_rms.square() / rows.shape[1]
        grad_rows = torch.mul(grad_output, scale, out=products).addcmul_(rows, projection, value=-1).mul_(inverse_rms)
        return grad_rows, grad_weight, None, None, None, None


def _rotate_pairs(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: float, fused: bool) -> tuple[Tensor, ...]:
    """Rotate query [N, heads, D] and key [N, K, D] by `sign` times the angles of cos and sin [N, D]."""
    if fused:
        from rollouts.kernels.rotary import rotate_pairs

        return rotate_pairs(query.contiguous(), key.contiguous(), cos, sin, sign)
    outputs, cos, sin = [], cos[:, None], sin[:, None, : sin.shape[1] // 2]
    for states in (query, key):
        rotated = states * cos
        (first, second), (rotated_first, rotated_second) = states.chunk(2, -1), rotated.chunk(2, -1)
        rotated_first.addcmul_(second, sin, value=-sign)
        rotated_second.addcmul_(first, sin, value=sign)
        outputs.append(rotated.to(states.dtype))
    return tuple(outputs)


class _Rotary(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, fused: bool) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.fused = fused
        return _rotate_pairs(query, key, cos, sin, 1.0, fused)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotate_pairs(grad_query, grad_key, cos, sin, -1.0, ctx.fused), None, None, None


class _FusedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        from rollouts.kernels.gated_activation import compute_outputs

        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return compute_outputs(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        from rollouts.kernels.gated_activation import compute_gradients

        gate, up = ctx.saved_tensors
        return *compute_gradients(gate, up, ctx.activation, grad_output.contiguous()), None
