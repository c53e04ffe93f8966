"""`export_c` as its user meets it: the files, their names, the refusals and the check."""

import inspect
import re
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
import snntorch
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from spikingjelly.activation_based import neuron
from torch import nn

from tests.compiler.backends.c.models import binary_images, stateless
from tests.compiler.backends.c.running import WARNINGS, Case, Exports, compare, require
from tests.loops.random_steps import random_cell
from torchnerv import export_c, fuse, scan
from torchnerv.compiler.backends.c import library, memory
from torchnerv.errors import UserError
from torchnerv.nn import GRU, Conv2d, Linear, pack_binary
from torchnerv.serialization import c, c_check

ROW = torch.zeros(1, 8)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decay(h, x):
    return (h := (0.5 * h + x).tanh()), h


def printed(folder, header, body, *sources, compiler="gcc"):
    require(compiler)
    (folder / "main.c").write_text(
        f'#include <stdio.h>\n#include "{header}"\nint main(void) {{ {body} }}\n'
    )
    subprocess.run([compiler, "-std=c99", *WARNINGS.split(), "main.c", *sources, "-lm"], check=True)
    return subprocess.check_output(["./a.out"])


def test_the_declarations_follow_the_leaves(tmp_path):
    @dataclass
    class Frame:
        ids: torch.Tensor
        pixels: torch.Tensor

    def step(_, x):
        return None, {"*/ loud": x.ids > 0, "b": (x.pixels.double(), None, x.ids)}

    export_c(
        step, None, Frame(torch.tensor([1]), torch.zeros(1, 2, 3, dtype=torch.uint8)), "out/amp.c"
    )
    header = (tmp_path / "out" / "amp.h").read_text()
    assert "void amp_reset(amp_state *state);" in header
    pointers = "const int32_t *x0, const uint8_t *x1, uint8_t *y0, double *y1, int32_t *y2"
    assert f"void amp_process(amp_state *state, {pointers}, size_t frames);" in header
    assert "x1: uint8_t [frames][1][2][3], which is read as the step's x.pixels" in header
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["amp.c", "amp.h"]


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("my amp-2.0", "my_amp_2_0"),
        ("3band", "model_3band"),
        ("größe", "gr_e"),
        ("音", "model"),
        ("main", "main"),
        ("stdio", "stdio"),
        ("-o", "o"),
    ],
)
def test_any_file_name_gives_names_that_compile(stem, name, tmp_path):
    export_c(decay, ROW, ROW, f"{stem}.c")
    assert f"void {name}_reset(" in (tmp_path / f"{stem}.h").read_text()


@pytest.mark.parametrize("path", ["amp.h", "amp", 'a"b.c', "a\nb.c", "a\\b.c", "a??/.c", "a??=.c"])
def test_a_path_that_cannot_serve_is_refused(path, tmp_path):
    with pytest.raises(UserError, match=r"must end in \.c|cannot include"):
        export_c(decay, ROW, ROW, path)
    assert not [*tmp_path.iterdir()]


HOSTILE = [
    '"; evil(); "',
    "*/ x /*",
    "a\\",
    "??/",
    "line\n#error",
    "\x017",
    "@reset $ %s",
    "año🙂",
    "",
]


@settings(max_examples=3)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=20))
def test_names_stay_text(tmp_path, texts):
    names = [*HOSTILE, *texts]
    facts = {
        "classes": names,
        "sample_rate": np.float32(44100.5),
        "latency": "*/ @x",
        "note": names[0],
    }
    export_c(decay, ROW, ROW, "amp.c", metadata=facts, check=False)
    body = """for (int k = 0; k < AMP_CLASSES_COUNT; ++k) printf("%s%c", amp_classes[k], 0);
        printf("%s%c%s%c%.1f", AMP_NOTE, 0, AMP_LATENCY, 0, AMP_SAMPLE_RATE);"""
    found = printed(tmp_path, "amp.h", body, "amp.c").decode().split("\0")
    assert found == [*names, names[0], "*/ @x", "44100.5"]


