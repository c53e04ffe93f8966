"""Single operations, random numbers and assumptions, which must work as they do on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.backends.triton.conftest import compare
from tests.compiler.frontend.lowering.test_draws import DRAWS
from tests.compiler.frontend.lowering.test_operations import ON_THE_HOST, check_entry
from tests.compiler.runtime.test_assumptions import TESTS
from tests.loops.cases import leaf, never_taking_over
from torchnerv import scan
from torchnerv.compiler.frontend.lowering import sorting
from torchnerv.errors import BackendError

pytestmark = pytest.mark.usefixtures("device")
ONLY_ON_THE_HOST = "_scaled_dot_product_flash_attention_for_cpu", "native_batch_norm", "convolution"


def test_a_cycle_that_sorts_is_stepped_and_other_sorting_is_left_to_torch():
    init, xs = leaf(2, 5), leaf(4, 2, 5)
    compare(lambda h, x: ((h + x.sort().values).tanh(), h.topk(2).values), init, xs)
    with pytest.raises(BackendError, match="argsort"):
        scan(lambda h, x: ((h + x).sort().values, None), init, xs, backend="triton")


@pytest.mark.parametrize("name", [name for name in ON_THE_HOST if name not in sorting.ENTRIES])
def test_an_entry(name, device, monkeypatch):
    if device.type != "cpu" and name in ONLY_ON_THE_HOST:
        pytest.skip("torch calls another operator on a GPU")
    check_entry(name, torch.float64, monkeypatch, "triton")


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_values(dtype):
    values = [0, -0.0, 1, -1, 0.5, -2.5, 1.5, 1e-40, 3e5, 1e30, torch.inf, -torch.inf, torch.nan]
    x, y = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).t()[:, None, None]
    unary = "floor ceil trunc round exp expm1 log log1p tanh erf sin cos atan sqrt sigmoid abs neg"

    def step(_, pair):
        ys = [getattr(torch, name)(pair[0]) for name in unary.split()]
        ys += [f(*pair) for f in (torch.div, torch.pow, torch.maximum, torch.minimum, torch.lt)]
        return None, [*ys, 1 / -pair[0], pair[0] * 1e-42, torch.stack(pair, 2).amax(2)]

    _, found = scan(step, None, (x, y), backend="triton")
    expected = [each[None] for each in step(None, (x[0], y[0]))[1]]
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool], ids=str
)
def test_integers_and_booleans(dtype):
    def step(total, x):
        total = (total + x) * x
        ys = total > x, total.sum(1), total / 2, torch.maximum(total, x), total * 0.5, total.amin(1)
        return total, (*ys, total.int().argmax(1), total == 1, total.long() + 2**40)

    xs = torch.randint(-128, 128, (5, 3, 19)).to(dtype)
    compare(step, xs[0], xs, lengths=[5, 0, 2])


@pytest.mark.parametrize("value", [-1.0, 1.0])
def test_tests_of_a_scalar_meet_those_of_rows(value):
    gain = torch.tensor(value, dtype=torch.float64).requires_grad_()

    def step(_, x):
        a, b = gain > 0, x > 0
        truths = a & b, b | a, a ^ b, a < b, a <= b, ~a & b, (a & b).double()
        return None, (*truths, torch.maximum(gain, x), torch.minimum(gain, x))

    compare(step, None, leaf(3, 2, 5), [gain])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_those_of_the_cpus_kernel(name):
    xs = torch.tensor([0.1, 0.3, 0.5, 0.9], dtype=torch.float64).expand(4, 3, 4)
    found = [
        torch.manual_seed(0) and scan(lambda _, p: (None, DRAWS[name](p)), None, xs, backend=own)
        for own in ("triton", "fused")
    ]
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def test_the_backward_pass_sees_the_same_draws():
    xs = leaf(5, 3, 200)
    options = {"reverse": True, "lengths": [5, 5, 2], "backend": "triton"}
    _, ys = scan(lambda _, x: (None, F.dropout(x)), None, xs, **options)
    assert torch.equal(torch.autograd.grad(ys.sum(), xs)[0], 2.0 * (ys != 0).double())
    assert 0.4 < (ys[:, :2] != 0).double().mean() < 0.6


@pytest.mark.parametrize("name", ["all", "any", "none", "sum"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_plain_loop_takes_over(name, reverse):
    gain, xs = leaf(3), leaf(7, 4, 3)

    def step(h, x):
        return (h := (h * gain + x).tanh() if TESTS[name](x) else h.sin() * gain), h

    with never_taking_over():
        compare(step, leaf(4, 3), xs, [gain], reverse=reverse)
    xs.data[3] = 50
    compare(step, leaf(4, 3), xs, [gain], reverse=reverse)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # a GPU would end the process
@pytest.mark.parametrize("bad", [-9, 5, 2**40])
def test_an_index_out_of_range_raises_and_is_not_followed(bad):
    table, ids = leaf(5, 3), torch.zeros(6, 2, dtype=torch.long)
    ids[4, 1] = bad
    for step in (
        lambda _, at: (None, table[at]),
        lambda _, at: (None, table[:2].scatter_add(1, at[:, None], table[:2, :1])),
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds for dimension"):
            scan(step, None, ids, backend="triton")
        compare(step, None, ids, [table], lengths=[6, 4])


def test_atomic_sums_are_refused_in_deterministic_mode():
    table, ids = leaf(5, 3), torch.zeros(6, 2, dtype=torch.long)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(BackendError, match="not deterministic"):
            compare(lambda _, at: (None, table[at]), None, ids, [table])
        compare(lambda h, at: (h * table[0] + at[:, None], h), leaf(2, 3), ids, [table])
    finally:
        torch.use_deterministic_algorithms(False)
