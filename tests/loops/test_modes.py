"""`scan` among PyTorch's other machinery."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loops.cases import Cell, Sloped, as_step, by_hand, compare, leaf, looped, plain
from torchnerv import explain, scan

pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")
MASKS = {"lengths": torch.tensor([6, 0, 4]), "resets": torch.arange(18).view(6, 3) % 5 == 0}


@pytest.fixture
def cell():
    return Cell(
        lambda c, x, h: Sloped.apply(c.norm(plain(c, x, h)), lambda: 2.0), norm=nn.LayerNorm(3)
    ).double()


@pytest.mark.parametrize("options", [{}, MASKS, MASKS | {"reverse": True}])
def test_higher_derivatives(cell, options):
    compare(as_step(cell), leaf(3, 3), leaf(6, 3, 3), cell.parameters(), order=2, **options)


def test_repeated_and_batched_backward(cell):
    def jacobian(run, vectorize):
        function = partial(run, as_step(cell), h, backend="fused")
        return torch.autograd.functional.jacobian(function, xs, vectorize=vectorize)

    h, xs = leaf(2, 3), leaf(3, 2, 3)
    torch.testing.assert_close(
        [jacobian(scan, v) for v in (False, True)], [jacobian(by_hand, False)] * 2
    )


def test_what_the_backward_pass_does_not_read_may_change():
    xs, h = leaf(6, 2, 3), torch.zeros(2, 3).double()
    own = xs * 1
    loss = scan(lambda h, x: ((h + x).tanh(), None), h, own, backend="fused")[0].sum()
    expected = torch.autograd.grad(loss, xs, retain_graph=True)
    own.zero_(), h.add_(1)
    torch.testing.assert_close(torch.autograd.grad(loss, xs), expected)


def test_autocast():
    step, h, xs = as_step(nn.RNNCell(3, 3)), torch.zeros(2, 3), leaf(30, 2, 3, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert "autocast" in explain(step, h, xs)
        torch.testing.assert_close(scan(step, h, xs), by_hand(step, h, xs), rtol=0, atol=0)


def test_torch_func():
    step, h, xs = as_step(Cell(plain).double()), leaf(2, 3), leaf(4, 30, 2, 3)

    def transformed(run):
        gradients = torch.vmap(torch.func.grad(lambda x: run(step, h, x)[1].sum()))(xs)
        return gradients, torch.func.jvp(lambda x: run(step, h, x), (xs[0],), (xs[1],))

    torch.testing.assert_close(transformed(scan), transformed(by_hand))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.RNNCell])
def test_without_gradients(mode, kind):
    step = as_step(kind(3, 3).double())
    with mode():
        compare(step, torch.zeros(3, 3).double(), torch.randn(6, 3, 3).double(), **MASKS)


@pytest.mark.parametrize("backend", ["auto", "fused"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_it(cell, reentrant, backend):
    h, xs = torch.zeros(2, 3).double(), leaf(60, 2, 3)
    checkpoint(partial(scan, as_step(cell), h, backend=backend), xs, use_reentrant=reentrant)[
        1
    ].sum().backward()
    leaves = [xs, *cell.parameters()]
    expected = torch.autograd.grad(by_hand(as_step(cell), h, xs)[1].sum(), leaves)
    torch.testing.assert_close([x.grad for x in leaves], list(expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_within_a_step(cell, reentrant):
    h, xs, found = leaf(2, 3), leaf(60, 2, 3), []
    for run in (scan, by_hand):
        run(as_step(partial(checkpoint, cell, use_reentrant=reentrant)), h, xs)[1].sum().backward()
        found.append([x.grad for x in (xs, *cell.parameters())])
        cell.zero_grad()
        xs.grad = None
    torch.testing.assert_close(*found)


def test_a_scan_or_a_network_within_a_step(cell):
    net = looped(plain, backend="auto")

    def step(h, x):
        h, inner = scan(as_step(cell), h, x, dim=1)
        return h, net(inner.transpose(0, 1))[0]["h"][-1]

    compare(step, leaf(2, 3), leaf(6, 2, 5, 3), [*cell.parameters(), *net.parameters()])


def test_threads(cell):
    def run(batch):
        compare(as_step(cell), leaf(batch, 3), leaf(40, batch, 3), cell.parameters(), reverse=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [2, 3, 4, 5] * 3))


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.run = nn.GRUCell(32, 32).double(), run

    def forward(self, xs):
        return self.run(as_step(self.cell), torch.zeros_like(xs[0]), xs, backend="fused")[1].sum()


def train_on_a_rank(rank, file, xs, expected):
    torch.distributed.init_process_group("gloo", f"file://{file}", world_size=2, rank=rank)
    model = nn.parallel.DistributedDataParallel(Model(scan))
    for _ in range(2):
        model.zero_grad()
        model(xs[:, rank::2]).backward()
    torch.testing.assert_close([2 * p.grad for p in model.parameters()], list(expected))


def test_ddp(tmp_path):
    xs, model = torch.randn(9, 4, 32).double(), Model(by_hand)
    expected = torch.autograd.grad(model(xs), list(model.parameters()))
    arguments = tmp_path / "store", xs, expected
    torch.multiprocessing.start_processes(train_on_a_rank, arguments, 2, start_method="forkserver")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_after_a_call_on_several_threads():
    model, xs, threads = Model(scan), torch.randn(50, 16, 32).double(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = model(xs)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: torch.testing.assert_close(model(xs), expected)
        )
        child.start()
        child.join(120)
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0
