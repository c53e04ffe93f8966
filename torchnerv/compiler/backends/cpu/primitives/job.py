"""A job is a kernel's arguments: a NamedTuple that crosses into compiled code as int64 words.

Its fields are `int`s, other jobs, or arrays declared with the aliases below. The caller fills an
array field with a tensor or with an array from `memory.scratch`; the kernel sees a `View`.
`Tensor.numpy()` is avoided, because it would leave the caller's storage unresizable.
"""

from typing import Annotated, Any, TypeAlias, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model
from torch import Tensor

from torchnerv.compiler.backends.cpu.primitives.sync import increment
from torchnerv.compiler.backends.cpu.primitives.view import I64, View, make_view

# The element type (None for the kernel's own floats) and the number of axes.
Address: TypeAlias = Annotated[Any, None, 0]
Real1: TypeAlias = Annotated[Any, None, 1]
Real2: TypeAlias = Annotated[Any, None, 2]
Real3: TypeAlias = Annotated[Any, None, 3]
Real4: TypeAlias = Annotated[Any, None, 4]
Index1: TypeAlias = Annotated[Any, types.int64, 1]
Index2: TypeAlias = Annotated[Any, types.int64, 2]
Index3: TypeAlias = Annotated[Any, types.int64, 3]
Mask2: TypeAlias = Annotated[Any, types.uint8, 2]
Word2: TypeAlias = Annotated[Any, types.int32, 2]

# Absent arrays of one, two and three axes: no address, and a shape and strides of zeros.
NO_ROW, NO_MATRIX, NO_FRAMES = (0,) * 3, (0,) * 5, (0,) * 7


def require(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, contiguous: bool = False
) -> Tensor:
    """The tensor as a kernel may read it: of this shape, and dense along its last axis or all."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on the CPU, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous() if contiguous or tensor.stride(-1) != 1 else tensor


def encode(job: tuple[Any, ...]) -> list[int]:
    """The fields in order. An array is its address, its shape, and its strides in elements."""
    words: list[int] = []
    for field in job:
        if isinstance(field, int):
            words.append(field)
        elif type(field) is tuple:
            words += field
        elif isinstance(field, tuple):
            words += encode(field)
        else:
            words += (field.data_ptr(), *field.shape, *field.stride())
    return words


def numba_type(hint: Any, real: types.Float) -> tuple[Any, int]:
    """The type of a field with that annotation, and the words that it takes."""
    if hint is int:
        return types.int64, 1
    if hasattr(hint, "__metadata__"):
        element, axes = hint.__metadata__
        return View(element or real, axes), 1 + 2 * axes
    job = Job(hint, real)
    return job, job.words


class Job(types.Type):
    """Numba's type for the address of an encoded job. A field is read where it is used."""

    def __init__(self, declaration: type, real: types.Float) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}
        self.words, self.dtype = 0, real
        for name, hint in get_type_hints(declaration, include_extras=True).items():
            kind, words = numba_type(hint, real)
            self.fields[name] = self.words, kind
            self.words += words
        super().__init__(f"Job({declaration.__module__}.{declaration.__name__}, {real})")


@register_model(Job)
class _JobModel(models.PrimitiveModel):
    def __init__(self, manager: Any, job: Job) -> None:
        super().__init__(manager, job, I64.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Job

    def generic_resolve(self, job: Job, name: str) -> Any:
        return job.fields[name][1] if name in job.fields else None


@lower_getattr_generic(Job)
def _field(context: Any, builder: ir.IRBuilder, job: Job, address: ir.Value, name: str) -> Any:
    offset, kind = job.fields[name]

    def word(index: int) -> ir.Value:
        value = builder.load(builder.gep(address, [I64(offset + index)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(kind, Job):
        return builder.gep(address, [I64(offset)])
    if not isinstance(kind, View):
        return word(0)
    itemsize = I64(kind.dtype.bitwidth // 8)
    shape = [word(1 + axis) for axis in range(kind.ndim)]
    strides = [builder.mul(word(1 + kind.ndim + axis), itemsize) for axis in range(kind.ndim)]
    return make_view(builder, builder.inttoptr(word(0), cgutils.voidptr_t), shape, strides)


@intrinsic
def take_number(typing: Any, job: Any) -> Any:
    """`take_number(job)`: a number from 0 up that no other thread of the launch gets."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return increment(builder, builder.gep(args[0], [I64(job.words)]))

    return types.int64(job), emit
