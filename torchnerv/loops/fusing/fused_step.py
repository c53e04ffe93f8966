"""A step, or a part of one, that is a kernel, with the tensors and numbers of one call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import no_longer_a_view
from torchnerv.compiler.backends import Backend
from torchnerv.compiler.frontend.lowering.leaves import Scalar
from torchnerv.compiler.frontend.lowering.lower import Lowered
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.ir.interpreter import evaluate, outside_values
from torchnerv.compiler.ir.values import Value, ancestors
from torchnerv.compiler.runtime.assumptions import BrokenAssumption, Script, steps_that_held
from torchnerv.compiler.runtime.autograd import leaf_tensors, run_kernels
from torchnerv.compiler.runtime.launch import Launch
from torchnerv.compiler.runtime.noise import draw_noise
from torchnerv.compiler.runtime.program import Program
from torchnerv.compiler.runtime.self_check import is_lowered_right, is_trusted
from torchnerv.compiler.runtime.torch_parts import Draws
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.check_lowering import lowering_fault

Outcome = tuple[list[Tensor], list[Tensor]]
"""The state after some steps, and their outputs with time first."""


class NotTrusted(Exception):
    """A kernel has not agreed with the plain loop, and nothing has been changed."""


def are_alike(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """On a GPU this waits once at the most, and not at all for views of the same memory."""
    if len(these) != len(those):
        return False
    equal = []
    for a, b in zip(these, those, strict=True):
        if (a.shape, a.dtype, a.requires_grad) != (b.shape, b.dtype, b.requires_grad):
            return False
        if (a.data_ptr(), a.stride()) != (b.data_ptr(), b.stride()):
            equal.append(((a == b) | (a.isnan() & b.isnan())).all())
    return not equal or bool(torch.stack(equal).all())


class FusedStep(NamedTuple):
    """A kernel, ready to run.

    Attributes:
        tensors, numbers: What the leaves for things from outside stand for.
        private: The inputs that other parts of the step make, and that no caller gets.
    """

    lowered: Lowered
    program: Program
    trace: Trace
    tensors: list[Tensor]
    numbers: dict[int, float]
    backend: Backend
    private: frozenset[Value] = frozenset()

    @classmethod
    def of(
        cls, lowered: Lowered, program: Program, trace: Trace, backend: Backend, values: Any = None
    ) -> "FusedStep":
        """Take the tensors and numbers from the `values` of the slots, or else from the trace."""
        values, tensors = trace.values if values is None else values, []
        numbers: dict[int, Any] = {}
        for source in lowered.sources.values():
            tensors.append(source.take(values, backend.device))
        for k, x in lowered.numbers.items():
            numbers[k] = values[x.slot.number] if type(x) is Scalar else x
        return cls(lowered, program, trace, tensors, numbers, backend)

    @property
    def kernels(self) -> list["FusedStep"]:
        return [self]

    @property
    def refusal(self) -> None:
        """None of its cycles is stepped."""

    @property
    def has_draws(self) -> bool:
        return bool(self.lowered.draws)

    @property
    def is_checked_on_host(self) -> bool:
        """Whether the plain loop may have to take over, other than to raise an error."""
        return not self.lowered.assumed.are_errors

    def computes_as(self, other: object, gradients: bool) -> bool:
        """Whether two steps are the same function. Unless `gradients`, their rules may differ."""
        if not isinstance(other, FusedStep):
            return False
        a, b = self.program, other.program
        return (
            (a.text == b.text if gradients else a.forward == b.forward)
            and self.lowered.assumed.tests == other.lowered.assumed.tests
            and all(
                repr(x) == repr(other.numbers.get(k))
                for k, x in self.numbers.items()
                if gradients or k >= 0
            )
            and are_alike(self.tensors, other.tensors)
        )

    def _launch(self, call: Call, state: Sequence[Tensor]) -> tuple[Launch, list[Tensor]]:
        """Return a call's launch, and the tensors of all its leaves but the random numbers."""
        lowered, backend, numbers = self.lowered, self.backend, self.numbers
        tensors = leaf_tensors(lowered, [*state, *call.xs], self.tensors, backend.device)
        wanted: frozenset[Value] = frozenset()
        if torch.is_grad_enabled():
            wanted = frozenset([leaf for leaf, x in tensors.items() if x.requires_grad])
        executable = self.program.executable_for(wanted, backend, numbers, self.private)
        shapes = [layout.kernel_shape(lowered.rows) for layout in lowered.results]
        for value in lowered.assumed.outputs:
            shapes.append((lowered.rows, *value.shape))
        extent = backend.extent(call.steps, lowered.rows, call.lengths, call.reverse)
        leaves = [*tensors, *lowered.noises]
        launch = Launch(self.program, executable, leaves, shapes, extent, numbers, call.dim != 0)
        return launch, [*tensors.values()]

    def _noise(self, call: Call, draws: Draws) -> dict[Value, Tensor]:
        if not self.lowered.draws:
            return {}
        start, stop = draws.first, draws.first + call.steps
        steps, noise = draws.known.get(id(self.lowered), (0, {}))
        if steps < stop:
            more = draw_noise(self.lowered, self.trace.values, self.backend.device, stop - steps)
            order = -1 if call.reverse else 1
            noise = {k: torch.cat([x, more[k]][::order]) for k, x in noise.items()} or more
            draws.known[id(self.lowered)] = stop, noise
        if steps < stop and not start:
            return noise
        span = slice(-stop, -start or None) if call.reverse else slice(start, stop)
        return {leaf: x[span] for leaf, x in noise.items()}

    def run(self, call: Call, state: Sequence[Tensor], draws: Draws, checks: bool) -> Outcome:
        """Run all steps of a call from a state, or raise `BrokenAssumption` or `NotTrusted`.

        Args:
            checks: Whether the kernel must have passed any self-check that its backend needs.
        """
        lowered, (launch, tensors) = self.lowered, self._launch(call, state)
        if checks := checks and self.backend.needs_self_check:
            made_up = partial(
                draw_noise, lowered, self.trace.values, launch.device, call.steps, True
            )
            fault = partial(lowering_fault, call, lowered, self.trace, state, launch)
            if not (
                is_trusted(launch, lambda: [*tensors, *made_up().values()])
                and is_lowered_right(lowered, launch, fault)
            ):
                raise NotTrusted
        stop, noise = len(lowered.results), self._noise(call, draws)
        results = run_kernels(lowered, launch, [*tensors, *noise.values()], checks)
        if (good := steps_that_held(lowered.assumed, results[stop:], call.reverse)) is not None:
            raise BrokenAssumption(good)
        return [*map(no_longer_a_view, results[: len(state)])], results[len(state) : stop]

    def script(self, call: Call, state: Sequence[Tensor], draws: Draws) -> Script:
        """Return the random draws and the answers that the kernel has had in a call's only step."""
        lowered, script, device = self.lowered, Script(), self.backend.device
        tensors = leaf_tensors(lowered, [*state, *call.xs], self.tensors, device)
        tensors |= self._noise(call, draws)
        for entry in lowered.script:
            if not isinstance(entry, tuple):
                script.append(entry)
                continue
            value, layout = entry
            if any(own.op == "input" and own not in tensors for own in ancestors([value])):
                script.append(None)  # since only a step with tests is sure to keep its draws
                continue
            rows = lowered.rows if layout.batch else 1
            read = {leaf: tensors[leaf].detach() for leaf in ancestors([value]) if leaf in tensors}
            read = {
                leaf: x.narrow(int(leaf.op == "input"), 0, rows) if leaf.batched else x
                for leaf, x in read.items()
            }
            known = outside_values([value], read, self.numbers, rows, device)
            evaluate([value], known, rows)
            frames = known[value].expand(rows, *value.shape).reshape(layout.kernel_shape(rows))
            script.append(layout.leave(frames, rows, 0))
        return script
