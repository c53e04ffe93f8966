from tests.compiler.passes.loops import SQUARE, H, X, loop_of, times
from torchnerv.compiler.ir.schedule import Access, Product, accesses
from torchnerv.compiler.ir.values import apply
from torchnerv.compiler.passes.stores import lower_to_stores


def items(*values):
    return lower_to_stores(loop_of(*values)).items


def test_moves_only_change_an_address():
    y = X.reshape((1, 2, 2)).transpose((0, 2, 1)).flip(2).slice(1, 1, 2)
    _, store = items(H, y)
    assert (store.sizes, accesses([store])) == ((2,), [Access(X, 3, (-2,))])


def test_what_would_be_computed_twice_is_stored():
    curve = apply("exp", X)
    assert len(items(H + curve)) == 1
    assert items(H + curve, curve * 2)[0].target.array is curve


def test_a_reduction_is_a_store_over_its_loops():
    store, _ = items(H + X.reshape((1, 2, 2)).sum([1]).reshape((1, 2)).max([1]))[1:]
    assert (store.how, store.sizes, store.reduced, store.target.strides) == (
        "max",
        (2,),
        (0,),
        (0,),
    )


def test_a_product_reads_a_carry_in_place_and_an_input_from_a_copy():
    products = [
        item for item in items(times(H, SQUARE) + times(X, SQUARE)) if isinstance(item, Product)
    ]
    assert [product.operand.array.op for product in products] == ["carry", "copy"]
