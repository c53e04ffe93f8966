"""`fuse`, which finds the time loops of unchanged code, and hands their steps to `scan`'s kernels.

From a model to its converted code:

- `api`, `report`: `fuse` and `fusion_report`
- `entries`, `instances`, `subclasses`, `layers`: how a fused function or module is entered
- `fusion`, `callees`, `operators`: convert functions as they are called
- `syntax`: rewrites them, and `pending`, `slices`, `sums`: what the rewritten code calls

From a loop to its kernels:

- `driver`: gives a loop its items, and runs kernels between the steps that Python runs
- `iterators`: tells what items are to come, and `ownership`: which lists no other code can see
- `prover`: finds what the steps to come will do, by a `trial` or by the `reuse` of an earlier one
- `stretches`: runs them in kernels
- `partial_gradients`: guards the tensors that those put in lists
- `auto`: whether all that pays, and `records`: what is remembered of each loop
"""
