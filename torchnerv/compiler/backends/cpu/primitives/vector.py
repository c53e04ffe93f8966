"""SIMD values for Numba kernels: `load`, `store`, `zero`, `total`, `lanes` and `+ - * /`.

Rows are 1-D views whose elements are adjacent in memory. Lanes past a row's end load as zero
and are not stored, so a loop needs no remainder and an empty row stands for "absent".
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.primitives.view import (
    I32,
    I64,
    Array,
    View,
    make_view,
    open_view,
)

OPTIONS = {"_nrt": False, "error_model": "numpy"}
"""Kernels own no memory, so they count no references, and they never raise."""

jit = register_jitable(**OPTIONS, no_cfunc_wrapper=True, forceinline=False)
"""Makes a function callable from a kernel."""

inline = register_jitable(**OPTIONS, no_cfunc_wrapper=True, forceinline=True)
"""Like `jit`, for a function small enough to be copied into each caller."""


class Vector(types.Type):
    """Numba's type for one register of floats."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        self.lanes = 8 * target.VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype}x{self.lanes})")

    @property
    def llvm(self) -> ir.VectorType:
        element = ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType()
        return ir.VectorType(element, self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


# Building blocks for the intrinsics, here and in the neighbouring modules.


def constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * vector.count)


def broadcast(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    blank = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(blank, value, I32(0))
    return builder.shuffle_vector(first, blank, constant(ir.VectorType(I32, count), 0))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


class Memory:
    """A view argument of an intrinsic: its shape, and access at byte offsets from its start."""

    def __init__(self, builder: ir.IRBuilder, kind: View, value: ir.Value) -> None:
        self.builder = builder
        self.vector = Vector(kind.dtype).llvm
        self.itemsize = kind.dtype.bitwidth // 8
        self.data, self.shape, self.strides = open_view(builder, value)

    def pointer(self, kind: ir.Type, *offsets: ir.Value | int) -> ir.Value:
        address = self.data
        for offset in offsets:
            address = self.builder.gep(
                address, [I64(offset) if isinstance(offset, int) else offset]
            )
        return self.builder.bitcast(address, kind.as_pointer())

    def scalar(self, *offsets: ir.Value | int) -> ir.Value:
        return self.builder.load(self.pointer(self.vector.element, *offsets))

    def load(self, *offsets: ir.Value | int) -> ir.Value:
        return self.builder.load(self.pointer(self.vector, *offsets), align=self.itemsize)

    def store(self, value: ir.Value, *offsets: ir.Value | int) -> None:
        self.builder.store(value, self.pointer(self.vector, *offsets), align=self.itemsize)

    def prefetch(self, *offsets: ir.Value | int, locality: int = 3) -> None:
        address = self.pointer(ir.IntType(8), *offsets)
        call(
            self.builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1)
        )


@contextmanager
def _bounded(row: Memory, index: ir.Value, whole: Callable[[ir.Value], None]) -> Iterator[Any]:
    """Emit `whole` for a vector that lies within the row, and the body for one that is cut off."""
    builder, count = row.builder, row.vector.count
    offset = builder.mul(index, I64(row.itemsize))
    left = builder.sub(row.shape[0], index)
    with builder.if_else(builder.icmp_signed(">=", left, I64(count)), likely=True) as (
        inside,
        edge,
    ):
        with inside:
            whole(offset)
        with edge, builder.if_then(builder.icmp_signed(">", left, I64(0))):
            positions = ir.Constant(ir.VectorType(I32, count), list(range(count)))
            limit = broadcast(builder, builder.trunc(left, I32), count)
            mask = builder.icmp_signed("<", positions, limit)
            suffix = f"v{count}f{8 * row.itemsize}.p0"
            yield suffix, (row.pointer(row.vector, offset), I32(row.itemsize), mask)


@intrinsic
def load(typing: Any, row: Any, index: Any) -> Any:
    """`load(row, index)`: the vector that starts at `row[index]`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        memory = Memory(builder, row, args[0])
        if row.padded:
            return memory.load(builder.mul(args[1], I64(memory.itemsize)))
        zeros = constant(memory.vector, 0)
        result = cgutils.alloca_once_value(builder, zeros)

        def whole(offset: ir.Value) -> None:
            builder.store(memory.load(offset), result)

        with _bounded(memory, args[1], whole) as (suffix, place):
            builder.store(
                call(builder, f"llvm.masked.load.{suffix}", zeros.type, *place, zeros), result
            )
        return builder.load(result)

    return Vector(row.dtype)(row, types.int64), emit


@intrinsic
def store(typing: Any, row: Any, index: Any, value: Any) -> Any:
    """`store(row, index, value)`: write a vector from `row[index]` on."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        memory, vector = Memory(builder, row, args[0]), args[2]
        if row.padded:
            memory.store(vector, builder.mul(args[1], I64(memory.itemsize)))
            return
        with _bounded(memory, args[1], lambda at: memory.store(vector, at)) as (suffix, place):
            call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), vector, *place)

    return types.void(row, types.int64, Vector(row.dtype)), emit


