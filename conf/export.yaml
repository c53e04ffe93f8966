defaults:
  - command
  - _self_

checkpoint: ???
trust_checkpoint: false
output: ???
overwrite: false
chunk_size: null
batch_size: null
opset: null
check: true
without_task: false

# For your own data, which gives ONNX and C their example. null keeps the checkpoint's value.
data:
  path: null

hydra:
  help:
    template: |
      usage: torchnerv export checkpoint=PATH output=FILE [KEY=VALUE ...]

      Write the model alone, with one bit for each binary weight.

        checkpoint=PATH         a .ckpt file, or a run folder for its last checkpoint
                                (which for forecast has the best weights)
        output=FILE.safetensors for torchnerv.load
        output=FILE.onnx        for other runtimes
        output=FILE.c           plain C, with its header FILE.h
        chunk_size=N            in ONNX, fix the time axis. A Python loop over time needs
                                that, and by default takes training's. In C, the steps of
                                a frame, which are 1 by default
        batch_size=N            in ONNX, fix the batch axis
        opset=N                 ONNX's operator set, from 13 up; by default 20
        check=false             do not compare the ONNX graph or the C with the model
        without_task=true       export the model even if a task of your own changes its inputs or
                                outputs
        data.path=PATH          for your own data, where the example comes from; by default
                                training's. Any other key of it is +data.KEY=VALUE
        overwrite=true          replace an output that exists
        trust_checkpoint=true   let the checkpoint name classes outside torchnerv and torch.nn
