defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false
gtp: false

hydra:
  help:
    template: |
      usage: torchnerv play checkpoint=PATH [KEY=VALUE ...]

      Show a Go board and the model's three best moves, and take a move, a pass or an undo.

        checkpoint=PATH         a .ckpt file, a run folder for its last checkpoint, or an export
        gtp=true                be a GTP 2 engine on standard input and output instead
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn
