"""`scan` under `torch.compile`, `torch.export` and ONNX."""

import copy
import gc
from unittest.mock import patch

import pytest
import torch
from torch import nn

from tests.loops.cases import Sloped, by_hand
from tests.ops.rnn.test_onnx import exported
from torchnerv import scan
from torchnerv.errors import FusionWarning
from torchnerv.loops import custom_op, fused

FREE = torch.export.Dim.DYNAMIC
AXES = {"x": {0: FREE, 1: FREE}, "lengths": {0: FREE}, "resets": {0: FREE, 1: FREE}}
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
    with patch.object(fused, "run_kernels", wraps=fused.run_kernels) as kernels:
        for steps, batch, model.rate in [(6, 2, 0.5), (9, 3, 0.25), (40, 5, 0.125)]:
            check(compiled, model, call_of(steps, batch))
    assert kernels.call_count == 3
    gc.collect()
    assert not custom_op._GRAPHS


def test_the_graph_does_not_grow_with_the_length():
    from torch._dynamo.backends.common import aot_autograd

    def nodes(steps):
        graphs = []
        compiler = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
        torch.compile(Model(), fullgraph=True, backend=compiler, dynamic=False)(**call_of(steps, 2))
        return len(graphs[0].graph.nodes)

    assert nodes(5) == nodes(500)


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


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_a_free_time_axis(strict):
    model = Model(reverse=True).eval()
    model.step = lambda carry, x: (carry | {"h": (h := model.cell(x, carry["h"]))}, (h, None))
    module = torch.export.export(
        model, (), call_of(5, 3), dynamic_shapes=AXES, strict=strict
    ).module()
    for call in (call_of(2, 4), call_of(30, 2)):
        torch.testing.assert_close(
            outcome(module, module, call)[:4], outcome(model, model, call)[:4]
        )


@pytest.mark.parametrize("reverse", [False, True])
def test_onnx_has_a_free_time_axis(reverse):
    run = exported(model := Model(reverse=reverse), call_of(5, 3), AXES)
    for call in (call_of(1, 1), call_of(2, 4), call_of(600, 2)):
        torch.testing.assert_close(run(call), model(**call))


def test_onnx_keeps_large_integers_and_takes_a_loop_with_no_carry():
    class Sums(nn.Module):
        def forward(self, x):
            total, sums = scan(lambda c, x: (c + x, c + x), torch.zeros_like(x[:, 0]), x, dim=1)
            return total, sums, scan(lambda _, x: (None, x > 0), None, x)[1]

    run = exported(Sums(), {"x": torch.ones(3, 4, dtype=torch.long)}, {"x": {0: FREE, 1: FREE}})
    x = torch.randint(-(2**59), 2**59, (2, 7))
    torch.testing.assert_close(run({"x": x}), (x.sum(1), x.cumsum(1), x > 0), rtol=0, atol=0)


def test_a_step_with_side_effects_is_exported_unrolled():
    model, call = Model("buffers"), call_of(4, 5, masks=False)
    plain = copy.deepcopy(model)
    with pytest.warns(FusionWarning, match="unrolled"):
        module = torch.export.export(model, (), call).module()
    torch.testing.assert_close(module(**call), plain(**call))
    torch.testing.assert_close(module.norm.running_mean, plain.norm.running_mean)
