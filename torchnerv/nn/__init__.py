"""The modules. Importing them loads torch and nothing else heavy."""

from torchnerv.nn.char_rnn import CharRNN
from torchnerv.nn.gru import GRU
from torchnerv.nn.gru_cell import GRUCell
from torchnerv.nn.network import Network
from torchnerv.nn.normalize import Normalize
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.speech_dnn import SpeechDNN
from torchnerv.nn.wiring import Add, Concat, DuplicateLayer, Multiply, Scale, Split

__all__ = [
    "GRU",
    "Add",
    "CharRNN",
    "Concat",
    "DuplicateLayer",
    "GRUCell",
    "Multiply",
    "Network",
    "Normalize",
    "OneHot",
    "Scale",
    "SpeechDNN",
    "Split",
]
