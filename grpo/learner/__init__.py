"""The learner: computes gradients from a step's episodes and applies the optimizer updates."""
