from tests.compiler.passes.loops import SQUARE, H, X, elman, loop_of, named, times
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.products import by_gates, inner_products, isolated

GATES = apply("sigmoid", times(H, named("weight", 3, (4, 8))))


def test_only_products_that_the_carry_needs_are_inner():
    inner = times(H, SQUARE)
    assert inner_products(loop_of(inner + times(X, SQUARE))) == [inner]


def test_each_gate_gets_a_product():
    found = inner_products(by_gates(loop_of(GATES.slice(1, 0, 4) * GATES.slice(1, 4, 8))))
    assert [product.attr.columns for product in found] == [range(4), range(4, 8)]


def test_a_product_that_is_also_used_whole_stays_whole():
    loop = loop_of(GATES.slice(1, 0, 4), GATES)
    assert inner_products(by_gates(loop)) == inner_products(loop)


def test_each_piece_that_is_fed_gets_a_product():
    (product,) = inner_products(by_gates(elman()))
    assert (product.args[0], product.attr.rows) == (H, range(4, 8))


def test_an_isolated_product_reads_a_copy():
    (product,) = inner_products(isolated(loop_of(times(H, SQUARE)), results=False))
    assert product.args[0].args == (H,)
