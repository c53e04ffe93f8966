"""A call as torch's own loop operators, whose time axis stays free in `torch.export` and in ONNX.

Its `scan` cannot end early, and its `while_loop` cannot collect outputs with gradients, nor in
ONNX. So with `until`, a `while_loop` first counts the steps, and a `scan` then runs just those. A
step that draws random numbers cannot be repeated, and has its outputs appended in the first loop.
"""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.dynamo import (
    break_graph,
    detach_loops,
    enter_step,
    leave_step,
    loop_operator,
    promise,
    python_draws,
    traced_by_dynamo,
    while_operator,
    with_side_effects,
)
from torchnerv._compat.modes import constant_when_compiled
from torchnerv.errors import FusionWarning, UserError
from torchnerv.loops.call import Call
from torchnerv.loops.graphs.compiled import has_ended
from torchnerv.loops.graphs.export_trial import Swapped, findings_of
from torchnerv.loops.masks.row_state import Guard, KeepsState, refuse_state
from torchnerv.loops.reference import PlainLoop, Result, masked, real_frames, without_padding
from torchnerv.utils.operators import exporting_onnx

_HALF = 2**32
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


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


def _restored(tensors: Sequence[Tensor], dtypes: list[torch.dtype]) -> list[Tensor]:
    return [
        x[..., 0].long() * _HALF + x[..., 1].long() if dtype == torch.int64 else x.to(dtype)
        for x, dtype in zip(tensors, dtypes, strict=True)
    ]


def _untrained(tensor: Tensor) -> Tensor:
    """Return a copy that needs no gradient. Within the operator, `detach` does not see to that."""
    if not torch.is_grad_enabled():
        return tensor.clone()
    return tensor.view(_INTEGERS[tensor.element_size()]).clone().view(tensor.dtype)


def _in_onnx(name: str, inputs: list[Tensor], shape: Any, **attributes: Any) -> Tensor:
    """Apply one of ONNX's operators, whose result the tracer takes to have that shape."""
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=inputs[0].dtype, shape=shape)


@constant_when_compiled
def _allow_onnx_operators() -> bool:
    """Keep Dynamo from tracing into `_in_onnx`, where it would give up."""
    return bool(torch.compiler.allow_in_graph(_in_onnx))


