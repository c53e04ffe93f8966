"""What only a GPU can show: streams, graphs, waits for the host, and sizes that fill the chip."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads import loops
from tests.compiler.backends.triton.conftest import ON_A_GPU, compare, strategies_used
from tests.compiler.backends.triton.steps import KINDS, cell
from tests.loops.cases import by_hand, leaf, tensors
from torchnerv import scan

pytestmark = [
    pytest.mark.parametrize("device", [ON_A_GPU], indirect=True),
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("error::torchnerv.errors.FusionWarning"),
]
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-9)


class Case:
    """Both passes of a call with lengths and resets, in which nothing is made on the host."""

    def __init__(self, kind, steps=40, batch=35):
        self.step, width, self.weights = cell(kind)
        self.init, self.xs = leaf(batch, width), leaf(steps, batch, width)
        self.masks = {"lengths": torch.randint(steps + 1, [batch])}
        self.masks["resets"] = torch.rand(steps, batch) < 0.1

    def __call__(self, run=scan):
        ys = tensors(run(self.step, self.init, self.xs, **self.masks))
        loss = sum(y.square().sum() for y in ys)
        gradients = torch.autograd.grad(loss, [self.init, self.xs, *self.weights])
        return [*(y.detach() for y in ys), *gradients]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", loops.LOOPS)
def test_a_loop_of_the_benchmark_at_its_own_size(name):
    case = loops.LOOPS[name](steps=40)
    with strategies_used() as used:
        found = [torch.manual_seed(0) and loops.run(scan, case) for _ in range(3)]
    assert used
    expected = found[0] if case.random else loops.run(loops.plain_scan, case)
    for each in found:  # a race would not show every time
        assert_close(each, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_never_waits_for_the_host_once_it_is_checked(kind):
    Case(kind)()
    case = Case(kind, steps=70)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with strategies_used() as used:
            found = case()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(used) == 2
    assert_close(found, case(by_hand))


def test_graphs_serve_other_lengths_and_other_tensors():
    for steps in (40, 37, 40, 5, 130):
        case = Case("graph", steps)
        assert_close(case(), case(by_hand))


def test_a_graph_replays_after_others_are_dropped_and_their_memory_is_released():
    for batch in (*range(30, 36), 35, 33):
        case = Case("graph", batch=batch)
        assert_close(case(), case(by_hand))
        torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's own CUDA graphs do
        torch.cuda.empty_cache()


@pytest.mark.usefixtures("new_kernels")
@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_replays_with_new_values(kind, checked):
    case, side = Case(kind), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        case(scan if checked else by_hand)
    torch.cuda.current_stream().wait_stream(side)
    with strategies_used() as used, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = case()
    assert len(used) == 2 * checked
    for _ in range(2):
        for tensor in (case.xs, case.weights[0]):
            tensor.data.normal_()
        case.masks["lengths"].random_(41)
        graph.replay()
        assert_close(captured, case(by_hand))


@pytest.mark.parametrize("kind", KINDS)
def test_runs_on_the_current_stream(kind):
    case = Case(kind)
    expected, xs = case(), case.xs.detach().clone()
    for _ in range(2):  # the second finds its graphs
        case.xs.data.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)  # a launch on any other stream would overtake the copy
            case.xs.data.copy_(xs)
            found = case()
        torch.cuda.synchronize()
        assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", KINDS)
def test_runs_on_the_tensors_device(kind):
    with torch.device("cuda:1"):
        case = Case(kind)
        assert_close(case(), case(by_hand))


@pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 20e9", reason="needs 20 GB free"
)
def test_offsets_past_32_bits():
    xs = torch.ones(130, 4096, 4096, dtype=torch.uint8)
    _, ys = scan(lambda total, x: (total + x, total), xs[0], xs)
    assert torch.equal(ys[:, -1, -1], torch.arange(1, 131, dtype=torch.uint8))


def test_the_operators_that_torch_has_only_on_a_gpu():
    gain, (mean, variance) = leaf(8, dtype=torch.float32), torch.rand(2, 4) + 0.5

    def step(h, x):
        x = F.batch_norm(x, mean, variance, gain[:4], gain[4:])
        h = F.rms_norm(F.scaled_dot_product_attention(h, x, x), [8], gain)
        return h, h

    init, xs = (leaf(*shape, 4, 5, 8, dtype=torch.float32) for shape in ([3], [6, 3]))
    compare(step, init, xs, [gain])
