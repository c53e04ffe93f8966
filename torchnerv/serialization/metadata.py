"""What a speech or image model keeps of its training data."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class SpeechFacts:
    """Plain values and tensors, so that `vars()` of it can go into a checkpoint.

    Attributes:
        width: Of a frame of features.
        outputs: The number of classes, or the width of real targets.
        classes: Their names, unless the labels were ids.
        class_counts: The training frames of each class. None for real targets.
        per_utterance: No utterance has two labels.
        mean, std: For the model's `Normalize`, in float64: 0 and 1 unless normalisation is global.
        speakers: With normalisation by speaker, each one's mean and deviation as `[2, width]`.
        sample_rate: Of the audio, if the features were computed from it.
        target_mean, target_std: Of each column of real targets, for the model's `Denormalize`.
    """

    width: int
    outputs: int
    classes: list[str] | None
    class_counts: Tensor | None
    per_utterance: bool
    mean: Tensor
    std: Tensor
    speakers: dict[str, Tensor] | None
    sample_rate: int | None
    target_mean: Tensor | None = None
    target_std: Tensor | None = None

    @property
    def regression(self) -> bool:
        return self.class_counts is None

    @property
    def log_priors(self) -> Tensor:
        """A class that training never saw gets 0, so that subtracting these never favours it."""
        assert self.class_counts is not None
        shares = self.class_counts.double() / self.class_counts.sum()
        return shares.where(shares > 0, 1).log()


@dataclass(frozen=True)
class ImageFacts:
    """Plain values, so that `vars()` of it can go into a checkpoint.

    Attributes:
        shape: Channels, rows and columns of the images that the model takes.
        classes: Their names, in the order of the outputs.
        mean, std: Of each channel, on the scale of 0 to 255, for the model's `ImageInput`.
        deep: Whether it takes float32 on that scale, for images of 16 bits, in place of uint8.
    """

    shape: list[int]
    classes: list[str]
    mean: list[float]
    std: list[float]
    deep: bool = False

    @property
    def form(self) -> dict[str, Any]:
        """The options that make a reader's images fit the model."""
        return {"classes": self.classes, "size": self.shape[1:], "channels": self.shape[0]}
