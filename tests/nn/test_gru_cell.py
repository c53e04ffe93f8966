import pytest
import torch
from hypothesis import given, settings

from tests.rnn_case import assert_same, cases, reference_results, results
from torchnerv.nn import GRUCell


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [(), (3,), (9,)])
def test_replaces_torchs(bias, rows):
    call, found = (
        {"input": torch.randn(*rows, 4).double(), "hx": torch.randn(*rows, 5).double()},
        [],
    )
    for kind in (GRUCell, torch.nn.GRUCell):
        torch.manual_seed(3)
        cell = kind(4, 5, bias, dtype=torch.float64)
        assert (cell.bias_ih is not None) == bias
        found.append(
            results(cell, call, lambda input, hx, cell=cell: (cell(input), cell(input, hx)))
        )
    assert_same(*found)


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@settings(max_examples=25)
@given(
    case=cases(steps=3, layers=1, bidirectional=False, batch_first=False, lengths=False, kind="GRU")
)
def test_a_loop_of_cells_is_the_gru(backend, case):
    gru, call = case.build()
    options = {name: getattr(case, name) for name in ("bias", "bias_gates", "reset_after")}
    cell = GRUCell(case.inputs, case.hidden, **options, backend=backend).double()
    cell.load_state_dict({name.removesuffix("_l0"): p for name, p in gru.state_dict().items()})

    def loop(input, hx, resets=(None,) * 3):
        states = [hx[0]]
        for x, reset in zip(input, resets, strict=True):
            states.append(cell(x, states[-1], resets=reset))
        return torch.stack(states[1:]), states[-1][None]

    expected = {k.removesuffix("_l0"): v for k, v in reference_results(gru, call).items()}
    assert_same(results(cell, call, loop), expected)


def test_the_state_can_be_detached_in_place():
    assert not GRUCell(4, 5)(torch.zeros(2, 4)).detach_().requires_grad


def test_a_wrong_call():
    cell = GRUCell(4, 5)
    with pytest.raises(ValueError, match="must have 2 axes"):
        cell(torch.zeros(1, 2, 4))
    with pytest.raises(ValueError, match=r"hx must have shape \[2, 5\]"):
        cell(torch.zeros(2, 4), torch.zeros(1, 5))
