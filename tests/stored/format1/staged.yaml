extends: single.yaml
stages:
  warm: {algorithm: sft, lora: null}
  rl: {algorithm: ppo}
