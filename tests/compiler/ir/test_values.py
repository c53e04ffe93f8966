"""The lowered form, and how the front end follows the batch axis into it."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.compiler.passes.loops import GAIN, H, X, elman, named
from torchnerv.compiler.frontend.lowering.leaves import Batch, Leaves
from torchnerv.compiler.frontend.lowering.rows import MixesRows, Rows
from torchnerv.compiler.frontend.lowering.tensor_rows import TensorRows
from torchnerv.compiler.ir.interpreter import evaluate
from torchnerv.compiler.ir.printer import text_of
from torchnerv.compiler.ir.values import concat, constant


def test_equal_expressions_are_one_object():
    assert H * X + 1 is H * X + 1
    assert constant(0.0, H.dtype) is not constant(-0.0, H.dtype)
    assert constant(math.nan, H.dtype) is constant(float("nan"), H.dtype)
    assert ((H * GAIN).batched, (GAIN * 2).batched) == (True, False)


def test_moves_cancel():
    assert concat([H, X], 1).slice(1, 4, 8) is X
    assert H.reshape((2, 2)).transpose((1, 0)).transpose((1, 0)).reshape((1, 4)) is H


def test_it_prints():
    assert text_of(elman()).splitlines() == [
        "carry0: float64[B,4]",
        "input0: float64[B,4]",
        "weight0: float64[8,4]",
        "weight1: float64[1,4]",
        "v0: float64[B,8] = concat(input0, carry0, axis=1)",
        "v1: float64[B,4] = matmul(v0, weight0[0:8, 0:4])",
        "v2: float64[B,4] = mul(v1, weight1)",
        "v3: float64[B,4] = tanh(v2)",
        "next carry0 = v3",
        "output0 = v3",
    ]


def rows_of(batch):
    return Rows(named("input", 0, (1, 4, 6)), Batch(0, 1, batch), Leaves())


@given(st.integers(2, 6), st.data())
def test_the_batch_is_followed_through_merged_axes(batch, data):
    tensor = torch.randn(batch, 4, 6).double()
    rows = rows_of(batch)
    known = {rows.value: tensor[:, None]}
    for _ in range(3):
        order = data.draw(st.permutations(range(tensor.dim())))
        size = data.draw(st.sampled_from([n for n in range(1, 25) if tensor.numel() % n == 0]))
        shape = data.draw(st.sampled_from([(size, -1), (-1, size), (-1, 1, size)]))
        tensor = tensor.permute(order).reshape(shape)
        try:
            rows = rows.permute(order).reshape(shape)
        except MixesRows:
            assume(False)
    evaluate([rows.value], known, batch)
    layout = TensorRows(rows.shape, rows.batch)
    assert torch.equal(
        layout.leave(known[rows.value].reshape(layout.kernel_shape(batch)), batch, 0), tensor
    )


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.own_axes(0),
        lambda x: x.narrow(0, 0, 2),
        lambda x: x.reshape((2, -1)),
        lambda x: x.permute((1, 0, 2)).with_batch(x.batch),
    ],
)
def test_nothing_reaches_from_row_to_row(mix):
    with pytest.raises(MixesRows):
        mix(rows_of(4))