@pytest.mark.parametrize(
    "metadata",
    [
        {"a b": 1},
        {"state": ["a"]},
        {"tanh_8": ["a"]},
        {"lanes": 1},
        {"x": []},
        {"x": float("nan")},
        {"x": None},
        {"a": ["x"], "a_count": 2},
    ],
    ids=str,
)
def test_metadata_that_c_cannot_have_is_refused(metadata):
    with pytest.raises(UserError, match="metadata"):
        export_c(decay, ROW, ROW, "amp.c", metadata=metadata)


def test_a_buffer_may_be_processed_in_place(tmp_path):
    def step(_, x):
        return None, torch.cat([x[:, 3:] * 2, x[:, :3]], 1) + x.flip(1)

    export_c(step, None, ROW, "amp.c")
    body = """float x[16]; amp_state state; amp_reset(&state);
        for (int k = 0; k < 16; ++k) x[k] = (float)k;
        amp_process(&state, x, x, 2);
        for (int k = 0; k < 16; ++k) printf("%g ", x[k]);"""
    found = [*map(float, printed(tmp_path, "amp.h", body, "amp.c").split())]
    assert found == step(None, torch.arange(16.0).view(2, 8))[1].flatten().tolist()


def branching(h, x):
    if (h + x).sum() > 100:  # here
        h = h * 0
    return h + x, h


def drawing(h, x):
    return h + torch.randn_like(x), h  # here


def unknown(h, x):
    return h, torch.special.i0e(x)  # here


def reading(h, x):
    return h * float(x.sum()), h  # here


def odd_spectrum(h, x):
    return h, torch.fft.rfft(x, 12).abs()  # here


def complex_work(h, x):
    return h, torch.fft.irfft(torch.fft.rfft(x))  # here


def complex_result(h, x):
    return h, torch.fft.rfft(x)  # here


def written_spectrum(h, x):
    (z := torch.fft.rfft(x)).real[:, 0] = 0  # here
    return h, z.abs()


def scaled_in_place(h, x):
    real = (z := torch.fft.rfft(x)).real
    z.mul_(2)  # here
    return h, real


LONG = nn.LSTM(1, 4)


def long_block(h, x):
    return h, LONG(x.repeat(1, 8).view(64, 1, 1))[0]  # here


DROPPING = GRU(8, 8, 2, dropout=0.5)


def training(h, x):
    return h, DROPPING(x[None])[0]  # here


def ending_early(h, x):
    return scan(lambda h, _: (h + x, None), h, length=5, until=lambda h: h.sum() < 1)  # here


REFUSED = {
    branching: "tests a tensor's value in Python",
    drawing: "draws random numbers",
    unknown: "special_i0e",
    reading: "data-dependent control flow",
    odd_spectrum: "12 samples, which is no power of two",
    complex_work: "_fft_c2r",
    complex_result: "returns complex numbers",
    written_spectrum: "writes to a spectrum",
    scaled_in_place: "writes to a spectrum",
    long_block: "over 16 steps at once",
    training: r"draws random numbers.*eval\(\)",
    ending_early: "tests a tensor's value in Python",
}


@pytest.mark.parametrize("step", REFUSED, ids=lambda step: step.__name__)
def test_a_refusal_has_the_users_line_and_leaves_the_files(step, tmp_path):
    (tmp_path / "amp.c").write_text("old")
    lines, first = inspect.getsourcelines(step)
    line = first + next(k for k, text in enumerate(lines) if "# here" in text)
    with pytest.raises(UserError, match=REFUSED[step]) as refusal:
        export_c(step, ROW, ROW, "amp.c")
    assert f"test_c.py:{line}." in str(refusal.value)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"amp.c": "old"}


def test_side_effects_are_refused_and_undone():
    seen = []
    with pytest.raises(UserError, match="changes an attribute or an object"):
        export_c(lambda h, x: (h, seen.append(x)), ROW, ROW, "amp.c")
    assert not seen


def test_too_many_weights_are_refused(monkeypatch):
    monkeypatch.setattr(c, "MAX_WEIGHT_BYTES", 1000)
    with pytest.raises(UserError, match="the weights take 2,304 bytes"):
        export_c(lambda _, x, layer=nn.Linear(8, 64): (None, layer(x)), None, ROW, "amp.c")  # noqa: B008


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.last = nn.Buffer(torch.full([1, 8], 2.0)), 0.25

    def forward(self, x):
        self.total += x
        self.last = 0.5 * self.last + self.total.tanh()
        return self.last


