"""Images as training and validation batches."""

import math
import os
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

from torchnerv.data.buffers.base import Buffer, Device
from torchnerv.data.buffers.modules import SplitDataModule
from torchnerv.data.images.splits import named_set, splits, third_split
from torchnerv.data.moments import Moments
from torchnerv.data.readers.images import Images, Size
from torchnerv.data.readers.table import held_out
from torchnerv.errors import UserError
from torchnerv.serialization.metadata import ImageFacts

_BUFFER_BYTES = 2**30
_SURVEYED = 2048  # images, for the mean and the deviation


def _facts_of(images: Images, normalize: bool | str) -> ImageFacts:
    channels, sample = images.shape[0], images.chosen[: _SURVEYED if normalize else 0]
    moments = Moments(channels)
    for start in range(0, len(sample), 16):
        pixels = images.pixels(sample[start : start + 16])
        moments.add(pixels.swapaxes(0, 1).reshape(channels, -1).T)
    std = moments.std.tolist() if normalize is True else [1.0] * channels
    return ImageFacts(list(images.shape), images.classes, moments.mean.tolist(), std, images.deep)


def _opened(opener: Any, facts: ImageFacts) -> Images:
    """Return images in the form that the model takes."""
    images = opener(**facts.form)
    images.deep = facts.deep
    return images


class ImageDataModule(SplitDataModule):
    """Delivers uint8 images `[B, C, H, W]` as `"inputs"`, with their classes as `"targets"`.

    Where the training images have 16 bits, they are float32 on the same scale.

    Args:
        path: A folder of class folders, or of those as `train` and `val` or `test`; a folder of IDX
            files, or one file of images; or a CIFAR-10 archive.
        val_path: By default `path`'s own validation or test set, or else `val_fraction` of its
            images. With only this, there is no training, and `facts` must be given.
        dataset: `"cifar10"` or `"fashion_mnist"`, where no path is given.
        size, channels: As for `ImageFolderReader`.
        normalize: What the model's `ImageInput` does with each channel. True gives it mean 0 and
            variance 1, and `"mean"` only subtracts the mean.
        buffer_size: By default as many images as make 1 GiB.
        facts: Those of a trained model, whose shape, classes and normalisation must stay.

    The other arguments are `ShuffleBufferDataModule`'s.
    """

    _path: str | os.PathLike[str] | None = None

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        val_path: str | os.PathLike[str] | None = None,
        *,
        dataset: str | None = None,
        val_fraction: float = 0.1,
        size: Size = None,
        channels: int | None = None,
        normalize: bool | str = True,
        batch_size: int = 128,
        buffer_size: int | None = None,
        buffer_device: Device = "auto",
        seed: int | None = None,
        facts: ImageFacts | None = None,
    ) -> None:
        super().__init__(batch_size, buffer_size, buffer_device, seed)
        self._path = path
        if normalize not in (True, False, "mean"):
            raise UserError(f"data.normalize is true, false or mean, got {normalize!r}")
        for_training = for_validation = None
        if path is not None or val_path is None or facts is None:
            for_training, for_validation = splits(named_set(dataset) if path is None else path)
            if for_training is None:
                raise UserError(f"{path} has only a validation or test set")
        if val_path is not None:
            unmarked, marked = splits(val_path)
            for_validation = marked or unmarked

        form: dict[str, Any] = {"classes": None, "size": size, "channels": channels}
        train: Any = for_training and (
            _opened(for_training, facts) if facts else for_training(**form)
        )
        if for_validation is None:
            hashes = [zlib.crc32(ascii(key).encode()) for key in train.keys]
            chosen = held_out(hashes, val_fraction, f"images in {train.source}")
            train, self.val = train.part(~chosen), train.part(chosen)
        self.train, self.facts = train, facts or _facts_of(train, normalize)
        if len(self.facts.classes) < 2:
            raise UserError(f"{train.source} has one class, so there is nothing to tell apart")
        if for_validation is not None:
            self.val = _opened(for_validation, self.facts)
            if train and Path(train.source).resolve() in Path(self.val.source).resolve().parents:
                raise UserError(f"{self.val.source} would be trained on: move it out of {path}")
        image_bytes = math.prod(self.facts.shape) * (4 if self.facts.deep else 1)
        self.buffer_size = buffer_size or max(batch_size, _BUFFER_BYTES // image_bytes)

    @cached_property
    def test(self) -> Images | None:
        """The images of `path`'s folder `test`, unless they are the validation set."""
        opener = None if self._path is None else third_split(self._path, self.val.source)
        return _opened(opener, self.facts) if opener else None

    def _buffer(self, stage: str, **options: Any) -> Buffer | None:
        if stage == "test" and self.test is not None:
            return self._shuffling(self.test, **options)
        return super()._buffer(stage, **options)
