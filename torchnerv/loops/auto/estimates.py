"""How long a step's work takes, in torch and in a kernel.

The figures are microseconds on one core of a desktop processor, without gradients. Only their
ratios matter.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torchnerv.compiler.frontend.recording.trace import Operation, Slot
from torchnerv.compiler.frontend.trust import words
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.ir.values import Value
from torchnerv.loops.auto import image_costs
from torchnerv.loops.fusing.fused_step import FusedStep

_ELEMENT = 1.5e-4  # to read or write a float
_SHARED_ELEMENTS = 32_768  # from which torch shares an operation among its threads
_SLOWER = {
    name: time
    for time, names in {
        6e-4: """exp expm1 log log1p sigmoid silu elu sqrt sum gather _softmax _log_softmax cumsum
            cumprod""",
        1.2e-3: """tanh erf sin cos tan atan atan2 sinh cosh fmod remainder logaddexp gelu softplus
            log_sigmoid_forward native_layer_norm max min argmax argmin cummax cummin where""",
        2.5e-3: "pow mish logsumexp lgamma var std var_mean",
        1.2e-2: "topk digamma kthvalue median",
        3e-2: "sort logcumsumexp",
    }.items()
    for name in words(names)
}
"""What an element takes beyond `_ELEMENT`, in those of torch's operators that compute much."""

_DRAWN_IN_TORCH, _DRAWN_FOR_A_KERNEL = 4e-3, 3e-3
_MULTIPLY_ADD, _WEIGHT_BYTE = 1.6e-5, 5e-5  # in a product of torch's, which fetches the weights
_OWN_PRODUCTS = 0.75  # a kernel's share of that time, since its weights are packed
_PACKED_BYTE = 2.5e-4
_ADDITION = 2e-4  # of vectors, in a kernel
_LANES, _LIBRARY_CALL = 16, 1.5e-2
_PRODUCTS = words("mm addmm bmm baddbmm mv addmv")


class Time(NamedTuple):
    """The time of some work for each step, and for each call of it however many steps that has."""

    per_step: float
    per_call: float


def _tensors(operation: Operation, values: Sequence[Any]) -> list[Any]:
    """Return the tensors that an operation is given, not in lists."""
    found = (values[x.number] for x in operation[1] if isinstance(x, Slot))
    return [x for x in found if isinstance(x, torch.Tensor)]


def _convolutions(operations: Iterable[Operation], values: Sequence[Any]) -> float:
    """Return the time of their multiply-adds."""
    return _MULTIPLY_ADD * sum(
        values[own[4][0].number].numel() * math.prod(_tensors(own, values)[1].shape[1:])
        for own in operations
        if own[0].name == "convolution"
    )


def in_torch(operations: Sequence[Operation], values: Sequence[Any], threads: int) -> Time:
    """Return the time of operations on a CPU, but for that of calling a small one."""
    total = _convolutions(operations, values) / threads
    for operation in operations:
        operator, encoded, *_, results = operation
        if not results or operator.is_view:
            continue
        result, given = values[results[0].number], _tensors(operation, values)
        if operator.pure in _PRODUCTS:
            left, right = given[-2:]
            terms = result.numel() * left.shape[-1]
            total += (terms * _MULTIPLY_ADD + right.nbytes * _WEIGHT_BYTE) / threads
        elements = max(x.numel() for x in (result, *given[: operator.pure not in _PRODUCTS]))
        is_plain_power = operator.pure == "pow" and not isinstance(encoded[1], Slot)
        each = _ELEMENT + (0 if is_plain_power else _SLOWER.get(operator.pure, 0))
        each *= max(1, result.itemsize / 4) / (threads if elements >= _SHARED_ELEMENTS else 1)
        total += elements * (each + _DRAWN_IN_TORCH * operator.is_random)
    per_element, per_call = image_costs.time_in_torch(operations, values)
    return Time(total + per_element, per_call)


def copying(tensors: Iterable[Any], threads: int) -> float:
    """Return the time of one pass over some tensors."""
    return sum(x.nbytes for x in tensors) / 4 * _ELEMENT / threads


def _calls_library(value: Value) -> bool:
    """Whether a CPU kernel has no vector form of a function, and calls the C library for it."""
    is_wide = value.dtype == torch.float64 and value.op in ("sin", "cos", "erf", "power")
    return is_wide or value.op in ("atan", "fmod")


def in_kernel(kernel: FusedStep, threads: int) -> Time:
    """Return the time of a kernel's own work, but for that of launching it."""
    lowered, program, trace, backend = kernel.lowered, kernel.program, kernel.trace, kernel.backend
    rows, beyond = lowered.rows, image_costs.time_beyond_torch(program, lowered.rows, backend)
    if backend.is_launch_bound:
        return Time(beyond, 0)
    schedule, values = program.schedule, program.forward.values()
    calls = sum(value.size for value in values if _calls_library(value)) * _LIBRARY_CALL
    passed = sum(x.size for x in (*lowered.inputs, *program.loop.results)) * _ELEMENT * 0.75
    drawn = sum(math.prod(draw.shape) for draw in lowered.draws) * _DRAWN_FOR_A_KERNEL
    rest = beyond + drawn + _convolutions(trace.operations, trace.values) / threads
    if program.is_narrow:
        work = 2 * (schedule.element_work() + 3 * schedule.multiply_adds()) * _ADDITION
        blocks = math.ceil(rows / _LANES / threads)
        return Time(blocks * (work + _LANES * (calls + passed)) + rest, 0)

    def weight_bytes(*phases: Phase) -> int:
        blocks = {(own.weight, own.block) for own in schedule.products(*phases)}
        return sum(
            math.prod((*w.shape[:-2], len(block.rows), len(block.columns), w.dtype.itemsize))
            for w, block in blocks
        )

    terms = rows * schedule.multiply_adds()
    products = max(terms * _MULTIPLY_ADD, weight_bytes(Phase.LOOP) * _WEIGHT_BYTE) * _OWN_PRODUCTS
    each = math.ceil(rows / threads) * (program.frame_cost * _ADDITION + calls + passed)
    return Time(each + products / threads + rest, weight_bytes() * _PACKED_BYTE / threads)
