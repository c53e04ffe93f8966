"""The modules. Importing them loads torch and nothing else heavy."""

from typing import Any

from torchnerv._aliases import moved_class
from torchnerv.nn import conv_fusion, functional  # noqa: F401 (the first registers with torch)
from torchnerv.nn.binary import binarize_model, pack_binary
from torchnerv.nn.conv import Conv1d, Conv2d, collect_penalties
from torchnerv.nn.filterbank import Filterbank
from torchnerv.nn.gru import GRU
from torchnerv.nn.gru_cell import GRUCell
from torchnerv.nn.image_input import ImageInput
from torchnerv.nn.linear import Linear
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.network import Network
from torchnerv.nn.normalize import Denormalize, Normalize
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.packed_conv import PackedConv1d, PackedConv2d, PackedLayer, PackedLinear
from torchnerv.nn.recurrent import quantized  # noqa: F401 (it registers its classes with torch)
from torchnerv.nn.recurrent.replace import replace_rnns, restore_rnns
from torchnerv.nn.rnn import RNN
from torchnerv.nn.wiring import Add, Concat, DuplicateLayer, Multiply, Scale, Split

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Add",
    "Concat",
    "Conv1d",
    "Conv2d",
    "Denormalize",
    "DuplicateLayer",
    "Filterbank",
    "GRUCell",
    "ImageInput",
    "Linear",
    "Multiply",
    "Network",
    "Normalize",
    "OneHot",
    "PackedConv1d",
    "PackedConv2d",
    "PackedLayer",
    "PackedLinear",
    "Scale",
    "Split",
    "binarize_model",
    "collect_penalties",
    "functional",
    "pack_binary",
    "replace_rnns",
    "restore_rnns",
]


def __getattr__(name: str) -> Any:
    """Find the classes of `torchnerv.models`, which checkpoints and configs also name here."""
    return moved_class(__name__, name)
