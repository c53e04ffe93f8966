"""The kernels of a strategy, in the order in which they take turns with torch's products."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchnerv.compiler.backends.triton.chip import Chip
from torchnerv.compiler.backends.triton.code import Code
from torchnerv.compiler.backends.triton.layout import BufferMap
from torchnerv.compiler.backends.triton.memory import Needs
from torchnerv.compiler.backends.triton.render import Renderer, Work
from torchnerv.compiler.backends.triton.strategy import Strategy
from torchnerv.compiler.ir.schedule import Phase, Product, Segment

Writer = Callable[[Renderer], None]


class Stage(NamedTuple):
    """A kernel, if there is work for one, and the products that torch does after it."""

    code: Code | None
    products: list[Product]


def _through_all_steps(works: Sequence[Work]) -> Writer:
    def write(kernel: Renderer) -> None:
        kernel.copy_carries("first", in_registers=True)
        with kernel.lines.block("for k in range(group, steps, tl.num_programs(1)):"):
            kernel.step(works, "k")
        kernel.copy_carries("last", in_registers=True)

    return write


def _within_step(segment: Segment) -> Writer:
    def write(kernel: Renderer) -> None:
        with kernel.lines.block("if k < steps:"):
            kernel.step(segment.nests, "k")

    return write


def _between_steps(last: Segment, first: Segment) -> Writer:
    """Write the kernel that ends a step and begins the next. It does nothing past the last step."""

    def write(kernel: Renderer) -> None:
        with kernel.lines.block("if k == 0:"):
            kernel.copy_carries("first", in_registers=False)
        with kernel.lines.block("if (k > 0) & (k <= steps):"):
            kernel.step(last.nests, "(k - 1)")
        _within_step(first)(kernel)
        with kernel.lines.block("if k == steps:"):
            kernel.copy_carries("last", in_registers=False)

    return write


class Stages:
    """All kernels of one strategy.

    Attributes:
        phases: The stages of each. In a `graph`, those of the loop make up one step.
    """

    def __init__(self, strategy: Strategy, chip: Chip) -> None:
        self.strategy, self.layout, self._chip = strategy, BufferMap(strategy), chip
        self.phases = {
            phase: self._loop(segments) if phase == Phase.LOOP else self._outside(phase, segments)
            for phase, segments in strategy.schedule.phases.items()
        }

    def codes(self) -> list[Code]:
        return [code for phase in Phase for code, _ in self.phases[phase] if code]

    def _codes(
        self, name: str, works: Sequence[Work], writers: Sequence[Writer], by_table: bool = False
    ) -> list[Code]:
        """Return kernels that share their scratch memory. A first writing shows what needs any."""
        needed: Needs | None = None
        for _ in range(2):
            kernels = [
                Renderer(self.strategy, self.layout, self._chip, works, needed) for _ in writers
            ]
            for write, kernel in zip(writers, kernels, strict=True):
                write(kernel)
            needed = {key: size for kernel in kernels for key, size in kernel.memory.needs.items()}
        return [Code.of(name, k.source(), self.layout.parameters, by_table) for k in kernels]

    def _outside(self, phase: Phase, segments: list[Segment]) -> list[Stage]:
        stages = []
        for nests, products in segments:
            code = None
            if any(nest.stores for nest in nests):
                (code,) = self._codes(phase.name.lower(), nests, [_through_all_steps(nests)])
            stages.append(Stage(code, products))
        return stages

    def _loop(self, segments: list[Segment]) -> list[Stage]:
        works = [work for segment in segments for work in segment.works()]
        if self.strategy.kind != "graph":
            return [Stage(c, []) for c in self._codes("loop", works, [_through_all_steps(works)])]
        if segments[-1].products:  # a step must end with a kernel
            segments = [*segments, Segment([], [])]
        first, *middle, last = segments
        writers = [_between_steps(last, first), *map(_within_step, middle)]
        codes = self._codes("step", self.strategy.schedule.nests(Phase.LOOP), writers, True)
        return [Stage(code, s.products) for code, s in zip(codes, [first, *middle], strict=True)]
