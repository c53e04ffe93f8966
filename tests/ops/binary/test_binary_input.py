"""The packed convolution of signs. Its sums are whole numbers, so every way agrees exactly."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from tests.compiler.backends.cpu.processors import NARROWER
from tests.helpers import threads
from tests.ops.binary.test_conv2d import case, pairs, windows
from torchnerv import scan
from torchnerv.compiler.backends.cpu.primitives import memory, target
from torchnerv.ops.binary import dispatch, reference, unpacked
from torchnerv.ops.binary.cpu import counters, launch
from torchnerv.ops.binary.reference import Window
from torchnerv.utils.operators import plain_operations

SAME = Window((3, 3), (1, 1), (1, 1), (1, 1), 1)
POINT = Window((1, 1), (1, 1), (0, 0), (1, 1), 1)
LAYOUTS = [torch.contiguous_format, torch.channels_last]
DTYPES = [torch.float32, torch.float64]
OPERATOR = torch.ops.torchnerv.packed_conv2d_of_signs.default

PROCESSORS = [
    target.CPU,
    *NARROWER,
    *(
        target.Processor(target.CPU.triple, name, f"+{feature}")
        for name, feature in [("core2", "ssse3"), ("sandybridge", "avx")]
        if target.CPU.has(feature)
    ),
]
if target.CPU.has("avx512bw"):
    PROCESSORS.append(target.Processor(target.CPU.triple, "skylake-avx512", "+avx512f,+avx512bw"))
each_processor = pytest.mark.parametrize("processor", PROCESSORS, ids=lambda own: own.name)


@contextmanager
def fenced():
    """Give kernels dirty memory, and check that they write nothing beside it."""
    blocks, fence = [], 4096

    def empty(shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        blocks.append(torch.full([size + 2 * fence], 0xA5, dtype=torch.uint8))
        return blocks[-1][fence:-fence].view(dtype).view(shape)

    with patch.multiple(memory, empty=empty, borrow=lambda size: empty([size], torch.uint8)):
        yield
    assert all((block[:fence] == 0xA5).all() and (block[-fence:] == 0xA5).all() for block in blocks)


def check_kernel(x, *rest, count=1):
    """Run it in both layouts, on as many threads as it can use."""
    expected = reference.conv2d(x, *rest, True)
    plan = launch._plan.__wrapped__
    with threads(count), patch.multiple(launch, _LEAST_WORK=1, _plan=plan), fenced():
        for layout in LAYOUTS:
            found = launch.conv2d(x, *rest, True, layout == torch.contiguous_format)
            assert torch.equal(found, expected)
            assert found.is_contiguous(memory_format=layout)


def operators_of(*arguments):
    graph = make_fx(lambda *tensors: dispatch.conv2d(*tensors, arguments[4], True))(*arguments[:4])
    return {node.target for node in graph.graph.nodes}


def test_the_definition():
    x = torch.tensor([2.0, 0.0, -0.0, torch.nan, 1e-30, -torch.inf, torch.inf]).view(1, 1, 1, 7)
    bits = reference.pack(torch.tensor([1.0, -1.0, 1.0]).view(1, 1, 1, 3))
    scale, bias = torch.tensor([0.1]), torch.tensor([0.3])
    window = Window((1, 3), (1, 1), (0, 1), (1, 1), 1)
    expected = torch.tensor([-2.0, 1, -1, 1, -3, 3, -2]) * scale + bias
    for way in (reference, unpacked, launch, dispatch):
        assert torch.equal(way.conv2d(x, bits, scale, bias, window, True).flatten(), expected)


@settings(max_examples=200)
@given(
    windows,
    st.integers(0, 3),
    st.sampled_from([1, 3, 8, 31, 32, 33, 64, 100]),
    st.sampled_from([1, 7, 16, 24, 70, 131]),
    pairs(0, 18),
    st.sampled_from(DTYPES),
    st.sampled_from(LAYOUTS),
    st.sampled_from([1, 2, 5]),
)
def test_every_way_equals_the_reference(
    window, batch, channels, filters, extra, dtype, layout, count
):
    x, *rest = case(window, batch, channels, filters, extra, dtype)
    x = x.round().contiguous(memory_format=layout)
    check_kernel(x, *rest, count=count)
    for way in (unpacked, dispatch):
        assert torch.equal(way.conv2d(x, *rest, True), reference.conv2d(x, *rest, True))


@settings(max_examples=60)
@given(
    st.builds(Window, pairs(1, 3), pairs(1, 7), pairs(0, 9), pairs(1, 5), st.integers(1, 2)),
    st.integers(1, 9),
    pairs(0, 40),
    st.integers(1, 4),
)
def test_bands_that_start_and_end_anywhere(window, batch, extra, count):
    """Strides skip input, and some windows lie wholly in the padding."""
    with patch.object(launch, "_MOST_BAND", 1):
        check_kernel(*case(window, batch, 5, 3, extra), count=count)


@pytest.mark.parametrize("dtype", DTYPES)
@each_processor
def test_each_processor(processor, dtype, monkeypatch):
    monkeypatch.setattr(target, "CPU", processor)
    for window in SAME, Window((2, 3), (2, 1), (0, 3), (1, 2), 2):
        x, *rest = case(window, 2, 101, 139, (9, 17), dtype)
        x[0, :5, 1, 1] = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf])
        check_kernel(x, *rest, count=2)


@each_processor
def test_a_row_that_differs_from_a_filter_in_every_bit(processor, monkeypatch):
    """No running total overflows, in 8 bits or in 16."""
    monkeypatch.setattr(target, "CPU", processor)
    x = torch.randn(1, 70_001, 1, 1)
    bits = reference.pack(torch.cat([-x, x]))
    found = launch.conv2d(x, bits, torch.ones(2), torch.zeros(2), POINT, True)
    assert found.flatten().tolist() == [-70_001, 70_001]


@pytest.mark.parametrize(
    ("features", "kind"),
    [
        ("+avx,+avx2,+avx512f,+avx512bw,+avx512vpopcntdq", counters.Words),
        ("+avx,+avx2,+avx512f,+avx512bw", counters.Nibbles),
        ("+avx,+avx2", counters.Nibbles),
        ("+ssse3,+avx", counters.Bytes),
        ("", counters.Bytes),
    ],
)
def test_a_counter_needs_only_what_the_processor_has(features, kind):
    assert type(counters.counter_for(target.Processor("x86_64", "generic", features))) is kind


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("rows", [1, 2, 3, 200])
def test_rows_of_a_linear_layer(rows, count):
    check_kernel(*case(POINT, rows, 3136, 250, (0, 0), torch.float32), count=count)


def test_a_long_signal():
    window = Window((1, 5), (1, 1), (0, 128), (1, 64), 1)
    check_kernel(*case(window, 2, 12, 20, (0, 5000), torch.float32), count=2)


def test_each_call_reads_the_weights_anew():
    """The bits that fill a filter's last word change too, and still count nothing."""
    x, bits, scale, bias, _ = case(SAME, channels=37, filters=20)
    bias.zero_()
    before = dispatch.conv2d(x, bits, scale, bias, SAME, True)
    bits.data.bitwise_not_()
    assert torch.equal(dispatch.conv2d(x, bits, scale, bias, SAME, True), -before)


