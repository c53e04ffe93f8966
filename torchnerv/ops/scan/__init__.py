"""One operator for every time loop, and the compiler behind it.

- `operator`: `scan` and `explain`, with `call` and `trees` for their arguments
- `reference`: the plain loop, which is the meaning of all else
- `run`, `dispatch`: which way a call takes, with `costs` for whether a kernel pays
- `record`: one real step, which the `frontend` turns into the lowered form
- `ir`, `primitives`, `printing`: the lowered form
- `program`: its `passes`, and the kernels that one of the `backends` makes of the result
- `launch`, `function`: those kernels on a call's tensors, and under autograd
- `handover`, `takeover`: from the plain loop to a kernel, and back if an assumption fails
- `compiled`, `exported`: the loop under `torch.compile` and `torch.export`

Numba is imported when the first kernel is made.
"""
