"""The typed form of a loop, which stands between the front end and every backend.

- `values`: expressions for one row, and the loop that they make up
- `primitives`: the element-wise operations, with their meaning in torch and their derivatives
- `printer`: a loop as text
- `interpreter`: a loop in torch operations, which is the reference of every backend
"""
