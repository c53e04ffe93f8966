"""The gradient of an entry that a kernel has put in a list is whole, or else it is refused."""

import pickle

import pytest
import torch

from tests.autofuse.cases import arguments
from tests.autofuse.comparing import fusing_everything
from torchnerv import fuse, fusion_report
from torchnerv.errors import BackendError


def returned(x, w):
    h, states, outputs = x[0], [], []
    for t in range(len(x)):
        h = (h * w + x[t]).tanh()
        states.append(h)
        outputs.append(h.sin())
    return h, states, outputs


def sliced(x, w):
    h, states = x[0], []
    for t in range(len(x)):
        h = (h * w + x[t]).tanh()
        states.append(h)
    return h, states[:], None


def run(function):
    fused, given = fuse(function), arguments()
    with fusing_everything():
        results = fused(*given)
    assert fusion_report(fused).startswith("fused")
    return *results, given


@pytest.mark.parametrize("function", [returned, sliced])
def test_a_hook_is_refused(function):
    _, states, _, _ = run(function)
    with pytest.raises(BackendError, match=r"A hook .* part of the gradient"):
        states[3].register_hook(print)


@pytest.mark.parametrize("function", [returned, sliced])
@pytest.mark.parametrize("scored", [-1, 10])
def test_retain_grad_is_refused(function, scored):
    _, states, _, _ = run(function)
    states[3].retain_grad()
    with pytest.raises(BackendError, match="retain_grad"):
        states[scored].sum().backward()


@pytest.mark.parametrize("scored", [-1, 10, 3])
@pytest.mark.parametrize("with_weight", [False, True])
def test_a_backward_pass_to_an_entry_is_refused(scored, with_weight):
    _, states, _, (_, w) = run(returned)
    inputs = [states[3], w] if with_weight else [states[3]]
    with pytest.raises(BackendError, match="A backward pass"):
        torch.autograd.grad(states[scored].sum(), inputs, allow_unused=True, retain_graph=True)
    with pytest.raises(BackendError, match=r"A backward pass|retain_grad"):
        states[scored].sum().backward(inputs=inputs)


def test_entries_that_no_step_has_used_have_their_gradients():
    def gradients(h, states, outputs):
        hooked = []
        outputs[4].register_hook(hooked.append)
        loss = h.sum() + torch.stack(outputs).square().sum()
        return torch.autograd.grad(loss, [outputs[3], outputs[4], states[0], states[-1]]), hooked

    torch.testing.assert_close(gradients(*run(returned)[:3]), gradients(*returned(*arguments())))


def test_a_guarded_entry_can_be_pickled():
    _, states, _, _ = run(returned)
    torch.testing.assert_close(pickle.loads(pickle.dumps(states[3])), states[3])


def test_nan_in_steps_that_the_loss_leaves_out_is_refused():
    x, w = arguments()
    padded = torch.cat([x[:12], torch.full_like(x[12:], torch.nan)])
    with fusing_everything():
        _, states, _ = fuse(returned)(padded, w)
    with pytest.raises(BackendError, match="later ones are not finite"):
        states[10].sum().backward()


def test_an_early_entry_alone_has_the_originals_gradient():
    _, states, _, given = run(returned)
    expected = torch.autograd.grad(returned(*given)[1][10].sum(), given)
    torch.testing.assert_close(torch.autograd.grad(states[10].sum(), given), expected)


def indexed(x, w):
    h, states = x[0], []
    for t in range(len(x)):
        h = (h * w + x[t]).tanh()
        states.append(h)
    return h, {3: states[3]}, None


@pytest.mark.parametrize("function", [returned, sliced, indexed])
def test_a_backward_pass_from_the_last_state_to_an_entry_is_refused(function):
    h, states, _, _ = run(function)
    for wanted in (states[3], torch.autograd.graph.get_gradient_edge(states[3])):
        with pytest.raises(BackendError, match="A backward pass"):
            torch.autograd.grad(h.sum(), [wanted], allow_unused=True, retain_graph=True)
