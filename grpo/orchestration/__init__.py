"""Rollout orchestration: turns problems into scored groups of episodes, and keeps the engine's weights current."""
