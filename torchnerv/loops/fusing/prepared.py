"""Takes a call straight to its kernel, if its recorded step repeats that of an earlier call.

Tracing a record and finding its plan takes longer than recording a small step. So a call whose
first record stands for all its steps leaves a `Prepared` behind, under the record's `Signature`.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import tensor_guard
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.frontend.recording.signature import Signature
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.runtime.assumptions import BrokenAssumption
from torchnerv.compiler.runtime.torch_parts import Draws
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused import KernelStart
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.plans import KernelPlan
from torchnerv.loops.fusing.recorded_step import RecordedStep
from torchnerv.loops.reference import PlainLoop
from torchnerv.utils.recent import Recent

_VARIANTS = 4
"""So many are kept for one key, whose tensors differ in their strides or in needing gradients."""

_NO_TRACE = Trace([], [], [])  # a kernel needs its trace only for a self-check, or for a generator


class Prepared(NamedTuple):
    """A kernel, and where a signature has what it reads. It keeps none of a call's tensors alive.

    Attributes:
        are_alike: Takes a signature's tensors, and says whether they are like those it was made of.
        tensors, floats: The number of each slot from outside, with its position in the signature.
        captured: The positions of the tensors that the step has neither been given nor made.
        fewest_steps: The length from which the kernel is to be used.
    """

    plan: KernelPlan
    are_alike: Callable[..., bool]
    tensors: list[tuple[int, int]]
    floats: list[tuple[int, int]]
    captured: list[int]
    fewest_steps: float

    def values(self, signature: Signature) -> dict[int, Any]:
        """Return what the slots from outside stand for, in a record with that signature."""
        values: dict[int, Any] = {slot: signature.tensors[k] for slot, k in self.tensors}
        return values | {slot: signature.floats[k] for slot, k in self.floats}

    def run(self, loop: PlainLoop, values: dict[int, Any]) -> bool:
        """Run the remaining steps, and return whether that has worked. Else nothing is changed."""
        body, call = FusedStep.of(*self.plan, _NO_TRACE, CPU, values), loop.call
        call = loop.part(loop.done, call.steps) if loop.done else call
        generator = torch.default_generator.get_state() if body.lowered.draws else None
        try:
            loop.carry, ys = body.run(call, loop.carry, Draws(), False)
        except BrokenAssumption:
            if generator is not None:  # fresh numbers would favour what was assumed
                torch.default_generator.set_state(generator)
            return False
        loop.extend(call.steps, ys, are_fresh=True)
        return True


_PREPARED = Recent[Hashable, list[Prepared]](256)


def _key(call: Call, signature: Signature, name: str) -> Hashable:
    modes = torch.is_grad_enabled(), torch.get_default_dtype()
    return signature.key, modes, len(call.init), call.rows, call.lengths is None, name


def find(call: Call, record: RecordedStep, signature: Signature, name: str) -> Prepared | None:
    """Return what an earlier call with that `backend` name has prepared for such a record."""
    for prepared in _PREPARED.get(_key(call, signature, name), ()):
        if prepared.are_alike(*signature.tensors):
            for position in prepared.captured:
                if not record.has_found(signature.tensors[position]):
                    return None
            return prepared
    return None


def keep(
    start: KernelStart, first: int, signature: Signature, name: str, fewest: float
) -> Prepared | None:
    """Prepare a call's kernel for later calls, if the record of step `first` was its only one."""
    fusable, done, _, loop, state = start
    body, trace, call = fusable.body, fusable.trace, loop.call
    is_only = (done, loop.done) == (first, first + 1) and not state.before
    is_dense = all(x.layout == torch.strided and not x.is_nested for x in signature.tensors)
    if not (is_only and is_dense and fusable.can_be_prepared):
        return None
    assert isinstance(body, FusedStep)
    positions = {
        id(x): k for own in (signature.tensors, signature.floats) for k, x in enumerate(own)
    }
    outside = {slot.number for slot in trace.outside}
    tensors, floats = list[tuple[int, int]](), list[tuple[int, int]]()
    for slot, value in enumerate(trace.values):
        if slot in outside or not isinstance(value, Tensor):
            if id(value) not in positions:
                return None
            (tensors if slot in outside else floats).append((slot, positions[id(value)]))
    captured = fusable.captured.keys() - {*map(id, call.reset_to or ())}
    prepared = Prepared(
        KernelPlan(body.lowered, body.program),
        tensor_guard(signature.tensors),
        tensors,
        floats,
        [positions[own] for own in captured],
        fewest,
    )
    key = _key(call, signature, name)
    _PREPARED.put(key, [prepared, *_PREPARED.get(key, [])][:_VARIANTS])
    return prepared
