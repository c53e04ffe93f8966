"""Compares a lowered step with the operators that torch has run for it, for the self-check."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering.lower import Lowered
from torchnerv.compiler.frontend.lowering.rerun import rerun
from torchnerv.compiler.frontend.lowering.tensor_rows import TensorRows
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.ir.interpreter import evaluate, outside_values
from torchnerv.compiler.ir.values import Value, ancestors
from torchnerv.compiler.runtime import self_check
from torchnerv.compiler.runtime.assumptions import steps_that_held
from torchnerv.compiler.runtime.autograd import leaf_tensors
from torchnerv.compiler.runtime.launch import Launch
from torchnerv.compiler.runtime.noise import draw_noise
from torchnerv.loops.call import Call
from torchnerv.loops.reference import real_frames, without_padding


class _Step:
    """One step in both forms. Each takes the carries, a frame, and the tensors from outside."""

    def __init__(self, lowered: Lowered, trace: Trace, launch: Launch) -> None:
        self._trace, self._numbers = trace, launch.numbers
        self._device, self._carries = launch.device, len(lowered.loop.carries)
        self._draws = [entry for entry in lowered.script if isinstance(entry, tuple)]
        self._values = [*lowered.loop.roots, *(value for value, _ in self._draws)]
        # A draw may be made of leaves that the kernel has no use for.
        leaves = lowered.leaves
        inputs = (v for v in ancestors(self._values) if v.op == "input" and v not in leaves.noises)
        self.lowered = lowered._replace(
            inputs={leaf: self._carries + leaf.attr for leaf in inputs},
            sources=leaves.sources,
            noises=leaves.noises,
            row_numbers=leaves.row_numbers,
        )

    def outside(self) -> list[Tensor]:
        """Return the tensors from outside, without the repeats that share one gradient."""
        tensors = []
        for slot, layout in self._trace.outside.items():
            tensor = self._trace.values[slot.number]
            index = [slice(1 if k in layout.repeated else None) for k in range(tensor.dim())]
            tensors.append(tensor.detach()[tuple(index)].requires_grad_(tensor.requires_grad))
        return tensors

    def _slot_values(self, tensors: Sequence[Tensor]) -> list[Any]:
        values, given = list(self._trace.values), self._trace.given
        for slot, tensor in zip(given, tensors, strict=False):
            values[slot.number] = tensor.clone()  # which the step may write to
        pairs = zip(self._trace.outside.items(), tensors[len(given) :], strict=True)
        for (slot, layout), tensor in pairs:
            values[slot.number] = tensor.expand(layout.shape)
        return values

    def as_lowered(
        self, tensors: Sequence[Tensor], noise: dict[Value, Tensor]
    ) -> tuple[list[Tensor], list[Tensor], bool]:
        """Return the results, the random draws, and whether the kernel's assumptions have held."""
        lowered, values, rows = self.lowered, self._slot_values(tensors), self.lowered.rows
        given = [x if k < self._carries else x[None] for k, x in enumerate(tensors)]
        outside = [source.take(values, self._device) for source in lowered.sources.values()]
        leaves = leaf_tensors(lowered, given, outside, self._device) | noise
        known = outside_values(self._values, leaves, self._numbers, rows, self._device)
        evaluate(self._values, known, rows)

        def left(value: Value, layout: TensorRows) -> Tensor:
            frames = known[value].expand(rows, *value.shape).reshape(layout.kernel_shape(rows))
            return layout.leave(frames, rows, 0)

        assumed = [known[x].expand(1, rows, *x.shape) for x in lowered.assumed.outputs]
        return (
            [*map(left, lowered.loop.roots, lowered.results)],
            [left(*draw).detach() for draw in self._draws],
            lowered.assumed.are_errors or steps_that_held(lowered.assumed, assumed, False) is None,
        )

    def as_recorded(self, tensors: Sequence[Tensor], draws: list[Tensor]) -> list[Tensor]:
        values = self._slot_values(tensors)
        rerun(self._trace.operations, self.lowered.customs, values, iter(draws))
        return [values[slot.number] for slot in self.lowered.slots]

    def first_rows(self, results: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(results, self.lowered.results, strict=True)
        return [own.batch.rows_first(x)[: self_check.ROWS] if own.batch else x for x, own in pairs]


def lowering_fault(
    call: Call, lowered: Lowered, trace: Trace, state: Sequence[Tensor], launch: Launch
) -> str:
    """Return how the two forms differ in a few steps from a `state`, or "" if they do not.

    Both start each step from the same carry, and have the same random draws.

    Raises:
        Undecided: None of those steps has kept to what the kernel assumes.
    """
    step, steps = _Step(lowered, trace, launch), min(call.steps, self_check.STEPS)
    lowered, active = step.lowered, launch.executable.active
    # A sequence may start with zeros, which hide many faults. But if steps are left out, an index
    # could leave its range.
    stride = 1 if lowered.assumed.broken else max(1, (call.steps - 1) // max(1, steps - 1))
    times = slice(0, steps * stride, stride)
    xs = [x[times] for x in call.xs]
    if call.lengths is not None:
        xs = without_padding(call, real_frames(call)[times], xs)
    noise = draw_noise(lowered, trace.values, launch.device, steps, made_up=True)
    places = dict(enumerate(lowered.loop.carries)) | {k: v for v, k in lowered.inputs.items()}
    outside, leaves = step.outside(), list[Tensor]()
    found, expected = list[Tensor](), list[Tensor]()
    with torch.set_grad_enabled(bool(active)):
        for time in range(steps):
            frame = enumerate([*state, *(x[time] for x in xs)])
            given = [x.detach().clone().requires_grad_(places.get(k) in active) for k, x in frame]
            own = {leaf: x[time] for leaf, x in noise.items()}
            results, draws, held = step.as_lowered([*given, *outside], own)
            if held:
                right = step.as_recorded([*given, *outside], draws)
                state = right[: len(state)]
                leaves += given
                found += step.first_rows(results)
                expected += step.first_rows(right)
        if not found:
            raise self_check.Undecided
        return self_check.difference(found, expected, [*leaves, *outside], launch)
