"""Training: start at trainer.py. preflight.py validates a recipe, and components.py starts what the trainer drives."""
