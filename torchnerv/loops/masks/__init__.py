"""Makes `lengths` and `resets` reach all of a step's state.

- `batch_first`: a carry whose batch is not its first axis
- `row_state`: state that the step keeps in attributes
"""
