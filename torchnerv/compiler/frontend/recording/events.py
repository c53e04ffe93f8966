"""What a record is made of: operations on tensors, and calls from Python."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import is_composite, written_arguments
from torchnerv.compiler.frontend.recording.batch_norm import (
    BATCH_NORMS,
)
from torchnerv.compiler.unsupported import Place, Unsupported

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_WITH_LITERALS = {"pow", "pow_", "linalg_vector_norm", "norm", "var", "std", "var_mean", "std_mean"}
_WITH_LITERALS |= {"_scaled_dot_product_efficient_attention", "_cdist_forward", "dist"}
_REWRITTEN = {"detach", "select", "index", "as_strided"}
_FACTORIES = {"zeros", "ones", "full", "empty", "rand", "randn", "randint", "arange", "eye"}
_SEQUENCES, _SCALARS = {list, tuple}, {int, float, bool, slice, type(None)}


class Operator:
    """What is known of one of torch's operators. Unlike those, it is quick to hash.

    Attributes:
        name: Such as `add_`, and `pure`: that of its counterpart that writes nothing.
        writes: The position and name of each argument that it writes to.
        restrides: Whether it changes only the shape of its first argument, as `squeeze_` does.
        may_have_literals: Whether the values of its floats may decide what a kernel computes.
        may_be_rewritten: Whether the record may get other events in the place of its own.
    """

    def __init__(self, op: Any) -> None:
        self.op, self.name, self.writes = op, op.overloadpacket.__name__, written_arguments(op)
        self.pure = self.name.removesuffix("_")
        self.restrides = torch.Tag.inplace_view in op.tags
        self.is_view = op.is_view or self.name in _UNDECLARED_VIEWS
        self.is_factory = self.name.removeprefix("new_").partition("_")[0] in _FACTORIES
        has_no_dropout = self.name == "_scaled_dot_product_flash_attention_for_cpu"
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags and not has_no_dropout
        self.is_foreign = op.namespace not in ("aten", "torchnerv")
        self.is_test = self.name == "_local_scalar_dense"
        self.is_batch_norm = self.name in BATCH_NORMS
        self.is_suspect = self.is_foreign or self.name == "_print"
        self.is_inert = op.namespace in ("profiler", "prim")  # these compute nothing
        self.is_composite = not self.is_inert and is_composite(op)
        self.is_special = (
            self.is_composite or self.is_inert or self.restrides or self.name == "lift_fresh"
        )
        self.may_have_literals = self.name in _WITH_LITERALS
        self.may_be_rewritten = self.is_batch_norm or self.name in _REWRITTEN

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in([args[k] if k < len(args) else kwargs.get(n) for k, n in self.writes])


OPERATORS: dict[int, Operator] = {}


def operator_of(op: Any) -> Operator:
    return OPERATORS.get(id(op)) or OPERATORS.setdefault(id(op), Operator(op))


class Event(NamedTuple):
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    grad_enabled: bool
    place: Place


new_event = partial(
    tuple.__new__, Event
)  # which takes half the time of the class's own constructor


class Reading(NamedTuple):
    """A call from Python that has told it something about a tensor."""

    function: Callable[..., Any]
    args: Any
    place: Place


class PythonCall(NamedTuple):
    """A call of one of torch's functions. Its events have the same object as their `place`."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    result: Any
    place: Place

    @property
    def name(self) -> str:
        """That of the function, or of the property that it reads."""
        name = getattr(self.function, "__name__", "")
        return self.function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def is_one_mask(indices: Any) -> bool:
    """Whether the indices of an operator are just one mask, of the first axes."""
    return len(indices) == 1 and indices[0].dtype == torch.bool and indices[0].dim() > 0


def switches_gradients(reading: Reading) -> bool:
    return getattr(reading.function, "__name__", "").endswith("set_grad_enabled")


def tensors_in(items: Any) -> list[Tensor]:
    """Return the tensors in nested lists and tuples."""
    if type(items) not in _SEQUENCES and not isinstance(items, (list, tuple)):
        return [items] if isinstance(items, Tensor) else []
    found = []
    for item in items:
        if (kind := type(item)) is Tensor:
            found.append(item)
        elif kind not in _SCALARS:
            found += tensors_in(item)
    return found


def storage_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage() if tensor.layout == torch.strided else tensor)


def outside_write(operator: Operator, tensor: Tensor, place: Place) -> Unsupported:
    cure = "Return the new value in the carry instead"
    refusal = Unsupported(f"changes a tensor outside it ({operator.name})", cure, place)
    refusal.written = tensor
    return refusal


def suspect_operator(operator: Operator, place: Place) -> Unsupported:
    if operator.is_foreign:
        return Unsupported(f"uses an operator that is not torch's ({operator.op})", place=place)
    return Unsupported("prints, which must happen at every step", place=place)
