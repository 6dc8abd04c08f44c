# Launch it on several GPUs with launch/zero3.yaml.
extends: wireless_0.5b
model:
  name: Qwen/Qwen2.5-3B
