"""From a recorded step to the kernels that run the others.

- `dispatch`: records steps until one stands for all that follow
- `record`: the operations of a step, and the program that they stand for
- `recorded_step`: one real step of a `scan`, with `written_carry` for its writes to the carry
- `plans`: whether it is one kernel or is split
- `fused_step`, `split_step`: those two, ready to run, with `check_lowering` for a GPU's self-check
- `fused`: runs them in stretches of time, and `turns`: in turn with the plain loop
- `prepared`, `repeated`: two quicker ways, for a step that does what it did in an earlier call
"""
