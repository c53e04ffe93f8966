"""The forward kernel. A chunk of steps is projected in one product, then stepped through."""

from typing import NamedTuple

from torchnerv.ops.cpu.activations import sigmoid, tanh
from torchnerv.ops.cpu.job import Index2, Index3, Real1, Real2, Real3, Real4, take_number
from torchnerv.ops.cpu.matmul import linear, pack_transposed
from torchnerv.ops.cpu.vector import (
    add,
    clear,
    copy,
    inline,
    jit,
    lanes,
    load,
    padded,
    store,
)
from torchnerv.ops.gru.cpu.schedule import Schedule, list_frames, meet, row_of, share
from torchnerv.ops.gru.slots import HN, H, N, R, Z


class Forward(NamedTuple):
    schedule: Schedule
    reset_after: int
    packed: int  # whether the call is long enough to repay packing the weights
    input: Real3  # [T, B, I]; empty for token ids
    ids: Index2  # [T, B]; empty for features
    hx: Real2
    w_ih: Real2  # for token ids, transposed: a row per id
    w_hh: Real2
    b_ih: Real1  # empty if absent
    b_hh: Real1
    output: Real3
    h_n: Real2
    saved: Real4  # [T, B, 5, H]; its rows are empty if no backward pass follows
    # Scratch of each group:
    states: Real4  # [group, 3, rows, H]: entering even steps, entering odd steps, and r * h
    # Scratch of each thread, for its own units:
    packed_ih: Real4  # [thread, gate, ...]
    packed_hh: Real4
    x: Real3  # [thread, frames, I]
    from_input: Real4  # [thread, frames, gate, units]: W_i x, then overwritten by r and z
    from_state: Real4  # [thread, rows, gate, units]: W_h h
    biases: Real3  # [thread, 4, units]: b_ir + b_hr, b_iz + b_hz, b_in and b_hn
    frames: Index3
    starts: Index2


@inline
def _of_gate(job: Forward, gate: int, own: slice) -> slice:
    """Where a thread's units of one gate lie in a weight or a bias."""
    return slice(gate * job.schedule.hidden + own.start, gate * job.schedule.hidden + own.stop)


@jit
def _prepare(job: Forward, thread: int) -> None:
    """Pack the thread's weights, sum its biases, and take in its part of the first state."""
    group, rows, own = share(job.schedule, thread)
    bias = job.biases[thread]
    for slot in range(4):
        clear(bias[slot])
    for gate in range(3):
        mine = _of_gate(job, gate, own)
        add(bias[gate], job.b_ih[mine])
        add(bias[HN if gate == N else gate], job.b_hh[mine])
        if job.packed:
            pack_transposed(job.packed_hh[thread, gate], job.w_hh[mine])
            if len(job.ids) == 0:
                pack_transposed(job.packed_ih[thread, gate], job.w_ih[mine])
    for i in range(rows):
        copy(job.states[group, 0, i, own], job.hx[row_of(job.schedule, group, i)[0], own])


@jit
def _reset_and_update(job: Forward, thread: int, step: int, now: slice) -> None:
    """Compute r and z for one step's frames, in place of their input projections."""
    group, _, own = share(job.schedule, thread)
    frames, bias = job.frames[thread, now], padded(job.biases[thread])
    for i in range(len(frames)):
        gi, gh = padded(job.from_input[thread, now.start + i]), padded(job.from_state[thread, i])
        h, gated = padded(job.states[group, step % 2, i, own]), padded(job.states[group, 2, i, own])
        if frames[i, 2]:  # a reset drops the state, and the products just taken of it
            clear(h)
            for gate in range(3):
                clear(gh[gate])
        for j in range(0, len(h), lanes(h)):
            r = sigmoid(load(gi[R], j) + load(gh[R], j) + load(bias[R], j))
            z = sigmoid(load(gi[Z], j) + load(gh[Z], j) + load(bias[Z], j))
            store(gi[R], j, r)
            store(gi[Z], j, z)
            if not job.reset_after:
                store(gated, j, r * load(h, j))


