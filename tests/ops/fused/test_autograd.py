"""Fused cycles among PyTorch's other machinery."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.nn.network.graphs import assert_same, results, with_backend
from tests.operations import Operations
from tests.ops.fused.cases import Cell, call_of, check, looped, plain
from torchnerv.nn import Network
from torchnerv.nn.network.fusion import FEWEST_TURNS


def is_fused(net, steps):
    with Operations() as seen:
        net(torch.randn(steps, 2, 3).double())
    return not seen.products


def test_auto_fuses_all_but_the_shortest_calls():
    net = looped(plain, backend="auto")
    assert [is_fused(net, FEWEST_TURNS + more) for more in (-1, 0)] == [False, True]
    assert is_fused(with_backend(net, "fused"), 1)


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
        check(net)
    check(net)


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
    net.eval()
    with pytest.raises(RuntimeError, match="have changed since the forward pass"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_torch_compile(backend):
    net = looped(plain, backend=backend)
    call = call_of(net)
    found = results(net, call, torch.compile(net, backend="aot_eager"))
    assert_same(found, results(with_backend(net, "reference"), call))


@pytest.mark.gpu
@pytest.mark.parametrize("delay", [-1, -2, 1])
@pytest.mark.parametrize("resets", [False, True])
def test_a_call_without_lengths_is_captured_in_a_cuda_graph(delay, resets):
    net = looped(plain, delay=delay, backend="auto", fill=0.5).cuda()
    assert "the kernels run on the CPU" in net.plan()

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
