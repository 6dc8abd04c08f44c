# Counting and geometry from images, with a 256M vision model on 2 CPU cores.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_size: 512  # one tile of 64 tokens. The default, 2048, gives 17 tiles
lora:
  rank: 8
data:
  train: {name: diagrams, types: [count, sides], size: 120}
  eval: {name: diagrams, types: [count, sides], size: 100}
  template: "{problem} Answer with a number."
rewards:
  - accuracy
rollout:
  group_size: 8
  max_tokens: 8
train:
  steps: 40
  prompts: 6
  lr: 1.5e-4
eval:
  by: type
