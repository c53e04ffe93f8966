"""The reference against what does not share its code: torch's GRU and published values."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings

from tests.rnn_case import Case, assert_same, cases, results
from torchnerv.nn import GRU, OneHot

BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu", "stepped", "auto"])


def stock_like(gru):
    stock = torch.nn.GRU(gru.input_size, gru.hidden_size, gru.num_layers, dtype=torch.float64,
                         bidirectional=gru.bidirectional)  # fmt: skip
    stock.load_state_dict(gru.state_dict())
    return stock


def piece_by_piece(stock, input, hx, lengths=None, resets=None):
    """`stock` on each sequence of each row alone."""
    steps, batch = input.shape[:2]
    backwards = (torch.arange(len(hx)) % 2 == 1)[:, None] & stock.bidirectional
    outputs, states = [], []
    for b in range(batch):
        length = steps if lengths is None else int(lengths[b])
        cut = [] if resets is None else [t for t in range(length) if resets[t, b]]
        pieces, state = [], hx[:, b]
        for start, stop in pairwise(sorted({0, *cut, length})):
            from_hx = torch.where(backwards, stop == length, start == 0 and 0 not in cut)
            piece, h = stock(input[start:stop, b], hx[:, b] * from_hx)
            state = torch.where(torch.where(backwards, start == 0, stop == length), h, state)
            pieces.append(piece)
        padding = hx.new_zeros(steps - length, (1 + stock.bidirectional) * stock.hidden_size)
        outputs.append(torch.cat([*pieces, padding]))
        states.append(state)
    return torch.stack(outputs, dim=1), torch.stack(states, dim=1)


def check_pieces(gru, call):
    stock = stock_like(gru)
    expected = results(stock, call, lambda **call: piece_by_piece(stock, **call))
    assert_same(results(gru, call), expected)


@settings(max_examples=60)
@given(
    cases(
        7,
        4,
        6,
        bias=True,
        bias_gates="rzn",
        reset_after=True,
        batch_first=False,
        tokens=False,
        kind="GRU",
    ).filter(lambda case: case.batch)
)
def test_equals_torch_on_each_sequence_alone(case):
    check_pieces(*case.build("reference"))


@BACKENDS
@pytest.mark.parametrize("bidirectional", [False, True])
def test_resets_cut_a_row_into_pieces(backend, bidirectional):
    gru, call = Case(steps=6, batch=2, bidirectional=bidirectional).build(backend)
    resets = torch.zeros(6, 2, dtype=torch.bool)
    resets[4, 0] = resets[2, 1] = resets[5, 1] = True
    check_pieces(gru, call | {"resets": resets})


@pytest.mark.parametrize("bias", [True, "input", False])
@pytest.mark.parametrize("gates", ["rzn", "z", "nr"])
def test_an_absent_bias_is_a_zero(bias, gates):
    gru, call = Case(bias=bias, bias_gates=gates).build("reference")
    stock = torch.nn.GRU(4, 7).double()
    weights = gru.state_dict()
    for name in ("bias_ih_l0", "bias_hh_l0"):
        full = torch.zeros(3, 7, dtype=torch.float64)
        if name in weights:
            full[sorted("rzn".index(gate) for gate in gates)] = weights[name].view(-1, 7)
        weights[name] = full.flatten()
    stock.load_state_dict(weights)
    torch.testing.assert_close(gru(**call), stock(**call), rtol=0, atol=1e-14)


@BACKENDS
def test_token_ids_give_the_result_of_one_hot_rows(backend):
    gru, call = Case(tokens=True).build(backend)
    one_hot = OneHot(4, torch.float64)
    expected = results(gru, call, lambda input, hx: gru(one_hot(input), hx))
    assert_same(results(gru, call), expected)


@BACKENDS
@pytest.mark.parametrize("tokens", [False, True])
def test_singas_published_values(backend, tokens):
    gru = GRU(4, 2, bias="input", backend=backend)
    for parameter in gru.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    ids = torch.tensor([[0, 1], [2, 3]])
    output, _ = gru(ids if tokens else OneHot(4)(ids))
    expected = torch.tensor([0.204824, 0.346753])[:, None, None].expand(2, 2, 2)
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-6)


@BACKENDS
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.731059), (False, 0.880797)])
def test_where_the_reset_acts(backend, grad, reset_after, expected):
    gru = GRU(1, 1, reset_after=reset_after, backend=backend)
    for parameter in gru.parameters():
        torch.nn.init.zeros_(parameter)
    gru.bias_hh_l0.data[2] = 1
    with torch.set_grad_enabled(grad):
        output, _ = gru(torch.zeros(1, 1, 1), torch.ones(1, 1, 1))
    assert output.item() == pytest.approx(expected, abs=1e-6)


def test_reset_before_follows_its_equations():
    gru, call = Case(reset_after=False).build("reference")
    w_i, w_h, b_i, b_h = (dict(zip("rzn", p.chunk(3), strict=True)) for p in gru.parameters())
    h = call["hx"][0]
    for x in call["input"]:
        r, z = (torch.sigmoid(x @ w_i[g].T + b_i[g] + h @ w_h[g].T + b_h[g]) for g in "rz")
        n = torch.tanh(x @ w_i["n"].T + b_i["n"] + (r * h) @ w_h["n"].T + b_h["n"])
        h = (1 - z) * n + z * h
    torch.testing.assert_close(gru(**call)[1][0], h, rtol=0, atol=1e-14)
