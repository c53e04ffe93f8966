"""Models in files.

- `checkpoint`: Lightning's checkpoints with our own entry, and `load`
- `safetensors`, `onnx` and `c`: the export formats. `export_onnx` writes any model, and
  `torchnerv.export_c` any step.
- `specs`: objects from configurations, and the table of classes that a file may name
- `metadata`: what a model keeps of its training data
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchnerv.serialization.onnx import export_onnx

__all__ = ["export_onnx"]


def __getattr__(name: str) -> Any:
    if name == "export_onnx":  # imported late, since it loads torch
        from torchnerv.serialization.onnx import export_onnx

        return export_onnx
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
