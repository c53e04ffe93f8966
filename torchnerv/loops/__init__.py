"""What users call to run a loop over time: `scan` and `explain`.

- `scan`, `explain`: those two, with `call` and `trees` for their arguments and `describe` for text
- `reference`: the plain loop, which is the meaning of all else
- `first_steps`: a carry that starts as a number
- `run`: runs a call by the backend that was asked for
- `embedded`: what a module that makes its own steps may ask about them
- `masks`: `lengths` and `resets` on state that is not simply a batch-first carry
- `fusing`: from a recorded step to the kernels that run the others
- `auto`: whether those pay
- `graphs`: the loop under `torch.compile` and `torch.export`
"""
