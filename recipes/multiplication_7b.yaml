# Mistriply: long multiplication in two stages. Settings are the published ones, unless marked as ours.
model:
  name: mistralai/Mistral-7B-Instruct-v0.2
  quantize: nf4
lora: {rank: 16, alpha: 16, dropout: 0.05}   # the targets are ours: all linear layers
algorithm: sft
train:
  lr: 2.5e-5
  prompts: 2                # ours
eval:
  samples: 3
  top_k: 3
  repetition_penalty: 1.2
  max_tokens: 2048          # ours
  by: result_digits
stages:
  short:
    data:
      train: {name: multiplication, set: 4-6, size: 1000}
      eval: {name: multiplication, set: 4-6, size: 200}
    train: {steps: 800}
  long:
    data:
      train: {name: multiplication, set: 3-7, size: 2000, seed: 1}
      eval: {name: multiplication, set: 3-7, size: 400}
    train: {steps: 250}
