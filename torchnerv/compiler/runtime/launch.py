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


def _is_dense_beyond(tensor: Tensor, leading: int) -> bool:
    expected = 1
    for size, stride in zip(tensor.shape[leading:][::-1], tensor.stride()[::-1], strict=False):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _dense(tensor: Tensor, leading: int) -> Tensor:
    """Return the tensor, or a copy of it, that is dense beyond its `leading` axes."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.data_ptr() and (tensor.is_contiguous() or _is_dense_beyond(tensor, leading)):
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
        empty, (steps, _, lengths, _) = self.executable.backend.empty, self.extent
        if self.batch_major:  # a view could not be changed in place later
            tensor = empty((shape[0], steps, *shape[1:]), dtype).transpose_(0, 1)
        else:
            tensor = empty((steps, *shape), dtype)
        return tensor if lengths is None else tensor.zero_()

    def _arguments(self, tensors: Iterable[Tensor | None]) -> Tensors:
        """Return a call's tensors as a kernel takes them. A carry's is its first value."""
        firsts, found = self.program.firsts, {}
        for leaf, x in zip(self.leaves, tensors, strict=True):
            if x is not None:
                parameter = firsts.get(leaf, leaf)
                found[parameter] = _dense(x, ROLES[parameter.op].axes)
        return found

    def forward(
        self, tensors: Sequence[Tensor], tape: Tensor | None = None
    ) -> tuple[list[Tensor], Any, list[Tensor]]:
        """Return the results, and the plan and the tensors that `backward` needs.

        Args:
            tape: Memory for the tape, which by default is allocated here.
        """
        program, executable, _, shapes, extent, numbers, _ = self
        arguments, results = self._arguments(tensors), list[Tensor]()
        for leaf in program.lasts.values():
            arguments[leaf] = x = executable.backend.empty(shapes[len(results)], leaf.dtype)
            results.append(x)
        for leaf in program.loop.results:
            arguments[leaf] = x = self._frames(shapes[len(results)], leaf.dtype)
            results.append(x)
        plan = (kernel := executable.forward).plan(extent)
        if tape is None and executable.active:
            tape = kernel.new_tape(plan)
        if verifier.enabled:
            verifier.verify_arguments(arguments, extent)
        kernel(plan, arguments, numbers, tape)
        if tape is None:
            return results, plan, []
        lasts = (arguments[program.lasts[carry]].clone() for carry in executable.handed_back)
        return results, plan, [tape, *lasts]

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
        gradients: list[Tensor | None] = []
        sums: list[Tensor] = []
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
        for (first, last), x in zip(backward.nexts, kept[1:], strict=True):
            own[first], own[last] = x.contiguous(), x.new_empty(x.shape)
        arguments = self._arguments(tensors) | own
        if verifier.enabled:
            verifier.verify_arguments(arguments, self.extent)
        backward.kernel(plan, arguments, self.numbers, kept[0].contiguous())
        return gradients
