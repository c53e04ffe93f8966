from tests.compiler.passes.loops import SQUARE, H, X, elman, loop_of, ops, times
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.hoist import phases, split_products


def test_a_product_is_split_where_the_carry_begins():
    loop = split_products(elman())
    products = [value for value in loop.values() if value.op == "matmul"]
    assert [(p.args[0], p.attr.rows) for p in products] == [(X, range(4)), (H, range(4, 8))]
    assert [phases(loop)[p] for p in products] == [Phase.BEFORE, Phase.LOOP]
    assert "concat" not in ops(loop.values())


def test_a_product_that_no_carry_needs_follows_the_loop():
    y = apply("exp", product := times(h := H + X, SQUARE))
    found = phases(loop_of(h, y))
    assert [found[value] for value in (h, product, y)] == [Phase.LOOP, Phase.AFTER, Phase.AFTER]


def test_other_work_leaves_the_loop_only_with_a_product():
    alone, feeding = apply("exp", X), apply("tanh", X)
    found = phases(loop_of(H * alone + times(feeding, SQUARE)))
    assert (found[alone], found[feeding]) == (Phase.LOOP, Phase.BEFORE)
