"""A few frames without gradients, through a whole stack in one native call.

That is how a model runs when it is deployed a frame at a time. The kernel reads the weights where
they lie, so it has no copy of them that could go out of date.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import add, itemgetter
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.ir.loop import Extent, first_of, last_of
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.passes.differentiate import without_gradient_rules
from torchnerv.compiler.passes.schedule import schedule
from torchnerv.compiler.passes.subnormals import may_flush
from torchnerv.ops.rnn.call import Call
from torchnerv.ops.rnn.cells import CELLS
from torchnerv.ops.rnn.lowered import Lowered, Stack, lower, shapes_of

MOST_FRAMES = 16
"""For more, it pays to pack the weights."""


def is_short(call: Call) -> bool:
    """Whether a call for the CPU backend is one for a `Stream`."""
    return (
        not torch.is_grad_enabled()
        and 0 < call.input.shape[0] * call.input.shape[1] <= MOST_FRAMES
        and call.hx.itemsize >= 4
        and call.lengths is None
        and call.directions == 1
        and not (call.dropout and call.layers > 1)
    )


@lru_cache(maxsize=64)
def _compiled(stack: Stack) -> tuple[Lowered, Any]:
    from torchnerv.compiler.backends.cpu.kernel import CpuKernel

    lowered = lower(stack)
    loop = without_gradient_rules(lowered.loop)
    return lowered, CpuKernel(schedule(loop, flushes=may_flush(loop)), packs=False)


class Stream:
    """Runs calls whose tensors have the shapes, strides and dtypes of one example's.

    Args:
        call: The example. Its frames and its weights are dense.
    """

    def __init__(self, call: Call) -> None:
        shapes, cell, like = tuple(map(shapes_of, call.weights)), CELLS[call.cell], call.hx
        kind, resets = "ids" if call.has_ids else "features", call.resets
        lowered, kernel = _compiled(Stack(call.cell, like.dtype, shapes, kind, resets is not None))
        (steps, batch), widths = call.input.shape[:2], cell.widths(call.weights[0].w_hh.shape)
        output = batch * widths[0], widths[0]

        # For each of the kernel's tensors: which of `run`'s it lies in, where, and its strides.
        places: dict[Value, Any] = dict.fromkeys(lowered.loop.results, (0, 0, output))
        places[lowered.input] = 1 + cell.states, 0, call.input.stride()
        for number, carry in enumerate(lowered.loop.carries):
            layer, part = divmod(number, cell.states)
            within = layer * batch * carry.size * like.itemsize, (carry.size,)
            places[last_of(carry)] = 1 + part, *within
            places[first_of(carry)] = 2 + cell.states + part, *within
        rest = [leaf for weights in lowered.weights for leaf in weights if leaf]
        for k, leaf in enumerate([*rest, lowered.fresh] if lowered.fresh else rest):
            strides = resets.stride() if resets is not None and leaf is lowered.fresh else ()
            places[leaf] = 2 + 2 * cell.states + k, 0, strides
        sources, self._offsets, layouts = zip(*map(places.get, kernel.tensors), strict=True)
        self._pick = itemgetter(*sources)
        self._launch = kernel.prepared(kernel.plan(Extent(steps, batch, None, False)), layouts)

    def run(self, *tensors: Tensor) -> None:
        """Fill in the output and the next state.

        Args:
            tensors: The output, the next state's parts, the input, the state's parts, the weights
                that are present, and any resets. The output and the states are contiguous.
        """
        addresses: Sequence[int] = self._pick([*map(Tensor.data_ptr, tensors)])
        self._launch(*map(add, addresses, self._offsets))
