# COMET: one vision-language model that writes and solves problems, trained in three stages. The stages and their tasks
# are the publication's. The model, the data and all hyperparameters are ours. Add text corpora with derive.books and
# derive.general, and problems with images to data.train.
model:
  name: HuggingFaceTB/SmolVLM-Instruct
lora:
  rank: 32
data:
  train: [tal_scq5k_en, tal_scq5k_cn, gsm8k, {name: diagrams, size: 2000}]
  eval: [{name: tal_scq5k_cn, limit: 200}, {name: gsm8k, limit: 200}, diagrams]
derive:
  held_out: 100
rollout:
  group_size: 4
  max_tokens: 768
train:
  epochs: 1
  prompts: 32
  lr: 1e-4
  schedule: cosine
eval:
  temperature: 0
stages:
  symbolic: {algorithm: pretrain}
  iconic: {algorithm: sft}
  direct: {algorithm: dpo, train: {lr: 5e-6}, derive: {attempted: 4000}}
