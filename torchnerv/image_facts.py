"""What an image model keeps of its training data."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ImageFacts:
    """Plain values, so that `vars()` of it can go into a checkpoint.

    Attributes:
        shape: Channels, rows and columns of the images that the model takes.
        classes: Their names, in the order of the outputs.
        mean, std: Of each channel, on the scale of 0 to 255, for the model's `ImageInput`.
    """

    shape: list[int]
    classes: list[str]
    mean: list[float]
    std: list[float]

    @property
    def form(self) -> dict[str, Any]:
        """The options that make a reader's images fit the model."""
        return {"classes": self.classes, "size": self.shape[1:], "channels": self.shape[0]}
