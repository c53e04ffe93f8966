"""Which operations treat each entry of a selection's first axis alone, however many there are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.tensors import argument_names
from torchnerv.compiler.frontend.recording.events import Event, PythonCall, tensors_in
from torchnerv.compiler.frontend.trust import words

IsSelection = Callable[[Any], bool]

_ELEMENTWISE = words(
    """_to_copy copy fill zero clone detach alias zeros_like ones_like full_like masked_fill gelu
    softplus elu celu leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink threshold mish
    silu log_sigmoid_forward _prelu_kernel floor_divide"""
)
_ALONG_AXES = words(
    """sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp
    linalg_vector_norm _softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp cummax cummin
    sort topk glu flip roll cat stack gather scatter scatter_add split split_with_sizes unsafe_split
    unsafe_split_with_sizes unbind select slice squeeze unsqueeze transpose"""
)
_BY_OPERAND = {"mm": 0, "mv": 0, "addmm": 1, "one_hot": 0, "embedding": 1, "checked_ids": 0}
"""The position of the only argument that is a selection."""

INDEXING = words("embedding index index_select gather scatter scatter_add one_hot checked_ids")
RESHAPING = words("view _unsafe_view expand")

_TAKING_SIZES = words("view reshape expand broadcast_to")
_FREE_OF_THE_COUNT = words(
    """dtype device layout ndim dim ndimension is_floating_point is_complex is_cpu is_cuda is_nested
    is_sparse requires_grad to type_as __setitem__ index_put index_put_"""
)
_SKIPPING_EMPTY_TENSORS = "dropout", "batch_norm", "instance_norm"


def is_elementwise(event: Event) -> bool:
    return torch.Tag.pointwise in event.operator.op.tags or event.operator.pure in _ELEMENTWISE


def _spares_first_axis(event: Event, rank: int) -> bool:
    """Whether the axes that an operation names are others than the first."""
    name = event.operator.pure
    named = dict(zip(argument_names(event.operator.op), event.args, strict=False)) | event.kwargs
    is_endless = named.get("end") in (None, torch.iinfo(torch.int64).max)
    if name == "slice" and is_endless and not named.get("start") and named.get("step", 1) == 1:
        return True
    dims = [named[key] for key in ("dim", "dims", "dim0", "dim1") if named.get(key) is not None]
    dims = [dim for own in dims for dim in ([own] if isinstance(own, int) else own)]
    dims = dims or ([-1] if name in ("sort", "topk", "glu") else [0])
    return all(dim % (rank + (name in ("stack", "unsqueeze"))) for dim in dims)


def keeps_entries_apart(event: Event, is_selection: IsSelection) -> bool:
    """Whether each entry of an operation's results comes of that entry of its selections alone."""
    name, args = event.operator.pure, event.args
    tensors = tensors_in((*args, *event.kwargs.values()))
    chosen, rank = [x for x in tensors if is_selection(x)], tensors_in(event.result)[0].dim()

    def is_broadcast(x: Tensor) -> bool:
        return x.dim() < rank or x.shape[0] == 1

    def only(x: Any) -> bool:
        return len(chosen) == 1 and chosen[0] is x

    if is_elementwise(event):
        return all(x.dim() == rank if is_selection(x) else is_broadcast(x) for x in tensors)
    if name in _ALONG_AXES:
        return len(chosen) == len(tensors) and _spares_first_axis(event, chosen[0].dim())
    if name == "embedding" and any(args[3:4]):  # its gradient depends on how often an id occurs
        return False
    if name in _BY_OPERAND:
        return only(args[_BY_OPERAND[name]]) and (name != "addmm" or is_broadcast(args[0]))
    if name == "native_layer_norm":  # with no eps, an entry that is left out would give NaN
        return only(args[0]) and len(args[1]) < rank and args[4] > 0
    if name == "index":
        return len(args[1]) == 1 and only(args[1][0]) and chosen[0].dtype != torch.bool
    if name == "index_select":
        return only(args[0] if args[1] % args[0].dim() else args[2])
    if name == "permute":
        return bool(args[1][0] % rank == 0)
    return name == "bmm" and len(chosen) == len(tensors)


def rows_after_reshape(event: Event, rows: int) -> int | None:
    """Return into how many rows a view turns an entry that has had so many, if it keeps them."""
    x, (first, *rest) = event.args[0], event.args[1] or [None]
    if event.operator.name == "expand":
        return rows if event.result.dim() == x.dim() and first in (-1, len(x)) else None
    if -1 in rest:
        return rows if first == len(x) else None
    size, width = rows * math.prod(x.shape[1:]), math.prod(rest)
    return size // width if first is not None and width and size % width == 0 else None


def _names_the_count(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call gives the first axis a size, which could fit only by chance."""
    if name == "unflatten":
        return bool(kwargs.get("dim", args[1:] and args[1]) % args[0].dim() == 0)
    if name not in _TAKING_SIZES:
        return False
    sizes = (*args[1:], *kwargs.values())[0]
    return bool((sizes[0] if isinstance(sizes, Sequence) and sizes else sizes) != -1)


def _cuts_entries(x: Tensor, index: Any) -> bool:
    """Whether an index is one of the first axis. Torch skips a slice that happens to take all."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if first is Ellipsis:
        return sum(own is not None for own in rest) >= x.dim()
    return not (isinstance(first, slice) and first == slice(None))


def depends_on_count(call: PythonCall, is_selection: IsSelection) -> bool:
    """Whether a call from Python may learn, or take for granted, the length of a selection."""
    name, args, kwargs = call.name, call.args, call.kwargs
    tensors = tensors_in((*args, *kwargs.values()))
    if (
        name in ("__getitem__", "__setitem__")
        and is_selection(args[0])
        and _cuts_entries(*args[:2])
    ):
        return True
    if not (chosen := [*filter(is_selection, tensors)]) or name in _FREE_OF_THE_COUNT:
        return False
    if name == "size":
        return not any(dim % chosen[0].dim() for dim in (*args[1:], *kwargs.values()) if dim)
    if not len(chosen[0]) and any(word in name for word in _SKIPPING_EMPTY_TENSORS):
        return kwargs.get("training") is not False or "dropout" not in name
    if name.endswith("_as") and len(chosen) < len(tensors):
        return True
    results = tensors_in(call.result)
    return not (results and all(map(is_selection, results))) or _names_the_count(name, args, kwargs)
