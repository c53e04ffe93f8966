"""The modules. Importing them loads torch and nothing else heavy."""

from torchnerv.nn.char_rnn import CharRNN
from torchnerv.nn.gru import GRU
from torchnerv.nn.gru_cell import GRUCell
from torchnerv.nn.one_hot import OneHot

__all__ = ["GRU", "CharRNN", "GRUCell", "OneHot"]