@intrinsic
def padded(typing: Any, view: Any) -> Any:
    """`padded(view)`: the same view, with `load` and `store` ignoring the ends of its rows.

    This saves a branch at each access. The rows must have room up to a whole vector, as scratch
    rows do, and the lanes past their ends hold anything.
    """
    return View(view.dtype, view.ndim, padded=True)(view), lambda _, __, ___, args: args[0]


@intrinsic
def until(typing: Any, row: Any, stop: Any) -> Any:
    """`until(row, stop)`: the row as one that ends there, also if it was padded."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        data, _, strides = open_view(builder, args[0])
        return make_view(builder, data, [args[1]], strides)

    return View(row.dtype, 1)(row, types.int64), emit


@intrinsic
def zero(typing: Any, like: Any) -> Any:
    """`zero(like)`: a vector of zeros of an array's element type."""
    vector = Vector(like.dtype)
    return vector(like), lambda *_: constant(vector.llvm, 0)


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """`lanes(like)`: how many elements of an array make one vector. A compile-time constant."""
    return types.int64(like), lambda *_: I64(Vector(like.dtype).lanes)


def fold(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Emit one number from a vector's lanes, by combining its halves."""
    while (half := vector.type.count // 2) > 0:
        vector = combine(
            *(
                builder.shuffle_vector(
                    vector, vector, ir.VectorType(I32, half)(list(range(i, i + half)))
                )
                for i in (0, half)
            )
        )
    return builder.extract_element(vector, I32(0))


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """`total(value)`: the sum of a vector's lanes."""
    return value.dtype(value), lambda _, builder, __, args: fold(builder, args[0], builder.fadd)


def define(function: Any, arity: int, emit: Callable[..., ir.Value]) -> None:
    """Give a function its meaning on vectors, `emit(builder, *vectors)`. Numbers are broadcast."""

    def result(*kinds: Any) -> Vector | None:
        vectors = {kind for kind in kinds if not isinstance(kind, types.Number)}
        only = vectors.pop() if len(vectors) == 1 else None
        return only if isinstance(only, Vector) else None

    def lowered(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vector = signature.return_type
        sides = [
            value
            if kind == vector
            else broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for kind, value in zip(signature.args, args, strict=True)
        ]
        return emit(builder, *sides)

    typers = lambda a: result(a), lambda a, b: result(a, b), lambda a, b, c: result(a, b, c)
    type_callable(function)(lambda _: typers[arity - 1])  # Numba reads a typer's signature
    for kinds in product([Vector, types.Number], repeat=arity):
        if Vector in kinds:
            lower_builtin(function, *kinds)(lowered)


define(operator.add, 2, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
define(operator.sub, 2, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
define(operator.mul, 2, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
define(operator.truediv, 2, lambda builder, a, b: builder.fdiv(a, b, flags=["contract"]))


@intrinsic
def copy(typing: Any, destination: Any, source: Any) -> Any:
    """`copy(destination, source)`: fill a row from another that is at least as long."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        to, origin = Memory(builder, destination, args[0]), Memory(builder, source, args[1])
        cgutils.raw_memcpy(builder, to.data, origin.data, to.shape[0], to.itemsize)

    return types.void(destination, source), emit


@intrinsic
def clear(typing: Any, row: Any) -> Any:
    """`clear(row)`: fill a row with zeros."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        memory = Memory(builder, row, args[0])
        cgutils.memset(builder, memory.data, builder.mul(memory.shape[0], I64(memory.itemsize)), 0)

    return types.void(row), emit


@jit
def add(destination: Array, source: Array) -> None:
    """Add a row to one that is padded."""
    sums = padded(destination)
    for j in range(0, len(source), lanes(source)):
        store(sums, j, load(sums, j) + load(source, j))


@jit
def add_rows(destination: Array, rows: Array) -> None:
    """Add all rows of a matrix to one row. Both must be padded."""
    sums, terms = padded(destination), padded(rows)
    for top in range(0, len(terms), 16):
        for j in range(0, len(sums), lanes(sums)):
            partial = zero(sums)
            for i in range(top, min(top + 16, len(terms))):
                partial = partial + load(terms[i], j)
            store(sums, j, load(sums, j) + partial)
