"""Launches a program's kernels on a call's tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import for_each
from torchnerv.compiler.ir import verifier
from torchnerv.compiler.ir.loop import ROLES, Extent
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.runtime.program import Executable, Program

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

    def _frames(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return memory for a value of each frame, with zeros in the padding."""
        (rows, *rest), steps = shape, self.extent.steps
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

    def _outputs(self) -> Tensors:
        loop = self.program.loop
        pairs = zip(loop.results, self.shapes[len(loop.carries) :], strict=True)
        return {y: self._frames(shape, y.dtype) for y, shape in pairs}

    def forward(
        self, tensors: Sequence[Tensor], tape: Tensor | None = None
    ) -> tuple[list[Tensor], Any, list[Tensor]]:
        """Return the results, and the plan and the tensors that `backward` needs.

        Args:
            tape: Memory for the tape, which by default is allocated here.
        """
        kernel, results = self.executable.forward, self._last() | self._outputs()
        plan, arguments = kernel.plan(self.extent), self._arguments(tensors) | results
        if tape is None and self.executable.active:
            tape = kernel.new_tape(plan)
        if verifier.enabled:
            verifier.verify_arguments(arguments, self.extent)
        kernel(plan, arguments, self.numbers, tape)
        return [*results.values()], plan, [] if tape is None else [tape]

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
        backward.kernel(plan, given | own, self.numbers, kept[0].contiguous())
        return gradients
