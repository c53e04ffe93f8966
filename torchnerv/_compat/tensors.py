"""What torch knows of tensors, trees and operators."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
)

pytree = _pytree

CAST = torch.ops.aten._to_copy.default
"""The operator that `Tensor.to` reaches."""

DisableTorchFunction = torch._C.DisableTorchFunction
"""A context in which no `TorchFunctionMode` sees the calls, while the dispatcher does."""


EXTENSION_FILE: str = torch._C.__file__
"""The shared library through which Python reaches torch."""


def version(tensor: Tensor) -> int:
    """Return a number that rises with each write to the tensor. An inference tensor has none."""
    return tensor._version


def write_mark(tensor: Tensor) -> int | Tensor:
    """Return what `is_written` needs: the version, or a copy of a tensor that has none.

    No mode of torch sees this happen.
    """
    with DisableTorchFunction():
        if not tensor.is_inference():
            return tensor._version
    return unrecorded_copy(tensor)


def unrecorded_copy(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor, of which no mode of torch learns. It serves as a `write_mark`."""
    with DisableTorchFunction(), _disable_current_modes():
        return tensor.detach().clone()


def is_written(tensor: Tensor, mark: int | Tensor) -> bool:
    """Whether a tensor has been written to since its `write_mark` was taken."""
    if isinstance(mark, int):
        return bool(write_mark(tensor) != mark)
    with DisableTorchFunction(), _disable_current_modes():
        return not torch.equal(tensor.nan_to_num(), mark.nan_to_num())


READING_BASE = Tensor._base.__get__  # type: ignore[union-attr]
"""What a `TorchFunctionMode` sees of `base_of`."""


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if it is a view."""
    return tensor._base


def no_longer_a_view(tensor: Tensor) -> Tensor:
    """Return a dense tensor that autograd does not take for a view. It may share the memory."""
    if tensor._base is None or not tensor.is_contiguous():
        return tensor.contiguous()
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def has_storage(tensor: Tensor) -> bool:
    """Whether it has memory of its own, which a batched gradient has not."""
    return torch._C._has_storage(tensor)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def set_gradient_hooks(tensor: Tensor, hooks: dict[int, Any]) -> None:
    """Give a tensor the dict into which its `register_hook` puts each hook."""
    tensor._backward_hooks = hooks


def is_python_node(node: Any) -> bool:
    """Whether a node of autograd's graph is that of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def node_outputs(node: Any) -> int:
    """Return how many results the forward pass of a node has given."""
    return len(node._input_metadata)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Have the device check a condition in its own time, while the host goes on."""
    torch._assert_async(condition, message)


def for_each(name: str, tensors: Sequence[Tensor], *others: Sequence[Tensor]) -> None:
    """Call a method that works in place, such as `add_`, on many tensors in one launch."""
    if tensors:
        getattr(torch, f"_foreach_{name}")(list(tensors), *map(list, others))


def argument_names(operator: Any) -> list[str]:
    """Return the names of all that an operator takes, in the order of its schema."""
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator writes to."""
    schema = getattr(operator, "_schema", None)
    arguments = schema.arguments if schema and schema.is_mutable else ()
    return [(k, argument.name) for k, argument in enumerate(arguments) if argument.is_write]


def is_composite(operator: Any) -> bool:
    """Whether torch defines the operator by others, so that its `decompose` works."""
    name, key = operator.name(), "CompositeImplicitAutograd"
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def tensor_guard(
    tensors: Sequence[Tensor], free_axes: Sequence[int | None] = ()
) -> Callable[..., bool]:
    """Return one native test of whether other tensors are like these.

    It compares classes, dtypes, devices, shapes, strides and dispatch keys, which show autocast and
    inference mode but not every dispatch mode. Given another number of arguments, it raises
    `TypeError`.

    Args:
        free_axes: For each tensor, any axis whose size is not compared. Nor are its strides then.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    sizes, strides = list[Any](), list[Any]()
    for x, free in zip_longest(tensors, free_axes):
        sizes.append([None if axis == free else size for axis, size in enumerate(x.shape)])
        strides.append([*x.stride()] if free is None else [None] * x.dim())
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def has_sizes_from_values(op: Any, args: Sequence[Any]) -> bool:
    """Whether the size of an operator's result depends on the values of these arguments."""
    if op is torch.ops.aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


def is_all_true(mask: Tensor) -> Tensor:
    """Return `mask.all()`, by the operator with which torch validates arguments."""
    return torch._is_all_true(mask)
