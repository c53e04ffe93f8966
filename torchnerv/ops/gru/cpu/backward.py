"""The backward kernel. After stepping back through a chunk, it adds that chunk's share of the
weight gradients in large products, while the gates' gradients are still in the cache."""

from typing import NamedTuple

from torchnerv.ops.cpu.job import Index2, Index3, Real2, Real3, Real4, take_number
from torchnerv.ops.cpu.matmul import matmul, pack, pack_row
from torchnerv.ops.cpu.vector import (
    add,
    add_rows,
    clear,
    copy,
    inline,
    jit,
    lanes,
    load,
    padded,
    store,
)
from torchnerv.ops.cpu.view import Array
from torchnerv.ops.gru.cpu.schedule import Schedule, list_frames, meet, row_of, share
from torchnerv.ops.gru.slots import HN, H, N, R, Z


class Backward(NamedTuple):
    schedule: Schedule
    reset_after: int
    input: Real3  # [T, B, I]; empty for token ids
    ids: Index2  # [T, B]; empty for features
    w_ih: Real2
    w_hh: Real2
    saved: Real4
    d_output: Real3
    d_h_n: Real2
    d_input: Real3  # its rows are empty if it is not wanted
    d_hx: Real2
    # Sums of each group. They start at zero, and are empty if they are not wanted:
    d_w_ih: Real4  # [group, gate, H, I], or for token ids [group, id, gate, H]
    d_w_hh: Real4  # [group, gate, H, H]
    d_biases: Real3  # [group, 4, H]: of r, z, n and W_hn h + b_hn
    # Scratch of each group:
    d_gates: Real4  # [group, frames, 4, H]: at the same four places, before their activations
    # Scratch of each thread:
    packed_ih: Real4  # [thread, gate, ...]
    packed_hh: Real4
    packed_frames: Real3  # the chunk's inputs or states
    d_h: Real3  # [thread, rows, units]
    d_gated: Real3  # [thread, rows, units]: of r * h
    d_x: Real3  # [thread, frames, inputs]
    frames: Index3
    starts: Index2


@jit
def _retreat(job: Backward, thread: int, now: slice) -> None:
    """Differentiate one step's element-wise work, and leave in `d_h` what bypasses the gates."""
    group, _, own = share(job.schedule, thread)
    frames = job.frames[thread, now]
    for i in range(len(frames)):
        t, b = frames[i, 0], frames[i, 1]
        saved, d_output = job.saved[t, b, :, own], job.d_output[t, b, own]
        d_gates, d_h = padded(job.d_gates[group, now.start + i, :, own]), padded(job.d_h[thread, i])
        for j in range(0, saved.shape[1], lanes(saved)):
            r, z, n = load(saved[R], j), load(saved[Z], j), load(saved[N], j)
            hn, h = load(saved[HN], j), load(saved[H], j)
            d_next = load(d_h, j) + load(d_output, j)
            d_mixed = d_next * (1 - z)
            d_n = d_mixed * (1 - n * n)
            store(d_h, j, d_next * z)
            store(d_gates[Z], j, d_mixed * z * (h - n))
            store(d_gates[N], j, d_n)
            if job.reset_after:
                store(d_gates[R], j, d_n * hn * r * (1 - r))
                store(d_gates[HN], j, d_n * r)
            else:
                store(d_gates[HN], j, d_n)


@jit
def _retreat_through_reset(job: Backward, thread: int, now: slice) -> None:
    """Differentiate r * h, where the reset comes before the product."""
    group, _, own = share(job.schedule, thread)
    frames = job.frames[thread, now]
    for i in range(len(frames)):
        saved = job.saved[frames[i, 0], frames[i, 1], :, own]
        d_r, d_h = padded(job.d_gates[group, now.start + i, R, own]), padded(job.d_h[thread, i])
        for j in range(0, saved.shape[1], lanes(saved)):
            r, gated = load(saved[R], j), load(saved[HN], j)
            d_gated = load(padded(job.d_gated[thread, i]), j)
            store(d_r, j, d_gated * gated * (1 - r))
            store(d_h, j, load(d_h, j) + d_gated * r)