@jit
def _advance(job: Forward, thread: int, step: int, now: slice) -> None:
    """Compute n and the new state for one step's frames."""
    group, _, own = share(job.schedule, thread)
    frames, bias = job.frames[thread, now], padded(job.biases[thread])
    states = padded(job.states[group, :, :, own])
    for i in range(len(frames)):
        gi, gh = padded(job.from_input[thread, now.start + i]), padded(job.from_state[thread, i])
        t, b = frames[i, 0], frames[i, 1]
        output, saved = job.output[t, b, own], job.saved[t, b, :, own]
        for j in range(0, len(output), lanes(output)):
            r, z, h = load(gi[R], j), load(gi[Z], j), load(states[step % 2, i], j)
            hn = load(gh[N], j) + load(bias[HN], j)
            n = tanh(load(gi[N], j) + load(bias[N], j) + (r * hn if job.reset_after else hn))
            h_next = n + z * (h - n)
            store(states[1 - step % 2, i], j, h_next)
            store(output, j, h_next)
            if saved.shape[1]:
                store(saved[R], j, r)
                store(saved[Z], j, z)
                store(saved[N], j, n)
                store(saved[HN], j, hn if job.reset_after else r * h)
                store(saved[H], j, h)


@jit
def _gather(job: Forward, thread: int, count: int) -> None:
    """Bring a chunk's input frames together, or look up the projections of its token ids."""
    own, frames = share(job.schedule, thread)[2], job.frames[thread]
    for f in range(count):
        t, b = frames[f, 0], frames[f, 1]
        if len(job.ids) == 0:
            copy(job.x[thread, f], job.input[t, b])
        else:
            for gate in range(3):
                row = job.w_ih[job.ids[t, b], _of_gate(job, gate, own)]
                copy(job.from_input[thread, f, gate, : len(row)], row)


@jit
def _finish(job: Forward, thread: int) -> None:
    """Hand out each row's last state, and zero its padding."""
    group, rows, own = share(job.schedule, thread)
    for i in range(rows):
        b, length = row_of(job.schedule, group, i)
        copy(job.h_n[b, own], job.states[group, length % 2, i, own])
        for t in range(length, job.schedule.steps):
            clear(job.output[t, b, own])
            for slot in range(job.saved.shape[2]):
                clear(job.saved[t, b, slot, own])


def forward(job: Forward) -> None:
    thread, schedule = take_number(job), job.schedule
    group, _, own = share(schedule, thread)
    units, starts, states = own.stop - own.start, job.starts[thread], job.states[group]
    gi, gh = job.from_input[thread, :, :, :units], job.from_state[thread, :, :, :units]
    packed_ih, packed_hh = job.packed_ih[thread], job.packed_hh[thread]

    _prepare(job, thread)
    meet(schedule, group)
    for first in range(0, row_of(schedule, group, 0)[1], schedule.plan.chunk):
        steps = list_frames(schedule, thread, first, job.frames[thread], starts)
        count = starts[steps]
        _gather(job, thread, count)
        for gate in range(0 if len(job.ids) else 3):
            weight = job.w_ih[_of_gate(job, gate, own)]
            linear(gi[:count, gate], job.x[thread], weight, packed_ih[gate])

        for step in range(first, first + steps):
            now = slice(starts[step - first], starts[step - first + 1])
            running = now.stop - now.start
            for gate in range(3 if job.reset_after else 2):
                weight = job.w_hh[_of_gate(job, gate, own)]
                linear(gh[:running, gate], states[step % 2], weight, packed_hh[gate])
            _reset_and_update(job, thread, step, now)
            if not job.reset_after:
                meet(schedule, group)
                linear(gh[:running, N], states[2], job.w_hh[_of_gate(job, N, own)], packed_hh[N])
            _advance(job, thread, step, now)
            meet(schedule, group)
    _finish(job, thread)
