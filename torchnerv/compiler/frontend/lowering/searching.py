"""Searches along the last axis in a logarithmic number of rounds, as resampling needs."""

import torch

from torchnerv.compiler.frontend.lowering.formulas import minimum
from torchnerv.compiler.ir.values import Value, concat, constant, gather, resized, where, zeros

MOST_COMPARED = 64
"""Up to so many candidates, comparing with each of them is quicker than a search."""


def bisected(edges: Value, x: Value, right: bool) -> Value:
    """Return how many of the sorted `edges` lie below each `x`, or with `right` not above it."""
    axis, size = len(edges.shape) - 1, edges.shape[-1]
    count = constant(0, torch.int64).broadcast(x.shape)
    for power in reversed(range(size.bit_length())):
        more = minimum(count + 2**power, size)
        edge = gather(edges.detach(), more - 1, axis)
        count = where(x < edge if right else x <= edge, count, more)  # NaN sorts last
    return count


def drawn_class(weights: Value, uniform: Value) -> Value:
    """Return a class for each uniform number, with chances in proportion to the `weights`.

    It descends a tree of sums, in which rounding cannot lead to a class of no weight.
    """
    axis, levels, sums = len(weights.shape) - 1, list[tuple[Value, Value]](), weights.detach()
    while (size := sums.shape[axis]) > 1:
        half = (size + 1) // 2
        padding = zeros(resized(sums.shape, axis, size % 2), sums.dtype)
        levels.append(
            (sums.slice(axis, 0, half), concat([sums.slice(axis, half, size), padding], axis))
        )
        sums = levels[-1][0] + levels[-1][1]
    rest, at = uniform * sums, constant(0, torch.int64).broadcast(uniform.shape)
    for firsts, seconds in reversed(levels):
        first, second = gather(firsts, at, axis), gather(seconds, at, axis)
        passes = (rest >= first) & (second > 0)
        rest, at = where(passes, rest - first, rest), where(passes, at + firsts.shape[axis], at)
    return at
