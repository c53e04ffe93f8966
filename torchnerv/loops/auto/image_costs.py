"""What convolutions and pooling add to a step's time, in torch and in a kernel.

The figures are microseconds on a desktop processor, without gradients, as in `estimates`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchnerv.compiler.backends import Backend
from torchnerv.compiler.frontend.recording.trace import Operation
from torchnerv.compiler.runtime.program import Program

_CONVOLUTION, _REORDERED = 40.0, 5e-4  # a call of oneDNN, and each element that it rearranges
_POOLED = 4e-3  # for each result
_TORCH_TERM, _TILE_UNIT = 1.6e-5, 2e-4  # a multiply-add on one thread, and a vector of them
_GPU_TERM = 5e-5  # a multiply-add in the one program that has a row, which is an estimate


def time_in_torch(operations: Iterable[Operation], values: Sequence[Any]) -> tuple[float, float]:
    """Return the time of the convolutions and poolings on a CPU, but for their multiply-adds.

    The first part follows the number of elements, and the second is that of the calls.
    """
    elements = calls = 0.0
    for operator, encoded, *_, results in operations:
        if operator.name == "convolution":
            tensors = (values[slot.number] for slot in (*encoded[:2], *results))
            elements += _REORDERED * sum(x.numel() for x in tensors)
            calls += _CONVOLUTION
        elif "pool" in operator.name:
            elements += _POOLED * values[results[0].number].numel()
    return elements, calls


def time_beyond_torch(program: Program, rows: int, backend: Backend) -> float:
    """Return how much longer a kernel takes for those multiply-adds, which may be less than 0.

    Torch spreads them over all threads, or the whole of a GPU. A kernel gives each row to one.
    """
    terms, units = program.contraction_work
    if not terms:
        return 0.0
    if backend.is_launch_bound:
        return terms * _GPU_TERM
    threads = torch.get_num_threads()
    in_torch = max(terms * _TORCH_TERM, units * _TILE_UNIT / 2)  # awkward shapes slow it too
    return math.ceil(rows / threads) * units * _TILE_UNIT - rows / threads * in_torch
