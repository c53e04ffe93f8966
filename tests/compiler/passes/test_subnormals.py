import pytest
import torch

from tests.compiler.passes.loops import named
from torchnerv import scan
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import apply, where
from torchnerv.compiler.passes.subnormals import may_flush


@pytest.mark.parametrize(
    ("step", "dtype", "flushes"),
    [
        (lambda h, x: apply("tanh", h * x) / 3, torch.float32, True),
        (lambda h, x: h * x, torch.float64, False),
        (lambda h, x: h + apply("log", x), torch.float32, False),
        (lambda h, x: h + apply("sqrt", x), torch.float32, False),
        (lambda h, x: h / x, torch.float32, False),
        (lambda h, x: where(h <= 0, 0, h), torch.float32, True),
        (lambda h, x: where(h > 0, 1, x), torch.float32, False),
        (lambda h, x: where(h - 1 > 0, 1, x), torch.float32, True),
        (lambda h, x: where(h > x, 1, x), torch.float32, False),
    ],
)
def test_only_float32_loops_that_magnify_nothing_flush(step, dtype, flushes):
    h, x = named("carry", dtype=dtype), named("input", dtype=dtype)
    assert may_flush(Loop({h: step(h, x)}, {})) == flushes


@pytest.mark.parametrize(
    "read", [lambda h: h > 0, torch.sign, torch.ceil, torch.Tensor.bool, lambda h: h * 1e38]
)
def test_a_decayed_state_is_told_from_zero(read):
    def step(h, _):
        return h * 0.5, read(h)

    found, expected = (
        scan(step, torch.ones(2, 3), length=160, backend=own) for own in ("fused", "stepped")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
