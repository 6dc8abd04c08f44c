# GRPO on GSM8K, sized for one 24 GB GPU. The settings are ours, and have not been run on a GPU.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
lora: {rank: 32}
data:
  train: gsm8k
  eval: gsm8k
  template: "{problem}\nWork step by step, and put the final answer in \\boxed{}."
rewards:
  - {name: accuracy, weight: 0.9}
  - {name: boxed_format, weight: 0.1}
rollout: {group_size: 8, max_tokens: 512}
train: {epochs: 1, prompts: 32, lr: 2e-5}
eval: {every: 50, temperature: 0}
