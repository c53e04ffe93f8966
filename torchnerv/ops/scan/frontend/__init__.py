"""From one real step of the caller's to the lowered form.

At every call:

- `recorder`: takes down the operations of a step while it runs
- `watch`: follows the Python lines that the step runs. `bytecode` says which `paths` each takes,
  `reach` keeps the objects at their ends, and `snapshot` tells what changes in them. `trust` and
  `classes` say which code and objects of other packages are known.
- `held`: tells which of those changes are state that a kernel can carry
- `trace`: turns the record into a key, and the tensors and numbers that it is run with
- `readings`: judges what its Python has asked of tensors
- `functions`: adds the backward pass of each custom `autograd.Function`

Once for each key:

- `lower`: goes through the operations, with `views` for their aliases and writes
- `operations`: the table of what each one means, on a `site`. Its longer entries are in
  `formulas`, `reductions`, `products`, `attention`, `indexing`, `running`, `linalg` and `draws`.
- `schemas`: which of an operator's arguments its entry is given
- `assumed`: the tests of values in Python, as outputs by which a kernel is checked
- `rows`: follows the batch axis, and `leaves`: ties the result to the caller's tensors
"""