def test_inputs_with_gaps():
    x, *rest = case(SAME, 3, 40, 20, (9, 9))
    for view in x[::2, :, 1:, ::2], x.transpose(2, 3), x[:1, :, :1].expand(2, -1, 4, -1):
        assert torch.equal(dispatch.conv2d(view, *rest, True), reference.conv2d(view, *rest, True))


def test_what_takes_the_kernel():
    x, bits, scale, bias, _ = usual = case(SAME, channels=8)
    assert OPERATOR in operators_of(*usual)
    assert OPERATOR not in operators_of(x.bfloat16(), bits, scale.bfloat16(), bias.bfloat16(), SAME)
    depthwise = SAME._replace(groups=32)
    assert OPERATOR in operators_of(*case(depthwise, 1, 1, 1))
    assert OPERATOR not in operators_of(*case(depthwise, 1, 1, 1, (30, 30)))
    with plain_operations():
        assert OPERATOR not in operators_of(*usual)
    assert OPERATOR in operators_of(*usual)


def test_the_gradient_passes_where_the_input_is_small():
    x, bits, scale, _, _ = given = case(SAME)
    x[0, :, 0, 0] = torch.tensor([1, -1, 1.001, torch.inf, torch.nan])
    output = dispatch.conv2d(x.requires_grad_(), *given[1:], True)
    assert torch.equal(output, launch.conv2d(*given, True))
    cotangent, weight = torch.randn_like(output), reference.unpack(bits, scale, 5, (3, 3))
    expected = F.conv_transpose2d(cotangent, weight, padding=1) * (x.abs() <= 1)
    torch.testing.assert_close(torch.autograd.grad(output, x, cotangent)[0], expected)
    _, pull = torch.func.vjp(lambda x: dispatch.conv2d(x, *given[1:], True), x.detach())
    torch.testing.assert_close(pull(cotangent)[0], expected)


