"""Where an operation that only moves elements puts them. PyTorch runs it on their indices.

A traced tensor has one axis whose size is the batch's, which no other axis shares, or none if it is
the same for all rows. Its `Value` is its other axes, flattened.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnerv.ops.fused.cell import Shape, Unsupported
from torchnerv.ops.fused.values import Value, columns, join, spread

MAX_PIECES = 64
MIXES = "mixes rows, or merges the batch with another axis"
_ROW = 2**32  # what an index gains with each row


def batch_axis(shape: Sequence[int], batch: int) -> int | None:
    if shape.count(batch) > 1:
        raise Unsupported(MIXES)
    return shape.index(batch) if batch in shape else None


def _indices(first: int, width: int, shape: Shape, batch: int) -> Tensor:
    features = torch.arange(first, first + width)
    if (axis := batch_axis(shape, batch)) is None:
        return features.view(shape)
    rows = features + _ROW * torch.arange(1, batch + 1)[:, None]
    return rows.view(batch, *shape[:axis], *shape[axis + 1 :]).movedim(0, axis).contiguous()


def _gathered(source: Value, indices: Tensor, batch: int) -> Value | None:
    if not indices.numel():
        return None
    if (axis := batch_axis(indices.shape, batch)) is None:
        raise Unsupported(MIXES)
    rows, features = np.divmod(indices.movedim(axis, 0).reshape(batch, -1).numpy(), _ROW)
    own = (rows == 0) | (rows == np.arange(1, batch + 1)[:, None])
    if not own.all() or (features != features[0]).any():
        raise Unsupported(MIXES)
    pieces, left = list[Value](), features[0]
    while len(left):
        if len(pieces) == MAX_PIECES:
            raise Unsupported(f"rearranges the features into over {MAX_PIECES} stretches")
        first, stride = int(left[0]), int(len(left) > 1 and left[1] != left[0])
        fits = left == first + stride * np.arange(len(left))
        count = len(left) if fits.all() else int(fits.argmin())
        pieces.append(spread(columns(source, first, first + (count if stride else 1)), count))
        left = left[count:]
    return join(pieces)


def moved(
    function: Callable[..., Any], operands: Sequence[tuple[Value | None, Shape]], batch: int
) -> Any:
    """The value of `function(*operands)`, or a list of them. None stands for no features."""
    indices, first = [], 0
    for value, shape in operands:
        indices.append(_indices(first, width := value.width if value else 0, shape, batch))
        first += width
    source, result = join(value for value, _ in operands if value), function(*indices)
    if isinstance(result, Tensor):
        return _gathered(source, result, batch)
    return [_gathered(source, part, batch) for part in result]
