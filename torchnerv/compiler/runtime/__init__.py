"""Runs a loop's kernels.

- `program`: applies the passes, and keeps the kernels of each loop
- `launch`: gives them a call's tensors, with `noise` for its random numbers
- `autograd`: makes one node of a forward and a backward kernel
- `torch_parts`, `batching`: run those parts of a split step that are no kernels
- `assumptions`: finds the first step at which a kernel has assumed something wrong
- `self_check`: compares a GPU's kernel with the interpreter before it is relied on
"""