@jit
def _pack_frames(packed: Array, values: Array, frames: Array) -> None:
    for f in range(len(frames)):
        pack_row(packed, f, values[frames[f, 0], frames[f, 1]])


@inline
def _add_parameter_gradients(job: Backward, thread: int, frames: Array) -> None:
    group, _, own = share(job.schedule, thread)
    d_gates, packed = job.d_gates[group, : len(frames), :, own], job.packed_frames[thread]
    for slot in range(4):
        add_rows(job.d_biases[group, slot, own], d_gates[:, slot])

    _pack_frames(packed, job.saved[:, :, H], frames)
    for gate in range(3):
        if gate == N and not job.reset_after:
            _pack_frames(packed, job.saved[:, :, HN], frames)
        matmul(job.d_w_hh[group, gate, own], d_gates[:, HN if gate == N else gate].T, packed, True)

    if len(job.ids):
        for f in range(len(frames)):
            d_row = job.d_w_ih[group, job.ids[frames[f, 0], frames[f, 1]]]
            for gate in range(3):
                add(d_row[gate, own], d_gates[f, gate])
    else:
        _pack_frames(packed, job.input, frames)
        for gate in range(3):
            matmul(job.d_w_ih[group, gate, own], d_gates[:, gate].T, packed, True)


def backward(job: Backward) -> None:
    thread, schedule = take_number(job), job.schedule
    group, rows, own = share(schedule, thread)
    part, hidden, chunk = thread % schedule.plan.parts, schedule.hidden, schedule.plan.chunk
    own_inputs = slice(part * schedule.plan.inputs, (part + 1) * schedule.plan.inputs)
    d_input, units = job.d_input[:, :, own_inputs], own.stop - own.start
    packed_ih, packed_hh = job.packed_ih[thread], job.packed_hh[thread]
    d_gates, frames, starts = job.d_gates[group], job.frames[thread], job.starts[thread]

    for gate in range(3):
        of_gate = slice(gate * hidden, (gate + 1) * hidden)
        pack(packed_hh[gate], job.w_hh[of_gate, own])
        if d_input.shape[2]:
            pack(packed_ih[gate], job.w_ih[of_gate, own_inputs])
    for i in range(rows):
        copy(job.d_h[thread, i, :units], job.d_h_n[row_of(schedule, group, i)[0], own])

    for first in range((row_of(schedule, group, 0)[1] - 1) // chunk * chunk, -1, -chunk):
        steps = list_frames(schedule, thread, first, frames, starts)
        for s in range(steps - 1, -1, -1):
            now = slice(starts[s], starts[s + 1])
            d_h = job.d_h[thread, : now.stop - now.start, :units]
            _retreat(job, thread, now)
            meet(schedule, group)
            if job.reset_after:
                matmul(d_h, d_gates[now, HN], packed_hh[N], True)
            else:
                matmul(
                    job.d_gated[thread, : len(d_h), :units], d_gates[now, HN], packed_hh[N], False
                )
                _retreat_through_reset(job, thread, now)
                meet(schedule, group)
            matmul(d_h, d_gates[now, R], packed_hh[R], True)
            matmul(d_h, d_gates[now, Z], packed_hh[Z], True)
            for i in range(len(d_h)):
                if frames[now.start + i, 2]:
                    clear(d_h[i])

        d_x = job.d_x[thread, : starts[steps], : d_input.shape[2]]
        for gate in range(3):
            matmul(d_x, d_gates[:, gate], packed_ih[gate], gate > 0)
        for f in range(len(d_x)):
            copy(d_input[frames[f, 0], frames[f, 1]], d_x[f])
        if len(job.d_w_hh):
            _add_parameter_gradients(job, thread, frames[: starts[steps]])
        meet(schedule, group)

    for i in range(rows):
        b, length = row_of(schedule, group, i)
        copy(job.d_hx[b, own], job.d_h[thread, i])
        for t in range(length, schedule.steps):
            clear(d_input[t, b])
