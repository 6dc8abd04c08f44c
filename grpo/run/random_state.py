"""The state of the global random generators of Python, NumPy and torch, from which reward functions may draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_random_state() -> tuple[Any, ...]:
    """Return the three states, in types that `torch.load(weights_only=True)` accepts."""
    numpy_state = tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state())
    return random.getstate(), numpy_state, torch.get_rng_state()


def set_random_state(state: tuple[Any, ...]) -> None:
    """Restore a state that `get_random_state` returned."""
    python_state, numpy_state, torch_state = state
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)


def seed_generators(seed: int) -> None:
    """Seed all three generators."""
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Undo the draws that the body makes."""
    state = get_random_state()
    try:
        yield
    finally:
        set_random_state(state)