class _ExportedLoop:
    """A call whose state is its carry and the tensors to which its step writes, all as floats.

    Attributes:
        plain: The loop after its first step, which has shown what `y` is.
    """

    def __init__(self, call: Call) -> None:
        self._call, self._found, self._onnx = call, findings_of(call), exporting_onnx()
        self._device = next(iter(call.init + call.xs), torch.empty(0)).device
        self._xs, self._real = call.xs, None
        if call.lengths is not None:
            self._real = real_frames(call)
            self._xs = without_padding(call, self._real, call.xs)
        # The first step may write to them.
        starts = [x.clone() for x in (*call.init, *self._found.captured)]
        self.plain = PlainLoop(call)
        self.plain.advance(*call.apply(call.init, [x[-call.reverse] for x in self._xs]))
        self._tree, self._first_ys = self.plain.y_tree, self.plain.outputs[0]
        self._dtypes = [x.dtype for x in (*self.plain.carry, *self._found.captured)]
        self._init = [*map(_as_floats, map(Tensor.to, starts, self._dtypes))]

    def _step(
        self, state: Sequence[Tensor], x: Sequence[Tensor], real: Tensor | None, asks: bool
    ) -> tuple[list[Tensor], list[Tensor], Any]:
        """Return the next state, the outputs and, if it `asks`, the answer of `until`."""
        call, found, draws = self._call, self._found, python_draws()
        state, count = _restored(state, self._dtypes), len(call.init)
        carry = [x.clone() if k in found.carries else x for k, x in enumerate(state[:count])]
        pairs = zip(state[count:], found.are_statistics, strict=True)
        copies = [_untrained(x) if is_statistic else x.clone() for x, is_statistic in pairs]
        enter_step()
        if copies:
            with_side_effects(Swapped.__enter__, swapped := Swapped(found.captured, copies))
        after, y = call.apply(carry, x)
        ended = has_ended(call, after) if asks else None
        if copies:
            with_side_effects(Swapped.__exit__, swapped, None, None, None)
        leave_step()
        if python_draws() > draws:
            break_graph("the step draws random numbers in Python")
        ys = self._tree.tensors(y, "a later step")
        if real is not None:
            after, ys = masked(real, carry, after, ys)
        after = [*after, *copies]
        if self._onnx:  # as `detach_loops` does, which a strict export cannot call
            after, ys = [x.detach() for x in after], [y.detach() for y in ys]
        return [*map(_as_floats, after)], [*map(_as_floats, ys)], ended

    def _scanned(self, xs: list[Tensor], steps: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return the last state, and the outputs in the order in which the steps have run."""
        real, is_padded = self._real, self._real is not None
        real = torch.ones(steps, dtype=torch.bool, device=self._device) if real is None else real

        def step(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            after, ys, _ = self._step(state[1:], x[:-1], x[-1] if is_padded else None, False)
            # The operator needs a carry and an output, which a call may be without.
            return [state[0].clone(), *after], [state[0].clone(), *ys]

        xs = [x.flip(0) if self._call.reverse else x for x in (*xs, real)]
        init = [torch.zeros((), device=self._device), *self._init]
        (_, *state), (_, *ys) = loop_operator(step, init, xs)
        return state, ys

    def _until_it_ends(self, keeps: bool) -> tuple[int, list[Tensor], list[Tensor]]:
        """Return the number of steps that run and, if it `keeps` them, their results."""
        call, count, appends = self._call, len(self._init), keeps and self._onnx
        last = torch.full((), call.steps - 1, dtype=torch.int64, device=self._device)

        def step(done: Tensor, _: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
            time = (last - done if call.reverse else done)[None]
            x = [x.index_select(0, time).squeeze(0) for x in self._xs]
            state, ys, ended = self._step(rest[:count], x, None, True)
            if appends:
                pairs = zip(rest[count:], ys, strict=True)
                ys = [_in_onnx("Concat", [old, y[None]], old.shape, axis=0) for old, y in pairs]
            return done + 1, (done < last) & ~ended, *state, *(ys if keeps else ())

        done, ys = torch.zeros_like(last), [*map(_as_floats, self._first_ys)] if keeps else []
        if appends:  # none so far, in an axis of which the exporter must assume nothing
            none: Any = done.item()
            promise(none >= 0)
            ys = [y.new_zeros(none, *y.shape) for y in ys]
        init, stacks = [done, done == 0, *self._init, *ys], keeps and not appends
        with torch.set_grad_enabled(stacks and torch.is_grad_enabled()):
            done, _, *rest = while_operator(lambda _, on, *__: on.clone(), step, init, stacks)
        if stacks:
            return done.shape[0], [x[-1] for x in rest[:count]], rest[count:]
        promise((steps := done.item()) >= 1)
        promise(steps <= call.steps)
        times = [torch.arange(steps, device=self._device)] if rest[count:] else []
        ys = [_in_onnx("Gather", [y, *times], (steps, *y.shape[1:])) for y in rest[count:]]
        return steps, rest[:count], ys

    def _looped(self) -> tuple[list[Tensor], list[Tensor]]:
        call = self._call
        if call.until is None:
            return self._scanned(self._xs, call.steps)
        if self._found.may_draw or (self._onnx and not self._first_ys):
            return self._until_it_ends(keeps=True)[1:]
        steps, _, _ = self._until_it_ends(keeps=False)
        first = call.steps - steps if call.reverse else 0
        times = torch.arange(steps, device=self._device) + first
        return self._scanned([x.index_select(0, times) for x in self._xs], steps)

    def results(self) -> Result:
        call, found = self._call, self._found
        _allow_onnx_operators()
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._onnx):
            state, ys = traced_by_dynamo(self._looped)
        if self._onnx and not torch.compiler.is_dynamo_compiling():
            detach_loops()
        state, count = _restored(state, self._dtypes), len(call.init)
        for k in found.lasting:
            state[k] = call.init[k].copy_(state[k])
        for tensor, value in zip(found.captured, state[count:], strict=True):
            tensor.copy_(value if tensor.grad_fn else value.detach())
        ys = _restored(ys, [y.dtype for y in self._first_ys])
        ys = [(y.flip(0) if call.reverse else y).movedim(0, call.dim) for y in ys]
        return state[:count], self._tree, ys


def _unrolled(loop: PlainLoop, cause: str) -> Result:
    if loop.call.until is not None:
        raise UserError(f"a scan with until can be exported only as a loop, and {cause}")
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
    loop = _ExportedLoop(call)
    try:
        return loop.results()
    except RuntimeError as error:  # as for a step with side effects
        return _unrolled(loop.plain, f"torch says: {textwrap.shorten(str(error), 400)}")
