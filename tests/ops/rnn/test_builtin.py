"""torch's own layers, which `"auto"` picks on a GPU that has no cuDNN."""

from unittest.mock import patch

import torch

from tests.rnn_case import Case, assert_same, results
from torchnerv.ops.rnn import dispatch


def test_dropout_is_drawn_from_torchs_generator_between_the_calls():
    lstm, call = Case(layers=3, bidirectional=True, kind="LSTM").build("reference", torch.float64)
    lstm.dropout = 0.4
    torch.manual_seed(1)
    expected = results(lstm, call)
    torch.manual_seed(1)
    with (
        patch.object(dispatch, "choose", return_value=("torch", "")),
        patch.object(torch, "lstm", wraps=torch.lstm) as spy,
    ):
        assert_same(results(lstm, call), expected)
    assert [own.args[4:6] for own in spy.call_args_list] == [(1, 0.0)] * 3  # layers and dropout
