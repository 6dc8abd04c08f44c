"""The run directory, checkpoints, resume checks, logging and diagnostics of a training run."""
