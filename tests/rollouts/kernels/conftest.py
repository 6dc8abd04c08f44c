"""Fixtures for the tests of Triton kernels."""

import pytest

from tests.rollouts.kernels.simulator import TritonSimulator


@pytest.fixture
def simulator(monkeypatch):
    """Interpret each launch on CPU tensors, and compile it for sm_80 and sm_90 unless `compiles` is set to False."""
    return TritonSimulator(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The device for a kernel's inputs. On the CPU its launches are interpreted, and not compiled."""
    if request.param == "cpu":
        TritonSimulator(monkeypatch, compiles=False)
    return request.param
