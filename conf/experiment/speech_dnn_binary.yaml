# @package _global_
# speech_dnn with binary weights and activations, which packs to under 32 kB for ten classes.
defaults:
  - speech_dnn

model:
  hidden_sizes: [160, 128, 96]
  activation: hardtanh
  batch_norm: true
  binary: true
  binary_input: true

optimizer:
  lr: 0.004

trainer:
  max_epochs: 10
