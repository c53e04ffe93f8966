from itertools import combinations

from tests.compiler.passes.loops import SQUARE, H, X, elman, loop_of, times
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.hoist import split_products
from torchnerv.compiler.passes.schedule import schedule


def test_products_cut_the_loop_into_segments():
    inner = times(apply("tanh", times(H, SQUARE)), SQUARE)
    segments = schedule(loop_of(inner + X)).phases[Phase.LOOP]
    assert [(len(nests), len(products)) for nests, products in segments] == [(0, 1), (1, 1), (1, 0)]


def test_a_value_lives_no_longer_than_it_must():
    found = schedule(split_products(elman()))
    buffers = [found.places[product.result.array].buffer for product in found.products()]
    assert buffers == ["chunk", "step"]
    assert schedule(loop_of(H / (total := H.sum([1])))).places[total].buffer == "local"


def test_no_two_values_overlap():
    found = schedule(split_products(elman()))
    for (a, here), (b, there) in combinations(found.places.items(), 2):
        if here.buffer == there.buffer:
            assert (
                here.offset + 8 * a.size <= there.offset or there.offset + 8 * b.size <= here.offset
            )


def test_the_work_is_counted():
    found = schedule(split_products(elman()))
    assert (found.multiply_adds(Phase.LOOP), found.multiply_adds()) == (16, 32)
    assert (
        schedule(loop_of(apply("exp", H))).element_work() > 4 * schedule(loop_of(-H)).element_work()
    )
