# The publication also fine-tuned Mixtral, without evaluating it. Mixtral has no fast path here, so training is slow.
extends: multiplication_7b
model:
  name: mistralai/Mixtral-8x7B-Instruct-v0.1
lora:
  targets: [q_proj, k_proj, v_proj, o_proj]   # ours
stages: null
data:
  train: {name: multiplication, set: 4-6, size: 1000}
train: {epochs: 5}
