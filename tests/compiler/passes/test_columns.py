import pytest

from tests.compiler.passes.loops import named, times
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import apply, concat, leaf
from torchnerv.compiler.passes.columns import share_features
from torchnerv.compiler.passes.schedule import schedule


def width_shared_in(step, width=32):
    h, x = named("carry", 0, (1, width)), named("input", 0, (1, width))
    after = step(h, x, named("weight", 0, (width, 2 * width)))
    loop = Loop({h: after}, {leaf("output", 0, after): after})
    return share_features(schedule(loop), unit=16, vector_bytes=64).width


def gated(h, x, weight):
    both = times(h, weight)
    return apply("tanh", both.slice(1, 0, h.size)) * both.slice(1, h.size, 2 * h.size) + x


def test_features_that_only_products_mix_are_shared():
    assert width_shared_in(gated) == 32


def test_a_width_that_does_not_divide_is_not():
    assert width_shared_in(gated, 24) == 0


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.sum([1]),
        lambda y: concat([y.slice(1, 16, 32), y.slice(1, 0, 16)], 1),
        lambda y: y * y.slice(1, 0, 1),
    ],
    ids=["sum", "rotation", "one feature"],
)
def test_features_that_mix_otherwise_are_not(mix):
    assert width_shared_in(lambda h, x, weight: gated(h, x, weight) + mix(h)) == 0


def test_a_step_without_a_product_is_not():
    assert width_shared_in(lambda h, x, weight: h + x) == 0
