"""Small loops of the lowered form, written by hand."""

import torch

from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import Block, apply, concat, leaf, make, matmul


def named(op, number=0, shape=(1, 4), dtype=torch.float64):
    return make(op, (), shape, dtype, number)


H, X, GAIN, W = named("carry"), named("input"), named("weight", 1), named("weight", 0, (8, 4))
SQUARE = named("weight", 2, (4, 4))


def times(x, weight):
    return matmul(x, weight, Block(*map(range, weight.shape), False))


def loop_of(after, *ys):
    return Loop({H: after}, {leaf("output", k, y): y for k, y in enumerate(ys)})


def elman():
    h = apply("tanh", times(concat([X, H], 1), W) * GAIN)
    return loop_of(h, h)


def ops(values):
    return [value.op for value in values if value.args]
