"""A call of `scan` within a graph of torch's.

- `compiled`, `body`, `graph_effects`, `custom_op`: one operator under `torch.compile`
- `graph_runner`, `constant_work`: how that reuses the record of an earlier call
- `exported`, `export_trial`: torch's own loop operators, under `torch.export` and in ONNX
"""
