# The wireless recipe on 2 CPU cores, with the shorter public test problems, of which 60 are held out. A 135M model
# almost never boxes an answer, so an SFT stage, which the publication does not have, gives GRPO a reward signal.
extends: wireless_0.5b
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 8}
data:
  train: {name: wirelessmathbench_xl, split: test}
  eval: null
  holdout: 60
  template: "{problem}"
  max_prompt_tokens: 640
  drop_long: true
rollout: {max_tokens: 64}
eval: {every: null}
stages:
  warm:
    algorithm: sft
    train: {steps: 16, prompts: 3, lr: 1e-3}
  grpo:
    train: {steps: 8, prompts: 3, lr: 1e-4}
