"""Convolution and pooling on a cycle, against torch.

Drawn options run in the interpreter, which compiles nothing. A few of each kind run as kernels.
"""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.compiler.backends.interpreting import InterpretingBackend
from tests.loops.cases import (
    compare,
    divided_as,
    leaf,
    never_taking_over,
    tensors,
    vectors_across_rows,
)
from torchnerv import explain, scan
from torchnerv.compiler.backends import registry
from torchnerv.compiler.backends.cpu.kernel import CpuKernel
from torchnerv.errors import BackendError


def on_a_cycle(
    function, shape, weights=(), backend="fused", xs=None, dtype=torch.float64, **options
):
    """Compare a loop whose carry goes through `function`, and is then scaled by what comes out."""
    if xs is None:
        xs = leaf(2, *shape, dtype=dtype)

    def step(h, x):
        ys = tensors(function(h + x))
        total = ys[0].nan_to_num(0, 0, 0).flatten(1).mean(1).tanh()
        return h * total.view(-1, *[1] * (len(shape) - 1)), ys

    init = torch.zeros(shape, dtype=dtype, requires_grad=True)
    with patch.dict(registry.BACKENDS, interpreter=InterpretingBackend), never_taking_over():
        compare(step, init, xs, weights, backend, **options)


def runs_in_torch(function, shape):
    try:
        return tensors(function(torch.zeros(shape, dtype=torch.float64)))[0].numel() > 0
    except RuntimeError:
        return False


def each_axis(data, rank, *ranges):
    return [data.draw(st.tuples(*[st.integers(*ends)] * rank)) for ends in ranges]