KEEPING_STATE = {
    "snnTorch": lambda: snntorch.Leaky(0.9, init_hidden=True),
    "SpikingJelly": lambda: neuron.LIFNode(1.5, v_reset=-0.5),
    "buffers": Counting,
    "batch norm": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2)),
}


@pytest.mark.parametrize("name", KEEPING_STATE)
def test_state_in_attributes_starts_as_the_step_would(name, tmp_path):
    """A first export, with its check, must also leave no mark on the layer."""
    case, fresh = (stateless(KEEPING_STATE[name](), torch.randn(30, 1, 8) * 2) for _ in range(2))
    export_c(case.step, None, ROW, "checked.c")
    exports = Exports(tmp_path, {name: case})
    exports.check(name)
    with torch.no_grad():
        expected = scan(fresh.step, None, case.xs, backend="stepped")[1]
    torch.testing.assert_close(exports.expected[name], [expected])


STARTING_FROM_THE_INPUT = {
    "smoothing": (lambda x: x, lambda h, x: (h := 0.9 * h + 0.1 * x, h)),
    "onsets": (lambda x: x, lambda h, x: (x * 1, (x - h).abs() > 5)),
    "maximum": (lambda x: x, lambda h, x: (h := h.maximum(x), h)),
    "delay": (
        lambda x: F.pad(x, (400, 0)),
        lambda h, x: (torch.cat([h[:, 8:], x], 1), h[:, :8]),
    ),
    "in place": (lambda x: F.pad(x, (8, 0)), lambda h, x: (h.mul_(0.5), h[:, :8] + x)),
}


@pytest.mark.parametrize("example", [0, 1])
@pytest.mark.parametrize("name", STARTING_FROM_THE_INPUT)
def test_a_start_that_cannot_be_known_is_refused(name, example):
    first, step = STARTING_FROM_THE_INPUT[name]

    class Lazy:
        state = None

        def __call__(self, _, x):
            self.state, y = step(first(x) if self.state is None else self.state, x)
            return None, y

    with pytest.raises(UserError, match="Pass all state in init"):
        export_c(Lazy(), None, ROW + example, "amp.c", check=False)


def test_a_fused_model_exports_without_a_warning(recwarn):
    export_c(stateless(fuse(Counting()), None).step, None, ROW, "amp.c")
    assert not recwarn.list


def test_numbers_in_init_and_a_carry_that_widens(tmp_path):
    def step(carry, x):
        level, count, exact = 0.5 * carry[0] + x, carry[1] + 1, carry[2] + x.double()
        return (level, count, exact), (level * count, exact)

    compare(tmp_path, Case(step, (1.5, 0, ROW + 1), torch.randn(9, 1, 8)))


def test_steps_that_only_a_dry_run_could_trip_over(tmp_path):
    counting = Counting()

    def expanded(h, x):
        return (h + x).relu_().mean(1, keepdim=True).expand(1, 8), h + x

    steps = {
        "an expanded carry": expanded,
        "a written carry beside attributes": lambda h, x: (h.add_(counting(x)), h * 1),
        "gradients on": lambda h, x: (h, torch.distributions.Categorical(logits=x).probs),
    }
    xs = torch.randn(5, 1, 8)
    exports = Exports(tmp_path, {name: Case(step, ROW, xs) for name, step in steps.items()})
    assert not any(map(exports.check, steps))


def weight_bytes(header):
    return int(re.search(r"Weights: (\d+)", header)[1])


