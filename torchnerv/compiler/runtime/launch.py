"""Launches a program's kernels on a call's tensors.

If the tape would be large, the forward pass keeps only the carries between some segments of time.
The backward pass then runs each segment forward again, for a tape that stays in the cache.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import for_each
from torchnerv.compiler.backends import Kernel
from torchnerv.compiler.ir import verifier
from torchnerv.compiler.ir.loop import OF_FRAMES, ROLES, Extent, first_of, last_of
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.runtime.program import Executable, Program

_SEGMENT_BYTES = 2**21  # of tape
_FEWEST_SEGMENTS = 4

Tensors = dict[Value, Tensor]


def _dense(tensor: Tensor, leading: int) -> Tensor:
    """Return the tensor, or a copy of it, that is dense beyond its `leading` axes."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.data_ptr() and (tensor.is_contiguous() or tensor[(0,) * leading].is_contiguous()):
        return tensor
    once = tuple(slice(None if stride else 1) for stride in tensor.stride()[:leading])
    part = tensor[once]
    return part.new_empty(part.shape).copy_(part).expand(tensor.shape)


def _during(tensors: Tensors, span: slice) -> Tensors:
    return {leaf: x[span] if leaf.op in OF_FRAMES else x for leaf, x in tensors.items()}


class Launch(NamedTuple):
    """All that a call's kernels need but its tensors.

    Attributes:
        leaves: What each of those tensors is, starting with the carries.
        shapes: Of the last carries and then of each step's outputs, with the rows first.
        batch_major: Whether the outputs have their rows before their steps in memory.
    """

    program: Program
    executable: Executable
    leaves: list[Value]
    shapes: list[tuple[int, ...]]
    extent: Extent
    numbers: Mapping[int, float]
    batch_major: bool

    @property
    def device(self) -> torch.device:
        return self.executable.backend.device

    def segments(self) -> list[slice]:
        """Return the spans of time, in the order of the forward pass, if there is to be no tape."""
        steps, batch, _, reverse = self.extent
        size = steps * batch * self.executable.tape_bytes
        if (
            not self.executable.is_tape_large
            or 2 * size < _SEGMENT_BYTES
            or steps < _FEWEST_SEGMENTS**2
        ):
            return []
        count = max(_FEWEST_SEGMENTS, min(size // _SEGMENT_BYTES, math.isqrt(steps)))
        cuts = pairwise(steps * k // count for k in range(count + 1))
        return [slice(*ends) for ends in cuts][:: -1 if reverse else 1]

    def _frames(self, shape: Sequence[int], dtype: torch.dtype, steps: int = 0) -> Tensor:
        """Return memory for a value of each frame, with zeros in the padding."""
        (rows, *rest), steps = shape, steps or self.extent.steps
        tensor = self.executable.backend.empty(
            (rows, steps, *rest) if self.batch_major else (steps, rows, *rest), dtype
        )
        if self.batch_major:
            tensor.transpose_(0, 1)  # a view could not be changed in place later
        return tensor if self.extent.lengths is None else tensor.zero_()

    def _arguments(self, tensors: Iterable[Tensor | None]) -> Tensors:
        """Return a call's tensors as a kernel takes them. A carry's is its first value."""
        firsts, found = self.program.firsts, {}
        for leaf, x in zip(self.leaves, tensors, strict=True):
            if x is not None:
                parameter = firsts.get(leaf, leaf)
                found[parameter] = _dense(x, ROLES[parameter.op].axes)
        return found

    def _last(self) -> Tensors:
        pairs = zip(self.program.lasts.values(), self.shapes, strict=False)
        return {x: torch.empty(shape, dtype=x.dtype, device=self.device) for x, shape in pairs}

    def _outputs(self, steps: int = 0) -> Tensors:
        loop = self.program.loop
        pairs = zip(loop.results, self.shapes[len(loop.carries) :], strict=True)
        return {y: self._frames(shape, y.dtype, steps) for y, shape in pairs}

    def _run(
        self, kernel: Kernel, extent: Extent, tensors: Tensors, tape: Tensor | None = None
    ) -> tuple[Any, Tensor | None]:
        """Run a forward kernel, and return its plan and its tape."""
        plan = kernel.plan(extent)
        if tape is None and kernel is self.executable.forward and self.executable.active:
            tape = kernel.new_tape(plan)
        if verifier.enabled:
            verifier.verify_arguments(tensors, extent)
        kernel(plan, tensors, self.numbers, tape)
        return plan, tape

    def forward(
        self, tensors: Sequence[Tensor], tape: Tensor | None = None
    ) -> tuple[list[Tensor], Any, list[Tensor]]:
        """Return the results, and the plan and the tensors that `backward` needs.

        Args:
            tape: Memory for the tape, which by default is allocated here.
        """
        executable, given, outputs = self.executable, self._arguments(tensors), self._outputs()
        if not executable.active or not (segments := self.segments()):
            last = self._last()
            plan, tape = self._run(executable.forward, self.extent, given | last | outputs, tape)
            return [*last.values(), *outputs.values()], plan, [] if tape is None else [tape]
        firsts, kept = self.program.firsts.values(), list[Tensor]()
        untaped = self.program.executable_for(frozenset(), executable.backend, self.numbers).forward
        for span in segments:
            kept += (given[first] for first in firsts)
            last = self._last()
            self._run(untaped, self.extent.during(span), _during(given | outputs, span) | last)
            given.update(zip(firsts, last.values(), strict=True))
        kept[: len(last)] = (x.clone() for x in kept[: len(last)])  # the caller may change those
        return [*last.values(), *outputs.values()], None, kept

    def backward(
        self,
        plan: Any,
        kept: Sequence[Tensor],
        tensors: Sequence[Tensor | None],
        shapes: Sequence[torch.Size],
        cotangents: dict[Value, Tensor],
        wanted: frozenset[Value] | None = None,
    ) -> list[Tensor | None]:
        """Return the gradient of each tensor, given their `shapes` and the results' cotangents.

        Args:
            plan, kept: What `forward` has returned.
            wanted: The leaves that get one, if not all for which the forward pass has prepared.
        """
        backward = self.executable.backward(frozenset(cotangents), wanted)
        own = {leaf: _dense(cotangents[y], 2) for y, leaf in backward.cotangents.items()}
        gradients, sums = list[Tensor | None](), list[Tensor]()
        for leaf, shape in zip(self.leaves, shapes, strict=True):
            if leaf not in backward.gradients:
                gradients.append(None)
                continue
            result, first = backward.gradients[leaf]
            if leaf.op == "input":
                gradient = self._frames(shape[1:], leaf.dtype)
            else:
                sums.append(gradient := torch.empty(shape, dtype=leaf.dtype, device=self.device))
            if first:  # a row's first value is read before its last is written
                own[first] = _dense(cotangents.get(leaf, gradient), 1)
            own[result] = gradient
            gradients.append(gradient)
        for_each("zero_", sums)
        for carry, (first, last) in backward.flags.items():
            is_present = torch.full((self.extent.batch,), carry in cotangents, device=self.device)
            own[first] = own[last] = is_present
        given = self._arguments(tensors)
        if verifier.enabled:
            verifier.verify_arguments(given | own, self.extent)
        if plan is None:
            self._backward_in_segments(backward.kernel, kept, given, own)
        else:
            backward.kernel(plan, given | own, self.numbers, kept[0].contiguous())
        return gradients

    def _backward_in_segments(
        self, kernel: Kernel, starts: Sequence[Tensor], given: Tensors, own: Tensors
    ) -> None:
        """Make each segment's tape again, and run the backward kernel on it.

        Args:
            starts: The carries before each segment.
            given, own: The forward kernel's tensors, and those that only the backward kernel has.
        """
        segments, firsts = self.segments(), self.program.firsts.values()
        unused = self._last() | self._outputs(max(span.stop - span.start for span in segments))
        handed_on = {first_of(c): own[last_of(c)] for c in kernel.schedule.carries}
        for k, span in reversed([*enumerate(segments)]):
            carries = zip(firsts, starts[k * len(firsts) :], strict=False)
            now = _during(given, span) | {first: x.contiguous() for first, x in carries}
            plan, tape = self._run(self.executable.forward, self.extent.during(span), now | unused)
            kernel(plan, now | _during(own, span), self.numbers, tape)
            own = own | handed_on
