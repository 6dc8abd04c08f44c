extends: budget_sft_gpt2
model:
  name: Qwen/Qwen2.5-7B
  quantize: nf4
  dtype: auto               # bf16 as in the publication, or fp16 with loss scaling on an older GPU
lora: {rank: 4, alpha: 8, dropout: 0.4, targets: [q_proj, k_proj, v_proj]}
