"""Fused cycles among PyTorch's other machinery."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loops.cases import Cell, call_of, check, looped, plain
from tests.nn.network.graphs import assert_same, results, with_backend
from torchnerv.loops.auto import costs, history
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.nn import Concat, GRUCell, Network


def kernel_calls(net, *arguments, **options):
    with patch.object(FusedStep, "run", autospec=True, side_effect=FusedStep.run) as run:
        net(*arguments, **options)
    return run.call_count


def is_fused(net, steps):
    return bool(kernel_calls(net, torch.randn(steps, 2, 3).double()))


def test_auto_fuses_all_but_the_shortest_calls():
    net = looped(plain, backend="auto")
    assert [is_fused(net, steps) for steps in (costs.FEWEST_STEPS - 1, 100)] == [False, True]
    assert is_fused(with_backend(net, "fused"), costs.FEWEST_STEPS - 1)


@pytest.mark.parametrize("delay", [-1, 1])
def test_second_derivatives(delay):
    net = looped(plain, delay=delay, fill=0.5)
    call = call_of(net, lengths=True, resets=True)

    def penalised():
        leaves = [call["inputs"]["x"], *call["state"].values(), *net.parameters()]
        outputs, state = net(**call)
        loss = sum(value.square().sum() for value in (outputs | state).values())
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    found = penalised()
    with_backend(net, "reference")
    assert_same(found, penalised())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_from_the_first_call(reentrant):
    net, x = looped(plain), torch.randn(6, 2, 3).double().requires_grad_()
    checkpoint(lambda x: net(x)[0]["h"], x, use_reentrant=reentrant).sum().backward()
    leaves = [x, *net.parameters()]
    expected = torch.autograd.grad(with_backend(net, "reference")(x)[0]["h"].sum(), leaves)
    assert_same([leaf.grad for leaf in leaves], list(expected))


def test_repeated_and_batched_backward():
    net, x = looped(plain), torch.randn(3, 2, 3).double()

    def jacobian(vectorize):
        return torch.autograd.functional.jacobian(lambda x: net(x)[0]["h"], x, vectorize=vectorize)

    found = [jacobian(False), jacobian(True)]
    with_backend(net, "reference")
    assert_same(found, [jacobian(False)] * 2)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    net = looped(plain)
    loss = net(**call_of(net))[0]["h"].sum()
    nn.init.zeros_(net.layers["h"].mix.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_may_be_changed_in_place():
    net = looped(plain)
    call = call_of(net)

    def doubled(**call):
        outputs, state = net(**call)
        return {"h": outputs["h"].mul_(2)}, state

    found = results(net, call, doubled)
    assert_same(found, results(with_backend(net, "reference"), call, doubled))


def test_other_weights_through_functional_call():
    net, x = looped(plain), torch.randn(6, 2, 3).double()
    weights = {name: torch.randn_like(p).requires_grad_() for name, p in net.named_parameters()}

    def gradients():
        loss = torch.func.functional_call(net, weights, x)[0]["h"].sum()
        return torch.autograd.grad(loss, list(weights.values()))

    found = gradients()
    with_backend(net, "reference")
    assert_same(found, gradients())


def test_a_parametrized_weight_also_while_it_is_cached():
    net = looped(plain)
    nn.utils.parametrizations.weight_norm(net.layers["h"].mix)
    with nn.utils.parametrize.cached():
        assert "fused, with" in net.plan()
        found = results(net, call := call_of(net))
    assert_same(found, results(with_backend(net, "reference"), call))
    check(with_backend(net, "fused"))


def test_a_state_that_the_loss_ignores_passes_no_gradient():
    def step(cell, x, h, r):
        return (x + cell.mix(h)).tanh(), r + (cell.gain * h * (h > 0)).sqrt()

    layers, sizes = {"c": Cell(step)}, {"c.0": 3, "c.1": 3}
    connections = {"c": ["x", "c.0@-1", "c.1@-1"]}
    net = Network({"x": 3}, layers, connections, list(sizes), sizes, backend="fused").double()
    x = torch.randn(6, 2, 3).double().requires_grad_()

    def gradients():
        return torch.autograd.grad(
            net(x)[0]["c.0"].sum(), [x, *net.parameters()], allow_unused=True
        )

    found = gradients()
    assert found[1] is None
    with_backend(net, "reference")
    assert_same(found, gradients())


def test_changes_between_the_passes():
    net = looped(plain, unused=torch.zeros(1))
    call = call_of(net, resets=True)
    x = call["inputs"]["x"]
    loss = net(**call)[0]["h"].sum()
    net.layers["h"].unused += 1
    call["resets"].logical_not_()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    assert_same(torch.autograd.grad(loss, x, create_graph=True)[0], first)
    net.layers["h"].function = None
    assert_same(torch.autograd.grad(loss, x, create_graph=True)[0], first)


@pytest.mark.parametrize(
    ("backend", "lengths"), [("auto", False), ("fused", False), ("stepped", False), ("auto", True)]
)
def test_torch_compile(backend, lengths):
    torch.compiler.reset()
    net = looped(plain)
    call = call_of(net, lengths=lengths, resets=True)
    net.backend = backend
    found = results(net, call, torch.compile(net, backend="aot_eager", fullgraph=not lengths))
    assert_same(found, results(with_backend(net, "reference"), call))


def test_torch_compile_does_not_unroll_a_cycle_that_has_a_kernel():
    def nodes(steps):
        torch.compiler.reset()
        graphs = []
        net = looped(plain, backend="auto")
        torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)(
            **call_of(net, steps)
        )
        return [len(graph.graph.nodes) for graph in graphs]

    assert nodes(10) == nodes(100)


@pytest.mark.parametrize("delay", [-1, -2, 1, 3])
@pytest.mark.parametrize("lengths", [False, True])
def test_the_stepped_loop_goes_on_from_the_recorded_steps(delay, lengths, monkeypatch):
    monkeypatch.setattr(history, "_is_passed_over", lambda *_: False)

    def logging(cell, x):
        cell.log.append(len(x))
        return x.tanh()

    layers = {"join": Concat(), "mix": nn.Linear(6, 3), "h": Cell(logging, log=[])}
    connections = {"join": ["x", f"h@{delay:+}"], "mix": "join", "h": "mix"}
    net = Network({"x": 3}, layers, connections, "h").double()
    call, log = call_of(net, 14, 4, lengths, resets=True), layers["h"].log
    log.clear()
    found = results(net, call)
    assert sum(log) == (call["lengths"].sum() if lengths else 14 * 4)
    assert_same(found, results(with_backend(net, "reference"), call))


@pytest.mark.parametrize("delay", [-1, 1])
def test_a_step_that_reads_its_rows_where_they_differ(delay):
    net = looped(lambda c, x, h: plain(c, x, h.view(len(h), -1)), delay=delay)
    check(net, call_of(net, 9, 5, lengths=True))
    net = looped(lambda c, x, h: plain(c, x, h) / len(h), delay=delay)
    check(net)
    check(net, call_of(net, 9, 5, lengths=True))
    check(with_backend(net, "auto"), call_of(net, 90, 5, lengths=True))


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (plain, 1),
        (lambda c, x, h: plain(c, x, h.view(len(h), -1)), 1),
        (lambda c, x, h: plain(c, x, h) / len(h), 3),
        (lambda c, x, h: plain(c, x - x.mean(0), h), None),
        (lambda c, x, h: plain(c, x, h - h.mean(0)), None),
    ],
)
def test_lengths_take_one_kernel_unless_the_padding_would_count(function, calls):
    net = looped(function, backend="auto" if calls is None else "fused")
    call = call_of(net, 30, 4, resets=True) | {"lengths": torch.tensor([9, 30, 20, 30])}
    assert calls is None or kernel_calls(net, **call) == calls
    check(net, call)


@pytest.mark.filterwarnings("error")
def test_a_cycle_that_is_not_fused_gives_no_warning():
    net = looped(lambda c, x, h: x + h / (1 + h.abs().max().item()), backend="auto")
    check(net, call_of(net, 20))


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell, GRUCell])
def test_ready_made_cells(kind):
    ports = ["c.0", "c.1"] if kind is nn.LSTMCell else ["c"]
    sources = {"c": ["x", *(f"{port}@-1" for port in ports)]}
    net = Network({"x": 3}, {"c": kind(3, 4)}, sources, ports, backend="fused").double()
    assert "fused, with 1 product in the loop, 1 before it" in net.plan()
    check(net, call_of(net, lengths=True))


@pytest.mark.gpu
@pytest.mark.parametrize("delay", [-1, -2, 1])
@pytest.mark.parametrize("resets", [False, True])
def test_a_call_without_lengths_is_captured_in_a_cuda_graph(delay, resets):
    net = looped(plain, delay=delay, backend="auto", fill=0.5).cuda()
    assert "a tensor is on cuda" in net.plan()

    def drawn():
        call = call_of(net, resets=True)
        return [call["inputs"]["x"], call["resets"].cuda(), *call["state"].values()]

    def both_ways(x, mask, *past):
        state = dict(zip(net.state_shapes(1), past, strict=True))
        outputs, state = net(x, state, resets=mask if resets else None)
        found = [outputs["h"], *state.values()]
        leaves = [x, *past, *net.parameters()]
        gradients = torch.autograd.grad(sum(value.square().sum() for value in found), leaves)
        return [value.detach() for value in (*found, *gradients)]

    static, graph, side = drawn(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        both_ways(*static)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = both_ways(*static)
    fresh = drawn()
    for tensor, values in zip(static, fresh, strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    with_backend(net, "reference")
    assert_same(captured, both_ways(*fresh))
