"""Readers, batching and DataModules."""

from torchnerv.data.lanes import Lanes
from torchnerv.data.text import read_text
from torchnerv.data.text_module import TextDataModule

__all__ = ["Lanes", "TextDataModule", "read_text"]
