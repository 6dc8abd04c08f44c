"""Rollout engines, which sample groups of completions. They exchange token ids, so text is never re-encoded."""

from rollouts.engine import Engine
from rollouts.errors import EngineError, ModelError, NonFiniteLogitsError
from rollouts.types import Completion, Image, Request, RequestResult, SamplingParams

__all__ = [
    "Completion",
    "Engine",
    "EngineError",
    "Image",
    "ModelError",
    "NonFiniteLogitsError",
    "Request",
    "RequestResult",
    "SamplingParams",
]
