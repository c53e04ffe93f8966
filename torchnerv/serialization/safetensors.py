"""The export format: a safetensors file.

Its tensors are the state dict of the model after `pack_binary`. Its metadata `"torchnerv"` is the
JSON of a checkpoint's own entry, with `{"$tensor": NAME}` for a further tensor of the file.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.utils import extras
from torchnerv.utils.atomic import replacing

SUFFIX = ".safetensors"
_METADATA, _TENSOR = "torchnerv", "$tensor"


def write(path: Path, entry: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    tensors = dict(weights)

    def set_aside(tensor: Tensor) -> dict[str, str]:
        tensors[name := f"{_TENSOR}{len(tensors)}"] = tensor
        return {_TENSOR: name}

    metadata = {_METADATA: json.dumps(entry, default=set_aside, separators=(",", ":"))}
    apart = {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    with replacing(path) as partial:
        partial.write_bytes(extras.require("safetensors.torch", "export").save(apart, metadata))


def read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    """The entry, which is None in a file of someone else's, and the weights."""
    library = extras.require("safetensors", "export")
    try:
        with library.safe_open(path, "pt") as file:
            # Copies, or the model would change with the mapped file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            text = (file.metadata() or {}).get(_METADATA, "null")
        entry = json.loads(
            text, object_hook=lambda d: tensors.pop(d[_TENSOR]) if _TENSOR in d else d
        )
    except (KeyError, ValueError, library.SafetensorError) as error:
        raise UserError(f"{path} is cut off, or is no safetensors file") from error
    return entry, tensors
