"""The kernels for a hidden size whose weights fit one program.

A program takes BLOCK_M rows through all steps. It reads the weights once, keeps the state in
registers, and never waits for another. `launch` describes the arguments.
"""

import triton
import triton.language as tl

from torchnerv.ops.gru.triton.blocks import dot
from torchnerv.ops.gru.triton.gates import (
    GRADIENTS,
    advance,
    flags,
    frames,
    gate_biases,
    read_gates,
    recall,
    retreat,
    retreat_through_reset,
)

SIZES = ["steps", "batch", "reverse"]  # never a reason to compile again


@triton.jit
def _weights(
    w: tl.tensor,
    UNIT_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    H: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    k, units = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_N)[None, :]
    at, mask = w + units * UNIT_STRIDE + k, (k < H) & (units < H)
    return (
        tl.load(at, mask, 0.0),
        tl.load(at + GATE_STRIDE, mask, 0.0),
        tl.load(at + 2 * GATE_STRIDE, mask, 0.0),
    )


@triton.jit(do_not_specialize=SIZES)
def forward(
    projected: tl.tensor,
    w_hh: tl.tensor,
    b_hh: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    saved: tl.tensor,
    real_steps: tl.tensor,
    fresh_steps: tl.tensor,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    units = tl.arange(0, BLOCK_N)[None, :]
    inside = (rows < batch) & (units < H)
    h = tl.load(states + rows * H + units, inside, 0.0)
    w_r, w_z, w_n = _weights(w_hh, H, H * H, H, BLOCK_N)
    b_r, b_z, b_n = gate_biases(b_hh, units, tl.zeros_like(h), H)
    for step in range(steps):
        frame = frames(step, rows, steps, batch, reverse)
        i_r, i_z, i_n = read_gates(projected + frame * (3 * H) + units, inside, h, H)
        real = flags(real_steps, frame, rows < batch, True)
        h = tl.where(flags(fresh_steps, frame, rows < batch, False), 0.0, h)
        r = tl.sigmoid(i_r + dot(h, w_r, b_r, PRECISION))
        z = tl.sigmoid(i_z + dot(h, w_z, b_z, PRECISION))
        h_n = dot(h if RESET_AFTER else r * h, w_n, b_n, PRECISION)
        h = advance(r, z, i_n, h_n, h, frame, units, inside, real, output, saved, H, RESET_AFTER)
    tl.store(states + (steps % 2 * batch + rows) * H + units, h, inside)


@triton.jit(do_not_specialize=SIZES)
def backward(
    saved: tl.tensor,
    w_hh_t: tl.tensor,
    d_output: tl.tensor,
    d_state: tl.tensor,
    d_gates: tl.tensor,
    real_steps: tl.tensor,
    fresh_steps: tl.tensor,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    units = tl.arange(0, BLOCK_N)[None, :]
    inside = (rows < batch) & (units < H)
    d_h = tl.load(d_state + rows * H + units, inside, 0.0)
    w_r, w_z, w_n = _weights(w_hh_t, 3 * H, H, H, BLOCK_N)
    for done in range(steps):
        frame = frames(steps - 1 - done, rows, steps, batch, reverse)
        real = flags(real_steps, frame, rows < batch, True) & inside
        fresh = flags(fresh_steps, frame, rows < batch, False)
        recalled = recall(saved, d_output, frame, units, real, d_h, H)
        at = d_gates + frame * (GRADIENTS * H) + units
        d_h, d_r, d_z, d_h_n = retreat(d_h, recalled, real, at, inside, H, RESET_AFTER)
        if RESET_AFTER:
            d_h = dot(d_h_n, w_n, d_h, PRECISION)
        else:
            d_gated = dot(d_h_n, w_n, tl.zeros_like(d_h), PRECISION)
            d_h, d_r = retreat_through_reset(d_h, d_gated, recalled[0], recalled[3], at, inside, H)
        d_h = dot(d_r, w_r, dot(d_z, w_z, d_h, PRECISION), PRECISION)
        d_h = tl.where(fresh, 0.0, d_h)
    tl.store(d_state + rows * H + units, d_h, inside)
