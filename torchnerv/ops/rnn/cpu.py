"""One layer on a CPU, by the kernels that the compiler of `scan` makes of its step."""

from functools import lru_cache
from types import EllipsisType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.ops.checks import require_ids, require_lengths
from torchnerv.ops.masks import step_masks, without_padding
from torchnerv.ops.rnn.cells import CELLS, Weights, joined
from torchnerv.ops.rnn.lowered import Lowered, Stack, lower, shapes_of
from torchnerv.ops.scan.backends import Extent
from torchnerv.ops.scan.ir import Value
from torchnerv.ops.scan.launch import Launch
from torchnerv.ops.scan.program import Passes, Program, program_of

_LARGEST_TABLE = 256  # ids. The kernel goes over a table's whole gradient after each chunk.


class _Layer(NamedTuple):
    lowered: Lowered
    program: Program
    leaves: list[Value | None]  # of the state's parts, the input, the mask and the weights

    def passes(self, training: bool) -> Passes:
        floats = (leaf for leaf in self.leaves if leaf and leaf.dtype.is_floating_point)
        return self.program.passes(frozenset(floats if training else ()), within_rows=True)


@lru_cache(maxsize=256)
def _compiled(stack: Stack) -> _Layer:
    lowered = lower(stack)
    (w_ih, *others), used = lowered.weights[0], stack.input != "projected"
    leaves = [*lowered.loop.carries, lowered.input, lowered.fresh, w_ih if used else None, *others]
    return _Layer(lowered, program_of(lowered.loop), leaves)


def _stack(input: Tensor, weights: Weights, resets: Tensor | None, cell: str) -> Stack:
    shapes, kind = shapes_of(weights), "features"
    if input.dim() == 2:
        kind = "table" if weights.w_ih.shape[1] <= _LARGEST_TABLE else "projected"
        gates, ids = map(int, weights.w_ih.shape)
        shapes = (ids, gates) if kind == "table" else (gates, 1), *shapes[1:]
    return Stack(cell, weights.w_hh.dtype, (shapes,), kind, resets is not None)


def saved_size(input: Tensor, weights: Weights, resets: Tensor | None, cell: str) -> int:
    """Return how many numbers `forward` keeps: its tape, and then the number of its threads."""
    kernel = _compiled(_stack(input, weights, resets, cell)).passes(True).forward
    return input.shape[0] * input.shape[1] * (kernel.tape_bytes // weights.w_hh.itemsize) + 1


def _prepared(
    input: Tensor,
    hx: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
    training: bool,
    backward: bool = False,
) -> tuple[Launch, list[Any]]:
    """Return a launch, and the tensor of each of its leaves."""
    stack, (steps, batch) = _stack(input, weights, resets, cell), input.shape[:2]
    layer, w_ih = _compiled(stack), weights.w_ih
    ends = None if lengths is None else tuple(lengths.tolist())
    if lengths is not None and ends and not 0 <= min(ends) <= max(ends) <= steps:
        require_lengths(lengths, steps)
    if resets is not None and reverse:
        resets = step_masks(lengths, resets, steps, reverse).fresh
    if stack.input != "features":
        require_ids(input := without_padding(input, lengths), w_ih.shape[1])
        if stack.input == "table":
            w_ih = w_ih.t()
        elif not backward or layer.lowered.input in layer.passes(True).read_back:
            input = F.embedding(input, w_ih.t())
        else:
            input = w_ih.new_empty(len(w_ih)).expand(steps, batch, -1)
    tensors = *CELLS[cell].parts(hx, weights.w_hh), input, resets, w_ih, *weights[1:]
    pairs = [(leaf, x) for leaf, x in zip(layer.leaves, tensors, strict=True) if leaf]
    loop = layer.program.loop
    launch = Launch(
        layer.program,
        layer.passes(training),
        [leaf for leaf, _ in pairs],
        [(batch, place.size) for place in (*loop.carries, *loop.results)],
        Extent(steps, batch, ends if ends and min(ends) < steps else None, reverse),
        numbers={},
        batch_major=False,
    )
    return launch, [x for _, x in pairs]


def forward(
    input: Tensor,
    hx: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the outputs, the last state, and what `backward` needs if `save` is set."""
    from torchnerv.ops.cpu import memory

    launch, tensors = _prepared(input, hx, weights, lengths, resets, reverse, cell, save)
    saved = memory.empty((saved_size(input, weights, resets, cell) if save else 0,), hx.dtype)
    if save:
        saved[-1] = torch.get_num_threads()
    if not input.shape[0] * input.shape[1]:
        output = hx.new_empty(*input.shape[:2], weights.w_hh.shape[1])
        return output, hx.clone(memory_format=torch.contiguous_format), saved
    *state, output = launch.forward(tensors, saved if save else None)[0]
    return output, joined(state), saved


def _table_gradient(w_ih: Tensor, ids: Tensor, d_projected: Tensor) -> Tensor:
    columns: Tensor | EllipsisType = ...
    if ids.numel() < (count := w_ih.shape[1]):
        present, ids = ids.unique(return_inverse=True)
        columns, count = present, len(present)
    sums = w_ih.new_zeros(count, len(w_ih)).index_add_(0, ids.flatten(), d_projected.flatten(0, 1))
    gradient = w_ih.new_zeros(w_ih.shape)
    gradient.t()[columns] = sums
    return gradient


def backward(
    d_output: Tensor,
    d_h_n: Tensor,
    saved: Tensor,
    input: Tensor,
    weights: Weights,
    lengths: Tensor | None,
    resets: Tensor | None,
    reverse: bool,
    cell: str,
    want_input: bool,
    want_weights: bool,
) -> tuple[Tensor, Tensor, list[Any]]:
    """Return the gradients of the input (with no features if unwanted), `hx`, and the weights.

    The list has None for a weight that is absent, and is empty if they are not wanted.
    """
    (steps, batch), kind, w_ih = input.shape[:2], CELLS[cell], weights.w_ih
    nothing = d_h_n.new_empty(steps, batch, w_ih.shape[1] * (want_input and not steps * batch))
    if not steps * batch:
        d_hx = d_h_n.clone(memory_format=torch.contiguous_format)
        return (
            nothing,
            d_hx,
            [w if w is None else w.new_zeros(w.shape) for w in weights] * want_weights,
        )
    launch, tensors = _prepared(input, d_h_n, weights, lengths, resets, reverse, cell, True, True)
    loop, x = launch.program.loop, launch.leaves[kind.states]
    looked_up = input.dim() == 2 and x.dtype.is_floating_point
    wanted = {leaf for leaf in launch.leaves if leaf.op == "weight" and want_weights}
    wanted |= {*loop.carries, *[x] * (want_weights if looked_up else want_input)}
    cotangents = zip(
        (*loop.carries, *loop.results), (*tensors[: kind.states], d_output), strict=True
    )
    found: list[Any] = launch.backward(
        launch.passes.forward.plan(launch.extent, int(saved[-1])),
        [saved],
        tensors,
        [tensor.shape for tensor in tensors],
        dict(cotangents),
        frozenset(wanted),
    )
    d_hx, d_input = joined(found[: kind.states]), found[kind.states]
    if not want_weights:
        return d_input if want_input else nothing, d_hx, []
    d_weights = [g for g in found[kind.states + 1 :] if g is not None]
    if looked_up:
        d_weights.insert(0, _table_gradient(w_ih, without_padding(input, lengths), d_input))
    elif input.dim() == 2:
        d_weights[0] = d_weights[0].t().contiguous()
    d_weights = [None if w is None else d_weights.pop(0) for w in weights]
    return d_input if want_input else nothing, d_hx, d_weights
