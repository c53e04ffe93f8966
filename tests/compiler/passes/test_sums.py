import torch

from tests.compiler.passes.loops import named
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.passes.sums import with_wide_sums


def test_a_weights_gradient_is_summed_in_float32_and_an_output_keeps_its_dtype():
    x, exact = named("input", 0, dtype=torch.bfloat16), named("input", 1, dtype=torch.float32)
    targets = (named(op, dtype=torch.bfloat16) for op in ("weight_grad", "output"))
    loop = with_wide_sums(Loop({}, dict.fromkeys(targets, x + exact.cast(torch.bfloat16))))
    (gradient, total), (output, _) = loop.results.items()
    assert (gradient.dtype, output.dtype) == (torch.float32, torch.bfloat16)
    assert set(total.args) == {x.cast(torch.float32), exact}
