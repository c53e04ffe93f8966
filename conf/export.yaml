defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false
output: ???
overwrite: false
chunk_size: null

hydra:
  help:
    template: |
      usage: torchnerv export checkpoint=PATH output=FILE [KEY=VALUE ...]

      Write the model alone, with one bit for each binary weight.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
        output=FILE.safetensors for torchnerv.load
        output=FILE.onnx        for other runtimes
        chunk_size=N            in ONNX, the steps of a Network with cycles; by default training's
        overwrite=true          replace an output that exists
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn
