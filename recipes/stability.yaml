# The study in docs/comparing.md: the quickstart's sums, with 3 updates per batch, so that ratios are clipped.
extends: quickstart
data:
  eval: {part: test}
algorithm:
  minibatches: 3
train:
  steps: 30
eval:
  every: 5
