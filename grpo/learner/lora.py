"""Mixed-precision forward passes for peft's LoRA layers and `modules_to_save`.

peft adds the adapter's product to an output that is already rounded, which in 16 bits loses part of a small adapter.
"""

from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear, LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.func import functional_call

from rollouts.model.kernel_dispatch import KERNEL_DEVICE_TYPES
from rollouts.model.rounding import add_stochastically


def is_supported_layer(layer: LoraLayer) -> bool:
    """Return whether `layer` is standard LoRA on a linear layer, and not a variant such as DoRA."""
    return type(layer).__name__ in ("Linear", "Linear4bit", _FusedLoraLinear.__name__) and not layer.lora_variant


def replace_forward(layer: LoraLayer, is_sharded: bool) -> None:
    """Install our forward pass on `layer`.

    The fused pass reads weights without calling their modules, so it cannot run under ZeRO-3, whose hooks gather them.
    """
    if not is_sharded and isinstance(layer, Linear) and type(layer.base_layer) is nn.Linear:
        layer.__class__ = _FusedLoraLinear
    else:
        layer.forward = MethodType(_forward_unfused, layer)


def replace_wrapper_forward(wrapper: ModulesToSaveWrapper) -> None:
    """Let the fp32 copy in `wrapper` run inside a 16-bit model without autocast, as a user's forward call does."""
    wrapper._forward_wrapped = MethodType(_forward_saved_module, wrapper)


def _forward_saved_module(wrapper: ModulesToSaveWrapper, *arguments: Any, **options: Any) -> Any:
    original = next(wrapper.original_module.parameters(), None)
    is_autocast = original is not None and torch.is_autocast_enabled(original.device.type)
    if original is None or original.dtype == torch.float32 or is_autocast or wrapper.active_adapters != ["default"]:
        return ModulesToSaveWrapper._forward_wrapped(wrapper, *arguments, **options)
    module = wrapper.modules_to_save["default"]
    parameters = {name: parameter.to(original.dtype) for name, parameter in module.named_parameters()}
    return functional_call(module, parameters, arguments, options)


def _needs_peft_forward(layer: LoraLayer, inputs: Tensor, options: dict[str, Any]) -> bool:
    """Return whether this is a user's own call: in 16 bits without autocast, or with peft's adapter switches."""
    if inputs.dtype != torch.float32 and not torch.is_autocast_enabled(inputs.device.type):
        return True
    return bool(options) or layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]


def _forward_unfused(layer: LoraLayer, inputs: Tensor, **options: Any) -> Tensor:
    """Map inputs [..., in] to [..., out], for any base layer."""
    if _needs_peft_forward(layer, inputs, options):
        peft_class = Linear if isinstance(layer, Linear) else type(layer)
        return peft_class.forward(layer, inputs, **options)
    outputs = layer.base_layer(inputs)
    low_rank = layer.lora_A["default"](layer.lora_dropout["default"](inputs))
    update = layer.lora_B["default"](low_rank * layer.scaling["default"])
    has_kernel = outputs.device.type in KERNEL_DEVICE_TYPES and getattr(layer, "has_fused_sum", False)
    return _RoundedSum.apply(outputs, update, has_kernel)  # install_fused_layers sets has_fused_sum


class _FusedLoraLinear(Linear):
    def forward(self, inputs: Tensor, **options: Any) -> Tensor:
        """Map inputs [..., in] to [..., out], touching the output only in the matrix multiplications."""
        base, device_type = self.base_layer, inputs.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else inputs.dtype
        has_dropout = self.training and isinstance(self.lora_dropout["default"], nn.Dropout)
        if has_dropout or dtype != base.weight.dtype or _needs_peft_forward(self, inputs, options):
            return _forward_unfused(self, inputs, **options)
        lora_a, lora_b = self.lora_A["default"].weight, self.lora_B["default"].weight
        rows = inputs.to(dtype).flatten(0, -2)
        outputs = _LoraMatmul.apply(rows, base.weight, base.bias, lora_a, lora_b, self.scaling["default"])
        return outputs.unflatten(0, inputs.shape[:-1])


class _RoundedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, update: Tensor, fused: bool) -> Tensor:
        """Add two [..., out] tensors, and round the sum stochastically to the dtype of `outputs`."""
        return add_stochastically(outputs, update, fused)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output, grad_output, None


class _LoraMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, lora_b: Tensor, scale: float
    ) -> Tensor:
        """inputs [N, in], weight [out, in], lora_a [rank, in], lora_b [out, rank] -> [N, out]."""
        lora_a, lora_b = _scale_and_cast(lora_a, scale, weight.dtype), lora_b.to(weight.dtype)
        low_rank = inputs @ lora_a.T
        ctx.save_for_backward(inputs, low_rank, weight, lora_a, lora_b)
        ctx.scale = scale
        # The base product is added last, so the sum is formed in its fp32 accumulator.
        outputs = (low_rank @ lora_b.T).addmm_(inputs, weight.T)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low_rank, weight, lora_a, lora_b = ctx.saved_tensors
        grad_low_rank = grad_output @ lora_b
        grad_inputs = (grad_output @ weight).addmm_(grad_low_rank, lora_a) if ctx.needs_input_grad[0] else None
        grad_lora_a = _scale_and_cast(grad_low_rank.T @ inputs, ctx.scale, torch.float32)
        return grad_inputs, None, None, grad_lora_a, (low_rank.T @ grad_output).T, None


def _scale_and_cast(values: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Both in one operation, as a GPU spends longer on launching a kernel of this size than on running it."""
    return torch.mul(values, scale, out=torch.empty_like(values, dtype=dtype))
