"""What only a GPU can show: streams, graphs, waits for the host, and sizes that fill the chip."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import python
from tests.ops.rnn.conftest import on
from tests.rnn_case import Case, assert_same, reference_results, results
from torchnerv.utils.transfer import mirrored

BACKENDS = pytest.mark.parametrize(
    "target", on("cuda", "cudnn", "stepped", "triton"), indirect=True
)
MASKED = Case(
    steps=12, batch=20, inputs=24, layers=2, bidirectional=True, lengths=True, resets=True
)
MASKS = ("lengths", "resets")
SMALL_AND_WIDE = pytest.mark.parametrize("hidden", [32, 256])


def step(gru, call):
    """Forward and backward, with nothing made on the host."""
    output, h_n = gru(**call)
    gradients = torch.autograd.grad(output.square().sum() + h_n.sum(), list(gru.parameters()))
    return dict(enumerate([output.detach(), h_n.detach(), *gradients]))


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [
        (128, 128, 256),
        (50, 50, 512),
        (50, 50, 257),
        (1024, 16, 128),
        (32, 64, 1024),
        (8, 3000, 256),
    ],
)
@BACKENDS
def test_large_sizes_in_tf32(target, reset_after, sizes):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    steps, batch, hidden = sizes
    case = Case(steps, batch, 64, hidden, lengths=True, resets=True, reset_after=reset_after)
    gru, call = target.build(case, torch.float32)
    expected = reference_results(gru, call)
    for _ in range(3):  # a race would not show every time
        assert_same(results(gru, call), expected, torch.float16)  # TF32 has float16's digits


@SMALL_AND_WIDE
@pytest.mark.parametrize("tokens", [False, True])
@BACKENDS
def test_never_waits_for_the_host(target, hidden, tokens):
    gru, call = target.build(replace(MASKED, hidden=hidden, tokens=tokens), torch.float32)
    expected, lengths = step(gru, call), call["lengths"].tolist()
    on_host = call | {"lengths": lengths, "resets": call["resets"].cpu()}
    if target.backend == "cudnn":  # which would wait once for masks that only the GPU has
        call |= {name: mirrored(call[name].cpu(), call["hx"].device) for name in MASKS}
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(gru, call), step(gru, on_host)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for each in found:
        assert_same(each, expected, torch.float32)


@SMALL_AND_WIDE
@BACKENDS
def test_a_cuda_graph_replays_with_new_values(target, hidden):
    case = replace(MASKED, hidden=hidden, resets=target.backend != "cudnn")
    gru, call = target.build(case, torch.float32)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(gru, call)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(gru, call)
    for seed in (1, 2):
        for name, value in target.build(replace(case, seed=seed), torch.float32)[1].items():
            call[name].copy_(value)
        graph.replay()
        assert_same(captured, step(gru, call), torch.float32)


@SMALL_AND_WIDE
@BACKENDS
def test_runs_on_the_current_stream(target, hidden):
    gru, call = target.build(replace(MASKED, hidden=hidden), torch.float32)
    expected, late = step(gru, call), torch.zeros_like(call["hx"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would overtake the copy
        found = step(gru, call | {"hx": late.copy_(call["hx"])})
    torch.cuda.synchronize()
    assert_same(found, expected, torch.float32)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@SMALL_AND_WIDE
@BACKENDS
def test_runs_on_the_tensors_device(target, hidden):
    replace(target, device="cuda:1").check(replace(MASKED, hidden=hidden), torch.float32)


@pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 30e9", reason="needs 30 GB free"
)
@pytest.mark.parametrize("target", on("cuda", "triton"), indirect=True)
@SMALL_AND_WIDE
def test_offsets_past_32_bits(target, hidden):
    steps = 2**31 // (4 * hidden * 4096) + 2
    gru, _ = target.build(Case(1, 1, 8, hidden), torch.bfloat16)
    x = torch.randn(steps, 4096, 8, device="cuda", dtype=torch.bfloat16)
    found = []
    for rows in (x, x[:, -16:].clone()):
        output = gru(rows.requires_grad_())[0]
        (d_x,) = torch.autograd.grad(output, rows, output.detach())
        found.append({"output": output[:, -16:].detach().clone(), "d_x": d_x[:, -16:]})
    assert_same(*found, torch.bfloat16)


@BACKENDS
def test_an_id_out_of_range_is_a_device_assertion(target):
    code = f"""
import torch, torchnerv.nn
gru = torchnerv.nn.GRU(5, 8, backend={target.backend!r}).cuda()
print(gru(torch.tensor([[0, 1], [5, 2]]).cuda())[0].sum().item())
"""
    result = python("-c", code, check=False)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr or "outside [0, 5)" in result.stderr
