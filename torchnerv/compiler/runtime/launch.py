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

from torchnerv._compat import for_each
from torchnerv.compiler.backends import Extent, Kernel
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.passes.differentiate import flag_of
from torchnerv.compiler.runtime.program import Passes, Program

_SEGMENT_BYTES = 2**21  # of tape
_FEWEST_SEGMENTS = 4
_LEADING = {"carry": 1, "input": 2, "row": 1, "weight": 0}
_OF_FRAMES = "input", "output", "cotangent"

Named = dict[str, Tensor]


def _dense(tensor: Tensor, leading: int) -> Tensor:
    """Return the tensor, or a copy of it, that is dense beyond its `leading` axes."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.data_ptr() and (tensor.is_contiguous() or tensor[(0,) * leading].is_contiguous()):
        return tensor
    once = tuple(slice(None if stride else 1) for stride in tensor.stride()[:leading])
    part = tensor[once]
    return part.new_empty(part.shape).copy_(part).expand(tensor.shape)


def _during(named: Named, span: slice) -> Named:
    return {name: x[span] if name.startswith(_OF_FRAMES) else x for name, x in named.items()}


class Launch(NamedTuple):
    """All that a call's kernels need but its tensors.

    Attributes:
        leaves: What each of those tensors is, starting with the carries.
        shapes: Of the last carries and then of each step's outputs, with the rows first.
        batch_major: Whether the outputs have their rows before their steps in memory.
    """

    program: Program
    passes: Passes
    leaves: list[Value]
    shapes: list[tuple[int, ...]]
    extent: Extent
    numbers: Mapping[int, float]
    batch_major: bool

    @property
    def device(self) -> torch.device:
        return self.passes.target.device

    def segments(self) -> list[slice]:
        """Return the spans of time, in the order of the forward pass, if there is to be no tape."""
        steps, batch, _, reverse = self.extent
        size = steps * batch * self.passes.tape_bytes
        if (
            not self.passes.is_tape_large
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
        tensor = self.passes.target.empty(
            (rows, steps, *rest) if self.batch_major else (steps, rows, *rest), dtype
        )
        if self.batch_major:
            tensor.transpose_(0, 1)  # a view could not be changed in place later
        return tensor if self.extent.lengths is None else tensor.zero_()

    def _named(self, tensors: Iterable[Tensor | None]) -> Named:
        return {
            f"first{leaf.attr}" if leaf.op == "carry" else leaf.name: _dense(x, _LEADING[leaf.op])
            for leaf, x in zip(self.leaves, tensors, strict=True)
            if x is not None
        }

    def _last(self) -> Named:
        pairs = zip(self.program.loop.carries, self.shapes, strict=False)
        return {
            f"last{c.attr}": torch.empty(shape, dtype=c.dtype, device=self.device)
            for c, shape in pairs
        }

    def _outputs(self, steps: int = 0) -> Named:
        loop = self.program.loop
        pairs = zip(loop.results, self.shapes[len(loop.carries) :], strict=True)
        return {y.name: self._frames(shape, y.dtype, steps) for y, shape in pairs}

    def _run(
        self, kernel: Kernel, extent: Extent, named: Named, taped: bool, tape: Tensor | None = None
    ) -> tuple[Any, Tensor | None]:
        plan = kernel.plan(extent)
        tape = kernel.new_tape(plan) if taped and tape is None else tape
        kernel(plan, named, self.numbers, tape)
        return plan, tape

    def forward(
        self, tensors: Sequence[Tensor], tape: Tensor | None = None
    ) -> tuple[list[Tensor], Any, list[Tensor]]:
        """Return the results, and the plan and the tensors that `backward` needs.

        Args:
            tape: Memory for the tape, which by default is allocated here.
        """
        named, outputs, kept = self._named(tensors), self._outputs(), list[Tensor]()
        if not self.passes.active or not (segments := self.segments()):
            last, taped = self._last(), bool(self.passes.active)
            plan, tape = self._run(
                self.passes.forward, self.extent, named | last | outputs, taped, tape
            )
            return [*last.values(), *outputs.values()], plan, [] if tape is None else [tape]
        kernel = self.program.passes(frozenset(), self.passes.target).forward
        for span in segments:
            kept += (named[f"first{carry.attr}"] for carry in self.program.loop.carries)
            last = self._last()
            self._run(
                kernel, self.extent.during(span), _during(named | outputs, span) | last, False
            )
            named |= {name.replace("last", "first"): x for name, x in last.items()}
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
            wanted: The leaves that get one, if not all for which the forward pass has prepared.
        """
        loop, kernel = self.passes.backward(frozenset(cotangents), wanted)
        named, gradients, sums = self._named(tensors), list[Tensor | None](), list[Tensor]()
        own = {
            f"cotangent{y.attr}": _dense(g, 2) for y, g in cotangents.items() if y.op == "output"
        }
        made = {x.name for x in (*loop.carries, *loop.results, *(o.target for o in loop.outers))}
        for leaf, shape in zip(self.leaves, shapes, strict=True):
            gradient, name = None, f"{leaf.op}_grad{leaf.attr}"
            if name in made and leaf.op == "input":
                gradient = own[name] = self._frames(shape[1:], leaf.dtype)
            elif name in made:
                sums.append(gradient := torch.empty(shape, dtype=leaf.dtype, device=self.device))
                if leaf.op == "carry":  # a row's first value is read before its last is written
                    own[f"first{leaf.attr}"] = _dense(cotangents.get(leaf, gradient), 1)
                own[f"last{leaf.attr}" if leaf.op == "carry" else name] = gradient
            gradients.append(gradient)
        for_each("zero_", sums)
        for carry in self.program.loop.carries:
            if (flag := flag_of(self.program.loop, carry)) in loop.carries:
                state = torch.full((self.extent.batch,), carry in cotangents, device=self.device)
                own[f"first{flag.attr}"] = own[f"last{flag.attr}"] = state
        if plan is not None:
            kernel(plan, named | own, self.numbers, kept[0].contiguous())
            return gradients

        segments, carries = self.segments(), self.program.loop.carries
        unused = self._last() | self._outputs(max(span.stop - span.start for span in segments))
        for k, span in reversed([*enumerate(segments)]):
            starts = zip(carries, kept[k * len(carries) :], strict=False)
            now = _during(named, span) | {f"first{c.attr}": x.contiguous() for c, x in starts}
            plan, tape = self._run(
                self.passes.forward, self.extent.during(span), now | unused, True
            )
            kernel(plan, now | _during(own, span), self.numbers, tape)
            own |= {name.replace("last", "first"): x for name, x in own.items() if "last" in name}
        return gradients
