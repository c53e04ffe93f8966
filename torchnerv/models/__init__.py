"""The recipes' models, made of the building blocks in `torchnerv.nn`."""

from torchnerv.models.char_rnn import CharRNN
from torchnerv.models.conv_net import ConvNet
from torchnerv.models.go_net import GoNet
from torchnerv.models.sampling import sample
from torchnerv.models.speech_dnn import SpeechDNN
from torchnerv.models.vocabulary import Vocabulary

__all__ = ["CharRNN", "ConvNet", "GoNet", "SpeechDNN", "Vocabulary", "sample"]
