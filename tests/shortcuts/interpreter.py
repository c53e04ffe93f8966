"""Spares Triton's interpreter the work that it repeats or throws away, which is most of its time.

Every value that it computes, and every check that it makes, stays as it is.
"""

import dataclasses
import functools
import inspect

import numpy as np
from triton.language import core
from triton.runtime import interpreter


@functools.cache
def _builtins_of(owner):
    return [name for name, member in inspect.getmembers(owner) if core.is_builtin(member)]


def _patch_builtin(owner, builder, scope):
    """Each call of a kernel or of a function in it searches all of `triton.language`."""
    for name in _builtins_of(owner):
        if core.is_builtin(member := getattr(owner, name)):
            interpreter._patch_attr(owner, name, member, builder, scope)


def _remembering(initialize, key):
    """Return an `__init__` that copies the attributes of an earlier object with the same key."""
    known = {}

    def remembered(self, *arguments):
        if (attributes := known.get(own := key(*arguments))) is None:
            initialize(self, *arguments)
            known[own] = dict(vars(self))
        else:
            vars(self).update(attributes)

    return remembered


def _stretched(operand, like):
    """Return the operand broadcast to the type of `like`, which has the same kind of elements."""
    if operand.type.name == like.type.name:
        return operand
    typed = operand if operand.type.is_block() else like  # as in Triton's broadcast and splat
    data = np.empty(like.handle.data.shape, typed.handle.data.dtype)
    data[...] = operand.handle.data
    return core.tensor(interpreter.TensorHandle(data, like.handle.dtype), like.type)


def _remembering_operands(check):
    """Return a `check` of two operands that reuses what it did to the first of the same types."""
    known = {}

    def checked(*given, **options):
        a, b, *flags = given
        kinds = [x.type.name if isinstance(x, core.tensor) else repr(x) for x in (a, b)]
        if (first := known.get(key := (*kinds, *flags, *options.items()))) is None:
            first = check(*given, **options)
            tensors = [(x, y) for x, y in zip((a, b), first, strict=True) if type(x) is core.tensor]
            if any(x.dtype.name != y.dtype.name or y.handle.data.size > 1024 for x, y in tensors):
                return first  # it has a cast, or is too large to copy
            known[key] = first
        return (
            _stretched(a, first[0]) if isinstance(a, core.tensor) else first[0],
            _stretched(b, first[1]) if isinstance(b, core.tensor) else first[1],
        )

    return checked


def install():
    # It computes each sum of integers again in 64 bits, for an assertion that it then skips.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_builtin = _patch_builtin
    semantic = interpreter.interpreter_semantic
    for name in ("binary_op_type_checking_impl", "broadcast_impl_value"):
        setattr(semantic, name, _remembering_operands(getattr(semantic, name)))

    numpy_type, numpy_types = interpreter._get_np_dtype, {}  # by name, as not all types hash

    def known_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    interpreter._get_np_dtype = known_numpy_type

    core.block_type.__init__ = _remembering(
        core.block_type.__init__, lambda element, shape: (element.name, type(shape), *shape)
    )
    new_tensor = _remembering(core.tensor.__init__, lambda _, dtype: dtype.name)

    def tensor_of(self, handle, type):
        new_tensor(self, handle, type)
        self.handle, self.type, self.dtype = handle, type, type.scalar

    core.tensor.__init__ = tensor_of
