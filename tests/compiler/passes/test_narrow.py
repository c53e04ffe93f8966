import pytest
import torch

from tests.compiler.passes.loops import H, X, elman, loop_of, named, ops
from torchnerv.compiler.ir.interpreter import evaluate
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import Block, apply, matmul
from torchnerv.compiler.passes.narrow import is_narrow, without_products
from torchnerv.compiler.passes.schedule import schedule


@pytest.mark.parametrize(("width", "narrow"), [(1, True), (2, True), (64, False)])
def test_vectors_go_across_rows_of_a_few_numbers(width, narrow):
    h, x = named("carry", shape=(1, width)), named("input", shape=(1, width))
    assert is_narrow(schedule(Loop({h: apply("tanh", h + x)}, {}))) == narrow


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_with_a_block_becomes_an_equal_sum(transposed):
    weight = named("weight", shape=(7, 6))
    product = matmul(H, weight, Block(range(2, 6), range(1, 5), transposed))
    loop = without_products(loop_of(product))
    known = {H: torch.randn(3, 1, 4).double(), weight: torch.randn(1, 7, 6).double()}
    evaluate([product, loop.carries[H]], known, 3)
    assert "matmul" not in ops(loop.values())
    torch.testing.assert_close(known[loop.carries[H]], known[product])


def test_other_products_stay_if_only_some_are_named():
    assert without_products(elman(), {X}) == elman()
