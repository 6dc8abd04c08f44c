# The GRPO run of small-budget maths fine-tuning, with its published settings. 128 tokens truncate most of this model's
# reasoning, and the run warns of it: raise rollout.max_tokens to a few thousand for a model that learns.
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  quantize: nf4
  dtype: float32
lora:
  rank: 32
  alpha: 32
  dropout: 0.05             # disabled in RL, with a warning
  targets: [q_proj, k_proj, v_proj]   # the publication also lists `dense`, which Qwen does not have
data:
  train: school
  eval: school
  chat: false
  template: "Instruction: Solve the following maths problem.\nProblem: {problem}\nSolution:"   # our wording
  meta_tokens: true
  max_prompt_tokens: 384
rewards:
  - numeric_closeness
algorithm: {name: grpo, beta: 0.1}
rollout: {group_size: 12, temperature: 0.7, max_tokens: 128}
train: {epochs: 5, prompts: 4, lr: 5e-6, save_every: 50}
eval: {by: type}
