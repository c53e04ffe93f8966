import pytest
import torch

from tests.compiler.passes.loops import H, X, loop_of
from tests.loops.cases import compare, leaf
from torchnerv.compiler.ir.interpreter import interpret
from torchnerv.compiler.ir.loop import Extent


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, (5, 0, 2), torch.tensor([0, 3, 5])])
def test_it_is_the_plain_loop_up_to_second_derivatives_whatever_the_padding(lengths, reverse):
    def run(step, init, xs, **_):
        loop, extent = loop_of(H / X, H * X), Extent(5, 3, lengths, reverse)
        last, ys = interpret(loop, extent, {H: init, X: xs}, {})
        return last.squeeze(1), ys.squeeze(2)

    xs = torch.rand(5, 3, 4, dtype=torch.float64) + 0.5
    if lengths is not None:
        xs[torch.arange(5)[:, None] >= torch.as_tensor(lengths)] = torch.nan
    options = {"lengths": lengths, "reverse": reverse, "order": 2}
    compare(lambda h, x: (h / x, h * x), leaf(3, 4), xs.requires_grad_(), run=run, **options)
