# WirelessMathLM: GRPO directly from a base model. Settings are the published ones, unless marked as ours.
model:
  name: Qwen/Qwen2.5-0.5B
lora: null                  # ours
data:
  train: wirelessmathbench_xl
  eval: [wirelessmathbench_xl, math500, minerva_math, olympiadbench, amc23, aime24]
  template: "{problem}\nWork step by step, and put the final answer in \\boxed{}."    # ours, for the transfer sets
rewards:
  - {name: accuracy, weight: 0.9}   # for LLM-judged answers, add judge: {url: ..., model: ...}
  - {name: boxed_format, weight: 0.1}
algorithm:
  name: grpo
  clip: 0.2
  beta: 0.01                # ours: the publication uses a frozen reference model
rollout: {group_size: 8, temperature: 1.0, max_tokens: 2048}
train:
  steps: 240                # 40 epochs of the original 3,227 problems; fewer are public now
  prompts: 512              # inferred from those figures
  lr: 1e-6                  # ours
eval:
  temperature: 0.6
  every: 20                 # ours
  by: type
