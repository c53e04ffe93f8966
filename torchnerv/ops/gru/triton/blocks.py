"""Products and a barrier, for use inside kernels."""

import triton
import triton.language as tl

from torchnerv.compiler.backends.triton.functions import INTERPRETED, dot

__all__ = ["INTERPRETED", "dot", "meet", "products"]


@triton.jit
def products(
    a: tl.tensor,
    a_mask: tl.tensor,
    w: tl.tensor,
    w_mask: tl.tensor,
    zeros: tl.tensor,
    A_OFFSETS: tl.constexpr,
    W_STRIDE: tl.constexpr,
    H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A product of depth H for each of up to three gates, streamed from memory.

    `a` `[rows, 1]` and `w` `[1, units]` point to the starts of dense vectors. Gate g reads them
    `A_OFFSETS[g]` and `g * W_STRIDE` further on. `a` changes at every step, so it is not worth
    a place in the first-level cache.
    """
    first, second, third = zeros, zeros, zeros
    for start in range(0, H, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left, left_mask = a + k[None, :], a_mask & (k < H)[None, :]
        right, right_mask = w + k[:, None], w_mask & (k < H)[:, None]
        x = tl.load(left + A_OFFSETS[0], left_mask, 0.0, cache_modifier=".cg")
        first = dot(x, tl.load(right, right_mask, 0.0), first, PRECISION)
        if len(A_OFFSETS) > 1:
            if A_OFFSETS[1] != A_OFFSETS[0]:
                x = tl.load(left + A_OFFSETS[1], left_mask, 0.0, cache_modifier=".cg")
            second = dot(x, tl.load(right + W_STRIDE, right_mask, 0.0), second, PRECISION)
        if len(A_OFFSETS) > 2:
            if A_OFFSETS[2] != A_OFFSETS[1]:
                x = tl.load(left + A_OFFSETS[2], left_mask, 0.0, cache_modifier=".cg")
            third = dot(x, tl.load(right + 2 * W_STRIDE, right_mask, 0.0), third, PRECISION)
    return first, second, third


@triton.jit
def meet(counter: tl.tensor, programs: tl.tensor) -> None:
    """Wait until `programs` programs have called this with `counter`, and see what they stored.

    The counter began at zero. All of those programs must be running at once.
    """
    tl.debug_barrier()  # one thread reports for the program, once all of its threads are here
    arrived = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    everyone = tl.cdiv(arrived, programs) * programs
    while arrived < everyone:
        arrived = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
    tl.debug_barrier()