def drawn_convolution(data, backend, dtype=torch.float64):
    rank, transposed = data.draw(st.sampled_from([2, 1, 2, 3])), data.draw(st.booleans())
    groups, ins, outs = (data.draw(st.integers(1, most)) for most in (3, 4, 4))
    sizes, taps, padding, dilation = each_axis(data, rank, (1, 9), (1, 4), (0, 3), (1, 2))
    (stride,) = each_axis(data, rank, (1, data.draw(st.sampled_from([1, 3]))))
    sizes = *sizes[:-1], sizes[-1] + data.draw(st.sampled_from([0, 11]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [data.draw(st.integers(0, n - 1)) for n in stride]
    sides = (groups * ins, outs) if transposed else (groups * outs, ins)
    weight = leaf(*sides, *taps, dtype=dtype)
    bias = leaf(groups * outs, dtype=dtype) if data.draw(st.booleans()) else None
    operator = getattr(F, f"conv{'_transpose' if transposed else ''}{rank}d")

    def function(x):
        return operator(
            x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype), **options
        )

    assume(runs_in_torch(function, shape := (2, groups * ins, *sizes)))
    on_a_cycle(function, shape, [weight, bias], backend, dtype=dtype)


@settings(max_examples=45)
@given(st.data())
def test_drawn_convolutions(data):
    drawn_convolution(data, "interpreter")


def with_ties(*shape):
    """Return few different values, among which are infinities and NaN."""
    values = torch.tensor([0, 1, 1, 2, -1, -torch.inf, -torch.inf, torch.inf, torch.nan])
    return values.double()[torch.randint(torch.randint(5, 10, ()), shape)].requires_grad_()


def drawn_pooling(data, backend):
    rank = data.draw(st.sampled_from([2, 1, 2, 3]))
    kind = data.draw(st.sampled_from(["max", "avg", "adaptive_max", "adaptive_avg"]))
    sizes, taps, stride, dilation = each_axis(data, rank, (3, 9), (1, 4), (1, 3), (1, 2))
    options = {"return_indices": True} if "max" in kind else {}
    if "adaptive" not in kind:
        options |= {"stride": stride, "ceil_mode": data.draw(st.booleans())}
        options["padding"] = [data.draw(st.integers(0, n // 2)) for n in taps]
    if kind == "max":
        options["dilation"] = dilation
    if kind == "avg":
        options["count_include_pad"] = data.draw(st.booleans())
    if kind == "avg" and rank > 1:
        options["divisor_override"] = data.draw(st.sampled_from([None, None, 5]))

    def function(x):
        return getattr(F, f"{kind}_pool{rank}d")(x, taps, **options)

    assume(runs_in_torch(function, shape := (2, 3, *sizes)))
    on_a_cycle(function, shape, backend=backend, xs=with_ties(2, *shape))


@settings(max_examples=55)
@given(st.data())
def test_drawn_poolings(data):
    drawn_pooling(data, "interpreter")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_modes(mode, rank):
    taps = (4, 1, 3)[:rank]
    layer = getattr(nn, f"Conv{rank}d")(2, 3, taps, padding="same", padding_mode=mode).double()
    on_a_cycle(layer, (2, 2, *(5, 3, 4)[:rank]), layer.parameters(), "interpreter")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("options", [{"scale_factor": 2}, {"scale_factor": 3.0}, {"size": 12}])
def test_upsampling(options, rank):
    on_a_cycle(lambda x: F.interpolate(x, **options), (2, 2, *(4, 3, 6)[:rank]), (), "interpreter")


@pytest.mark.parametrize("scale", [2.2, 1.5, 41])
def test_upsampling_that_is_no_plain_repetition_is_left_to_torch(scale):
    """2.2 gives the size that 2 gives, and torch rounds 41 times the 41st part to less than 1."""

    def step(h, x):
        return (y := F.interpolate(h + x, scale_factor=scale))[..., -4:].tanh(), y

    with nullcontext() if scale == 2.2 else pytest.raises(BackendError, match="upsample"):
        compare(step, leaf(3, 2, 4), leaf(4, 3, 2, 4))


def mixed(dtype):
    """Return a function that has each form of a convolution and of a tile, and its weights."""
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 9, 3, padding=1),
            nn.Conv2d(4, 6, (2, 3), stride=2, padding=(0, 2), dilation=(2, 1), groups=2),
            nn.Conv2d(4, 4, (3, 5), groups=4, bias=False),
            nn.Conv2d(4, 5, (5, 14)),
            nn.ConvTranspose2d(4, 3, 4, stride=2, padding=1),
        ]
    ).to(dtype)
    return lambda x: [layer(x) for layer in layers], layers.parameters()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_convolutions_as_kernels(dtype):
    function, weights = mixed(dtype)
    with divided_as(1, 2, 2, 2):
        options = {"xs": leaf(5, 3, 4, 5, 15, dtype=dtype), "lengths": [5, 0, 3], "reverse": True}
        on_a_cycle(function, (3, 4, 5, 15), weights, dtype=dtype, **options)


def pooled(x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(x, 2),
        F.avg_pool2d(x, (2, 4), (1, 3), 1, count_include_pad=False),
        F.adaptive_max_pool2d(x, (2, 4), return_indices=True),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pooling_as_kernels(dtype):
    xs = torch.cat([with_ties(1, 2, 2, 5, 19).detach() for _ in range(6)]).to(dtype)
    on_a_cycle(pooled, xs.shape[1:], xs=xs.requires_grad_(), dtype=dtype)


@pytest.mark.parametrize(("backend", "narrow"), [("fused", True), ("triton", False)])
def test_across_rows_and_in_triton(backend, narrow):
    layer = nn.Conv2d(2, 2, 2, stride=(1, 2), padding=1).double()
    with vectors_across_rows(narrow):
        function = lambda x: F.max_pool2d(layer(x), 2, 1, return_indices=True)  # noqa: E731
        on_a_cycle(function, (2, 2, 3, 4), layer.parameters(), backend)


def test_a_filter_that_is_computed():
    scale, weight = leaf(3, 1, 1), leaf(3, 3, 3)

    def function(x):
        own = x[:, :, :3].softmax(2)  # each row's filters for itself, with the rows as groups
        shifted = F.conv1d(x.reshape(1, 6, 9), own.reshape(6, 1, 3), groups=6).view(2, 3, 7)
        return shifted, F.conv1d(x, scale * F.normalize(weight))

    on_a_cycle(function, (2, 3, 9), [scale, weight])


def test_an_image_without_a_batch():
    layer = nn.Conv2d(2, 2, 3, padding=1).double()

    def step(h, x):
        return (h := F.max_pool2d(layer(h + x), 3, 1, 1)), h

    with patch.dict(registry.BACKENDS, interpreter=InterpretingBackend):
        compare(step, leaf(2, 4, 5), leaf(3, 2, 4, 5), layer.parameters(), "interpreter")


def test_second_derivatives():
    layer = nn.Conv2d(8, 8, 3, padding=1).double()
    function = lambda x: F.avg_pool2d(layer(x).tanh(), 3, 2)  # noqa: E731
    on_a_cycle(function, (2, 8, 8, 16), layer.parameters(), "interpreter", order=2)


def test_the_code_does_not_grow_with_the_image_and_no_window_is_kept():
    layer, kernels, made = nn.Conv2d(8, 8, 5, padding=2), [], CpuKernel.__init__

    def noted(kernel, *args):
        made(kernel, *args)
        kernels.append(kernel)

    with patch.object(CpuKernel, "__init__", noted), patch.object(CpuKernel, "__call__"):
        for side in (32, 128):
            image = torch.zeros(2, 8, side, side)
            last, _ = scan(lambda h, _: (layer(h), None), image, length=3, backend="fused")
            last.sum().backward()
            assert kernels[-1].tape_bytes < 1.5 * image[0].nbytes
    lines = [kernel.source.count("\n") for kernel in kernels]
    assert len(lines) == 4
    assert lines[:2] == lines[2:]


@pytest.mark.parametrize(
    ("rows", "channels", "side", "way"), [(4, 8, 16, "fused"), (1, 128, 32, "stepped")]
)
def test_auto_leaves_a_large_one_to_torch_if_threads_would_idle(rows, channels, side, way):
    layer, image = nn.Conv2d(channels, channels, 3, 1, 1), torch.zeros(rows, channels, side, side)
    with patch.object(torch, "get_num_threads", return_value=4):
        assert explain(lambda h, _: (layer(h).tanh(), None), image, length=50).startswith(way)
