model:
  name: example/tiny
  dtype: float32
  device: cpu
  quantize:
  adapter:
  image_size:
lora:
  rank: 2
  alpha:
  targets:
  - all-linear
  dropout: 0.0
data:
  train:
    name: /srv/example/staged/derived/warm-bcfb08136ef7/rows.jsonl
  eval:
  holdout:
  seed: 0
  root:
  by_pass_rate:
  template: '{problem}'
  target:
  system:
  shots:
  meta_tokens: false
  chat:
  max_prompt_tokens:
  max_length:
  drop_long: false
derive:
rewards:
- name: /srv/example/paid.py:paid
  weight: 1.0
  label:
  gate:
  when: {}
  timeout:
  headers:
    Authorization: Bearer not-a-real-credential
algorithm:
  name: sft
  passes: 1
  minibatches: 1
  mask_prompt: true
rollout:
  engine: local
  group_size: 3
  max_tokens: 5
  temperature: 1.0
  stop: []
  max_rows:
  servers: []
  overlap: false
  sync: auto
  fold_adapter:
  tensor_parallel: 1
  vllm: {}
train:
  steps: 2
  epochs:
  completions:
  prompts: 2
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  shuffle: true
  save_every: 50
  keep_last: 2
  keep_best: 1
  use_best: false
  zero_stage:
  offload:
  zero_options: {}
  timeout: 1800.0
  token_budget:
  checkpoint_activations:
  max_logprob_gap:
  max_reward_failures: 0.1
  reward_patience: 120.0
eval:
  every:
  samples: 1
  temperature:
  max_tokens:
  top_k:
  top_p: 1.0
  repetition_penalty: 1.0
  rules:
  by: []
  text:
  endpoint:
  judge:
  judge_answers: false
  rubric: {}
  error_classes: []
  accuracy:
  kl: false
  best:
log:
  groups: 1
  wandb:
