"""A call as torch's own loop operator, whose time axis stays free in `torch.export` and in ONNX."""

import textwrap
import warnings

import torch
from torch import Tensor

from torchnerv._compat.modes import break_graph, loop_operator, python_draws
from torchnerv.errors import FusionWarning
from torchnerv.loops.call import Call
from torchnerv.loops.reference import PlainLoop, Result, masked, real_frames, without_padding
from torchnerv.loops.row_state import Guard, KeepsState, refuse_state
from torchnerv.utils.operators import exporting_onnx

_HALF = 2**32


def _as_floats(tensor: Tensor) -> Tensor:
    """Return a dense copy in floats, with nothing lost.

    The operator takes no results that share memory, change strides or cannot have a gradient.
    """
    if tensor.dtype == torch.int64:
        high = tensor.div(_HALF, rounding_mode="floor")
        return torch.stack([high, tensor - high * _HALF], -1).double()
    if not (tensor.is_floating_point() or tensor.is_complex()):
        tensor = tensor.to(torch.float64 if tensor.dtype == torch.int32 else torch.float32)
    return tensor.clone(memory_format=torch.contiguous_format)


def _restored(tensors: list[Tensor], dtypes: list[torch.dtype]) -> list[Tensor]:
    return [
        x[..., 0].long() * _HALF + x[..., 1].long() if dtype == torch.int64 else x.to(dtype)
        for x, dtype in zip(tensors, dtypes, strict=True)
    ]


def _unrolled(loop: PlainLoop, cause: str) -> Result:
    if loop.call.rows is not None:
        try:
            Guard(loop.call, [loop.call.step]).watch_plain_steps(loop)
        except KeepsState as found:
            raise refuse_state(loop.call, found) from None
    message = f"scan is exported unrolled, which fixes its length, since {cause}"
    warnings.warn(message, FusionWarning, 5)
    return loop.finish()


def exported_scan(call: Call) -> Result:
    """Return the results of a call that is being exported."""
    xs, device = call.xs, next(iter(call.init + call.xs), torch.empty(0)).device
    real = torch.ones(call.steps, dtype=torch.bool, device=device)
    if call.lengths is not None:
        xs = without_padding(call, real := real_frames(call), xs)
    xs = [x.flip(0) if call.reverse else x for x in (*xs, real)]
    loop = PlainLoop(call)
    loop.advance(*call.apply(call.init, [x[0] for x in xs[:-1]]))  # which shows what `y` is
    tree, onnx, dtypes = loop.y_tree, exporting_onnx(), [x.dtype for x in loop.carry]

    def step(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        draws = python_draws()
        after, y = call.apply(carry := _restored(state[1:], dtypes), x[:-1])
        if python_draws() > draws:
            break_graph("the step draws random numbers in Python")
        ys = tree.tensors(y, "a later step")
        if call.lengths is not None:
            after, ys = masked(x[-1], carry, after, ys)
        if onnx:  # else the exporter derives a backward pass, which fails on free sizes
            after, ys = [x.detach() for x in after], [y.detach() for y in ys]
        # The operator needs a carry and an output, which a call may be without.
        return [*map(_as_floats, (state[0], *after))], [*map(_as_floats, (state[0], *ys))]

    try:
        init = [torch.zeros((), device=device), *map(_as_floats, map(Tensor.to, call.init, dtypes))]
        (_, *carry), (_, *ys) = loop_operator(step, init, xs)
    except RuntimeError as error:  # as for a step with side effects
        return _unrolled(loop, f"torch says: {textwrap.shorten(str(error), 400)}")
    ys = _restored(ys, [y.dtype for y in loop.outputs[0]])
    ys = [(y.flip(0) if call.reverse else y).movedim(0, call.dim) for y in ys]
    return _restored(carry, dtypes), tree, ys
