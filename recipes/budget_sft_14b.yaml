extends: budget_sft_7b
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-14B
