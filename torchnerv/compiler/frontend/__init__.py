"""From one real step of the caller's to a loop in the typed form.

- `recording`: takes down the step's operations on tensors, at every call
- `effects`: watches its Python, at every call
- `lowering`: turns the record into a loop, once for each kind of record
- `split`: cuts a record that is not one kernel at its cycles
- `trust`: says which code of other packages needs no watching
"""
