"""Evaluation: completions in, metrics out. Nothing here imports an engine or the learner."""
