"""User-facing exceptions of model loading and of the rollout engines."""


class ModelError(ValueError):
    """A model cannot be loaded or used as configured."""


class NonFiniteLogitsError(ModelError):
    """The model's logits contain NaN or infinity."""


class EngineError(RuntimeError):
    """An engine has crashed, timed out, or holds the wrong weights."""
