"""Readers, buffers and DataModules."""

from torchnerv.data.buffers.modules import SequenceBufferDataModule, ShuffleBufferDataModule
from torchnerv.data.buffers.sequence import SequenceBuffer
from torchnerv.data.buffers.shuffle import ShuffleBuffer
from torchnerv.data.images.module import ImageDataModule
from torchnerv.data.moments import Moments
from torchnerv.data.readers.arrays import NumpyReader
from torchnerv.data.readers.audio import AudioReader
from torchnerv.data.readers.cifar import Cifar10Reader
from torchnerv.data.readers.dataset import DatasetReader
from torchnerv.data.readers.formats import open_table
from torchnerv.data.readers.htk import HtkReader
from torchnerv.data.readers.idx import IdxReader
from torchnerv.data.readers.image_folder import ImageFolderReader
from torchnerv.data.readers.join import JoinedReader
from torchnerv.data.readers.kaldi import KaldiReader
from torchnerv.data.readers.labels import LabelReader
from torchnerv.data.readers.mlf import MlfReader
from torchnerv.data.signals.effect import EffectDataModule
from torchnerv.data.signals.forecast import ForecastDataModule
from torchnerv.data.signals.spotter import SpotterDataModule
from torchnerv.data.speech.module import SpeechDataModule
from torchnerv.data.text import read_text
from torchnerv.data.text_module import TextDataModule

__all__ = [
    "AudioReader",
    "Cifar10Reader",
    "DatasetReader",
    "EffectDataModule",
    "ForecastDataModule",
    "HtkReader",
    "IdxReader",
    "ImageDataModule",
    "ImageFolderReader",
    "JoinedReader",
    "KaldiReader",
    "LabelReader",
    "MlfReader",
    "Moments",
    "NumpyReader",
    "SequenceBuffer",
    "SequenceBufferDataModule",
    "ShuffleBuffer",
    "ShuffleBufferDataModule",
    "SpeechDataModule",
    "SpotterDataModule",
    "TextDataModule",
    "open_table",
    "read_text",
]
