"""`scan` under `torch.compile`."""

import copy
import gc
import weakref
from unittest.mock import patch

import pytest
import torch
from torch import nn

from tests.loops.cases import Sloped, by_hand, compare, leaf
from torchnerv import scan
from torchnerv.errors import UserError
from torchnerv.loops.fusing import dispatch, fused, fused_step
from torchnerv.loops.graphs import custom_op
from torchnerv.nn import GRU

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


def slope():
    return 2.0


class Model(nn.Module):
    def __init__(self, effect=None, **options):
        super().__init__()
        self.cell, self.norm, self.calls, self.rate = nn.GRUCell(3, 4), nn.BatchNorm1d(4), 0, 0.5
        self.effect, self.options, self.run = effect, options, scan

    def step(self, carry, x):
        h = self.cell(x, carry["h"]) * self.rate + Sloped.apply(carry["h"], slope) / 4
        if self.effect == "buffers":
            h = self.norm(h)
        elif self.effect == "python":
            self.calls += 1
        elif self.effect == "random":
            h = nn.functional.dropout(h)
        return {"h": h, "on": ~carry["on"]}, (h.view(h.shape[0], 2, 2), None)

    def forward(self, x, lengths=None, resets=None):
        init = {"h": x.new_zeros(x.shape[1], 4), "on": x[0, :, 0] > 0}
        carry, (y, _) = self.run(
            self.step, init, 2 * x, lengths=lengths, resets=resets, **self.options
        )
        return carry["h"], carry["on"], y + 1


def call_of(steps, batch, masks=True):
    own = {"lengths": torch.randint(steps + 1, [batch]), "resets": torch.rand(steps, batch) < 0.2}
    return {"x": torch.randn(steps, batch, 3)} | (own if masks else {})


def outcome(run, model, call):
    torch.manual_seed(0)
    h, on, y = run(**call | {"x": (x := call["x"].clone().requires_grad_())})
    gradients = torch.autograd.grad(h.sum() + y.sin().sum(), [x, *model.cell.parameters()])
    return h, on, y, gradients, dict(model.named_buffers())


def check(run, model, call):
    plain = copy.deepcopy(model)
    plain.run = by_hand
    torch.testing.assert_close(
        outcome(run, model, call), outcome(plain, plain, call), rtol=1e-4, atol=1e-4
    )
    assert model.calls == plain.calls


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_one_graph_runs_the_kernels(compiler):
    model = Model(reverse=True, backend="fused")
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    with patch.object(fused_step, "run_kernels", wraps=fused_step.run_kernels) as kernels:
        for steps, batch, model.rate in [(6, 2, 0.5), (9, 3, 0.25), (40, 5, 0.125)]:
            check(compiled, model, call_of(steps, batch))
    assert kernels.call_count == 3
    gc.collect()
    assert not custom_op._GRAPHS


