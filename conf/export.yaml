defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false
output: ???
overwrite: false

hydra:
  help:
    template: |
      usage: torchnerv export checkpoint=PATH output=FILE.safetensors [KEY=VALUE ...]

      Write a model for torchnerv.load, with one bit for each binary weight.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
        output=FILE.safetensors
        overwrite=true          replace an output that exists
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn
