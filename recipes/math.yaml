# GRPO on your problems, with boxed answers: set data.train, and data.eval for held-out accuracy.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: arithmetic
  template: "{problem}\nPut the final answer in \\boxed{}."
rewards:
  - {name: accuracy, weight: 0.9}
  - {name: boxed_format, weight: 0.1}
rollout:
  max_tokens: 256
train:
  steps: 100
  lr: 5e-5
