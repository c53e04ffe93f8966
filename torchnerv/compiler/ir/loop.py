"""A loop of the lowered form, and the tensors that a call passes to it.

Each such tensor is named by a leaf, which gives its dtype and the shape of one row. The leaf's `op`
gives its role. So the leaves of a loop are the typed parameters of its kernel.
"""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.ir.values import Block, Rule, Value, ancestors, leaf, rewrite


class Use(Enum):
    """What a kernel does with a tensor. One that it adds to starts as zeros."""

    READ, WRITE, ADD = "read", "write", "add"


class Role(NamedTuple):
    """How a kernel takes a tensor, which must be dense beyond its leading axes.

    Attributes:
        axes: The number of leading axes: 2 for `[steps, batch, ...]`, 1 for `[batch, ...]`, and 0
            for a tensor that all rows share.
    """

    axes: int
    use: Use


ROLES = {
    "first": Role(1, Use.READ),  # a carry's value before the first step
    "last": Role(1, Use.WRITE),  # and after the last, which may be the same tensor
    "input": Role(2, Use.READ),
    "row": Role(1, Use.READ),
    "weight": Role(0, Use.READ),
    "output": Role(2, Use.WRITE),
    "cotangent": Role(2, Use.READ),  # of the output with the same number
    "input_grad": Role(2, Use.WRITE),
    "row_grad": Role(1, Use.ADD),
    "weight_grad": Role(0, Use.ADD),
}
"""The role of a kernel's tensor, by the `op` of its leaf."""

OF_FRAMES = {op for op, role in ROLES.items() if role.axes == 2}
SUMS = {op for op, role in ROLES.items() if role.use is Use.ADD}

Arguments = Mapping[Value, Tensor]
"""The tensors that a kernel reads and writes, by their leaves."""


def first_of(carry: Value) -> Value:
    """Return the leaf for a carry's value before the first step that runs."""
    return leaf("first", carry.attr, carry)


def last_of(carry: Value) -> Value:
    """Return the leaf for a carry's value after the last step that runs."""
    return leaf("last", carry.attr, carry)


def cotangent_of(output: Value) -> Value:
    """Return the leaf by which a backward loop reads an output's cotangent."""
    return leaf("cotangent", output.attr, output)


def gradient_of(source: Value) -> Value:
    """Return the leaf for the gradient of a carry, an input, a row or a weight."""
    return leaf(f"{source.op}_grad", source.attr, source)


class Extent(NamedTuple):
    """The frames that a call covers. A frame is one step of one row.

    Attributes:
        lengths: The steps of each row, in the form that `Backend.row_lengths` gives, or None if all
            rows have `steps`. A kernel never touches the padding.
        reverse: Whether the forward pass runs from the last step to the first.
    """

    steps: int
    batch: int
    lengths: tuple[int, ...] | Tensor | None
    reverse: bool

    def length_tensor(self) -> Tensor:
        """Return the `lengths`, which must be there, as a tensor on the device that has them."""
        assert self.lengths is not None
        if isinstance(self.lengths, tuple):
            return torch.tensor(self.lengths, device="cpu")
        return self.lengths


class Outer(NamedTuple):
    """`left.mT @ right` summed over all frames, and added to a block of a weight's gradient."""

    target: Value
    block: Block
    left: Value
    right: Value


class Loop(NamedTuple):
    """One step of a loop, in the forward or the backward pass.

    Attributes:
        carries: The next value of each `carry` leaf, or in a backward pass of each `carry_grad`.
        results: What is written, by a leaf that names the place. An `output` and an `input_grad`
            get a value for each frame, and the `tape` keeps one for the backward pass. A
            `row_grad` gets the sum over its row's steps, and a `weight_grad` that over all frames.
    """

    carries: dict[Value, Value]
    results: dict[Value, Value]
    outers: tuple[Outer, ...] = ()

    @property
    def roots(self) -> list[Value]:
        factors = (value for outer in self.outers for value in (outer.left, outer.right))
        return [*self.carries.values(), *self.results.values(), *factors]

    def values(self) -> list[Value]:
        return ancestors(self.roots)

    def rewritten(self, known: Mapping[Value, Value], rule: Rule | None = None) -> "Loop":
        new = rewrite(self.roots, known, rule)
        return Loop(
            {carry: new[value] for carry, value in self.carries.items()},
            {target: new[value] for target, value in self.results.items()},
            tuple(o._replace(left=new[o.left], right=new[o.right]) for o in self.outers),
        )
