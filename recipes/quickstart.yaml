# Two-digit sums with a 135M model: two minutes on 2 CPU cores with bf16 instructions, or five without.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
data:
  train: {name: arithmetic, operators: +}
  eval: {name: arithmetic, operators: +}
  system: Answer with a number.
rewards:
  - accuracy
rollout:
  group_size: 8
  max_tokens: 24
train:
  steps: 40
  prompts: 6
  lr: 1.5e-4
