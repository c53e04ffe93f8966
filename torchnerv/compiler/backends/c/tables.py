"""The constant arrays of an export, each laid out as its code reads it and written only once."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from torchnerv.compiler.backends.c.text import TYPES, literal
from torchnerv.compiler.ir.schedule import Access
from torchnerv.compiler.ir.values import Value

_PER_LINE = 6


class Tables:
    """Collects the constant arrays.

    Attributes:
        weights: The tensor of each weight of the loop.
    """

    def __init__(self, weights: Mapping[Value, Tensor]) -> None:
        self.weights = weights
        self._tables: dict[tuple[torch.dtype, bytes], str] = {}

    @property
    def bytes(self) -> int:
        return sum(len(contents) for _, contents in self._tables)

    def name(self, tensor: Tensor) -> str:
        """Return the name of an array with these elements."""
        key = tensor.dtype, tensor.numpy().tobytes()
        return self._tables.setdefault(key, f"@table{len(self._tables)}")

    def is_free_to_move(self, access: Access, sizes: Sequence[int]) -> bool:
        """Whether an access reads a weight, which takes no more room in any order of its loops."""
        count = math.prod(
            size for size, stride in zip(sizes, access.strides, strict=True) if stride
        )
        return access.array in self.weights and count <= access.array.size

    def read(self, access: Access, sizes: Sequence[int]) -> Tensor:
        """Return what an access reads of a weight, with an axis for each loop."""
        pairs = [(n if s else 1, s) for n, s in zip(sizes, access.strides, strict=True)]
        start = access.offset + sum((size - 1) * stride for size, stride in pairs if stride < 0)
        flat = self.weights[access.array].flatten()[start:]
        view = flat.as_strided([size for size, _ in pairs], [abs(stride) for _, stride in pairs])
        return view.flip([axis for axis, (_, stride) in enumerate(pairs) if stride < 0])

    def definitions(self) -> Iterator[str]:
        """Yield the lines that define them all."""
        for (dtype, contents), name in self._tables.items():
            tensor = torch.frombuffer(bytearray(contents), dtype=dtype)
            is_usual = dtype == torch.float32 and tensor.isfinite().all()
            # Nine digits are exact too, and take a tenth of the time to write.
            spell: Callable[[float], str] = (
                "{:#.9g}f".format if is_usual else partial(literal, dtype=dtype)
            )
            numbers = tensor.tolist()
            yield f"@ALIGNED static const {TYPES[dtype]} {name}[{len(numbers)}] = {{"
            for start in range(0, len(numbers), _PER_LINE):
                yield f"    {', '.join(map(spell, numbers[start : start + _PER_LINE]))},"
            yield "};"
