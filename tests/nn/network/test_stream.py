"""Calls of a single step in evaluation mode, which are one call of the step."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.nn.network.graphs import (
    assert_same,
    elman,
    random_call,
    random_network,
    results,
    with_backend,
)
from torchnerv.nn import GRU, LSTM, RNN, Network

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def by_reference(net, *arguments, **masks):
    try:
        return with_backend(net, "reference")(*arguments, **masks)
    finally:
        with_backend(net, "auto")


@MODES
@pytest.mark.parametrize("seed", range(40))
def test_frames_equal_one_call(seed, mode):
    net = random_network(seed, future=False, mixing=False).eval()
    call = random_call(net, 8, 2, lengths=False, resets=seed % 2)
    with mode():
        expected, state, frames = by_reference(net, **call), call["state"], []
        for t in range(8):
            inputs = {name: x[t : t + 1] for name, x in call["inputs"].items()}
            resets = call["resets"][t : t + 1] if seed % 2 else None
            outputs, state = net(inputs, state, resets=resets)
            frames.append(outputs)
    outputs = {name: torch.cat([frame[name] for frame in frames]) for name in outputs}
    assert_same((outputs, state), expected)


@pytest.mark.parametrize("seed", range(20))
def test_gradients_and_looks_ahead(seed):
    net = random_network(seed, future=seed % 2, mixing=True).eval()
    call = random_call(net, 1, 3, lengths=False, resets=seed % 3)
    call["state"] = None if seed % 2 else call["state"]
    expected = results(with_backend(net, "reference"), call)
    for _ in range(2):
        assert_same(results(with_backend(net, "auto"), call), expected)


@MODES
def test_a_call_like_the_last_is_not_checked_in_python(monkeypatch, mode):
    net, x = elman(backend="auto").eval(), torch.randn(1, 2, 3)
    with mode():
        state = net(x, net(x)[1])[1]
        expected = by_reference(net, x, state)
        monkeypatch.setattr(Network, "_checked_inputs", None)
        torch.testing.assert_close(net(x, state), expected)


CHANGES = {
    "weight": lambda net: net.layers["mix"].weight.mul_(2),
    "layer": lambda net: net.layers.__setitem__("h", nn.Sigmoid()),
    "inner layer": lambda net: net.layers["h"].append(nn.Sigmoid()),
    "hook": lambda net: net.layers["mix"].register_forward_hook(lambda *call: 2 * call[2]),
    "pruned": lambda net: prune.l1_unstructured(net.layers["mix"], "weight", 0.5),
    "forward": lambda net: setattr(net.layers["mix"], "forward", lambda x: x[..., :4]),
    "fill": lambda net: setattr(net, "fill", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_next_frame_sees_a_change(change):
    net = elman(middle=nn.Sequential(nn.Tanh()), backend="auto").double().eval()
    x, resets = torch.randn(1, 2, 3).double(), torch.tensor([[True, False]])
    state = net(x)[1]
    before = [net(x, state, resets=resets) for _ in range(2)][-1]
    CHANGES[change](net)
    after = net(x, state, resets=resets)
    assert_same(after, by_reference(net, x, state, resets=resets))
    assert not torch.allclose(after[0]["h"], before[0]["h"])


@torch.no_grad()
def test_wrong_calls_after_a_right_one_are_still_refused():
    net, x = elman(backend="auto").eval(), torch.randn(1, 2, 3)
    state = net(x)[1]
    ((key, h),) = state.items()
    for call in [(x[..., :2], state), (x, {key: h[:, :1]}), (x, {"g": h})]:
        net(x, state)
        with pytest.raises(ValueError, match=r"input|state"):
            net(*call)


@torch.no_grad()
def test_a_frame_changes_and_keeps_nothing_of_the_callers():
    net, x = elman(backend="auto").eval(), torch.randn(1, 2, 3)
    state = net(x)[1]
    before = copy.deepcopy(state)
    outputs, after = net(x, state, resets=torch.ones(1, 2, dtype=torch.bool))
    outputs["h"].zero_()
    assert_same(state, before)
    assert all(h.all() for h in after.values())
    gone, net = weakref.ref(net), None
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    ("layer", "keys"),
    [
        (GRU(3, 4, 2), ["y"]),
        (RNN(3, 4, batch_first=True), ["y"]),
        (LSTM(3, 4, 2, proj_size=2), ["y/h", "y/c"]),
    ],
    ids=["GRU", "RNN", "LSTM"],
)
@pytest.mark.parametrize("chunk", [1, 4])
def test_a_recurrent_layer_carries_its_state(layer, keys, chunk):
    net = Network({"x": 3}, {"y": layer.double()}, {"y": "x"}, "y").eval()
    x, state, outputs = torch.randn(8, 2, 3).double(), None, []
    for frames in x.split(chunk):
        found, state = net(frames, state)
        outputs.append(found["y"])
    swap = 0, int(layer.batch_first)
    expected, last = layer(x.transpose(*swap))
    assert_same(torch.cat(outputs), expected.transpose(*swap))
    assert_same(state, dict(zip(keys, last if len(keys) > 1 else [last], strict=True)))
    assert net.state_shapes(2) == {key: value.shape for key, value in state.items()}


@pytest.mark.parametrize("change", ["hook", "forward"])
@torch.no_grad()
def test_a_stream_sees_what_is_set_on_a_layer_later(change):
    layer, x = nn.Identity(), torch.randn(1, 2, 3)
    net = Network({"x": 3}, {"a": layer}, {"a": "x"}, "a").eval()
    net(x, {})
    if change == "hook":
        layer._forward_hooks = type(layer._forward_hooks)()  # as programs remove all hooks
        layer.register_forward_hook(lambda layer, args, rows: rows.softmax(1))
    else:
        layer.forward = lambda rows: rows.softmax(1)
    torch.testing.assert_close(net(x, {})[0]["a"], x.softmax(2))
