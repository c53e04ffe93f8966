"""A small compiler from one step of a recurrent cell to kernels for its whole loop.

- `cell`: what is compiled, and `reference`: its loop in torch operations
- `operations`: the table of what a step may do, with its `rewrites`
- `trace`: PyTorch's operations in a step and its backward pass, taken by `recorder` under `guard`
- `lower`: those as `values` of one row, with `moves` resolved
- `prune`: the backward pass less what a loss leaves unused
- `schedule`: what happens before, in and after the loop, and where values are kept
- `cpu.emit`, `cpu.rows`: that as source, and `cpu.run`: calling it. Nothing else knows the device.
- `host`: the work on weights alone, which PyTorch does, and `function`: the link to autograd
- `compiled`: the kernels for a step as `watch` finds it now, with the help of `snapshot`
"""
