"""What users call to run a loop over time: `scan` and `explain`.

- `scan`, `explain`: those two, with `call` and `trees` for their arguments and `describe` for text
- `reference`: the plain loop, which is the meaning of all else
- `first_steps`, `row_state`: a carry that starts as a number, and masks on state in attributes
- `batch_first`, `written_carry`: masks on a batch that is not first, and writes to the carry
- `run`, `dispatch`: which way a call takes
- `prepared`, `repeated`: two quicker ways, for a step that does what it did in an earlier call
- `costs`, `estimates`, `image_costs`: whether a kernel pays, and `history`: what has not paid
- `recorded_step`: one real step, and `plans`: whether it is one kernel or is split
- `fused_step`, `split_step`: those two, ready to run, with `check_lowering` for a GPU's self-check
- `fused`: runs them in stretches of time, and `turns`: in turn with the plain loop
- `embedded`: what a module that makes its own steps may ask about them
- `compiled`, `body`, `graph_effects`, `custom_op`: the loop under `torch.compile`
- `graph_runner`, `constant_work`: how a compiled call reuses the record of an earlier one
- `exported`, `export_trial`: the loop under `torch.export`
"""
