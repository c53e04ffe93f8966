"""The kernels for any hidden size.

A step's work is cut into tiles of BLOCK_M rows and BLOCK_N units. The grid is groups by parts: a
group shares out the units of its rows among its parts, each of which may take several tiles. The
weights stream from the second-level cache, and the state passes through memory, so the parts of a
group meet after every product. Groups never wait for each other. `launch` describes the arguments.
"""

import triton
import triton.language as tl

from torchnerv.ops.gru.triton.blocks import meet, products
from torchnerv.ops.gru.triton.gates import (
    GRADIENTS,
    HN,
    N,
    R,
    Z,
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

COUNTER_STRIDE = tl.constexpr(16)  # a cache line for each group


@triton.jit
def _own_tiles(
    batch: tl.tensor, H: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many tiles this program has in all, and how many across the units."""
    down = tl.cdiv(tl.cdiv(batch, BLOCK_M).to(tl.int32) - tl.program_id(0), tl.num_programs(0))
    across = tl.cdiv((H + BLOCK_N - 1) // BLOCK_N - tl.program_id(1), tl.num_programs(1))
    return down * across, across


@triton.jit
def _tile(
    index: tl.tensor, across: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and units of one of this program's tiles."""
    top = (tl.program_id(0) + index // across * tl.num_programs(0)).to(tl.int64) * BLOCK_M
    left = (tl.program_id(1) + index % across * tl.num_programs(1)).to(tl.int64) * BLOCK_N
    return top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]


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
    counters: tl.tensor,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counter, parts = counters + tl.program_id(0) * COUNTER_STRIDE, tl.num_programs(1)
    tiles, across = _own_tiles(batch, H, BLOCK_M, BLOCK_N)
    zeros = tl.zeros((BLOCK_M, BLOCK_N), states.dtype.element_ty)
    plane = batch * H
    gated, resets, updates = states + 2 * plane, states + 3 * plane, states + 4 * plane
    for step in range(steps):
        old, new = states + step % 2 * plane, states + (step + 1) % 2 * plane
        # With the reset before, phase 0 computes r and z, and phase 1 needs all of r * h.
        for phase in tl.static_range(1 if RESET_AFTER else 2):
            for index in range(tiles):
                rows, units = _tile(index, across, BLOCK_M, BLOCK_N)
                inside, own = (rows < batch) & (units < H), rows * H + units
                frame = frames(step, rows, steps, batch, reverse)
                real = flags(real_steps, frame, rows < batch, True)
                kept = (rows < batch) & ~flags(fresh_steps, frame, rows < batch, False)
                i_r, i_z, i_n = read_gates(projected + frame * (3 * H) + units, inside, zeros, H)
                b_r, b_z, b_n = gate_biases(b_hh, units, zeros, H)
                h = tl.load(old + own, kept & inside, 0.0)
                if phase == 0:
                    h_r, h_z, h_n = products(
                        old + rows * H, kept, w_hh + units * H, units < H, zeros,
                        (0, 0, 0) if RESET_AFTER else (0, 0), H * H, H, BLOCK_K, PRECISION,
                    )  # fmt: skip
                    r, z = tl.sigmoid(i_r + h_r + b_r), tl.sigmoid(i_z + h_z + b_z)
                else:
                    r, z = tl.load(resets + own, inside, 0.0), tl.load(updates + own, inside, 0.0)
                    h_n, h_r, h_z = products(
                        gated + rows * H, kept, w_hh + (N * H + units) * H, units < H, zeros,
                        (0,), 0, H, BLOCK_K, PRECISION,
                    )  # fmt: skip
                if RESET_AFTER or phase == 1:
                    h = advance(
                        r, z, i_n, h_n + b_n, h,
                        frame, units, inside, real, output, saved, H, RESET_AFTER,
                    )  # fmt: skip
                    tl.store(new + own, h, inside)
                else:
                    tl.store(gated + own, r * h, inside)
                    tl.store(resets + own, r, inside)
                    tl.store(updates + own, z, inside)
            meet(counter, parts)


@triton.jit(do_not_specialize=SIZES)
def backward(
    saved: tl.tensor,
    w_hh_t: tl.tensor,
    d_output: tl.tensor,
    d_state: tl.tensor,
    d_gates: tl.tensor,
    real_steps: tl.tensor,
    fresh_steps: tl.tensor,
    counters: tl.tensor,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    counter, parts = counters + tl.program_id(0) * COUNTER_STRIDE, tl.num_programs(1)
    tiles, across = _own_tiles(batch, H, BLOCK_M, BLOCK_N)
    zeros = tl.zeros((BLOCK_M, BLOCK_N), d_state.dtype.element_ty)
    # A turn takes the products of the step after, which all parts have just stored the gradients
    # of, and begins on its own step. So the first turn has no products, and the last no step.
    for done in range(steps + 1):
        for phase in tl.static_range(1 if RESET_AFTER else 2):
            for index in range(tiles):
                rows, units = _tile(index, across, BLOCK_M, BLOCK_N)
                inside, own = (rows < batch) & (units < H), rows * H + units
                frame = frames(steps - 1 - done, rows, steps, batch, reverse)
                exists = (rows < batch) & (done < steps)
                real = flags(real_steps, frame, exists, True) & inside
                recalled = recall(saved, d_output, frame, units, real, zeros, H)
                at, w = d_gates + frame * (GRADIENTS * H), w_hh_t + units * (3 * H)
                d_h = tl.load(d_state + own, inside, 0.0)
                if phase == 0:
                    after = frames(steps - done, rows, steps, batch, reverse)
                    fresh = flags(fresh_steps, after, (rows < batch) & (done > 0), False)
                    d_1, d_2, d_3 = products(
                        d_gates + after * (GRADIENTS * H), (rows < batch) & (done > 0),
                        w, units < H, zeros,
                        (R * H, Z * H, HN * H) if RESET_AFTER else (R * H, Z * H), H,
                        H, BLOCK_K, PRECISION,
                    )  # fmt: skip
                    d_h = tl.where(fresh, 0.0, d_h + d_1 + d_2 + d_3)
                    d_h = retreat(d_h, recalled, real, at + units, inside & exists, H, RESET_AFTER)[
                        0
                    ]
                else:
                    d_1, d_2, d_3 = products(
                        at, exists, w + N * H, units < H, zeros, (HN * H,), 0, H, BLOCK_K, PRECISION
                    )
                    d_h = retreat_through_reset(
                        d_h, d_1, recalled[0], recalled[3], at + units, inside & exists, H
                    )[0]
                tl.debug_barrier()  # several threads may have loaded what one now overwrites
                tl.store(d_state + own, d_h, inside)
            meet(counter, parts)
