# The three stages of `writer` on 2 CPU cores, with generated problems and no download but the model.
extends: writer
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_size: 512
lora:
  rank: 8
data:
  train: [{name: school, largest: 12, size: 100}, {name: diagrams, types: [count, sides], size: 16}]
  eval: [{name: school, largest: 12, size: 40}, {name: diagrams, types: [count, sides], size: 12}]
derive:
  held_out: 12
rollout:
  max_tokens: 96
train:
  prompts: 6
  lr: 1e-3
  save_every: 10
stages:
  symbolic: {train: {steps: 10, lr: 3e-4}}
  iconic: {train: {steps: 45}, derive: {attempted: 16}}
  direct: {train: {steps: 8, prompts: 4, lr: 3e-5}, derive: {tasks: prefer, attempted: 48}}
