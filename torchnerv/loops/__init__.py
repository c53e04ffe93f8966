"""What users call to run a loop over time: `scan` and `explain`.

- `scan`, `explain`: those two, with `call` and `trees` for their arguments and `describe` for text
- `reference`: the plain loop, which is the meaning of all else
- `first_steps`, `row_state`: a carry that starts as a number, and masks on state in attributes
- `run`, `dispatch`: which way a call takes, with `costs` for whether a kernel pays
- `recorded_step`: one real step, and the program that the compiler makes of it
- `fused`: the steps that a kernel runs, with `check_lowering` for a GPU's self-check
- `compiled`, `custom_op`, `exported`: the loop under `torch.compile` and `torch.export`
"""
