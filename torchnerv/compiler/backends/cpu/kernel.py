"""Compiles a schedule for the CPU, and launches it."""

import math
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.backends import Kernel
from torchnerv.compiler.backends.cpu import pauses, routines, staging
from torchnerv.compiler.backends.cpu import plan as planning
from torchnerv.compiler.backends.cpu.bands import BandFrames
from torchnerv.compiler.backends.cpu.contractions import Contractions, Strided
from torchnerv.compiler.backends.cpu.elementwise import OPERATIONS, Elementwise
from torchnerv.compiler.backends.cpu.frames import Array, Frames
from torchnerv.compiler.backends.cpu.jobs import ADDRESSES, Jobs
from torchnerv.compiler.backends.cpu.lanes import LaneFrames
from torchnerv.compiler.backends.cpu.memory_map import (
    MemoryMap,
    block_rows,
    key_dtype,
)
from torchnerv.compiler.backends.cpu.plan import Cost, Plan
from torchnerv.compiler.backends.cpu.primitives import memory, scalars, threads
from torchnerv.compiler.backends.cpu.primitives.machine_code import (
    Native,
    fingerprint,
    native_function,
)
from torchnerv.compiler.backends.cpu.primitives.subnormals import subnormals_flushed
from torchnerv.compiler.backends.cpu.products import Matrix, Operand, Products
from torchnerv.compiler.backends.cpu.registers import RegisterFrames, fits_in_registers
from torchnerv.compiler.backends.cpu.render import render
from torchnerv.compiler.backends.cpu.sorting import Sorting, find_order
from torchnerv.compiler.ir.loop import Arguments, Extent
from torchnerv.compiler.ir.schedule import Phase, Schedule
from torchnerv.compiler.ir.values import DTYPES


def _frames_for(schedule: Schedule) -> type[Frames]:
    if schedule.narrow:
        return RegisterFrames if fits_in_registers(schedule) else LaneFrames
    return BandFrames if schedule.has_independent_rows else Frames


def _emit(source: str, schedule: Schedule, words: scalars.Int) -> None:
    """Run rendered source, with the public methods of the writers as its globals."""
    elements = Elementwise()
    frames = _frames_for(schedule)(elements, words)
    names: dict[str, Any] = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
    names |= {
        "inf": math.inf,
        "nan": math.nan,
        "Array": Array,
        "Matrix": Matrix,
        "Operand": Operand,
        "Strided": Strided,
    }
    names |= OPERATIONS
    for writer in (elements, frames, Products(frames), Contractions(frames), Sorting(frames)):
        names |= {name: getattr(writer, name) for name in dir(type(writer)) if name[0] != "_"}
    exec(compile(source, "<torchnerv kernel>", "exec"), names)
    with subnormals_flushed() if schedule.flushes else nullcontext():
        names["kernel"]()


def _bytes(size: int) -> Tensor:
    return memory.empty((size,), torch.uint8)


class CpuKernel(Kernel):
    """A kernel that runs on torch's threads.

    Args:
        packs: Whether it packs the weights, which a call of a few frames cannot repay. If not, it
            must be a forward pass, in which each product is with a transposed weight.

    Attributes:
        tensors: The leaves of those that it takes, in order.
    """

    def __init__(self, schedule: Schedule, packs: bool = True) -> None:
        self.schedule, self._map = schedule, MemoryMap(schedule, packs)
        self.source = render(schedule, memory_map := self._map)
        self.tensors, self.tape_bytes = memory_map.tensors, memory_map.widths["tape"]
        self._jobs = Jobs(memory_map)
        products = schedule.multiply_adds()
        matrices = {(p.weight, p.block) for p in schedule.products(Phase.LOOP)}
        band = 0
        if schedule.has_independent_rows:
            carry_bytes = memory_map.widths["carry"]
            band = 1 if fits_in_registers(schedule) else planning.band_rows(carry_bytes)
        in_nests = sum(math.prod(nest.sizes) for nest in schedule.nests(Phase.LOOP))
        turns = sum(bool(segment.products) for segment in schedule.phases[Phase.LOOP])
        self._cost = Cost(
            schedule.multiply_adds(Phase.LOOP) + memory_map.sharing.crosses * in_nests,
            products,
            products + schedule.element_work() * (block_rows() if schedule.narrow else 1),
            sum(
                math.prod((*w.shape[:-2], len(block.rows), len(block.columns), w.dtype.itemsize))
                for w, block in matrices
            ),
            band,
            self.tape_bytes if schedule.replay else 0,
            max((own.result.array.shape[-2] for own in schedule.products()), default=1),
            1 if memory_map.sharing.width else max(1, 2 * turns),
        )

    @cached_property
    def _function(self) -> Native:
        memory.keep_freed_memory()
        weights = (weight for weight, _ in (*self._map.packed, *self._map.partials))
        for dtype in {weight.dtype for weight in weights}:
            routines.link(dtype)
        for value in self._map.argsorts:
            find_order.link(key_dtype(value.args[0].dtype))
        if fits_in_registers(self.schedule):
            staging.transfer.link(staging.DTYPE)
        options = (
            _frames_for(self.schedule),
            self.schedule.flushes,
            fingerprint(Path(__file__).parent),
        )
        return native_function(
            f"{options}{self.source}", partial(_emit, self.source, self.schedule)
        )

    def plan(self, extent: Extent, threads: int | None = None) -> Plan:
        narrow, threads = self.schedule.narrow, threads or torch.get_num_threads()
        rows = -(-extent.batch // block_rows()) if narrow else extent.batch
        divide = planning.divide if self._map.packs else planning.divide_weights
        division = divide(extent.steps, rows, self._cost, threads)
        return (planning.plan_blocks if narrow else planning.plan)(extent, division)

    def new_tape(self, plan: Plan) -> Tensor:
        size = plan.frames * self.tape_bytes
        if self.schedule.replay:
            groups, _, _, rows, chunk, *_ = plan.division
            size = -(-plan.extent.steps // chunk) * groups * rows * self._map.widths["checkpoint"]
        return memory.empty((size // 4,), torch.int32)

    def __call__(
        self,
        plan: Plan,
        tensors: Arguments,
        numbers: Mapping[int, float],
        tape: Tensor | None,
    ) -> None:
        own = [*map(tensors.__getitem__, self.tensors)]
        places = map(Tensor.data_ptr, own), tuple(map(Tensor.stride, own))
        start = 0 if tape is None else tape.data_ptr()
        job, scratch = self._jobs.new(plan, *places, numbers, start, memory.borrow)
        pauses.run_to_the_end(self._function, job, plan.threads)
        memory.give_back(scratch)

    def prepared(self, plan: Plan, layouts: Sequence[Sequence[int]]) -> Callable[..., None]:
        """Return a function that runs forwards, given the addresses of tensors with those strides.

        All else is worked out once. Calls that overlap in time each get a job of their own. The
        plan must have a single chunk, so that the kernel never pauses.
        """
        function, count, idle = self._function, plan.threads, list[tuple[array, int, Tensor]]()
        write, strides = struct.Struct(f"{len(layouts)}q").pack_into, tuple(map(tuple, layouts))

        def launch(*addresses: int) -> None:
            try:
                job, start, _ = own = idle.pop()
            except IndexError:
                job, scratch = self._jobs.new(plan, addresses, strides, {}, 0, _bytes)
                job, start, _ = own = job, job.buffer_info()[0], scratch
            write(job, ADDRESSES, *addresses)
            if count == 1:
                function(start)
            else:
                threads.run(function, job, count)
            idle.append(own)

        return launch
