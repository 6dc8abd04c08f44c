"""HTML rendering from Jinja templates. Every value is escaped, and a page runs no script and loads no resource."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from grpo.run import atomic_io
from rewards.redaction import redact_records

# By metric: its axis label, and whether it is shown as a percentage.
TRAIN_LABELS = {
    "reward": ("Training reward", False),
    "loss": ("Training loss", False),
    "rewards/accuracies": ("Preference accuracy", True),
    "rewards/margins": ("Reward margin", False),
    "kl": ("KL to the reference (nats per token)", False),
    "entropy": ("Entropy (nats per token)", False),
    "completions/mean_length": ("Completion length (tokens)", False),
    "completions/clipped_ratio": ("Truncated completions", True),
    "completions/kept_ratio": ("Accepted completions", True),
    "frac_reward_zero_std": ("Zero-variance groups", True),
    "clip_ratio/region_mean": ("Clip fraction", True),
    "grad_norm": ("Gradient norm", False),
    "critic/explained_variance": ("Critic explained variance", False),
    "critic/loss": ("Critic loss", False),
    "learning_rate": ("Learning rate", False),
    "step_time": ("Step time (s)", False),
    "system/gpu_use": ("GPU utilization", True),
}
EVAL_LABELS = {
    "accuracy": ("Held-out accuracy", True),
    "reward": ("Held-out reward", False),
    "complete": ("Complete generated problems", True),
    "loss": ("Validation loss", False),
    "text_loss": ("Loss on general text", False),
    "kl": ("KL to the initial model (nats per token)", False),
}
AXIS_MINIMUMS = {"critic/explained_variance": -1.0}


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` with `values`, with credentials redacted, and write it to `path`."""
    environment = Environment(
        loader=PackageLoader("grpo.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: redact_records(value) if type(value) is str else value,  # not a macro's Markup
    )
    atomic_io.write_text(path, environment.get_template(template).render(values))
