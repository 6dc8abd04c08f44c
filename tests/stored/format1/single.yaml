model: {name: example/tiny, dtype: float32, device: cpu}
lora: {rank: 2}
data: {train: problems.csv, eval: {name: arithmetic, size: 3}}
rewards: [accuracy, varied.py:varied]
algorithm: {name: grpo, beta: 0.1}
rollout: {engine: local, group_size: 3, max_tokens: 5}
train: {steps: 2, prompts: 2, lr: 0.01}
