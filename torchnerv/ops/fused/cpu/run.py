"""Prepares tensors and scratch memory for a cell's kernels, and launches them."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from torchnerv.ops.cpu import kernel, memory, routine
from torchnerv.ops.cpu.job import NO_MATRIX
from torchnerv.ops.cpu.matmul import packed_shape
from torchnerv.ops.fused.cell import Cell, Sequences
from torchnerv.ops.fused.cpu import store
from torchnerv.ops.fused.cpu.emit import emit
from torchnerv.ops.fused.cpu.frames import Frames, Plan, frames_of, plan
from torchnerv.ops.fused.cpu.runtime import Work
from torchnerv.ops.fused.function import UNREAD, Loop
from torchnerv.ops.fused.host import Host
from torchnerv.ops.fused.lower import Lowered
from torchnerv.ops.fused.prune import pruned
from torchnerv.ops.fused.schedule import ALIGNMENT, LOOP, Outer, Program, Schedule
from torchnerv.ops.fused.values import Matrix
from torchnerv.ops.fused.watch import Survey

_FEATURE_WORK = 16  # multiply-adds that take as long as the element-wise work for a stored feature


def _flat(tensor: Tensor, axes: int) -> Tensor:
    """With the features on one axis, along which it is dense."""
    flat = tensor if tensor.dim() == axes + 1 else tensor.reshape(*tensor.shape[:axes], -1)
    return flat if flat.stride(-1) == 1 else flat.contiguous()


def _block(matrices: Sequence[Tensor], matrix: Matrix) -> tuple[tuple[int, ...], bool]:
    """A job's field for a block whose rows are dense, and whether it is the transpose."""
    source, transposed, rows, columns = matrix
    tensor = matrices[source]
    if transposed:
        rows, columns = columns, rows
    down, across = tensor.stride()
    address = tensor.data_ptr() + (rows.start * down + columns.start * across) * tensor.itemsize
    if across == 1:
        return (address, len(rows), len(columns), down, 1), transposed
    return (address, len(columns), len(rows), across, 1), not transposed


class _Kernel:
    def __init__(self, program: Program, cell: Cell, backward: bool) -> None:
        self.program, self.source = program, emit(program, cell, backward)
        self._matrices = [product.matrix for product in program.products]
        self._rings = [(c.delay + 1, math.prod(cell.results[c.result])) for c in cell.carries]
        self._outers = [entry for entry in program.sums if isinstance(entry, Outer)]

    def __call__(
        self,
        dealt: tuple[Plan, Frames, bool],
        operands: tuple[Tensor, Sequence[Tensor]],
        tape: Tensor,
        rows: Sequence[Any],
        states: Sequence[tuple[Tensor, Tensor]],
    ) -> list[Tensor]:
        """Run it, and return the program's sums."""
        (shared, matrices), chosen, widths = operands, dealt[0], self.program.widths
        dtype, groups, frames = shared.dtype, chosen.groups, chosen.rows * chosen.chunk
        widest = max((outer.right.width for outer in self._outers), default=0)
        _memory, (chunk, step, panels, *scratch) = memory.scratch(
            dtype,
            reals=(
                (groups, frames, widths["chunk"]),
                (groups, chosen.rows, widths["step"]),
                (chosen.threads, *packed_shape(frames, widest, dtype.itemsize)),
                *((groups, slots, chosen.rows, width) for slots, width in self._rings),
                *(
                    packed_shape(len(m.rows), len(m.columns), dtype.itemsize)
                    for m in self._matrices
                ),
            ),
            indices=(),
        )
        sums = memory.zeros((chosen.threads, 2, widths["sums"]), dtype)
        outers = [memory.zeros((groups, a.width, b.width), dtype) for a, b in self._outers]
        counters = memory.zeros((2 * groups + 1, 1), torch.int64)
        job = (
            Work(*dealt, counters, shared, tape, sums, chunk, step, panels),
            *rows,
            *outers,
            *(x for ring, pair in zip(scratch, states, strict=False) for x in (ring, *pair)),
            *(
                field
                for packed, matrix in zip(scratch[len(states) :], self._matrices, strict=True)
                for field in (packed, *_block(matrices, matrix))
            ),
        )
        routine.link(dtype)
        kernel.launch(store.load(self.source), job, dtype, chosen.threads)
        if not self.program.sums:
            return []
        totals, products = sums[:, 1].sum(0), (outer.sum(0) for outer in outers)
        return [
            next(products) if isinstance(at, Outer) else totals[at.start : at.start + at.width]
            for at in self.program.sums
        ]


class Kernels:
    """A lowered cell, ready to run. Each kernel is compiled when it is first launched."""

    def __init__(self, cell: Cell, lowered: Lowered, host: Host) -> None:
        self.cell, self.schedule, self._host = cell, Schedule(lowered), host
        self._backward_flow, self.backward_kernel = lowered.backward, cache(self._backward_kernel)
        program = self.schedule.forward
        in_loop = [product for _, products in program.phases[LOOP] for product in products]
        self._in_loop, products = (
            sum(product.operand.width * product.result.width for product in some)
            for some in (in_loop, program.products)
        )
        self._in_all = products + _FEATURE_WORK * sum(map(math.prod, cell.arguments))

    @cached_property
    def forward_kernel(self) -> _Kernel:
        return _Kernel(self.schedule.forward, self.cell, backward=False)

    def _backward_kernel(
        self, wanted: tuple[bool, ...], given: tuple[bool, ...]
    ) -> tuple[_Kernel, list[bool]]:
        """For those inputs' gradients from those results' cotangents, and the sums that it has."""
        outputs = len(self.cell.outputs)
        flow, left = pruned(self._backward_flow, given[:outputs], given[outputs:])
        return _Kernel(self.schedule.backward(flow, wanted), self.cell, backward=True), left

    def sources(self) -> dict[str, str]:
        inputs, results = len(self.cell.inputs), len(self.cell.outputs) + len(self.cell.carries)
        backward, _ = self.backward_kernel((True,) * inputs, (True,) * results)
        return {"forward": self.forward_kernel.source, "backward": backward.source}

    def __call__(
        self,
        sequences: Sequences,
        found: Survey,
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """As `reference.loop`."""
        weights = zip(found.weights.values(), self._host.reads, strict=True)
        tensors = *(weight if read else UNREAD for weight, read in weights), *inputs, *states
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return Loop.apply(self, sequences, found, *tensors)
        return self.forward(sequences, tensors, whole_tape=False)[0]

    def parted(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The weights, the inputs and the states."""
        inputs, states = -len(self.cell.arguments), -len(self.cell.carries)
        return tensors[:inputs], tensors[inputs:states], tensors[states:]

    def _operands(self, weights: Sequence[Tensor], fill: float, dtype: torch.dtype) -> Any:
        vectors, matrices = self._host.operands(weights)
        numbers = torch.tensor([*self.schedule.constants, fill], dtype=dtype, device="cpu")
        shared = torch.cat([*(vector.reshape(-1) for vector in vectors), numbers]).to(dtype)
        return shared, [m if 1 in m.stride() else m.contiguous() for m in matrices]

    def forward(
        self, sequences: Sequences, tensors: Sequence[Tensor], whole_tape: bool
    ) -> tuple[list[Tensor], Tensor, tuple[Plan, Frames, bool]]:
        (weights, inputs, states), cell = self.parted(tensors), self.cell
        steps, batch, lengths, *_ = sequences
        dtype, rows = states[0].dtype, steps * batch if lengths is None else int(lengths.sum())
        threads = torch.get_num_threads()
        chosen = plan(steps, batch, self._in_loop, self._in_all, dtype.itemsize, threads)
        dealt = chosen, frames_of(sequences, chosen.groups), whole_tape
        frames = dealt[1].places.shape[1] if whole_tape else chosen.rows * chosen.chunk
        # An odd number of cache lines, so that the rows of a column fall in different sets.
        tape = memory.empty((chosen.groups, frames, self.schedule.tape | ALIGNMENT), dtype)
        outputs = [memory.empty((rows, *cell.results[k]), dtype) for k in cell.outputs]
        last = [memory.empty(state.shape, dtype) for state in states]
        self.forward_kernel(
            dealt,
            self._operands(weights, sequences.fill, dtype),
            tape,
            [_flat(tensor, 1) for tensor in (*inputs, *outputs)],
            [(_flat(a, 2), _flat(b, 2)) for a, b in zip(states, last, strict=True)],
        )
        return outputs + last, tape, dealt

    def backward(
        self,
        dealt: tuple[Plan, Frames, bool],
        tape: Tensor,
        tensors: Sequence[Tensor],
        needs: Sequence[bool],
        cotangents: Sequence[Tensor],
        given: tuple[bool, ...],
    ) -> list[Tensor | None]:
        (weights, inputs, states), dtype = self.parted(tensors), tape.dtype
        wanted, outputs = tuple(self.parted(needs)[1]), len(self.cell.outputs)
        for_inputs = [
            memory.empty(x.shape, dtype) if w else None for x, w in zip(inputs, wanted, strict=True)
        ]
        for_states = [memory.empty(state.shape, dtype) for state in states]
        rows = *inputs, *cotangents[:outputs], *for_inputs
        pairs = zip(cotangents[outputs:], for_states, strict=True)
        launch, left = self.backward_kernel(wanted, given)
        made = launch(
            dealt,
            self._operands(weights, 0, dtype),
            tape,
            [NO_MATRIX if tensor is None else _flat(tensor, 1) for tensor in rows],
            [(_flat(a, 2), _flat(b, 2)) for a, b in pairs],
        )
        sums = [made.pop(0) if kept else None for kept in left]
        return [*self._host.gradients(weights, sums), *for_inputs, *for_states]
