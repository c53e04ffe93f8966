"""Models in files.

- `checkpoint`: Lightning's checkpoints with our own entry, and `load`
- `safetensors` and `onnx`: the two export formats
- `specs`: objects from configurations, and the table of classes that a file may name
- `metadata`: what a model keeps of its training data
"""
