"""Spares Triton's interpreter the work that it repeats or throws away, which is half of its time.

Every value that it computes, and every check that it makes, stays as it is.
"""

import dataclasses
import functools
import inspect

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


def install():
    # It computes each sum of integers again in 64 bits, for an assertion that it then skips.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_builtin = _patch_builtin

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
