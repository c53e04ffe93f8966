import pytest
import torch

from tests.ops.scan.passes.loops import named
from torchnerv.ops.scan.ir import Loop, apply
from torchnerv.ops.scan.passes.subnormals import may_flush


@pytest.mark.parametrize(
    ("step", "dtype", "flushes"),
    [
        (lambda h, x: apply("tanh", h * x) / 3, torch.float32, True),
        (lambda h, x: h * x, torch.float64, False),
        (lambda h, x: h + apply("log", x), torch.float32, False),
        (lambda h, x: h + apply("sqrt", x), torch.float32, False),
        (lambda h, x: h / x, torch.float32, False),
    ],
)
def test_only_float32_loops_that_magnify_nothing_flush(step, dtype, flushes):
    h, x = named("carry", dtype=dtype), named("input", dtype=dtype)
    assert may_flush(Loop({h: step(h, x)}, {})) == flushes
