"""Compiles a schedule for the CPU, and launches it."""

import math
import struct
from array import array
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from torchnerv.ops.cpu import memory, routine, threads
from torchnerv.ops.cpu.kernel import fingerprint
from torchnerv.ops.cpu.machine_code import Native, native_function
from torchnerv.ops.scan.backends import Extent
from torchnerv.ops.scan.backends.cpu import plan as planning
from torchnerv.ops.scan.backends.cpu.frames import Array, Frames
from torchnerv.ops.scan.backends.cpu.lanes import LaneFrames
from torchnerv.ops.scan.backends.cpu.layout import (
    COUNTER_WORDS,
    LANES,
    TENSOR_WORDS,
    Header,
    Layout,
)
from torchnerv.ops.scan.backends.cpu.plan import Cost, Plan
from torchnerv.ops.scan.backends.cpu.products import Matrix, Operand, Products
from torchnerv.ops.scan.backends.cpu.render import render
from torchnerv.ops.scan.backends.cpu.vectors import OPERATIONS, Vectors
from torchnerv.ops.scan.ir import DTYPES
from torchnerv.ops.scan.passes.hoist import Phase
from torchnerv.ops.scan.passes.schedule import Schedule

_OF_FRAMES = {"input", "output", "cotangent", "input_grad"}


def _emit(source: str, narrow: bool, function: ir.Function) -> None:
    """Run rendered source, with the public methods of the three writers as its globals."""
    vectors = Vectors(ir.IRBuilder(function.append_basic_block()))
    frames = (LaneFrames if narrow else Frames)(vectors, function.args[0])
    names: dict[str, Any] = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
    names |= {
        "inf": math.inf,
        "nan": math.nan,
        "Array": Array,
        "Matrix": Matrix,
        "Operand": Operand,
    }
    names |= {name: partial(vectors.apply, name) for name in OPERATIONS}
    for writer in (vectors, frames, Products(frames)):
        names |= {name: getattr(writer, name) for name in dir(type(writer)) if name[0] != "_"}
    exec(compile(source, "<torchnerv kernel>", "exec"), names)
    names["kernel"]()
    vectors.builder.ret_void()


class CpuKernel:
    """A `backends.Kernel` that runs on torch's threads."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._layout = schedule, Layout(schedule)
        self.source = render(schedule, layout := self._layout)
        self._tensors = [
            (leaf.name, leaf.dtype.itemsize, leaf.op in _OF_FRAMES, "weight" not in leaf.op)
            for leaf in layout.tensors
        ]
        self._numbers = [(leaf.attr, leaf.dtype.is_floating_point) for leaf in layout.numbers]
        self._format = f"{len(Header._fields) + TENSOR_WORDS * len(layout.tensors)}q"
        self._format += "".join("d" if real else "q" for _, real in self._numbers)
        products = schedule.multiply_adds()
        matrices = {(p.weight, p.block) for p in schedule.products(Phase.LOOP)}
        self._cost = Cost(
            schedule.multiply_adds(Phase.LOOP),
            products,
            products + schedule.element_work() * (LANES if schedule.narrow else 1),
            sum(
                math.prod((*w.shape[:-2], len(block.rows), len(block.columns), w.dtype.itemsize))
                for w, block in matrices
            ),
        )

    @cached_property
    def _function(self) -> Native:
        weights = (weight for weight, _ in (*self._layout.packed, *self._layout.partials))
        for dtype in {weight.dtype for weight in weights}:
            routine.link(dtype)
        key = f"{self.schedule.narrow}{self.source}" + fingerprint(Path(__file__).parent)
        return native_function(key, partial(_emit, self.source, self.schedule.narrow))

    def plan(self, extent: Extent) -> Plan:
        narrow = self.schedule.narrow
        rows = -(-extent.batch // LANES) if narrow else extent.batch
        division = planning.divide(extent.steps, rows, self._cost, torch.get_num_threads())
        return (planning.plan_blocks if narrow else planning.plan)(extent, division)

    def new_tape(self, plan: Plan) -> Tensor:
        size = plan.division.groups * plan.frames * self._layout.widths["tape"]
        return memory.empty((size // 4,), torch.int32)

    def __call__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        numbers: Mapping[int, float],
        tape: Tensor | None,
    ) -> None:
        function, layout, (steps, _, _, reverse) = self._function, self._layout, plan.extent
        groups, parts, _, rows, chunk = plan.division
        sizes = layout.thread_bytes(rows * chunk), layout.group_bytes(rows, rows * chunk)
        total = layout.packed_bytes + groups * (parts * sizes[0] + sizes[1])
        scratch = memory.empty((total,), torch.uint8)
        words: list[Any] = [
            *plan.division,
            steps,
            plan.starts.ctypes.data,
            plan.members.ctypes.data,
            plan.bounds.ctypes.data,
        ]
        words += *sizes, plan.frames * layout.widths["tape"], scratch.data_ptr()
        words.append(0 if tape is None else tape.data_ptr())
        for name, itemsize, of_frames, of_rows in self._tensors:
            address, strides = (tensor := tensors[name]).data_ptr(), tensor.stride()
            by_step = strides[0] * itemsize if of_frames else 0
            by_row = strides[of_frames] * itemsize if of_rows else 0
            if reverse:
                address, by_step = address + (steps - 1) * by_step, -by_step
            words += address, by_step, by_row
        words += ((float if real else int)(numbers[k]) for k, real in self._numbers)
        counters = 8 * COUNTER_WORDS * (2 * groups + 4)
        job = array("q", struct.pack(f"{self._format}{counters}x", *words))
        threads.run(function, job.buffer_info()[0], groups * parts)
