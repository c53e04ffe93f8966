defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false

# null keeps the checkpoint's value.
fuse: null
data:
  path: null
  target: null
  knobs: null
  delay: null
  val_fraction: null
  batch_size: null
  chunk_size: null
  encoding: null
  split: null
  time: null
  decimal: null
  date_order: null
  missing: null
  pattern: null
  labels: null
  utt2spk: null
  tolerance: null
  on_mismatch: null
  buffer_size: null
  buffer_device: null
  array: null
  label_array: null
  allow_pipes: null

trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true

hydra:
  help:
    template: |
      usage: torchnerv evaluate checkpoint=PATH [KEY=VALUE ...]

      Print a checkpoint's loss (nats per target) and accuracy as JSON.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
                                (which for forecast has the best weights)
        data.path=PATH          by default what it was trained on, which is scored on its validation
                                part. Other data is scored whole, or a manifest on its val rows
        data.labels=PATH        the labels for other speech features
        data.target=PATH        what an effect should make of another recording
        data.val_fraction=F     score this share of a text's end instead
        fuse=true|false         apply torchnerv.fuse to your own model; by default as in training
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn

      All keys (null keeps the checkpoint's value):

      $CONFIG
