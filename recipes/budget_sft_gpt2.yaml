# Small-budget maths fine-tuning, with meta tokens. Settings are the published ones, unless marked as ours.
model:
  name: openai-community/gpt2   # in fp32, not the published fp16, whose precision is too low for GPT-2's logits
lora: null
data:
  train: school             # to merge competition problems: [school, {name: FILE.csv, modulus: 1000}]
  eval: school
  chat: false
  template: "Instruction: Solve the following maths problem.\nProblem: {problem}\nSolution:"   # our wording
  meta_tokens: true
  target: "{answer}"
  max_length: 1024
algorithm: {name: sft, mask_prompt: false}
train:
  epochs: 20
  prompts: 2
  lr: 1e-5
  weight_decay: 0.5
  schedule: cosine
  warmup_steps: 50
  checkpoint_activations: true
  save_every: 2000
  use_best: true
eval:
  every: 2000               # an epoch of the generator's 4,000 problems
  best: loss
  temperature: 0            # ours, as are the two below
  max_tokens: 16
  by: type
