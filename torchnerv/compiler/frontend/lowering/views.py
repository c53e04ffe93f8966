"""Views as lists of moves, which can be applied to their base and undone for a write."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torchnerv.compiler.frontend.lowering.rows import Rows, concat
from torchnerv.compiler.ir.values import Shape, equal, index, where
from torchnerv.compiler.ir.windows import Sliding, windows
from torchnerv.compiler.unsupported import Unsupported


class Move(NamedTuple):
    """A method of `Rows` with its arguments, or `detach`, `every`, `diagonal` or `unfold`."""

    kind: str
    args: tuple[Any, ...] = ()


View = tuple[Move, ...]


def _every(x: Rows, axis: int, stride: int) -> Rows:
    """Take every so many elements along an axis, from the first to the last."""
    size = x.shape[axis]
    before = x.narrow(axis, 0, size - 1)
    grouped = before.reshape((*x.shape[:axis], -1, stride, *x.shape[axis + 1 :]))
    x.own_axes(axis)
    firsts = grouped.narrow(axis + 1, 0, 1).without([axis + 1])
    return concat([firsts, x.narrow(axis, size - 1, size)], axis)


def _diagonal(x: Rows) -> Rows:
    """Return that of the last two axes, which are equally long."""
    row, column = (index(x.value.shape, axis) for axis in x.own_axes([-2, -1]))
    on_it = where(equal(row, column), x.value, 0)
    return x.like(on_it.sum([x.rank - 2])).without([x.rank - 2])


def _unfolded(x: Rows, axis: int, size: int, stride: int) -> Rows:
    """Return the windows along an axis, with the elements of each along a new last axis."""
    x.own_axes(axis)
    own = windows(x.value, Sliding(axis, 1, stride), size, (x.shape[axis] - size) // stride + 1)
    return x.like(own.transpose([*range(axis), *range(axis + 1, x.rank + 1), axis]))


_GAPPED: dict[str, Callable[..., Rows]] = {
    "every": _every,
    "diagonal": _diagonal,
    "unfold": _unfolded,
}


def viewed(x: Rows, view: View) -> Rows:
    for kind, args in view:
        if kind == "detach":
            x = x.like(x.value.detach())
        else:
            x = (_GAPPED.get(kind) or getattr(Rows, kind))(x, *args)
    return x


def written(base: Rows, view: View, new: Rows) -> Rows:
    """Return what `base` is once its view holds `new`."""
    if not view:
        return new
    (kind, args), inner = view[0], viewed(base, view[:1])
    new = written(inner, view[1:], new)
    if kind == "narrow":
        axis, start, stop = args
        return concat(
            [base.narrow(axis, 0, start), new, base.narrow(axis, stop, base.shape[axis])], axis
        )
    if kind == "permute":
        return new.permute([args[0].index(axis) for axis in range(new.rank)])
    if kind in _GAPPED or (kind == "expand" and inner.value.size != base.value.size):
        raise Unsupported("writes to a view with gaps or repeats")
    return new.reshape(base.shape)


def _reshape(shape: Sequence[int]) -> View:
    return (Move("reshape", (tuple(shape),)),)


def _squeeze(shape: Shape, dim: int | Sequence[int] | None = None) -> View:
    dims = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % max(len(shape), 1) for axis in dims}
    return _reshape([size for axis, size in enumerate(shape) if size != 1 or axis not in axes])


def _permute(shape: Shape, dims: Sequence[int]) -> View:
    return (Move("permute", (tuple(dim % len(shape) for dim in dims),)),)


def _transpose(shape: Shape, a: int = 0, b: int = -1) -> View:
    order = list(range(len(shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return _permute(shape, order)


def _slice(
    shape: Shape, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View:
    axis, taken = dim % len(shape), range(shape[dim])[start:end:step]
    span = Move("narrow", (axis, taken[0], taken[-1] + 1) if taken else (axis, 0, 0))
    return (span, Move("every", (axis, step))) if step > 1 and len(taken) > 1 else (span,)


def _select(shape: Shape, dim: int, index: int) -> View:
    axis, at = dim % len(shape), index % shape[dim]
    return *_slice(shape, axis, at, at + 1), Move("without", ((axis,),))


def _split(shape: Shape, sizes: int | Sequence[int], dim: int = 0) -> list[View]:
    cuts = (
        [*range(0, shape[dim], sizes), shape[dim]]
        if isinstance(sizes, int)
        else accumulate(sizes, initial=0)
    )
    return [_slice(shape, dim, start, stop) for start, stop in pairwise(cuts)]


def _diagonal_of(shape: Shape, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    rank, starts = len(shape), (max(-offset, 0), max(offset, 0))
    axes, size = (dim1 % rank, dim2 % rank), min(shape[dim1] - starts[0], shape[dim2] - starts[1])
    square = (Move("narrow", (axis, at, at + size)) for axis, at in zip(axes, starts, strict=True))
    return (
        *square,
        *_permute(shape, [*(a for a in range(rank) if a not in axes), *axes]),
        Move("diagonal"),
    )


def _unfold(shape: Shape, dim: int, size: int, step: int) -> View:
    return (Move("unfold", (dim % len(shape), size, step)),) if shape else _reshape([size])


VIEWS: dict[str, Callable[..., View | list[View]]] = {
    **dict.fromkeys(("view", "_unsafe_view"), lambda _, shape: _reshape(shape)),
    **dict.fromkeys(
        ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split
    ),
    **dict.fromkeys(("t", "transpose"), _transpose),
    "alias": lambda _: (),
    "detach": lambda _: (Move("detach"),),
    "diagonal": _diagonal_of,
    "expand": lambda _, shape: (Move("expand", (shape,)),),
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "squeeze": _squeeze,
    "unbind": lambda shape, dim=0: [_select(shape, dim, k) for k in range(shape[dim])],
    "unfold": _unfold,
    "unsqueeze": lambda _, dim: (Move("unsqueeze", (dim,)),),
}
"""For each of torch's views, its moves, given the shape of its base and its other arguments."""
