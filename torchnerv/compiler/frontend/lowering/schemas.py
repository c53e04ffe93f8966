"""Which of an operator's arguments its entry in the table of operations is given.

It is given all but those named here. An entry has no place for an argument that it does not read,
so a call with one that it does not know is refused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torchnerv._compat.tensors import argument_names
from torchnerv.compiler.frontend.recording.events import Operator

_OF_ANY = {
    *("dtype", "half_to_float", "out_int32"),  # the result's dtype, which `Site.dtype` is
    *("layout", "device", "pin_memory", "memory_format", "non_blocking"),  # where the result lies
    "check_errors",  # the plain loop takes over wherever there is an error to report
}
_OF_SOME = {
    **{f"new_{kind}": {"self"} for kind in ("zeros", "ones", "empty", "full")},  # gives the dtype
    "_scaled_dot_product_efficient_attention": {"compute_log_sumexp"},  # a result with no entry
    "_scaled_dot_product_flash_attention_for_cpu": {"dropout_p"},  # torch raises unless it is 0
    "_cdist_forward": {"compute_mode"},  # torch has gone by it in choosing this operator
    "cudnn_batch_norm": {"exponential_average_factor"},  # the record spells its use out
    "native_batch_norm": {"momentum"},
    "native_group_norm": {"N", "C", "HxW"},  # the input's shape
    "empty_strided": {"stride"},  # where the result lies
    "expand": {"implicit"},  # a note for torch's tracer
}


def entry_arguments(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return those of a call's arguments and keywords that can change the values of its results."""
    left_out = _OF_ANY | _OF_SOME.get(operator.pure, set())
    named = zip(argument_names(operator.op), args, strict=False)
    return (
        tuple(x for name, x in named if name not in left_out),
        {name: x for name, x in kwargs.items() if name not in left_out},
    )
