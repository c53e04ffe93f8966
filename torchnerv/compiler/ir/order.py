"""The `argsort` of the lowered form, from which sorting, `topk` and medians are built."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.ir.values import Value, make, resized, zeros


class Ties(StrEnum):
    """How equal values are ordered: by their positions, or as one of torch's functions does.

    `UNSORTED_TOPK` also leaves the chosen values in the order that `sorted=False` does.
    """

    STABLE = "stable"
    SORT = "sort"
    TOPK = "topk"
    UNSORTED_TOPK = "unsorted topk"

    @property
    def is_topk(self) -> bool:
        return self in (Ties.TOPK, Ties.UNSORTED_TOPK)


class Order(NamedTuple):
    """What an `argsort` sorts by. NaN is larger than any number."""

    axis: int
    descending: bool
    ties: Ties

    def positions(self, x: Tensor, count: int, leading: int = 0) -> Tensor:
        """Compute the first so many in torch, for a tensor that has some more `leading` axes."""
        axis, ties = self.axis + leading, self.ties
        if ties.is_topk:
            return x.topk(count, axis, self.descending, sorted=ties is Ties.TOPK).indices
        positions = x.argsort(stable=ties is Ties.STABLE, dim=axis, descending=self.descending)
        return positions.narrow(axis, 0, count)


def argsort(x: Value, order: Order, count: int) -> Value:
    """Return the positions of the first `count` elements in that order."""
    shape = resized(x.shape, order.axis, count)
    if x.shape[order.axis] == 1:
        return zeros(shape, torch.int64)
    return make("argsort", (x,), shape, torch.int64, order)


def sorting_cost(value: Value) -> int:
    """Return the time that an `argsort` takes for each element that it reads, in additions."""
    axis, _, ties = value.attr
    keeps_few = ties.is_topk and 64 * value.shape[axis] <= value.args[0].shape[axis]
    return 20 if keeps_few else 200
