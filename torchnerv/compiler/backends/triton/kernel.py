"""One pass of a loop on a GPU: the kernels for its steps, and torch's products around them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.backends import Kernel
from torchnerv.compiler.backends.triton import buffers
from torchnerv.compiler.backends.triton.chip import Chip, is_interpreted
from torchnerv.compiler.backends.triton.layout import bytes_of, row_of
from torchnerv.compiler.backends.triton.replay import Replay
from torchnerv.compiler.backends.triton.stages import Stages
from torchnerv.compiler.backends.triton.strategy import Strategy, strategies
from torchnerv.compiler.ir.loop import SUMS, Arguments, Extent, first_of, last_of
from torchnerv.compiler.ir.schedule import Phase, Schedule
from torchnerv.compiler.passes.parts import identity
from torchnerv.compiler.passes.sums import wide_leaf

MOST_SPILLED_BYTES = 512
"""For each thread. With more, a kernel that holds its weights loses to one that does not."""


@contextmanager
def _on(device: torch.device) -> Iterator[None]:
    """Make a device the current one, since Triton ignores the device of a kernel's arguments."""
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class TritonKernel(Kernel):
    """One pass of a loop, for one device."""

    def __init__(self, schedule: Schedule, chip: Chip, device: torch.device) -> None:
        self.schedule, self._chip, self._device = schedule, chip, device
        self.tape_bytes = row_of({leaf: bytes_of(leaf) for leaf in schedule.tape}).width
        self._sums = {wide_leaf(x): x for x in schedule.loop.results if x.op in SUMS}

    @property
    def strategy(self) -> Strategy:
        """The strategy that runs. Finding it may compile some kernels."""
        with _on(self._device):
            return self.stages.strategy

    def describe(self) -> str:
        kind, _, parts = self.strategy
        if kind == "graph":
            return "in a CUDA graph of products and Triton kernels"
        if parts.number > 1:
            return f"in one Triton kernel, each row in {parts.number} parts"
        return "in one Triton kernel"

    @property
    def source(self) -> str:  # type: ignore[override]
        with _on(self._device):
            return "\n".join(code.text for code in self.stages.codes())

    def _fits(self, stages: Stages) -> bool:
        ((code, _),) = stages.phases[Phase.LOOP]
        assert code
        try:
            shared, _, spilled = code.usage()
        except Exception:  # each part of the compiler has its own, and another strategy may pass
            return False
        return shared <= self._chip.shared_bytes and spilled <= MOST_SPILLED_BYTES

    @cached_property
    def stages(self) -> Stages:
        """The first choice whose machine code fits, when it is compiled for the current device."""
        if is_interpreted():
            return Stages(next(strategies(self.schedule, self._chip)), self._chip)
        *hopeful, sure = strategies(self.schedule, self._chip)
        tries = (Stages(strategy, self._chip) for strategy in hopeful)
        return next(filter(self._fits, tries), None) or Stages(sure, self._chip)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.stages)

    def plan(self, extent: Extent, threads: int | None = None) -> Extent:
        return extent

    def new_tape(self, plan: Extent) -> Tensor:
        size = plan.steps * plan.batch * self.tape_bytes
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _unaliased(self, tensors: Arguments) -> Arguments:
        """Copy each first carry that all parts read, and the first to finish would overwrite."""
        parts, found = self.stages.strategy.parts, dict(tensors)
        for carry in self.schedule.carries if parts.number > 1 else ():
            first, last = found[first_of(carry)], found[last_of(carry)]
            if identity(carry) not in parts.divided and first.data_ptr() == last.data_ptr():
                found[first_of(carry)] = first.clone()
        return found

    def _run(
        self, phase: Phase, plan: Extent, arguments: dict[str, Any], tensors: Arguments
    ) -> None:
        if phase == Phase.LOOP and self.stages.strategy.kind == "graph":
            self._replay(arguments, tensors, self._device)
            return
        groups = 1 if phase == Phase.LOOP else buffers.groups_of(plan)
        for code, products in self.stages.phases[phase]:
            if code:
                grid = buffers.grid_of(code, plan.batch, groups)
                scratch = buffers.scratch_for(code, grid, self._device)
                code.launch(grid, arguments | {"scratch": scratch})
            for product in products:
                buffers.multiply(self.stages.layout, arguments, tensors, product)

    def __call__(
        self, plan: Extent, tensors: Arguments, numbers: Mapping[int, float], tape: Tensor | None
    ) -> None:
        with _on(self._device):
            layout, tensors = self.stages.layout, self._unaliased(tensors)
            arguments = buffers.arguments_of(layout, plan, self._device, tensors, numbers, tape)
            arguments["reverse"] = int(plan.reverse != self.schedule.backward)
            for phase in Phase:
                self._run(phase, plan, arguments, tensors)
            for outer in self.stages.strategy.schedule.outers:
                buffers.add_outer(layout, arguments, tensors, outer)
            gradients = {own: tensors[given] for own, given in self._sums.items()}
            buffers.collect_sums(layout, arguments, gradients)
