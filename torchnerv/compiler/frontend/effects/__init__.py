"""Finds what a step does in Python, which a kernel would leave out.

- `watch`: is called before each line that runs
- `bytecode`, `paths`: say which objects that line goes to
- `objects`, `classes`, `snapshot`: remember the state of those, and tell what has changed
- `captured_state`: tells which changes are tensors that a kernel can carry
"""
