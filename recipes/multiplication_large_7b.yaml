# The publication's model for 3 to 15 digits, which estimates if an operand has over 9. train.epochs is ours.
extends: multiplication_7b
stages: null
data:
  train: {name: multiplication, set: large, size: 2000}
train: {epochs: 1}
