"""One step's element-wise work on a tile of rows and units, and its gradient.

A `frame` is `t * batch + row` as an int64 column, and `units` is a row. `inside` masks the tile's
part that exists. Sums and states are float32 (float64 for float64), whatever memory holds.
"""

import triton
import triton.language as tl

from torchnerv.ops.gru import slots

R, Z, N = tl.constexpr(slots.R), tl.constexpr(slots.Z), tl.constexpr(slots.N)
HN, ENTERING = tl.constexpr(slots.HN), tl.constexpr(slots.H)
SAVED, GRADIENTS = tl.constexpr(slots.SAVED), tl.constexpr(slots.GRADIENTS)


@triton.jit
def frames(
    step: tl.tensor, rows: tl.tensor, steps: tl.tensor, batch: tl.tensor, reverse: tl.tensor
) -> tl.tensor:
    return tl.where(reverse != 0, steps - 1 - step, step) * batch + rows


@triton.jit
def flags(mask: tl.tensor, frame: tl.tensor, exists: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    """A `[T, B]` mask at these frames, or ABSENT if it is None. False where no frame exists."""
    if mask is None:  # noqa: SIM108
        found = exists & ABSENT
    else:
        found = tl.load(mask + frame, exists, 0) != 0
    return found


@triton.jit
def gate_biases(
    b_hh: tl.tensor, units: tl.tensor, zeros: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`b_hr`, `b_hz` and `b_hn` in every row of a tile."""
    b_r, b_z, b_n = zeros, zeros, zeros
    if b_hh is not None:
        b_r += tl.load(b_hh + R * H + units, units < H, 0.0).to(zeros.dtype)
        b_z += tl.load(b_hh + Z * H + units, units < H, 0.0).to(zeros.dtype)
        b_n += tl.load(b_hh + N * H + units, units < H, 0.0).to(zeros.dtype)
    return b_r, b_z, b_n


@triton.jit
def read_gates(
    at: tl.tensor, mask: tl.tensor, like: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slots R, Z and N of a frame."""
    return (
        tl.load(at + R * H, mask, 0.0).to(like.dtype),
        tl.load(at + Z * H, mask, 0.0).to(like.dtype),
        tl.load(at + N * H, mask, 0.0).to(like.dtype),
    )


@triton.jit
def advance(
    r: tl.tensor,
    z: tl.tensor,
    i_n: tl.tensor,
    h_n: tl.tensor,
    h: tl.tensor,
    frame: tl.tensor,
    units: tl.tensor,
    inside: tl.tensor,
    real: tl.tensor,
    output: tl.tensor,
    saved: tl.tensor,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
) -> tl.tensor:
    """Finish a step from `i_n = W_in x + b_in` and n's recurrent term. Return the next state."""
    n = 2 * tl.sigmoid(2 * (i_n + (r * h_n if RESET_AFTER else h_n))) - 1
    h_next = n + z * (h - n)
    tl.store(output + frame * H + units, tl.where(real, h_next, 0.0), inside)
    if saved is not None:
        at = saved + frame * (SAVED * H) + units
        tl.store(at + R * H, r, inside)
        tl.store(at + Z * H, z, inside)
        tl.store(at + N * H, n, inside)
        tl.store(at + HN * H, h_n if RESET_AFTER else r * h, inside)
        tl.store(at + ENTERING * H, h, inside)
    return tl.where(real, h_next, h)


@triton.jit
def recall(
    saved: tl.tensor,
    d_output: tl.tensor,
    frame: tl.tensor,
    units: tl.tensor,
    mask: tl.tensor,
    like: tl.tensor,
    H: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """What `advance` saved and the output's gradient, with zeros outside `mask`."""
    at = saved + frame * (SAVED * H) + units
    r, z, n = read_gates(at, mask, like, H)
    h_n = tl.load(at + HN * H, mask, 0.0).to(like.dtype)
    h = tl.load(at + ENTERING * H, mask, 0.0).to(like.dtype)
    return r, z, n, h_n, h, tl.load(d_output + frame * H + units, mask, 0.0).to(like.dtype)


@triton.jit
def retreat(
    d_h: tl.tensor,
    recalled: tl.tensor,
    real: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    H: tl.constexpr,
    RESET_AFTER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Differentiate `advance`, and store the gates' gradients `at` a frame of `d_gates`.

    Returns the part of the state's gradient that bypasses the gates, and the gradients of the three
    recurrent products. If the reset comes before, r's is left to `retreat_through_reset`.
    """
    r, z, n, h_n, h, d_output = recalled
    d_next = tl.where(real, d_h + d_output, 0.0)
    d_z = d_next * (1 - z) * z * (h - n)
    d_n = d_next * (1 - z) * (1 - n * n)
    d_r = d_n * h_n * r * (1 - r)
    d_h_n = d_n * r if RESET_AFTER else d_n
    if RESET_AFTER:
        tl.store(at + R * H, d_r, inside)
    tl.store(at + Z * H, d_z, inside)
    tl.store(at + N * H, d_n, inside)
    tl.store(at + HN * H, d_h_n, inside)
    return tl.where(real, d_next * z, d_h), d_r, d_z, d_h_n


@triton.jit
def retreat_through_reset(
    d_h: tl.tensor,
    d_gated: tl.tensor,
    r: tl.tensor,
    gated: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    H: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Differentiate `gated = r * h`. Returns the state's gradient, and r's, which it stores."""
    d_r = d_gated * gated * (1 - r)
    tl.store(at + R * H, d_r, inside)
    return d_h + d_gated * r, d_r
