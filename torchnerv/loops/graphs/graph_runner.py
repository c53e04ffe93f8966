"""Runs the calls of a step that Dynamo has traced, and records it only once for each kind of call.

Dynamo's guards have shown that the step's operations are those of its graph. What they leave open
is the operands' sizes and strides, which are the key here, and the numbers that the graph reads
from them, which `ConstantWork` checks.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.modes import saving_with_hooks, transforms_active
from torchnerv._compat.tensors import no_longer_a_view
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.backends.registry import device_of
from torchnerv.compiler.frontend.effects.captured_state import CapturedState
from torchnerv.compiler.frontend.effects.watch import GraphWatch
from torchnerv.compiler.frontend.recording.recorder import storage_of
from torchnerv.compiler.runtime.torch_parts import Draws
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.auto import costs
from torchnerv.loops.call import Call
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused import KernelStart
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.plans import KernelPlan
from torchnerv.loops.fusing.record import body_of
from torchnerv.loops.fusing.turns import take_turns
from torchnerv.loops.graphs.constant_work import (
    Application,
    ConstantWork,
    NotRepeatable,
    noting_applications,
)
from torchnerv.loops.reference import PlainLoop, Result
from torchnerv.loops.run import decline, may_fuse
from torchnerv.utils.recent import Recent
from torchnerv.utils.transfer import capturing

_KINDS = 64
"""So many kinds of call are remembered for one graph, such as the sizes of its batches."""


class _Remembered:
    """How a call has found its kernels. It keeps none of that call's tensors alive.

    A later call runs the same steps plainly, so its results and its draws are the same bit for bit.

    Raises:
        NotRepeatable: Another call could not start in this way.
    """

    def __init__(
        self, start: KernelStart, free: Sequence[Any], applications: Sequence[Application]
    ) -> None:
        fusable, self._first, _, loop, state = start
        body, places = fusable.body, {id(x): k for k, x in enumerate(free)}
        if not all(id(x) in places for x in state.before):
            raise NotRepeatable
        self._work = ConstantWork(fusable.trace, free, applications)
        self._plan = KernelPlan(*body[:2]) if isinstance(body, FusedStep) else body.plan
        self._plain = loop.done if body.has_draws else self._first
        self._written = {places[id(x)]: id(x) in state.running_statistics for x in state.before}
        self._kept, self._y_tree = list(fusable.written_carry.kept), loop.y_tree
        has_one_kernel = isinstance(body, FusedStep) and not body.lowered.assumed.outputs
        self._is_one_launch = has_one_kernel and body.backend is CPU and not self._plain
        self._fusable = fusable._replace(
            body=None,  # type: ignore[arg-type]
            trace=fusable.trace.without_tensors(),
            captured={},
            written_carry=fusable.written_carry._replace(kept={}),
        )

    def _fill(self, values: list[Any], call: Call, free: Sequence[Any]) -> bool:
        return self._work.fill(values, free, call.backend.device) is not None

    def launched(self, call: Call, free: Sequence[Any]) -> Result | None:
        """Return the results of a call that is one launch and no more, or else None."""
        trace = self._fusable.trace
        if not (self._is_one_launch and self._fill(values := list(trace.values), call, free)):
            return None
        assert isinstance(self._plan, KernelPlan)
        body = FusedStep.of(*self._plan, trace, CPU, values)
        carry, ys = body.run(call, call.init, Draws(), checks=False)
        ys = [no_longer_a_view(y.movedim(0, call.dim) if call.dim else y) for y in ys]
        return carry, self._y_tree, ys

    def start(self, loop: PlainLoop, free: Sequence[Any]) -> KernelStart | None:
        """Return the kernels for a loop, or None, with no step run, if the record is stale."""
        call, trace = loop.call, self._fusable.trace.with_own_values()
        if not self._fill(trace.values, call, free):
            return None
        loop.y_tree = self._y_tree
        while loop.done < self._first and loop.remaining:
            loop.step()
        state, written = CapturedState(), self._fusable.written_carry
        if self._written:
            state = state.with_written({free[k]: own for k, own in self._written.items()})
        if self._kept:
            written = written._replace(kept={k: loop.carry[k] for k in self._kept})
        tensors = [*written.for_a_kernel(loop.carry), *state.now()]
        while loop.done < self._plain and loop.remaining:
            loop.step()
        body = body_of(self._plan, trace, call)
        fusable = self._fusable._replace(body=body, trace=trace, written_carry=written)
        return KernelStart(fusable, self._first, tensors, loop, state)


class _Verdict(NamedTuple):
    """The length from which a kind of call takes kernels, and how it starts them."""

    fewest_steps: float
    remembered: _Remembered | None = None


def _frame_strides(x: Tensor) -> tuple[float, ...]:
    """Return the strides of a sequence's frames, in a form that does not depend on its length."""
    time, *others = x.stride()
    return tuple([own if own <= time else own / x.shape[0] for own in others])


