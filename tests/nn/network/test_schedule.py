"""What the stepped backend saves, and what it says of that."""

from collections import Counter

import pytest
import torch
from torch import nn

from tests.nn.network.graphs import (
    assert_same,
    elman,
    random_call,
    random_network,
    results,
    with_backend,
)
from tests.nn.network.test_meaning import Spy
from tests.operations import Operations
from torchnerv.nn import GRU, Add, Concat, DuplicateLayer, Network, OneHot, Split
from torchnerv.nn.network import product


def test_the_outer_part_and_the_weight_gradient_are_one_product_each():
    net, x = elman(inputs=3, hidden=5), torch.randn(10, 2, 3)
    with Operations() as forward:
        outputs, _ = net(x)
    with Operations() as backward:
        outputs["h"].sum().backward()
    assert forward.products == {(20, 3, 5): 1, (2, 5, 5): 10}
    assert Counter({tuple(sorted(k)): n for k, n in backward.products.items()}) == {
        (2, 5, 5): 9,
        (5, 5, 20): 1,
        (3, 5, 20): 1,
    }


@pytest.mark.parametrize(("delay", "rows"), [(-3, [6, 6, 6, 2]), (4, [4, 8, 8])])
def test_a_cycle_advances_by_its_shortest_delay(delay, rows):
    connections = {"sum": ["x", f"spy@{delay:+}", f"spy@{2 * delay + delay // 3:+}"], "spy": "sum"}
    net = Network({"x": 1}, {"sum": Add(), "spy": (spy := Spy())}, connections, "spy")
    spy.seen.clear()
    net(torch.zeros(10, 2, 1))
    assert [len(seen) for seen in spy.seen] == rows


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


def time_delay(width):
    layers = {"join": Concat(), "y": nn.Linear(3 * width, width)}
    connections = {"join": ["x@-2", "x", "x@+1"], "y": "join"}
    return Network({"x": width}, layers, connections, "y", fill=0.5).double()


def test_large_delayed_parts_are_multiplied_where_they_lie():
    net, x = time_delay(64), torch.randn(128, 8, 64).double().requires_grad_()
    with Operations() as seen:
        outputs, _ = net(x)
    assert seen.bytes < 1.1 * outputs["y"].nbytes
    call = {"inputs": {"x": x}}
    assert_same(results(net, call), results(with_backend(net, "reference"), call))


@pytest.mark.parametrize("steps", [1, 4])
def test_parted_products_have_second_derivatives_and_follow_autocast(monkeypatch, steps):
    monkeypatch.setattr(product, "_PARTED_FROM", 0)
    net, x = time_delay(2), torch.randn(steps, 2, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, *_: net(x)[0]["y"], (x, *net.parameters()))
    expected = net.float()(x.float())[0]["y"]
    with torch.autocast("cpu"):
        found = net(x.float())[0]["y"]
    torch.testing.assert_close(found, expected.bfloat16(), atol=0.04, rtol=0.02)
    found.sum().backward()
    assert net.layers["y"].weight.grad.dtype == torch.float32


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
    assert "never built: join" in net.plan()
    nn.utils.parametrizations.weight_norm(net.layers["mix"])
    net.layers["h"] = nn.ReLU(inplace=True)
    assert "never built" not in net.plan()
    assert net(**call)[0]["h"].min() == 0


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
        "  mix = Linear(front, h@-1)  # multiplies front before the loop; "
        "one weight gradient after it",
        "  h = ReLU(mix)              # works in place, on a copy",
        "cycle, backwards, 3 steps at a time:",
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
    net.backend = "reference"
    assert "backwards, 1 step at a time" in net.plan()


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
