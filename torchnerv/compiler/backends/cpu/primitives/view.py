"""`View`: a strided window on memory, indexed and sliced like a NumPy array inside a kernel.

It has `len`, `.shape`, `.T` and `.itemsize`. Slices stop at an axis's end, but there are no
negative indices, no steps and no bounds checks. Numba's own arrays pay for those at every
index: with them, a kernel took three times as long to compile.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

Array: TypeAlias = Any
"""How a kernel annotates a `View`."""

I32, I64 = ir.IntType(32), ir.IntType(64)


class View(types.Type):
    def __init__(self, dtype: types.Number, ndim: int, padded: bool = False) -> None:
        self.dtype, self.ndim, self.padded = dtype, ndim, padded
        super().__init__(f"View({dtype}, {ndim}, {padded})")


@register_model(View)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, view: View) -> None:
        super().__init__(manager, view, _struct(view.ndim))


def _struct(ndim: int) -> ir.Type:
    return ir.LiteralStructType([cgutils.voidptr_t, *[I64] * (2 * ndim)])


def make_view(builder: ir.IRBuilder, data: ir.Value, shape: list[Any], strides: list[Any]) -> Any:
    """Emit a view. Its strides count bytes."""
    return cgutils.make_anonymous_struct(builder, [data, *shape, *strides], _struct(len(shape)))


def open_view(builder: ir.IRBuilder, view: ir.Value) -> tuple[ir.Value, list[Any], list[Any]]:
    """Emit a view's address, shape and strides."""
    data, *sizes = cgutils.unpack_tuple(builder, view)
    return data, sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]


@intrinsic
def reshaped(typing: Any, address: Any, shape: Any) -> Any:
    """`reshaped(address, shape)`: contiguous memory as a view. At address 0, its rows are empty."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        data, sizes = open_view(builder, args[0])[0], cgutils.unpack_tuple(builder, args[1])
        sizes[-1] = builder.select(cgutils.is_null(builder, data), I64(0), sizes[-1])
        strides = [I64(address.dtype.bitwidth // 8)]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(size, strides[0]))
        return make_view(builder, data, sizes, strides)

    return View(address.dtype, len(shape))(address, types.UniTuple(types.int64, len(shape))), emit


def _entries(index: Any) -> list[Any]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _indexed(view: Any, index: Any) -> Any:
    """The type of `view[index]`, or None if that is not ours to say."""
    if not isinstance(view, View) or len(_entries(index)) > view.ndim:
        return None
    ndim = view.ndim - sum(isinstance(entry, types.Integer) for entry in _entries(index))
    return View(view.dtype, ndim, view.padded) if ndim else view.dtype


def _select(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> tuple[Any, ...]:
    data, shape, strides = open_view(builder, args[0])
    kinds = _entries(signature.args[1])
    is_tuple = isinstance(signature.args[1], types.BaseTuple)
    values = cgutils.unpack_tuple(builder, args[1]) if is_tuple else [args[1]]

    def at_most(a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_signed("<", a, b), a, b)

    for axis in reversed(range(len(kinds))):
        if isinstance(kinds[axis], types.Integer):
            start = context.cast(builder, values[axis], kinds[axis], types.int64)
            del shape[axis]
            stride = strides.pop(axis)
        else:
            span = context.make_helper(builder, kinds[axis], values[axis])
            start, stop, stride = span.start, at_most(span.stop, shape[axis]), strides[axis]
            shape[axis] = builder.sub(stop, at_most(start, stop))
        data = builder.gep(data, [builder.mul(start, stride)])
    return data, shape, strides


type_callable(operator.getitem)(lambda _: _indexed)
type_callable(operator.setitem)(
    lambda _: lambda view, index, value: _indexed(view, index) and types.void
)
type_callable(len)(lambda _: lambda view: types.int64 if isinstance(view, View) else None)


@lower_builtin(operator.getitem, View, types.Any)
def _getitem(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    data, shape, strides = _select(context, builder, signature, args)
    if shape:
        return make_view(builder, data, shape, strides)
    element = context.get_value_type(signature.return_type)
    return builder.load(builder.bitcast(data, element.as_pointer()))


@lower_builtin(operator.setitem, View, types.Any, types.Any)
def _setitem(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    data, shape, _ = _select(context, builder, signature, args)
    if shape:
        raise TypeError("only single elements of a View can be assigned: use copy() for a row")
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, builder.bitcast(data, value.type.as_pointer()))


@lower_builtin(len, View)
def _len(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return open_view(builder, args[0])[1][0]


@infer_getattr
class _Attributes(AttributeTemplate):
    key = View

    def generic_resolve(self, view: View, name: str) -> Any:
        shape = types.UniTuple(types.int64, view.ndim)
        return {"shape": shape, "T": view, "itemsize": types.int64}.get(name)


@lower_getattr_generic(View)
def _getattr(context: Any, builder: ir.IRBuilder, kind: View, view: ir.Value, name: str) -> Any:
    data, shape, strides = open_view(builder, view)
    if name == "shape":
        return cgutils.pack_array(builder, shape)
    if name == "T":
        return make_view(builder, data, shape[::-1], strides[::-1])
    return I64(kind.dtype.bitwidth // 8)
