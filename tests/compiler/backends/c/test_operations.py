"""Every operation that fuses, in C: on ordinary and on extreme values, and on each dtype."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.backends.c.models import stateless
from tests.compiler.backends.c.running import Case, Exports, compare, tensors
from tests.compiler.frontend.lowering import extremes
from tests.compiler.frontend.lowering import test_operations as entries
from torchnerv import scan
from torchnerv.compiler.ir.primitives import PRIMITIVES

FUNCTIONS = {**extremes.OF_ONE, **extremes.OF_TWO}
PRIMITIVE = [name for name in FUNCTIONS if name in {*PRIMITIVES, "pow", "lt", "le", "eq", "ne"}]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]


def of_entry(name, dtype):
    function = entries.BY_HAND.get(name) or entries.from_schemas(name)
    a, b, w = (
        entries.drawn(*shape, dtype=dtype, positive=name in entries.POSITIVE).detach()
        for shape in ((2, *entries.SHAPE), (2, *entries.SHAPE), (6, 6))
    )
    return stateless(lambda x: entries.tensors(function(*x, w)), (a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_entry_of_the_table(dtype, tmp_path):
    names = (name for name in entries.ON_THE_HOST if name != "_is_any_true")  # a test in Python
    exports = Exports(tmp_path, {name: of_entry(name, dtype) for name in names})
    wrong = []
    for name in exports.cases:
        try:
            exports.check(name, "gcc -std=c99 -O0")
        except AssertionError as error:
            wrong.append(f"{name}: {error}"[:600])
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_primitive_at_extremes_is_right_relative_to_each_result(dtype, tmp_path):
    cases = {}
    for name in PRIMITIVE:
        function, xs = extremes.arguments(name, dtype)
        if len(xs) == 1:
            xs = [torch.cat([xs[0][:, 0], torch.linspace(-85, 85, 3000), torch.randn(3000)])]
        xs = [x.reshape(1, -1) for x in xs]
        cases[name] = stateless(lambda xs, function=function: function(*xs), xs)
    exports, rtol = Exports(tmp_path, cases), 1e-5 if dtype == torch.float32 else 1e-12
    for toolchain in ("gcc", "clang, sanitized, plain"):
        for name, ((found,), _) in exports.outputs(toolchain).items():
            (expected,) = exports.expected[name]
            close = found.isclose(expected, rtol, 1e-37, equal_nan=True)
            assert close.all(), (name, [x[~close] for x in (*cases[name].xs, found, expected)])


def test_tanh_and_sigmoid_stay_within_their_bounds(tmp_path):
    x = torch.linspace(5, 20, 2**19)[None]
    exports = Exports(
        tmp_path, {"all": stateless(lambda x: (x.tanh(), x.sigmoid(), (x / 2).erf()), x)}
    )
    for toolchain in ("gcc", "g++, plain"):
        assert all(y.max() == 1 for y in exports.outputs(toolchain)["all"][0])


def of_integers(dtype):
    def step(total, x):
        total = (total + x) * x
        ys = total > x, total / 2, torch.maximum(total, x), total.amin(1), total == total, ~x
        if dtype != torch.bool:
            ys += (-x, x.abs(), total // (x | 1), total % (x | 1), (total * 0.75).to(torch.int8))
        return total, [y.int() if y.dtype == torch.int64 else y for y in ys]

    xs = torch.randint(-128, 128, (14, 1, 19)).to(dtype)
    return Case(step, xs[0], xs)


def test_integers_wrap_around_as_in_torch(tmp_path):
    exports = Exports(tmp_path, {dtype: of_integers(dtype) for dtype in INTEGERS})
    assert not any(exports.check(dtype, "gcc, sanitized") for dtype in INTEGERS)


def test_of_repeated_positions_the_last_is_written(tmp_path):
    xs = torch.randint(4, (6, 1, 9)), torch.randn(6, 1, 9)
    compare(tmp_path, stateless(lambda x: torch.ones(1, 5).scatter(1, *x), xs))


@pytest.mark.parametrize("size", [17, 100, 1000])
def test_ties_are_broken_as_in_torch(size, tmp_path):
    def function(x):
        return x.argsort(), *(x.topk(k, sorted=s)[1] for k in (2, size // 2) for s in (True, False))

    ramp = torch.arange(size)
    rows = torch.randint(3, [size]), ramp // 4, -ramp // 4, ramp.minimum(size - 1 - ramp), 0 * ramp
    x = torch.stack(rows)[:, None].float()
    x[0, 0, :3] = torch.tensor([torch.nan, -0.0, -torch.inf])
    compare(tmp_path, stateless(function, x), "gcc, sanitized")


def test_a_long_sum_keeps_its_digits(tmp_path):
    case = stateless(lambda x: x.square().sum(), torch.rand(2, 100_000))
    compare(tmp_path, case._replace(tolerance=2e-6), "g++, plain")


SPECTRA = {
    **{f"{n} samples": lambda x, n=n: torch.fft.rfft(x[:, :n]).abs() for n in (1, 2, 4, 8, 512)},
    "parts": lambda x: (z := torch.fft.rfft(x, 32, norm="ortho")).real ** 2 + z.imag,
    "as real": lambda x: torch.view_as_real(torch.fft.rfft(x.view(16, 32), dim=0)[1:]),
    "scaled": lambda x: (2 * torch.fft.rfft(x[:, :20], 32, norm="forward") / 3).abs(),
    "angle": lambda x: torch.fft.rfft(x[:, :16]).angle(),
    "float64": lambda x: torch.fft.rfft(x.double()).abs(),
    "stft": lambda x: torch.stft(
        x, 64, 32, window=torch.hann_window(64), return_complex=True
    ).abs(),
}


def test_spectra(tmp_path):
    cases = {name: stateless(f, torch.randn(3, 1, 512)) for name, f in SPECTRA.items()}
    exports = Exports(tmp_path, cases)
    assert not any(map(exports.check, cases))


def test_an_index_out_of_range_touches_no_other_memory_and_is_counted(tmp_path):
    table = torch.randn(5, 3)

    def step(h, ids):
        return h.scatter_add(1, ids[None], F.embedding(ids, table)[:, :1]), table[ids] + h.sum()

    exports = Exports(tmp_path, {"ids": Case(step, torch.zeros(1, 5), torch.zeros(5, 1).long())})
    ids = torch.tensor([4, 5, -(2**31), 2**31 - 1, 2], dtype=torch.int32)
    (tmp_path / "inputs").write_bytes(ids.numpy().tobytes())
    (found,), faults = exports.outputs("gcc, sanitized")["ids"]
    expected = scan(step, torch.zeros(1, 5), ids.clamp(0, 4).long()[:, None], backend="stepped")[1]
    torch.testing.assert_close([found], tensors(expected))
    assert faults == 3


def test_an_integer_that_does_not_fit_its_output_is_counted(tmp_path):
    case = stateless(lambda x: x * 2**20, torch.tensor([1, 2**11, -(2**11), 2**12]))
    assert Exports(tmp_path, {"large": case}).check("large") == 2
