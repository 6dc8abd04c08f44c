"""COMET: training data for a model that writes and solves problems, `grpo write`, and `grpo arena`."""