def collecting(graphs):
    """A compiler that keeps each forward graph."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph.graph) or graph,
        bw_compiler=lambda graph, _: graph,
    )


def operators(graph):
    return len(graph.find_nodes(op="call_function", target=torch.ops.torchnerv.scan.default))


def test_the_graph_does_not_grow_with_the_length():
    compiled = torch.compile(
        Model("buffers"), fullgraph=True, backend=collecting(graphs := []), dynamic=False
    )
    for steps in (5, 500):
        compiled(**call_of(steps, 2))
    assert len(graphs[0].nodes) == len(graphs[1].nodes)


@pytest.mark.parametrize("effect", ["buffers", "python", "random"])
def test_side_effects(effect):
    model = Model(effect)
    compiled = torch.compile(model, fullgraph=effect != "python", backend="aot_eager")
    model.options["backend"] = "stepped"  # whose random numbers are the plain loop's
    check(compiled, model, call_of(5, 6, masks=False))


def test_what_the_loss_does_not_reach_gets_no_gradient():
    used, unused = (torch.randn(3, requires_grad=True) for _ in range(2))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def last(xs):
        return scan(lambda h, x: ((h * used + x).tanh(), h * unused), xs[0], xs)[0]

    last(torch.randn(9, 2, 3)).sum().backward()
    assert (used.grad is None, unused.grad is None) == (False, True)


def test_compiled_under_autocast_and_without_gradients():
    model, call = Model(), call_of(6, 2, masks=False)
    with torch.no_grad(), torch.autocast("cpu"):
        torch.testing.assert_close(
            torch.compile(model, fullgraph=True, backend="aot_eager")(**call), model(**call)
        )


class Writer(nn.Module):
    """It spends a budget, in place, and stops when every row has."""

    def __init__(self, dim=0, **options):
        super().__init__()
        self.cell, self.limit = nn.GRUCell(3, 4), nn.Buffer(torch.tensor(9.0))
        self.dim, self.options, self.run, self.calls = dim, options, scan, 0

    def step(self, carry, x):
        h, spent = carry
        spent += x.detach().abs().sum(1)
        return (h := self.cell(x, h), spent), h.sigmoid()

    def until(self, carry):
        return (carry[1] > self.limit).all()

    def forward(self, x, resets=None):
        init = x.new_zeros(x.shape[1], 4), x.new_zeros(x.shape[1])
        if self.dim:
            x, resets = x.transpose(0, 1), None if resets is None else resets.t()
        options = self.options | {"dim": self.dim, "resets": resets, "until": self.until}
        (h, spent), y = self.run(self.step, init, x, **options)
        return h, spent + (init[1] if resets is None else 0), y * 2


@pytest.mark.parametrize("options", [{}, {"dim": 1, "reverse": True}])
def test_until_has_a_length_that_depends_on_the_data(options):
    model, lengths = Writer(**options), set()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for k, (steps, limit) in enumerate([(40, 9.0), (50, 30.0), (30, 0.0), (6, 99.0)]):
        model.limit.fill_(limit)
        call = {"x": torch.randn(steps, 5, 3)}
        call |= {"resets": torch.rand(steps, 5) < 0.03} if options else {}
        with torch.compiler.set_stance("fail_on_recompile" if k else "default"):
            check(compiled, model, call)
        lengths.add(model(**call)[2].shape[model.dim])
    assert {1, 6} < lengths


def test_until_breaks_a_graph_that_takes_no_such_lengths():
    compiled = torch.compile(model := Writer(), backend=collecting(graphs := []))
    for limit in (9.0, 30.0, 50.0):
        model.limit.fill_(limit)
        check(compiled, model, call_of(40, 5, masks=False))
    known = len(graphs)
    model.limit.fill_(20.0)
    check(compiled, model, call_of(40, 5, masks=False))
    assert len(graphs) == known


def test_until_without_outputs_needs_no_such_length():
    def halved(x):
        return scan(lambda c, _: (c / 2, None), x, length=10**9, until=lambda c: c.max() < 1)[0]

    found = torch.compile(halved, backend=collecting(graphs := []))(torch.tensor([100.0, 4.0]))
    assert (found.tolist(), [*map(operators, graphs)]) == ([100 / 128, 4 / 128], [1])


def test_until_takes_a_count_that_starts_as_a_number():
    def first(xs):
        return scan(lambda n, x: (n + (x.sum() > 0), x), 0, xs, until=lambda n: n == 2)

    xs = torch.tensor([[1.0], [-1.0], [2.0], [3.0], [4.0]])
    count, ys = torch.compile(first, fullgraph=True)(xs)
    assert (count, ys.tolist()) == (2, xs[:3].tolist())


def test_until_is_refused_where_the_step_would_be_unrolled():
    def twice(x):
        z = torch.zeros(3)
        return scan(
            lambda c, x: ((c[0].add_(x), c[1]), None), (z, z), x, until=lambda c: c[1][0] > 2
        )

    with pytest.raises(Exception, match="until, since the step writes") as caught:
        torch.compile(twice, backend="aot_eager")(torch.ones(9, 3))
    assert isinstance(caught.value.inner_exception, UserError)


class Whole(nn.Module):
    """A step with an encoder, a batch norm, two recurrent layers, a buffer and a loss."""

    def __init__(self):
        super().__init__()
        self.cell = nn.ModuleList([nn.LSTM(3, 4, 2), GRU(4, 4, 2), nn.Conv1d(1, 2, 3, padding=1)])
        self.norm, self.mean = nn.BatchNorm1d(3), nn.Buffer(torch.zeros(4))
        self.run, self.calls = scan, 0

    def step(self, carry, x):
        lstm, gru, conv = self.cell
        x = self.norm(nn.functional.max_pool1d(conv(x[:, None]).flatten(1), 2))
        y, first = lstm(x[None], carry[0])
        y, second = gru(y, carry[1])
        self.mean.lerp_(y[0].detach().mean(0), 0.1)
        best = (y[0] - self.mean).topk(2)
        return (first, second), (best.values, nn.functional.cross_entropy(y[0], best.indices[:, 0]))

    def forward(self, x):
        before = self.norm(x[0]).sum(1, keepdim=True).sin()  # which saves the statistics
        h, c, g = (x.new_zeros(2, x.shape[1], 4) for _ in range(3))
        (_, g), (best, losses) = self.run(self.step, ((h, c), g), x)
        return g, losses, best + losses[:, None, None] + before


def test_a_whole_step_is_one_operator():
    compiled = torch.compile(model := Whole(), fullgraph=True, backend=collecting(graphs := []))
    for _ in range(2):
        check(compiled, model, call_of(20, 5, masks=False))
    assert [*map(operators, graphs)] == [1]
    assert not torch._dynamo.config.allow_rnn


def test_gradients_pass_through_writes():
    def run(scan, xs, gain, state):
        def step(h, x):
            y = torch.zeros_like(x)
            y[:, 1:] = x[:, 1:] * gain
            state.mul_(0.5).add_(y)
            return h + state, None

        return scan(step, torch.zeros(2, 3), xs)[0].square().sum() + state.sum()

    xs, gain = torch.randn(6, 2, 3), torch.randn(2, requires_grad=True)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    losses = compiled(scan, xs, gain, torch.ones(2, 3)), run(by_hand, xs, gain, torch.ones(2, 3))
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, gain)) for loss in losses])


def test_a_float_that_changes_may_be_computed_before_the_loop():
    def run(xs, rate):
        decay = 1 - rate
        return scan(lambda h, x: (decay * h + x, h), xs[0], xs)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True)
    for rate in (0.5, 0.2):
        torch.testing.assert_close(compiled(xs := torch.randn(9, 2, 3), rate), run(xs, rate))


def test_an_assignment_by_a_mask_is_fused():
    def step(h, x):
        h, mask = h.clone(), x[:, 0] > 0
        h[mask] = (h[mask] + x[mask]).tanh()
        return h, h

    compiled = torch.compile(scan, fullgraph=True, backend="aot_eager")
    compare(step, leaf(3, 4), leaf(9, 3, 4), run=compiled)


def test_the_compiler_may_overwrite_operands_and_results():
    """The backward pass reads both `2 * xs` and the outputs, whose memory the graph reuses."""

    def run(xs, gain):
        def step(h, x):
            return h + x * gain, torch.fft.rfft(h * x).abs().add(1).rsqrt()

        return (scan(step, xs[0], 2 * xs)[1] + 1).sum(), xs.cos()

    xs, gain = torch.randn(30, 2, 2), torch.randn(2, requires_grad=True)
    losses = torch.compile(run, fullgraph=True)(xs, gain)[0], run(xs, gain)[0]
    torch.testing.assert_close(*[torch.autograd.grad(loss, gain) for loss in losses])


class Normalised(nn.Module):
    """Its step has work that is the same at every step, and a number that may change."""

    def __init__(self, kind):
        super().__init__()
        self.cell, self.norm, self.rate = nn.Linear(3, 3), nn.BatchNorm1d(3), 0.5
        self.kind, self.run, self.calls = kind, scan, 0

    def step(self, carry, x):
        weight = nn.functional.normalize(Sloped.apply(self.cell.weight, slope))
        bias = self.cell.bias * torch.ones(3).mul_(self.cell.bias.detach())
        bias = bias + torch.tensor([1.0, 2.0, 3.0])
        if self.kind == "split":
            x = torch.fft.irfft(torch.fft.rfft(self.norm(x))[:, :2].conj(), 3)
            carry[1].add_(1)
        h = (nn.functional.linear(carry[0], weight, bias) + x * self.rate).tanh()
        return (h, carry[1]), nn.functional.dropout(h) if self.kind == "draws" else h

    def forward(self, x):
        init = x.new_zeros(x.shape[1], 3), x.new_zeros(x.shape[1])
        (h, count), y = self.run(self.step, init, x, backend="fused")
        return h, count, y


@pytest.mark.parametrize(("kind", "compiler"), [("one", "eager"), ("split", "aot_eager")])
def test_later_calls_record_nothing(kind, compiler):
    compiled = torch.compile(
        model := Normalised(kind), fullgraph=True, backend=compiler, dynamic=True
    )
    recorded = []
    for steps, batch, model.rate in [
        (6, 2, 0.5),
        (9, 2, 0.5),
        (9, 5, 0.5),
        (7, 2, 0.5),
        (7, 2, 0.1),
    ]:
        nn.init.normal_(model.cell.weight)
        nn.init.normal_(model.cell.bias)
        with (
            patch.object(dispatch, "record_step", wraps=dispatch.record_step) as records,
            patch.object(fused, "BrokenAssumption", ()),  # which would hide a part that fails
        ):
            check(compiled, model, call_of(steps, batch, masks=False))
        recorded.append(records.called)
    assert recorded == [True, False, True, False, True]


def test_a_seed_gives_every_call_the_same_draws_and_no_call_is_kept_alive():
    compiled = torch.compile(model := Normalised("draws"), fullgraph=True, backend="aot_eager")
    call = call_of(9, 2, masks=False)
    found = [outcome(run, model, call)[:4] for run in (model, compiled, compiled)]
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
    with torch.no_grad():
        compiled(torch.randn(9, 7, 3))
        compiled(x := torch.randn(9, 4, 3))
    memory = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert memory() is None


def test_a_step_on_which_the_compilers_backend_fails_runs_as_without_it():
    table, index = torch.randn(3, 4, requires_grad=True), torch.tensor(1)
    step = lambda h, x: (h := (h * table[index] + x).tanh(), h)  # noqa: E731
    arguments = torch.zeros(2, 4), torch.randn(20, 2, 4)
    compiled = torch.compile(lambda h, xs: scan(step, h, xs), backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), by_hand(step, *arguments))
