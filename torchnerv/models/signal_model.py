"""What the models of the recipes for signals have in common."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn


class SignalModel(nn.Module, ABC):
    """A model that takes and gives its user's own units, and so needs no data to be exported."""

    @abstractmethod
    def example(self) -> tuple[Tensor, dict[int, str]]:
        """Return an input for a batch of one, and which axes are its `"batch"` and any `"time"`."""

    @abstractmethod
    def metadata(self) -> dict[str, Any]:
        """Return what a program needs beside an export: numbers, strings and lists of strings."""
