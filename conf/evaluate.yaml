defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false

# null keeps the checkpoint's value.
data:
  path: null
  val_fraction: null
  batch_size: null
  chunk_size: null
  encoding: null
  pattern: null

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

      Print a checkpoint's loss (nats per character) and accuracy as JSON.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
        data.path=PATH          a text file or a folder; by default the one it was trained on.
                                The training text is scored on its validation part, any other whole
        data.val_fraction=F     score this share of the text's end instead
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn

      All keys (null keeps the checkpoint's value):

      $CONFIG
