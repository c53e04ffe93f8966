"""Takes down what a step does to tensors.

- `recorder`: lists its operations while it runs
- `trace`: turns that list into a key, and the tensors and numbers that the key is run with
- `readings`: judges what its Python has asked of tensors
- `custom_functions`: adds the backward pass of each custom `autograd.Function`
"""