def test_every_gradient_of_the_kernel_is_that_of_the_reference():
    x, bits, scale, bias, _ = case(SAME)
    leaves = [tensor.requires_grad_() for tensor in (x, scale, bias)]

    def gradients(way):
        output = way.conv2d(x, bits, scale, bias, SAME, True)
        first = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(own.square().sum() for own in first), leaves)

    torch.testing.assert_close(gradients(dispatch), gradients(reference))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compile_and_export(layout):
    x, *rest = case(SAME, 3, 8, 20, dtype=torch.float32)
    x, other = (y.contiguous(memory_format=layout) for y in (x, torch.randn(5, 8, 9, 7)))

    class Layer(torch.nn.Module):
        def forward(self, x):
            return dispatch.conv2d(x, *rest, True)

    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Layer(), (x,), dynamic_shapes=[sizes])
    assert OPERATOR in {node.target for node in program.graph.nodes}
    for way in compiled, program.module():
        for input in x, other:
            assert torch.equal(found := way(input), reference.conv2d(input, *rest, True))
            assert found.is_contiguous(memory_format=layout)
        leaf = other.clone().requires_grad_()  # which the example did not
        outputs = way(leaf), reference.conv2d(leaf, *rest, True)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in outputs))


@pytest.mark.parametrize("learns", [False, True])
def test_in_a_fused_loop(learns):
    h, *rest = case(POINT, 2, 8, 8, (0, 0))
    xs = torch.randn(6, *h.shape, dtype=h.dtype, requires_grad=learns)

    def last(way, backend):
        def step(h, x):
            return way.conv2d(h + x, *rest, True).tanh(), None

        return scan(step, h, xs, backend=backend)[0]

    found, expected = last(dispatch, "fused"), last(reference, "stepped")
    torch.testing.assert_close(found, expected)
    if learns:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), xs) for y in (found, expected)))


def test_the_operator_checks_its_arguments():
    x, bits, scale, bias, _ = case(SAME)
    sizes = [3, 3, 1, 1, 1, 1, 1, 1]
    for contiguous in False, True:
        torch.library.opcheck(
            OPERATOR, (x.requires_grad_(contiguous), bits, scale, bias, sizes, 1, contiguous)
        )
    with pytest.raises(ValueError, match="bits must be"):
        OPERATOR(x, bits[:1], scale, bias, sizes, 1, True)
    with pytest.raises(ValueError, match="the input must be"):
        OPERATOR(x[0], bits, scale, bias, sizes, 1, True)
    with pytest.raises(ValueError, match="no negative padding"):
        OPERATOR(x, bits, scale, bias, [3, 3, 1, 1, -1, 0, 1, 1], 1, True)
