"""What the passes over time cost, and what `plan` says of them."""

from collections import Counter

import pytest
import torch
from torch import nn

from tests.loops.cases import call_of, check
from tests.nn.network.graphs import (
    assert_same,
    elman,
    random_call,
    random_network,
    results,
    with_backend,
)
from tests.operations import Operations
from torchnerv.nn import GRU, Add, Concat, DuplicateLayer, Network, OneHot, Split


def comb(delay, backend="stepped"):
    """y = x + y@delay + y one step in the same direction"""
    sources = ["x", f"y@{delay:+}", f"y@{delay // abs(delay):+}"]
    return Network({"x": 64}, {"y": Add()}, {"y": sources}, "y", backend=backend)


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_cost_of_a_step_does_not_grow_with_its_delay(sign):
    def allocated(delay, steps):
        net, x = comb(sign * delay), torch.zeros(steps, 1, 64, requires_grad=True)
        with Operations() as seen:
            net(x)[0]["y"].sum().backward()
        return seen.bytes

    near, far = (allocated(delay, 300) - allocated(delay, 200) for delay in (50, 65_536))
    assert far <= near


@pytest.mark.parametrize("delay", [-50, 50])
def test_a_long_delay_is_fused_in_blocks(delay):
    net = comb(delay, "fused").double()
    check(
        net,
        call_of(net, 120, 3, lengths=True, resets=False) | {"resets": torch.rand(120, 3) < 0.01},
    )


@pytest.mark.parametrize("kind", ["gru", "linear", "concat", "cycle"])
def test_one_hot_rows_are_never_built(kind):
    size = 10_000
    layers, connections = {"hot": OneHot(size), "join": Concat()}, {"hot": "ids", "y": "hot"}
    layers["y"] = (
        GRU(size, 1, backend="reference")
        if kind == "gru"
        else nn.Linear(size + (kind != "linear"), 1)
    )
    connections["join"] = (
        ["y@-1" if kind == "cycle" else "x", "hot"] if kind in ("concat", "cycle") else "x"
    )
    connections["y"] = "join" if kind in ("concat", "cycle") else "hot"
    net = Network({"ids": None, "x": 1}, layers, connections, "y")
    inputs = {"ids": torch.randint(size, (20, 5), dtype=torch.int16), "x": torch.zeros(20, 5, 1)}
    with Operations() as seen:
        net(inputs)
    assert seen.bytes < 4 * size * 10  # of the 100 rows
    assert "looks up ids" in net.plan()
    with pytest.raises(IndexError, match=f"token id {size} "):
        net(inputs | {"ids": inputs["ids"].fill_(size)})


def test_fan_out_allocates_nothing():
    layers = {"copy": DuplicateLayer(3), "a": nn.Identity(), "b": nn.Identity(), "halves": Split(2)}
    connections = {"copy": "x", "a": "copy.0", "b": "x", "halves": "copy.2"}
    net = Network({"x": 8}, layers, connections, ["a", "b", "copy.1", "halves.0", "x"]).eval()
    x = torch.randn(50, 4, 8, requires_grad=True)
    with Operations() as seen:
        outputs, _ = net(x)
    assert seen.bytes == 0
    assert {output.data_ptr() for output in outputs.values()} == {x.data_ptr()}
    sum(output.sum() for output in outputs.values()).backward()
    assert x.grad[0, 0].tolist() == [5] * 4 + [4] * 4


def test_a_delayed_source_is_made_once_for_all_its_readers():
    def allocated(readers):
        names = [f"n{i}" for i in range(readers)]
        net = Network(
            {"x": 8}, {n: nn.Identity() for n in names}, dict.fromkeys(names, "x@-1"), names
        )
        x = torch.zeros(50, 4, 8)
        with Operations() as seen:
            net(x)
        return seen.bytes

    assert allocated(1) == allocated(5)


@pytest.mark.parametrize("lengths", [False, True])
def test_allocation_is_linear_in_time(lengths):
    def allocated(steps):
        x = torch.zeros(steps, 2, 3, requires_grad=True)
        with Operations() as seen:
            net(x, lengths=[steps // 2, steps] if lengths else None)[0]["h"].sum().backward()
        return seen.bytes

    net = elman()
    assert allocated(200) < 11 * allocated(20)


def test_a_hooked_or_replaced_layer_is_called():
    net, calls = elman().double(), Counter()
    call = {"inputs": {"x": torch.randn(6, 2, 3).double().requires_grad_()}}
    expected = results(net, call)
    for name in ("join", "mix"):
        hook = net.layers[name].register_forward_hook(lambda *_, name=name: calls.update([name]))
        assert_same(results(net, call), expected)
        hook.remove()
    assert calls == {"join": 6, "mix": 6}
    net.layers["h"] = nn.ReLU(inplace=True)
    assert net(**call)[0]["h"].min() == 0


def test_one_hot_rows_are_built_for_a_hook_or_a_parametrization():
    layers = {"hot": OneHot(5), "y": nn.Linear(5, 2)}
    net, seen = Network({"ids": None}, layers, {"hot": "ids", "y": "hot"}, "y"), []
    assert "never built: hot" in net.plan()
    with layers["y"].register_forward_hook(lambda _, rows, __: seen.append(rows[0].shape)):
        net(torch.zeros(4, 3, dtype=torch.long))
    assert seen == [(12, 5)]
    nn.utils.parametrizations.weight_norm(layers["y"])
    assert "never built" not in net.plan()


def test_plan_and_mermaid():
    layers = {
        "front": nn.Linear(3, 3),
        "join": Concat(),
        "mix": nn.Linear(7, 4),
        "h": nn.ReLU(True),
    }
    layers |= {"back": Add(), 'a"<b>': Split(2)}
    connections = {"front": "x@-2", "join": ["front", "h@-1"], "mix": "join", "h": "mix"}
    connections |= {"back": ["h", "back@+3"], 'a"<b>': "back"}
    net = Network({"x": 3}, layers, connections, 'a"<b>.1', backend="stepped")
    assert net.plan().splitlines() == [
        "once, over all steps:",
        "  front = Linear(x@-2)",
        "cycle, forwards, 1 step at a time:",
        "  join = Concat(front, h@-1)",
        "  mix = Linear(join)",
        "  h = ReLU(mix)  # works in place, on a copy",
        "cycle, backwards, 1 step at a time:",
        "  back = Add(h, back@+3)",
        "once, over all steps:",
        '  a"<b> = Split(back)',
        "state: x@-2, h@-1",
    ]
    lines = [line.strip() for line in net.mermaid().splitlines()]
    assert lines[:2] == ["flowchart LR", 'n0(["x: width 3"])']
    assert {'n4 -.->|"t-1"| n2', "n2 --> n3", 'n6["a#34;#60;b#62;: Split"]'} < set(lines)
    assert lines[-1] == 'n6 -->|"result 1"| out8((("a#34;#60;b#62;.1")))'


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("resets", [False, True])
def test_a_call_without_lengths_leaves_the_host_alone(seed, resets):
    """As a CUDA graph needs. Reading a value of the meta device is an error."""
    net = with_backend(random_network(seed, future=True, mixing=True), "auto").to("meta")
    call = random_call(net, 7, 3, False, resets, "meta")
    with Operations() as seen:
        outputs, state = net(**call)
        sum(value.sum() for value in (outputs | state).values()).backward()
    assert seen.devices == {"meta"}
