"""What the passes over time cost, and what `plan` says of them."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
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
from torchnerv.nn.network import loop, passes


def test_a_stepped_cycle_has_the_outer_part_of_a_product_done_before_it():
    net = elman(inputs=3, hidden=5)
    with Operations() as seen:
        net(torch.randn(10, 2, 3))
    assert seen.products == {(20, 3, 5): 1, (2, 5, 5): 10}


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


def stack(backend):
    """A time-delay layer, a cycle, and outputs of which one is delayed."""
    layers = {"near": Concat(), "low": nn.Linear(4, 2), "far": Concat(), "mix": nn.Linear(6, 2)}
    layers |= {"h": nn.Tanh(), "out": nn.Linear(2, 2), "copy": DuplicateLayer()}
    connections = {"near": ["x@-2", "x"], "low": "near", "far": ["low@-3", "low@-1", "h@-1"]}
    connections |= {"mix": "far", "h": "mix", "out": "h", "copy": "out"}
    outputs = ["copy.0", "copy.1", "h@-2"]
    return Network({"x": 2}, layers, connections, outputs, fill=0.5, backend=backend).double()


@pytest.mark.parametrize(("lengths", "resets"), [(False, False), (True, True)])
def test_stock_layers_are_one_step_in_a_large_call(lengths, resets):
    net = stack("auto")
    call = call_of(net, 40, 32, lengths, resets)
    with patch.object(loop, "scan", wraps=loop.scan) as scan:
        outputs, _ = net(**call)
        net(**call_of(net, 40, 2))
    names = [[node.name for node in own.args[0].nodes] for own in scan.call_args_list]
    assert names == [["near", "low", "far", "mix", "h", "out"], ["far", "mix", "h"]]
    assert lengths or outputs["copy.0"].data_ptr() == outputs["copy.1"].data_ptr()
    assert "one kernel from near to out" in net.plan()
    assert "# Layers 'near to out', backward" in net.source()
    check(net, call)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 9), st.booleans(), st.booleans())
def test_shared_passes_equal_the_reference(seed, steps, lengths, resets):
    net = random_network(seed, future=seed % 3 == 0, mixing=True)
    with patch.multiple(passes, gets_kernel=lambda *_: True, FEWEST_ROWS=0, FEWEST_FRAMES=0):
        check(net, random_call(net, steps, 3, lengths, resets))


def test_a_stepped_cycle_takes_its_columns_of_a_weight_once():
    def allocated(steps):
        with Operations() as seen:
            net(torch.zeros(steps, 2, dtype=torch.long))[0]["y"].sum().backward()
        return seen.bytes

    layers = {"hot": OneHot(5000), "join": Concat(), "y": nn.Linear(5002, 2)}
    connections = {"hot": "ids", "join": ["hot", "y@-1"], "y": "join"}
    net = Network({"ids": None}, layers, connections, "y", backend="stepped")
    assert allocated(40) < 1.5 * allocated(10)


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
        "  mix/before = Linear(front)",
        "cycle, forwards, 1 step at a time:",
        "  mix = Linear(mix/before, h@-1)",
        "  h = ReLU(mix)  # works in place, on a copy",
        "cycle, backwards, 1 step at a time:",
        "  back = Add(h, back@+3)",
        "once, over all steps:",
        '  a"<b> = Split(back)',
        "never built: join",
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
