defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false
prompt: ""
length: 500
temperature: 0.8
seed: null

hydra:
  help:
    template: |
      usage: torchnerv sample checkpoint=PATH [KEY=VALUE ...]

      Print the prompt and a character model's continuation of it.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
        prompt=TEXT             taken exactly as typed
        length=N                characters to write (${length})
        temperature=T           higher is wilder, and 0 takes the likeliest character (${temperature})
        seed=N                  the same seed gives the same text; by default each run differs
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn
