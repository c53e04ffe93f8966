"""`lengths` and `resets` hold for state in attributes too, or the call is refused."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import snntorch
import torch
from spikingjelly.activation_based import neuron
from torch import nn

from tests.compiler.frontend.effects.test_captured_state import Neuron, in_a_buffer, in_place
from tests.loops.cases import by_hand, leaf, never_taking_over
from tests.nn.network.graphs import assert_same
from torchnerv import explain, scan

RESETS = torch.tensor([[t in (0, 7) for t in range(20)], [t == 11 for t in range(20)]]).t()
MASKS = [{"resets": RESETS}, {"lengths": [20, 6]}, {"lengths": [0, 15], "resets": RESETS}]
pytestmark = pytest.mark.filterwarnings("ignore::torchnerv.errors.FusionWarning")


def through(model):
    return lambda _, x: (None, model(x))


@pytest.mark.parametrize("backend", ["auto", "stepped"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("masks", MASKS)
def test_a_membrane_follows_the_masks_as_it_does_in_the_carry(backend, reverse, masks):
    hidden, open_ = snntorch.Leaky(0.9, init_hidden=True), snntorch.Leaky(0.9)
    xs, options = leaf(20, 2, 3), {"reverse": reverse, **masks}
    spikes = scan(through(hidden), None, xs, backend=backend, **options)[1]
    zeros = torch.zeros_like(xs[0])
    expected = by_hand(lambda mem, x: open_(x, mem)[::-1], zeros, xs, **options)
    assert_same(
        *(
            [mem, ys, torch.autograd.grad((mem + ys).sum(), xs)]
            for mem, ys in [(hidden.mem, spikes), expected]
        )
    )


def test_it_is_fused_and_explain_leaves_no_mark():
    model, xs = snntorch.Leaky(0.9, init_hidden=True), leaf(20, 2, 3)
    assert explain(through(model), None, xs, **MASKS[2]).startswith("fused: 20 steps")
    assert model.mem.numel() == 0
    with never_taking_over():
        scan(through(model), None, xs, **MASKS[2], backend="fused")


def test_a_single_step_makes_no_state_for_a_row_that_has_none():
    node, x = neuron.LIFNode(), torch.full([1, 2, 3], 0.5)
    scan(through(node), None, x, lengths=[1, 0])
    assert node.v[:, 0].tolist() == [0.25, 0]


def test_what_is_only_stored_stops_at_each_rows_end():
    lif, xs = snntorch.Leaky(0.9), leaf(20, 2, 3)
    mem, _ = scan(lambda mem, x: lif(x, mem)[::-1], xs[0], xs, lengths=[20, 6], backend="stepped")
    assert_same(lif.mem, mem)


def test_a_start_that_is_not_zero_must_be_given():
    xs, node = leaf(20, 2, 3), neuron.LIFNode(v_reset=-0.5)
    with pytest.raises(ValueError, match=r"resets.*v is not zero, so its start is not known"):
        scan(through(copy.deepcopy(node)), None, xs, resets=RESETS, backend="stepped")
    model = copy.deepcopy(node)
    scan(through(model), None, xs, resets=RESETS, reset_to=-0.5, backend="stepped")
    for x in xs[11:, 1:]:
        node(x)
    assert_same(model.v[1:], node.v)


def test_one_frame_at_a_time_goes_on_from_the_state_that_the_last_has_left():
    whole, framed = (snntorch.Leaky(0.9, init_hidden=True) for _ in range(2))
    xs = leaf(20, 2, 3)
    scan(through(whole), None, xs, resets=RESETS, backend="stepped")
    for x, resets in zip(xs.split(1), RESETS.split(1), strict=True):
        scan(through(framed), None, x, resets=resets, reset_to=0)
    assert_same(framed.mem, whole.mem)
    with pytest.raises(ValueError, match=r"resets.*mem is not zero.*reset_to=0"):
        scan(through(framed), None, xs, resets=RESETS)


def with_a_cache(own, x):
    own.state = x[:, None] if own.state is None else torch.cat([own.state, x[:, None]], 1)
    return own.state.mean(1)


def with_a_history(own, x):
    own.state = own.state or [x]
    own.state.append(own.state[-1] + x)
    return own.state[-1]


def with_beams(own, x):
    own.state = torch.cat([x] * 3) + (0 if own.state is None else own.state)
    return own.state[: len(x)]


def printing(own, x):
    print(end="")
    return in_a_buffer(own, x)


@pytest.mark.parametrize("function", [in_place, with_a_cache, with_a_history, with_beams, printing])
@pytest.mark.parametrize("backend", ["auto", "stepped"])
@pytest.mark.parametrize("masks", MASKS[:2])
def test_other_state_is_refused_by_the_name_of_the_mask(function, backend, masks):
    step = through(Neuron(function).double())
    with pytest.raises(ValueError, match=f"cannot apply {next(iter(masks))} to the state"):
        scan(step, None, leaf(20, 2, 3), backend=backend, **masks)


def test_writes_in_place_are_refused_in_every_mode():
    def run(xs):
        return scan(through(model), None, xs, resets=RESETS)

    with torch.inference_mode():
        model = Neuron(in_place)
        with pytest.raises(ValueError, match="cannot apply resets"):
            run(torch.randn(20, 2, 3))
    model = Neuron(in_place)
    torch.compiler.reset()
    with pytest.raises(Exception, match="cannot apply resets"):
        torch.compile(run, backend="aot_eager")(torch.randn(20, 2, 3))


@pytest.mark.parametrize("backend", ["auto", "stepped"])
def test_what_is_only_stored_or_made_once_is_no_state(backend):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.lif, self.log, self.mask = snntorch.Leaky(0.9), [], None

        def forward(self, mem, x):
            self.mask = torch.full_like(x, 2) if self.mask is None else self.mask
            self.last = x
            self.log.append(x)
            return self.lif(x * self.mask, mem)[::-1]

    arguments = leaf(2, 3), leaf(20, 2, 3)
    found = scan(cell := Cell(), *arguments, resets=RESETS, backend=backend)
    assert_same(found, by_hand(Cell(), *arguments, resets=RESETS))
    assert len(cell.log) == 20


@dataclass(slots=True)
class Slotted:
    v: object


def in_a_new_array(own, x):
    own.array = own.array + x.numpy()


def in_an_old_array(own, x):
    np.add(own.array, x.numpy(), out=own.array)


def in_nested_objects(own, x):
    own.nested = SimpleNamespace(inner=Slotted(own.nested.inner.v + x))


def in_a_slot(own, x):
    own.nested.inner.v = own.nested.inner.v + x


def by_setting_data(own, x):
    own.v.data = own.v + x


def by_writing_to_data(own, x):
    own.v.data.add_(x)


def summing():
    total = 0
    while True:
        total = total + (yield total)


def in_a_generator(own, x):
    own.generator.send(x)


def at_every_fourth_step(own, x):
    own.count += 1
    if own.count % 4 == 0:
        own.v = own.v + x


@pytest.mark.parametrize("backend", ["auto", "stepped"])
@pytest.mark.parametrize(
    "keep",
    [
        in_a_new_array,
        in_an_old_array,
        in_nested_objects,
        in_a_slot,
        by_setting_data,
        by_writing_to_data,
        in_a_generator,
        at_every_fourth_step,
    ],
)
def test_state_that_cannot_start_anew_is_refused(keep, backend):
    class Own:
        count = 0

    own = Own()
    own.array, own.v, own.generator = np.zeros((2, 3)), torch.zeros(2, 3), summing()
    own.nested = SimpleNamespace(inner=Slotted(0))
    next(own.generator)
    with pytest.raises(ValueError, match="cannot apply resets"):
        scan(
            lambda _, x: (keep(own, x), x),
            None,
            leaf(20, 2, 3).detach(),
            resets=RESETS,
            backend=backend,
        )


def test_a_state_that_starts_as_another_number_than_zero_stops_at_each_rows_end():
    node, xs = neuron.LIFNode(v_reset=-0.5), leaf(20, 2, 3)
    model = copy.deepcopy(node)
    scan(through(model), None, xs, lengths=[20, 6], backend="stepped")
    for x in xs[:6, 1:]:
        node(x)
    assert_same(model.v[1:], node.v)


@pytest.mark.parametrize("backend", ["auto", "stepped"])
def test_a_count_and_a_log_are_no_state_of_a_row(backend):
    own, xs = nn.Module(), leaf(20, 2, 3).detach()
    own.count, own.log, own.total = 0, [], np.zeros(1)

    def step(h, x):
        own.count += 1
        own.total += 1
        own.log.append(SimpleNamespace(h=h.data.numpy()))
        return h + x, h

    expected = by_hand(lambda h, x: (h + x, h), xs[0], xs, **MASKS[2])
    assert_same(scan(step, xs[0], xs, **MASKS[2], backend=backend), expected)
    assert own.count == own.total[0] == len(own.log) == 20