class GraphRunner:
    """Runs the calls whose step is one graph, which reads only its arguments and `free` operands.

    Args:
        backend, warn: As `scan` was asked.
        writes: Whether the step writes to any operand.
        remembers: Whether one call's record can stand for others. It cannot if the sizes within
            the step depend on the data.
    """

    def __init__(self, backend: str, warn: bool, writes: bool, remembers: bool) -> None:
        self._backend, self._warn, self._writes, self._remembers = backend, warn, writes, remembers
        self._verdicts = Recent[Hashable, _Verdict](_KINDS)

    def _kind(self, call: Call, free: Sequence[Any]) -> Hashable:
        """Return all of a call that a record depends on, or None if none is to be reused."""
        # Checkpointing repeats a call, and must then find the same tensors saved.
        if (
            not self._remembers
            or saving_with_hooks()
            or transforms_active()
            or dispatch.is_traced()
        ):
            return None
        operands = [*call.init, *free]
        key: list[Any] = [torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
        for x in operands:
            key.append((x.shape, x.stride(), x.requires_grad) if isinstance(x, Tensor) else repr(x))
        for x in call.xs:
            key.append((x.shape[1:], _frame_strides(x), x.requires_grad))
        tensors = [x for x in (*operands, *call.xs) if isinstance(x, Tensor)]
        key.append(not all(x.is_cpu for x in tensors) and capturing(device_of(tensors)))
        firsts: dict[int, int] = {}  # which of them are one object, or have one memory
        key += map(firsts.setdefault, map(id, tensors), count())
        if self._writes:
            key += map(firsts.setdefault, map(storage_of, tensors), count())
        return tuple(key)

    def _recorded(self, loop: PlainLoop, free: Sequence[Any], kind: Hashable) -> KernelStart | None:
        """Record the first steps, and return the kernels that should do the others, if any."""
        with noting_applications() as applications:
            start = dispatch.record_steps(loop, partial(GraphWatch, free))
        if start is None:
            return None
        call, fusable, fewest = loop.call, start.fusable, 0.0
        dispatch.check_kernel(call, fusable, self._backend)
        remembered = None
        with suppress(NotRepeatable):
            remembered = _Remembered(start, free, applications) if kind else None
        if self._backend == "auto":
            records = 0 if remembered else loop.done
            fewest = costs.fewest_steps(fusable, records, call.lengths is not None)
            if stepped := fusable.body.refusal:
                decline(stepped, call.step, "auto", self._warn, self, call.steps >= fewest)
        if kind:
            self._verdicts.put(kind, _Verdict(fewest, remembered))
        return start if call.steps >= fewest else None

    def _start(
        self, loop: PlainLoop, free: Sequence[Any], kind: Hashable, remembered: _Remembered | None
    ) -> KernelStart | None:
        call = loop.call
        try:
            backend = dispatch.check_mode([*call.init, *call.xs], self._backend)
            loop.call = call._replace(backend=backend)
            if remembered and (start := remembered.start(loop, free)):
                return start
            return self._recorded(loop, free, kind)
        except Unsupported as refusal:
            decline(refusal, call.step, self._backend, self._warn, self)
            if kind:
                self._verdicts.put(kind, _Verdict(math.inf))
            return None

    def run(self, call: Call, free: Sequence[Any]) -> Result:
        if not may_fuse(call, self._backend):
            return PlainLoop(call).finish()
        kind = self._kind(call, free)
        fewest, remembered = self._verdicts.get(kind, (0.0, None))
        if call.steps >= fewest and remembered and (result := remembered.launched(call, free)):
            return result
        loop = PlainLoop(call)
        start = self._start(loop, free, kind, remembered) if call.steps >= fewest else None
        if start and start.done < call.steps and not loop.has_ended:
            take_turns(loop, start, partial(GraphWatch, free), self._backend)
        return loop.finish()
