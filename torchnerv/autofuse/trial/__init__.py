"""Tries the next step of a loop without leaving a mark, to learn what all steps like it do.

- `trial`: runs that step, and `context`: how any part of it finds the trial, or stops it
- `hooks`: what the step's rewritten code calls
- `numbers`, `ahead`: Python's numbers that change from step to step, and their values at later ones
- `scalars`: those numbers as arguments of torch's functions
- `items`: numbers that the step reads from tensors, which stay tensors
- `branches`: a choice by such a number, as one `where`
- `layouts`, `state`, `routes`: the variables and attributes that a step replaces
- `slots`, `frames`, `indexing`, `lists`, `growth`: what it indexes, fills or extends
- `subscripts`: the entries of those indices
- `arrays`: NumPy arrays that it logs to
- `structures`: the tuples, dicts and objects that hold its tensors
- `flow`: the carries, inputs and outputs that all those make for a kernel
- `aliases`: proves that nothing sees the memory of which a kernel has only copies
- `views`, `elements`: make what the kernel's steps would have put into lists
- `proof`: draws on all that for a `blueprint` of the work around the kernel
"""
