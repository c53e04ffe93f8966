"""`fuse`, which finds the time loops of unchanged code, and hands their steps to `scan`'s kernels.

- `api`, `report`: `fuse` and `fusion_report`
- `entries`, `instances`, `subclasses`, `layers`: how a fused function or module is entered
- `fusion`, `callees`: convert functions as they are called, and `rests`: where they need not
- `syntax`: rewrites them, and `pending`, `slices`, `sums`: what the rewritten code calls
- `ownership`: which lists no other code can see
- `partial_gradients`: guards the tensors that kernels put in lists
- `driver`: gives a loop its items, and runs kernels between the steps that Python runs
- `iterators`: tells what items are to come
- `prover`: finds what the steps to come will do, by a `trial` or by the `reuse` of an earlier one
- `stretches`: runs them in kernels
- `rationing`: how many kernels a loop may have compiled
- `worth`: whether that pays, and `records`: what is remembered of each loop
"""
