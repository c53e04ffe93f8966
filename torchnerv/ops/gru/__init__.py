"""The loops that are written by hand for the GRU on an accelerator. `ops.rnn` has all the rest.

- `hoisted`, `slots`: the products before and after such a loop, and what it keeps for each frame
- `stepped`, `triton`: the loop in torch operations, and as the kernels of `"triton_tiled"`
- `released`: the operator that programs of the first release call
"""

from torchnerv._aliases import moved_from

__getattr__ = moved_from(__name__)
