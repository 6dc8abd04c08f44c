# The multiplication curriculum on 2 CPU cores: a 135M model, on up to 2 digits and then up to 3.
extends: multiplication_7b
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantize: null
lora: {dropout: 0}
train: {lr: 1.5e-3, prompts: 6}
eval: {samples: 1, temperature: 0, top_k: null, repetition_penalty: 1, max_tokens: 200}
stages:
  short:
    data:
      train: {digits: [1, 2]}
      eval: {digits: [1, 3], size: 60}
    train: {steps: 40}
  long:
    data:
      train: {digits: [1, 3]}
      eval: {digits: [1, 3], size: 60}
    train: {steps: 30, schedule: linear}
