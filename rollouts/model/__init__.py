"""Model code that the learner and the local engine share, so that both compute the same distribution."""
