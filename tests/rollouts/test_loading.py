"""Loading a model must not download or run code."""

from unittest import mock

import torch
from transformers import PreTrainedModel

from rollouts.model.loading import open_model, read_model
from tests.helpers.models import load_transformers_model


def test_hub_kernels_are_not_requested(tiny):
    """On a GPU, transformers fetches them by default if `kernels` is installed."""
    with mock.patch.object(PreTrainedModel, "set_use_kernels") as set_use_kernels:
        read_model(tiny())
    assert set_use_kernels.call_args.args[0] is False


def test_loaded_model_stops_using_hub_kernels(tiny):
    model = load_transformers_model(tiny())
    assert model.use_kernels
    open_model(tiny()).adopt_model(model, torch.device("cpu"), torch.float32)
    assert not model.use_kernels
