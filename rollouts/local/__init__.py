"""The built-in rollout engine: continuous batching on a transformers model."""
