# @package _global_
# A recurrent classifier of one utterance's frames, trained by truncated backpropagation through time.
# Its state must start anew at each utterance. For a continuous stream, see experiment=spotter.
defaults:
  - override /model: speech_lstm
  - override /data: speech
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  _target_: torchnerv.tasks.FrameClassifier

data:
  context: null
  batch_size: 32
  chunk_size: 20
  label_delay: 2

optimizer:
  lr: 0.003
  weight_decay: 0.05

trainer:
  max_epochs: 8
  gradient_clip_val: 1.0
  val_check_interval: 1.0
  check_val_every_n_epoch: 1

callbacks:
  progress:
    unit: frames
