"""Judges what a step's Python has learnt of its tensors, or has done to them unseen."""

import os
from collections.abc import Container
from enum import Enum, auto
from pathlib import Path
from typing import Any

from torchnerv.compiler.frontend.recording.events import Reading, tensors_in
from torchnerv.compiler.frontend.trust import words
from torchnerv.compiler.unsupported import Place, Unsupported

_OUR_FOLDER = f"{Path(__file__).parents[3]}{os.sep}"
_SAME_AT_EVERY_STEP = words(
    """dtype device layout ndim dim ndimension type element_size itemsize names __hash__ is_complex
    is_floating_point is_signed is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_nested is_mkldnn
    is_quantized get_device result_type __setitem__"""
)
_SIZES = words("shape size __len__ numel nelement nbytes is_same_size")
_LAYOUT = words("requires_grad stride is_contiguous is_inference")
_WRITABLE = words("numpy __array__ __dlpack__ data_ptr apply_ map_ map2_")
_HOOKS = words("register_hook retain_grad register_post_accumulate_grad_hook")
_TESTS = words("__bool__ item is_nonzero")  # which the dispatcher sees too
_CONVERSIONS = words("__float__ __int__ __index__")
_KINDS_AND_SEEN = _SAME_AT_EVERY_STEP | _SIZES | _LAYOUT | _TESTS | _CONVERSIONS


class Learnt(Enum):
    """What a step may learn of a tensor that varies, and still be fused."""

    SIZES = auto()
    LAYOUT = auto()


def control_flow(name: str, place: Place) -> Unsupported:
    cure = "Keep it a tensor, and test only a comparison"
    return Unsupported(f"has data-dependent control flow ({name})", cure, place)


def _name(function: Any) -> str:
    """Return that of a function, or of the property whose accessor it is."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def shows_sizes(reading: Reading) -> bool:
    """Whether a call may have told of a tensor's sizes or strides."""
    return _name(reading.function) not in _SAME_AT_EVERY_STEP


def shows_values_unseen(reading: Reading) -> bool:
    """Whether a call may have told more of a tensor than its kind, past the dispatcher."""
    return _name(reading.function) not in _KINDS_AND_SEEN and bool(tensors_in(reading.args))


def learnt(reading: Reading, varying: Container[int], made: Container[int]) -> Learnt | None:
    """Return what a call has shown of a tensor that varies, or raise `Unsupported`.

    Args:
        varying, made: The ids of those tensors, and of the others that the step has made.
    """
    function, args, place = reading
    name, accessor = _name(function), getattr(function, "__name__", "")
    if name in _SAME_AT_EVERY_STEP:
        return None
    if name in _HOOKS:
        raise Unsupported(f"puts a hook on a tensor ({name})", "Use an autograd.Function", place)
    if accessor == "__set__" and name != "requires_grad":
        raise Unsupported(f"sets a tensor's {name}", place=place)
    if name in ("backward", "grad") and accessor != "__get__":
        raise Unsupported(f"runs a backward pass of its own ({name})", place=place)
    ids = [*map(id, tensors_in(args))]
    writable = name in _WRITABLE or (name == "grad_fn" and any(own in made for own in ids))
    if name in _TESTS or not (writable or any(own in varying for own in ids)):
        return None
    if name in ("detach_", "requires_grad_") or accessor == "__set__":
        raise Unsupported(f"changes a tensor's place in autograd ({name})", "Use detach()", place)
    if name in _SIZES:
        return None if place[1].startswith(_OUR_FOLDER) else Learnt.SIZES
    if name in _LAYOUT:
        return Learnt.LAYOUT
    if name in _CONVERSIONS:
        raise control_flow(name, place)
    cure = "Keep to torch's operations, or return the tensor in y"
    raise Unsupported(f"reaches a tensor's values from Python ({name})", cure, place)
