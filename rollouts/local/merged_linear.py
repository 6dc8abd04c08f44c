"""Inference-only linear layers: several that share an input as one matrix product, prepacked for oneDNN on a CPU."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollouts.model.device import has_cpu_bf16

BATCH_SIZE_HINT = 32  # selects oneDNN's weight layout; any batch size works
MIN_PREPACKED_FP32_WEIGHTS = 2**18  # below this, a oneDNN call costs more than prepacking saves


def should_prepack(weight: Tensor) -> bool:
    """Return whether to keep `weight` in oneDNN's layout. Otherwise a CPU converts it in each product of a few rows."""
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.float32:
        return weight.numel() >= MIN_PREPACKED_FP32_WEIGHTS
    return weight.dtype == torch.bfloat16 and has_cpu_bf16()


class MergedLinear:
    """Maps inputs [..., in] to the concatenated outputs [..., sum of out] of `layers`, whose weights it copies."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._weight = torch.cat([layer.weight.detach() for layer in layers])
        self.bias = None if all(layer.bias is None for layer in layers) else torch.cat([each.bias for each in layers])
        self._is_prepacked = should_prepack(self._weight)
        self.row_ranges = list(pairwise(accumulate((layer.out_features for layer in layers), initial=0)))

    def set_rows(self, rows: slice, values: Tensor) -> None:
        """Overwrite `rows` of the weight. The next call packs it again."""
        self._weight = self._weight.to_dense()
        self._weight[rows] = values

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._is_prepacked:
            return linear(inputs, self._weight, self.bias)
        if not self._weight.is_mkldnn:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, BATCH_SIZE_HINT)
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self.bias, "none", [], "")


class LinearPart(nn.Module):
    """Replaces one of the merged layers in the model, so that the weight sync finds it under its name."""

    def __init__(self, merged: MergedLinear, index: int) -> None:
        super().__init__()
        self._merged, self._rows = merged, slice(*merged.row_ranges[index])
        self.bias = None if merged.bias is None else merged.bias[self._rows]

    def set_weight(self, weight: Tensor) -> None:
        """Replace this layer's weight [out, in]."""
        self._merged.set_rows(self._rows, weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._merged(inputs)[..., self._rows]


def merge_linear_layers(parent: nn.Module, *names: str) -> MergedLinear:
    """Merge the linear layers `names` of `parent`, and replace each by a `LinearPart`."""
    merged = MergedLinear([parent.get_submodule(name) for name in names])  # type: ignore[misc]
    for index, name in enumerate(names):
        parent.set_submodule(name, LinearPart(merged, index))
    return merged


def prepack_linear_layers(model: nn.Module) -> None:
    """Prepack each remaining nn.Linear in `model` that is faster so."""
    names = [name for name, each in model.named_modules() if type(each) is nn.Linear and should_prepack(each.weight)]
    for name in names:
        merge_linear_layers(model, name)
