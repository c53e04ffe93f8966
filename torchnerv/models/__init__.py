"""The recipes' models, made of the building blocks in `torchnerv.nn`."""

from torchnerv.models.char_rnn import CharRNN
from torchnerv.models.conv_net import ConvNet
from torchnerv.models.effect import Effect
from torchnerv.models.forecaster import Forecaster
from torchnerv.models.go_net import GoNet
from torchnerv.models.sampling import sample
from torchnerv.models.speech_dnn import SpeechDNN
from torchnerv.models.spotter import Spotter
from torchnerv.models.vocabulary import Vocabulary

__all__ = [
    "CharRNN",
    "ConvNet",
    "Effect",
    "Forecaster",
    "GoNet",
    "SpeechDNN",
    "Spotter",
    "Vocabulary",
    "sample",
]
