"""Takes down what a step does to tensors.

- `recorder`: lists its operations while it runs
- `events`: what that list is made of
- `signature`, `outline`: tell that a step repeats an earlier one, by its operations or by its calls
- `trace`: turns that list into a key, and the tensors and numbers that the key is run with
- `readings`: judges what its Python has asked of tensors
- `batch_norm`: spells out its hidden writes
- `recurrent`: spells out torch's recurrent layers
- `selections`: turns work on `x[mask]` into work on all of `x`, by the rules of `per_entry`
- `custom_functions`: adds the backward pass of each custom `autograd.Function`
"""
