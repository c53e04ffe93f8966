"""The typed form of a loop, which stands between the front end and every backend.

- `values`: expressions for one row
- `windows`: sliding windows and their transpose, for convolutions and pooling
- `loop`: the loop that they make up, and the tensors that a call passes to it
- `schedule`: a loop as nests and products on memory, which the passes make for a backend
- `primitives`: the element-wise operations, with their meaning in torch and their derivatives
- `order`: the `argsort`, and how it breaks ties
- `printer`: a loop as text
- `verifier`: checks a loop by the `type_rules`, and a schedule by the `schedule_rules`
- `interpreter`: a loop in torch operations, which is the reference of every backend
"""
