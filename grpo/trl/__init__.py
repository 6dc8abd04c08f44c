"""TRL's `GRPOTrainer` interface on top of `grpo.Trainer`. See docs/trl.md."""

from grpo.config.extras import require_modules

require_modules("grpo.trl", {"trl": ["trl"]})

from trl import GRPOConfig  # noqa: E402

from grpo.trl.trainer import GRPOTrainer  # noqa: E402

__all__ = ["GRPOConfig", "GRPOTrainer"]
