"""The packed convolution's ways against its reference, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.backends.cpu.processors import NARROWER
from tests.helpers import threads
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.ops.binary import dispatch, reference, unpacked
from torchnerv.ops.binary.cpu import launch
from torchnerv.ops.binary.reference import Window


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


windows = st.builds(Window, pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(1, 3))


def case(window, batch=2, channels=5, filters=3, extra=(2, 3), dtype=torch.float64):
    size = [
        d * (k - 1) + 1 + e for k, d, e in zip(window.kernel, window.dilation, extra, strict=True)
    ]
    x = torch.randn(batch, channels * window.groups, *size, dtype=dtype)
    bits = reference.pack(torch.randn(filters * window.groups, channels, *window.kernel))
    return x, bits, *torch.randn(2, filters * window.groups, dtype=dtype), window


def test_the_format():
    weight = -torch.ones(2, 20, 1, 2)
    weight[0, 0, 0, 0] = weight[1, 9, 0, 0] = weight[1, 13, 0, 1] = 0.5
    weight[0, 1, 0, 0] = 0
    bits = reference.pack(weight)
    assert bits.tolist() == [[[1, 0, 0, 0], [0, 2, 0, 0]], [[0, 0, 0, 0], [2, 0, 0, 0]]]
    x, (scale, bias) = torch.randn(1, 20, 3, 3), torch.randn(2, 2)
    expected = F.conv2d(x, torch.where(weight > 0, 1, -1) * scale.view(2, 1, 1, 1), bias)
    window = Window((1, 2), (1, 1), (0, 0), (1, 1), 1)
    torch.testing.assert_close(reference.conv2d(x, bits, scale, bias, window), expected)


@settings(max_examples=150)
@given(
    windows,
    st.integers(0, 3),
    st.sampled_from([1, 3, 8, 33]),
    st.sampled_from([1, 7, 16, 70, 131]),
    pairs(0, 6),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.sampled_from([1, 2, 5]),
)
def test_every_way_equals_the_reference(window, batch, channels, filters, extra, layout, count):
    x, *rest = case(window, batch, channels, filters, extra)
    x, expected = x.contiguous(memory_format=layout), reference.conv2d(x, *rest)
    with threads(count), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_LEAST_WORK", 1)
        for way in (launch, unpacked, dispatch):
            torch.testing.assert_close(way.conv2d(x, *rest), expected, rtol=1e-11, atol=1e-11)
        # float32 has a kernel of its own on AVX-512. With small integers it is exact.
        x, scale, bias = ((4 * tensor).round() for tensor in (x, *rest[1:3]))
        found = launch.conv2d(x.float(), rest[0], scale.float(), bias.float(), window)
        assert torch.equal(found.double(), reference.conv2d(x, rest[0], scale, bias, window))


@settings(max_examples=60)
@given(
    st.builds(Window, pairs(2, 4), pairs(1, 2), pairs(0, 3), pairs(1, 2), st.integers(1, 2)),
    st.integers(1, 5),
    st.sampled_from([32, 64]),
    st.sampled_from([1, 40, 131]),
    pairs(0, 24),
    st.sampled_from([1, 2, 5]),
)
def test_taps_that_share_their_tables(window, batch, channels, filters, extra, count):
    """That is on AVX-512, for channels that fill whole words. With small integers it is exact."""
    x, bits, scale, bias, _ = case(window, batch, channels, filters, extra)
    x, scale, bias = ((4 * tensor).round() for tensor in (x, scale, bias))
    with threads(count):
        found = launch.conv2d(x.float(), bits, scale.float(), bias.float(), window)
    assert torch.equal(found.double(), reference.conv2d(x, bits, scale, bias, window))


@pytest.mark.parametrize(
    "window",
    [Window((3, 3), (1, 1), (1, 1), (1, 1), 1), Window((1, 2), (2, 1), (0, 3), (1, 2), 2)],
)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("processor", [target.CPU, *NARROWER], ids=lambda processor: processor.name)
def test_each_vector_width(processor, dtype, limit, window, monkeypatch):
    monkeypatch.setattr(target, "CPU", processor)
    x, bits, scale, bias, _ = given = case(window, 2, 37, 75, (9, 8), dtype)
    expected = reference.conv2d(x.double(), bits, scale.double(), bias.double(), window)
    assert (launch.conv2d(*given) - expected).abs().max() < limit * expected.abs().max()


def test_a_nan_reaches_only_the_pixels_that_see_it():
    x, *rest = case(Window((3, 3), (1, 1), (1, 1), (1, 1), 1), extra=(6, 6))
    x[1, 2, 8, 8] = torch.nan
    found = launch.conv2d(x[..., ::2], *rest)
    torch.testing.assert_close(found, reference.conv2d(x[..., ::2], *rest), equal_nan=True)
    assert found.isnan().sum() == 4 * 3


def test_gradients_reach_the_input():
    x, *rest = case(Window((3, 3), (1, 1), (1, 1), (1, 1), 1), filters=64)
    found, expected = (
        torch.autograd.grad(way.conv2d(x.requires_grad_(), *rest).square().sum(), x)
        for way in (dispatch, reference)
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.func.grad(lambda x: dispatch.conv2d(x, *rest).square().sum())(x), expected[0]
    )


def test_the_operator_checks_its_tensors():
    x, bits, scale, bias, _ = case(Window((3, 3), (1, 1), (1, 1), (1, 1), 1))
    operator, sizes = torch.ops.torchnerv.packed_conv2d, [3, 3, 1, 1, 1, 1, 1, 1]
    torch.library.opcheck(operator, (x, bits, scale, bias, sizes, 1))
    with pytest.raises(ValueError, match="bits must be"):
        operator(x, bits[:1], scale, bias, sizes, 1)
    with pytest.raises(ValueError, match="do not fit"):
        operator(x, bits, scale, bias, [9, 9, *sizes[2:]], 1)
    with pytest.raises(ValueError, match=r"must be torch\.float32 or torch\.float64"):
        operator(x.half(), bits, scale.half(), bias.half(), sizes, 1)
