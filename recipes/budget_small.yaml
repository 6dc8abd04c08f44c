# The small-budget SFT recipe on 2 CPU cores. Compare: grpo compare recipe=budget_small data.meta_tokens=true,false
extends: budget_sft_gpt2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {rank: 8}
data:
  train: {name: school, largest: 12, size: 1000}
  eval: {name: school, largest: 12}
train: {steps: 60, prompts: 8, lr: 1e-3, weight_decay: 0, warmup_steps: 4, checkpoint_activations: null}
eval: {every: null, max_tokens: 8}
