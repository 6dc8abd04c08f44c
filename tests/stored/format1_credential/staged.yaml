model: {name: example/tiny, dtype: float32, device: cpu}
lora: {rank: 2}
data: {train: {name: school, size: 8}}
rewards: [{name: paid.py:paid, headers: {Authorization: Bearer not-a-real-credential}}]
rollout: {engine: local, group_size: 3, max_tokens: 5}
train: {steps: 2, prompts: 2, lr: 0.01}
stages:
  warm: {algorithm: sft, derive: {tasks: solve}}
  rl: {algorithm: grpo}
