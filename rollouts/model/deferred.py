"""Deferred parameters, by which ZeRO-3 loads, casts and copies a model without holding it in host memory.

Such a parameter has its final shape and dtype, but no data. Its value is a view of a memory-mapped weight file.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import core_model_loading


class DeferredParameter(nn.Parameter):
    """A parameter whose value is `stored`, cast to its own dtype. `stored` may be shared, and is never modified."""

    stored: Tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """Return an ordinary parameter, as peft needs for its `modules_to_save`."""
        return nn.Parameter(self.stored.to(self.dtype, copy=True), self.requires_grad)


def get_stored_value(parameter: nn.Parameter) -> Tensor:
    """Return the value of any parameter, before a deferred cast."""
    return parameter.stored if isinstance(parameter, DeferredParameter) else parameter.data


def assign_data(parameter: nn.Parameter, data: Tensor) -> None:
    """Make `parameter` an ordinary one that holds `data`."""
    parameter.__dict__.pop("stored", None)
    parameter.__class__, parameter.data = nn.Parameter, data


def defer_value(parameter: nn.Parameter, value: Tensor, dtype: torch.dtype) -> nn.Parameter:
    """Give `parameter` the value `value.to(dtype)` without copying anything, and return it."""
    if value.dtype == dtype:
        assign_data(parameter, value)
    else:
        parameter.__class__, parameter.data = DeferredParameter, torch.zeros((), dtype=dtype).expand(value.shape)
        parameter.__dict__["stored"] = value
    return parameter


def alias_parameter(parameter: nn.Parameter) -> nn.Parameter:
    """Return a new parameter that shares the value of `parameter`. Neither may then be modified in place."""
    alias = nn.Parameter(torch.empty(0), parameter.requires_grad)
    return defer_value(alias, get_stored_value(parameter), parameter.dtype)


def load_deferred[Model: nn.Module](load_model: Callable[[], Model], dtype: torch.dtype) -> Model:
    """Call `load_model`, which runs `from_pretrained` on the CPU in `dtype`, and defer the cast of each weight.

    transformers has no option for this. Loading in the files' dtype would also round buffers, such as Gemma's scale.
    """
    dtypes_by_address: dict[int, torch.dtype] = {}  # of the weights that the architecture keeps in another dtype

    def map_tensor(tensor: Any, device: Any = None, requested_dtype: torch.dtype | None = None) -> Tensor:
        tensor = tensor[...]
        if requested_dtype not in (None, dtype):
            dtypes_by_address[tensor.data_ptr()] = requested_dtype
        return tensor

    with mock.patch.object(core_model_loading, "_materialize_copy", map_tensor):
        model = load_model()
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point() and not isinstance(tensor, DeferredParameter):
            target_dtype = dtypes_by_address.get(tensor.data_ptr(), dtype)
            if isinstance(tensor, nn.Parameter):
                defer_value(tensor, tensor.data, target_dtype)
            else:
                tensor.data = tensor.to(target_dtype, copy=True)
    return model
