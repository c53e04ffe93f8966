"""A kernel's integers and loops do what Python's do."""

import random

import pytest
import torch

from tests.compiler.backends.cpu.kernels import compiled
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, Variable, loop, when


def random_sum(draw, values):
    a, b = draw.choice(values), draw.choice([*values, 0, 1, -3])
    return draw.choice([a + b, a - b, b - a, a * b, -a, a * 0 + b])


def nest(seed, depth, values, loop, add):
    """Mix the values of all outer loops, before, within and after an inner one."""
    draw = random.Random(seed)
    values = [*values, random_sum(draw, values), random_sum(draw, values)]
    if depth:
        for i in loop(values[0], values[1], draw.randint(1, 2)):
            nest(seed + 100, depth - 1, [*values, i], loop, add)
    add(random_sum(draw, values) + random_sum(draw, values))


@pytest.mark.parametrize("seed", range(10))
def test_hoisted_arithmetic_in_nested_loops(seed):
    def write(result, start, stop):
        def add(term):
            total.value = (total.value * 31 + term) & 0xFFFFFFF

        total = Variable(Int(0))
        nest(seed, 3, [start, stop], loop, add)
        result[0] = total.value

    kernel = compiled(write, result := torch.tensor([0]), 0, 0)
    for ends in [(-2, 3), (1, 2), (2, 2), (3, 0)]:
        expected, terms = 0, []
        nest(seed, 3, ends, range, terms.append)
        for term in terms:
            expected = (expected * 31 + term) & 0xFFFFFFF
        kernel(result, *ends)
        assert result.item() == expected


def test_a_sum_first_written_in_a_branch_holds_after_it():
    def write(result, a, b):
        with when(a > 0):
            result[0] = a * b + a
        result[1] = a * b + a

    compiled(write, result := torch.tensor([0, 0]), 0, 0)(result, -2, 5)
    assert result.tolist() == [0, -12]


def test_pythons_own_branch_is_refused():
    with pytest.raises(TypeError, match="use `when`"):
        compiled(lambda size: min(size, 3), 0)