@pytest.mark.parametrize("binary_input", [False, True])
@pytest.mark.parametrize("pack", [pack_binary, lambda layer: layer])
def test_binary_weights_stay_bits(pack, binary_input, tmp_path):
    options = {"binary": True, "binary_input": binary_input}
    cases = {
        "linear": stateless(pack(Linear(256, 64, **options)), torch.randn(2, 1, 256)),
        "one output": stateless(pack(Linear(256, 1, **options)), torch.randn(2, 1, 256)),
        "convolution": stateless(
            pack(Conv2d(64, 32, 3, padding=1, **options)), torch.randn(2, 1, 64, 5, 5)
        ),
    }
    exports = Exports(tmp_path, cases)
    for name, (filters, depth) in zip(cases, [(64, 256), (1, 256), (32, 576)], strict=True):
        exports.check(name)
        assert weight_bytes(exports.header(name)) <= filters * (depth / 8 + 8)
        assert ("count_ones" in exports.source(name)) == (binary_input and filters > 1)


@settings(max_examples=6)
@given(st.data())
def test_any_binary_convolution(tmp_path_factory, data):
    def drawn(*choices):
        return data.draw(st.sampled_from(choices))

    cases = {}
    for k in range(4):
        groups, size = drawn(1, 1, 2), (drawn(1, 2, 3), drawn(1, 3))
        sizes = groups * drawn(1, 5, 28, 32, 70), groups * drawn(1, 3, 7, 16, 35), size, drawn(1, 2)
        options = {"binary": True, "binary_input": drawn(True, True, False)}
        layer = Conv2d(
            *sizes,
            drawn(0, 1),
            drawn(1, 2),
            groups,
            padding_mode=drawn("zeros", "reflect"),
            **options,
        )
        x = F.relu(torch.randn(2, 1, layer.in_channels, drawn(5, 6), drawn(5, 9)))
        cases[k] = stateless(pack_binary(layer), x)
    exports = Exports(tmp_path_factory.mktemp("binary"), cases)
    assert not any(map(exports.check, cases))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_random_cells(dtype, tmp_path):
    cases = {}
    for seed in range(16):
        net = random_cell(seed).to(dtype)
        net.backend = "auto"
        if state := net.initial_state(1):
            xs = torch.randn(12, 1, 1, *net._inputs["x"][0], dtype=dtype)
            cases[seed] = Case(lambda state, x, net=net: net(x, state)[::-1], state, xs)
    exports = Exports(tmp_path, cases)
    assert len(cases) > 8
    assert not any(map(exports.check, cases))


def test_large_arrays_lie_in_the_state(tmp_path):
    net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 1, 3))
    exports = Exports(tmp_path, {"net": stateless(net, torch.randn(2, 1, 1, 40, 40))})
    exports.check("net")
    state, stack = (
        int(re.search(rf"{what}: (\d+)", exports.header("net"))[1]) for what in ("State", "Stack")
    )
    assert stack < 1.1 * memory.MOST_STACK < state


def with_a_fault(monkeypatch, name, right, wrong):
    sections = library._sections()
    assert right in sections[name]
    monkeypatch.setitem(sections, name, sections[name].replace(right, wrong))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [("0.14f", "the C is not the step: in 9 of 9"), ("oops", "cannot compile.*oops")],
)
def test_the_check_refuses_wrong_code(wrong, cause, tmp_path, monkeypatch):
    require("cc")
    with_a_fault(monkeypatch, "tanh_$", "0.133839771f", wrong)
    with pytest.raises(UserError, match=cause):
        export_c(decay, ROW, ROW, "amp.c")
    assert not [*tmp_path.iterdir()]
    export_c(decay, ROW, ROW, "amp.c", check=False)
    monkeypatch.setenv("PATH", "")
    export_c(decay, ROW, ROW, "amp.c")


def test_the_check_allows_a_rare_flip_but_no_wrong_bits(monkeypatch):
    require("cc")
    step, _, xs, *_ = binary_images()
    difference, calls = c_check.difference, iter(range(100))
    with monkeypatch.context() as patch:
        patch.setattr(
            c_check, "difference", lambda *pair: difference(*pair) + (next(calls) % 9 == 4)
        )
        export_c(step, None, xs[0], "net.c")
        with pytest.raises(UserError, match="in 1 of 9 trials"):  # which makes no choices
            export_c(decay, ROW, ROW, "amp.c")
    with_a_fault(monkeypatch, "pack_$", "value != 0.0f", "value == value")
    with pytest.raises(UserError, match="the C is not the step"):
        export_c(step, None, xs[0], "net.c")
