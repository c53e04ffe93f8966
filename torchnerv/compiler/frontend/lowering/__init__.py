"""Turns a trace into a loop in the typed form.

- `lower`: goes through the operations, with `views` for their aliases and writes
- `operations`: the table of what each one means, on a `site`. Its parts are, by their kind:
  - `pointwise`, with its longer `formulas` and those of `gamma`, and `losses`
  - `reductions`, `running`, `sorting`, `searching` and `indexing`
  - `products`, `attention`, `convolution`, `pooling`, `resizing`, `distances` and `linalg`
  - `draws`, and `on_gpus`
- `schemas`: the arguments that an entry may leave unread
- `assumed`: the tests of values in Python, as outputs by which a kernel is checked
- `batch_axes`: finds the batch in the step's arguments, and `rows`, `tensor_rows`: follow it
- `leaves`: ties the loop to the caller's tensors
- `keyed_noise`: lets a kernel compute its own random numbers
- `rerun`: runs a trace in torch again, to check its lowering
"""
