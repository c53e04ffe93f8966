"""NumPy arrays that a step only logs to, as in `log[t] = h.numpy()` or `hs.append(h.numpy())`."""

from collections.abc import Iterable
from types import BuiltinFunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchnerv.autofuse.trial.context import active, refuse
from torchnerv.autofuse.trial.numbers import NUMBERS, value_of
from torchnerv.autofuse.trial.subscripts import moves
from torchnerv.compiler.unsupported import Unsupported


class Array:
    """What the step of a trial has in the place of the array that shares a tensor's memory."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # for `isinstance`

    def copy(self) -> "Array":
        return Array(self.tensor.clone())

    def __setitem__(self, index: Any, value: Any) -> None:
        entries = index if type(index) is tuple else (index,)
        is_basic = all(type(value_of(x)) in (int, slice, type(...)) for x in entries)
        is_value = type(value) is Array or isinstance(value, NUMBERS)
        if not (is_basic and is_value and any(map(moves, entries))):
            self._refuse()
        active().indexing.set(self.tensor, index, tensor_of(value))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse("computes with a NumPy array that changes from step to step")

    def __getattr__(self, name: str) -> Any:
        if not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __len__ = __iter__ = __bool__ = __array__ = __repr__ = __reduce_ex__ = _refuse
    __eq__ = __ne__ = __hash__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse


def tensor_of(item: Any) -> Any:
    """Return the tensor behind an array's stand-in, and anything else as it is."""
    return item.tensor if type(item) is Array else item


def may_become_array(trial: Any, function: Any) -> bool:
    """Whether it is the method `numpy` of a tensor that changes, and for which that succeeds."""
    if type(function) is not BuiltinFunctionType or function.__name__ != "numpy":
        return False
    if type(tensor := function.__self__) is not Tensor or not trial.varies(tensor):
        return False
    with trial.unrecorded():
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
        return is_plain and tensor.dtype in (torch.float32, torch.float64, torch.int64, torch.bool)


def may_be_filled(array: Any) -> bool:
    """Whether a tensor can take an array's place, and is assigned to in the same way."""
    if type(array) is not np.ndarray or array.dtype not in (np.float32, np.float64):
        return False
    return array.flags.writeable and array.flags.c_contiguous


def _overlaps(filled: Tensor, other: Any) -> bool:
    """Whether another object has memory in the same range, which is not torch's view of it."""
    if type(other) is not Array and isinstance(other, np.ndarray | memoryview):
        return bool(np.may_share_memory(filled.numpy(), np.asarray(other)))
    if not (isinstance(other, Tensor) and other.is_cpu and other.layout == torch.strided):
        return False
    a, b = filled.untyped_storage(), other.untyped_storage()
    return a is not b and -a.nbytes() < a.data_ptr() - b.data_ptr() < b.nbytes()


def check_unseen(filled: Iterable[Array], others: list[Any]) -> None:
    """Refuse a step that comes to the memory of an array that it fills in a second way."""
    tensors = [own.tensor for own in filled]
    if any(_overlaps(own, other) for own in tensors for other in (*tensors, *others)):
        raise Unsupported("reads a NumPy array that it fills")
