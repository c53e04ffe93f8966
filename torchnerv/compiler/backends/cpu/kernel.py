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
from torchnerv.compiler.backends.cpu import pauses, routines
from torchnerv.compiler.backends.cpu import plan as planning
from torchnerv.compiler.backends.cpu.bands import BandFrames
from torchnerv.compiler.backends.cpu.contractions import Contractions, Strided
from torchnerv.compiler.backends.cpu.elementwise import OPERATIONS, Elementwise
from torchnerv.compiler.backends.cpu.frames import Array, Frames
from torchnerv.compiler.backends.cpu.lanes import LaneFrames
from torchnerv.compiler.backends.cpu.memory_map import (
    TENSOR_WORDS,
    Header,
    MemoryMap,
    block_rows,
    counter_words,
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
from torchnerv.compiler.ir.loop import ROLES, Arguments, Extent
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
        self._kinds = [
            (leaf.dtype.itemsize, ROLES[leaf.op].axes == 2, ROLES[leaf.op].axes > 0)
            for leaf in memory_map.tensors
        ]
        self._numbers = [(leaf.attr, leaf.dtype.is_floating_point) for leaf in memory_map.numbers]
        self._format = f"{len(Header._fields) + TENSOR_WORDS * len(memory_map.tensors)}q"
        self._format += "".join("d" if real else "q" for _, real in self._numbers)
        products = schedule.multiply_adds()
        matrices = {(p.weight, p.block) for p in schedule.products(Phase.LOOP)}
        band = 0
        if schedule.has_independent_rows:
            carry_bytes = memory_map.widths["carry"]
            band = 1 if fits_in_registers(schedule) else planning.band_rows(carry_bytes)
        in_nests = sum(math.prod(nest.sizes) for nest in schedule.nests(Phase.LOOP))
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
        )

    @cached_property
    def _function(self) -> Native:
        weights = (weight for weight, _ in (*self._map.packed, *self._map.partials))
        for dtype in {weight.dtype for weight in weights}:
            routines.link(dtype)
        for value in self._map.argsorts:
            find_order.link(key_dtype(value.args[0].dtype))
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

    def _job(
        self,
        plan: Plan,
        addresses: Sequence[int],
        layouts: Sequence[Sequence[int]],
        numbers: Mapping[int, float],
        tape: int,
        allocate: Callable[[int], Tensor] = memory.borrow,
    ) -> tuple[array, Tensor]:
        """Return the words for tensors with those addresses and strides, and the scratch memory."""
        memory_map, (steps, _, _, reverse) = self._map, plan.extent
        groups, parts, _, rows, chunk, _, band = plan.division
        sizes = (
            memory_map.thread_bytes(rows, chunk, band),
            memory_map.group_bytes(rows, rows * chunk),
        )
        total = memory_map.packed_bytes + groups * (parts * sizes[0] + sizes[1])
        scratch = allocate(total)
        words: list[Any] = [
            *plan.division,
            steps,
            pauses.MILLISECONDS,
            *plan.addresses,
            *sizes,
            scratch.data_ptr(),
            tape,
        ]
        apart: list[int] = []
        for (itemsize, of_frames, of_rows), address, strides in zip(
            self._kinds, addresses, layouts, strict=True
        ):
            by_step = strides[0] * itemsize if of_frames else 0
            words.append(address + (steps - 1) * by_step if reverse else address)
            apart += (
                -by_step if reverse else by_step,
                strides[of_frames] * itemsize if of_rows else 0,
            )
        words += *apart, *((float if real else int)(numbers[k]) for k, real in self._numbers)
        counters = 8 * counter_words(groups)
        return array("q", struct.pack(f"{self._format}{counters}x", *words)), scratch

    def __call__(
        self,
        plan: Plan,
        tensors: Arguments,
        numbers: Mapping[int, float],
        tape: Tensor | None,
    ) -> None:
        own = [tensors[leaf] for leaf in self.tensors]
        places = [x.data_ptr() for x in own], [x.stride() for x in own]
        job, scratch = self._job(plan, *places, numbers, 0 if tape is None else tape.data_ptr())
        pauses.run_to_the_end(self._function, job, plan.threads)
        memory.give_back(scratch)

    def prepared(self, plan: Plan, layouts: Sequence[Sequence[int]]) -> Callable[..., None]:
        """Return a function that runs forwards, given the addresses of tensors with those strides.

        All else is worked out once. Calls that overlap in time each get a job of their own. The
        plan must have a single chunk, so that the kernel never pauses.
        """
        function, count, idle = self._function, plan.threads, list[tuple[array, int, Tensor]]()
        write, at = struct.Struct(f"{len(layouts)}q").pack_into, 8 * len(Header._fields)

        def launch(*addresses: int) -> None:
            try:
                job, start, _ = own = idle.pop()
            except IndexError:
                job, scratch = self._job(plan, addresses, layouts, {}, 0, _bytes)
                job, start, _ = own = job, job.buffer_info()[0], scratch
            write(job, at, *addresses)
            if count == 1:
                function(start)
            else:
                threads.run(function, job, count)
            idle.append(own)

        return launch
