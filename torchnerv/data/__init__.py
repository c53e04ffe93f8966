"""Readers, batching and DataModules."""

from torchnerv.data.text import read_text
from torchnerv.data.text_module import TextDataModule

__all__ = ["TextDataModule", "read_text"]
