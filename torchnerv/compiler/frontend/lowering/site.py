"""What an entry of the table of operations is given, and the commonest kind of entry."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.frontend.lowering.leaves import Leaves, Scalar
from torchnerv.compiler.frontend.lowering.rows import Rows, aligned
from torchnerv.compiler.ir.values import Value, broadcast_shape, constant

Entry = Callable[..., Rows | Sequence[Rows | None]]


class Site(NamedTuple):
    """One use of an operation, whose first result has that `dtype`."""

    leaves: Leaves
    dtype: torch.dtype
    in_place: bool = False

    def tensor(self, x: Rows | Scalar | float) -> Rows:
        """Return a tensor or a number as a tensor of the result's dtype."""
        if isinstance(x, Rows):
            return x.like(x.value.cast(self.dtype))
        return Rows(self.leaves.number(x, self.dtype), None, self.leaves)

    def full(self, shape: Sequence[int], fill: Value | float) -> Rows:
        value = fill if isinstance(fill, Value) else constant(fill, self.dtype)
        return Rows(value.broadcast(shape), None, self.leaves)

    def map(self, formula: Callable[..., Value], *parts: Rows) -> Rows:
        """Apply a formula to the values of tensors that are broadcast together."""
        values, batch = aligned(parts)
        result = formula(*values).broadcast(broadcast_shape([value.shape for value in values]))
        return Rows(result, batch, self.leaves)


def common_dtype(*operands: Any) -> torch.dtype:
    """Return the dtype in which torch combines tensors and numbers."""
    examples = [
        torch.empty([0] * min(x.rank, 1), dtype=x.dtype, device="cpu")
        if isinstance(x, Rows)
        else 1.0
        if isinstance(x, Scalar)
        else x
        for x in operands
    ]
    return reduce(torch.promote_types, (torch.result_type(examples[0], x) for x in examples))


def elementwise(
    formula: Callable[..., Value], mask: int | None = None, compares: bool = False
) -> Entry:
    """Return the entry for a formula on values, which get the dtype that the operation works in.

    Args:
        mask: The position of an argument that keeps its dtype.
    """

    def entry(site: Site, *args: Any, **kwargs: Any) -> Rows:
        own = site._replace(dtype=common_dtype(*args)) if compares else site
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        numeric: dict[Any, Any] = {
            key: x if key == mask else own.tensor(x)
            for key, x in given.items()
            if isinstance(x, Rows | Scalar | int)
        }

        def on_values(*values: Value) -> Value:
            known = given | dict(zip(numeric, values, strict=True))
            return formula(*(known[k] for k in range(len(args))), **{k: known[k] for k in kwargs})

        return site.map(on_values, *numeric.values())

    return entry


def each(entry: Entry, names: str) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)
