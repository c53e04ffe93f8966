"""What the readers of images have in common."""

import copy
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from torchnerv.data.readers.table import Arrays
from torchnerv.errors import UserError
from torchnerv.utils import extras
from torchnerv.utils.arguments import positive

Size = int | Sequence[int] | None
Shape = tuple[int, int, int]

MAX_SIDE = 2048
_BLOCK_IMAGES, _BLOCK_BYTES = 256, 2**25


def shape_of(channels: int, size: int | Sequence[int]) -> Shape:
    """`size` is a side, or rows and columns."""
    sides = list(size) if isinstance(size, list | tuple) else [size] * 2
    if channels not in (1, 3) or len(sides) != 2:
        raise UserError(
            f"images have 1 or 3 channels, and a size like 32 or [24, 32], got {channels} and "
            f"{size}"
        )
    rows, columns = (positive("size", side) for side in sides)
    if max(rows, columns) > MAX_SIDE:
        raise UserError(
            f"images of {rows}x{columns} are over the limit of {MAX_SIDE} a side: set data.size"
        )
    return channels, rows, columns


def _with_its_shape(image: Any) -> Any:
    """Put a drawing in one colour, which only its transparency shows, on white or on black."""
    *colours, (faintest, strongest) = image.getextrema()
    if faintest == strongest or any(low != high for low, high in colours):
        return image
    pillow, is_dark = extras.require("PIL.Image", "images"), sum(c for c, _ in colours) < 384
    paper = pillow.new("RGBA", image.size, "white" if is_dark else "black")
    return pillow.alpha_composite(paper, image)


def has_16_bits(image: Any) -> bool:
    """Whether a Pillow image does. Pillow keeps that many only of grey ones."""
    return image.mode.startswith("I")


def fitted(image: Any, shape: Shape, deep: bool = False) -> np.ndarray:
    """A Pillow image, scaled until it covers `shape`, and cut to it about its centre.

    With `deep`, one of 16 bits gives one channel of float32, with its lower 8 bits as the fraction.
    """
    if has_16_bits(image):  # which `convert` would clip
        values = np.asarray(image)
        values = values.astype(np.float32) / 257 if deep else (values >> 8).astype(np.uint8)
        image = extras.require("PIL.Image", "images").fromarray(values)
    if "transparency" in image.info or image.mode in ("RGBA", "LA", "PA"):
        image = _with_its_shape(image.convert("RGBA"))
    if image.mode != "F":
        image = image.convert("L" if shape[0] == 1 else "RGB")
    if image.size != shape[:0:-1]:
        image = extras.require("PIL.ImageOps", "images").fit(image, shape[:0:-1])
    return np.atleast_3d(image).transpose(2, 0, 1)


class Images(Sequence[Arrays]):
    """Blocks of uint8 `"inputs"`, shaped `[images, C, H, W]`, and their `"targets"`.

    Each block is a fixed random draw, so images that are stored by class come mixed.

    Attributes:
        source: Where they come from, for messages.
        keys: A name for each image that holds wherever the files lie.
        labels: Each image's class, which is a place in `classes`.
        chosen: The images that the blocks hold, in their order.
        deep: Whether `"inputs"` are float32 on the same scale, which keeps all of 16 bits.
    """

    deep = False

    def __init__(
        self, source: object, shape: Shape, keys: list[str], labels: Any, classes: list[str]
    ) -> None:
        self.source, self.shape, self.keys, self.classes = str(source), shape, keys, classes
        self.labels = np.asarray(labels, np.int64)
        self.chosen = np.random.RandomState(0).permutation(len(keys))
        self._rows = max(1, min(_BLOCK_IMAGES, _BLOCK_BYTES // int(np.prod(shape))))

    @abstractmethod
    def pixels(self, images: np.ndarray) -> np.ndarray:
        """Those of the images with these numbers."""

    def part(self, mask: np.ndarray) -> Self:
        """A reader of the images where `mask` is true."""
        part = copy.copy(self)
        part.chosen = self.chosen[mask[self.chosen]]
        vars(part).pop("fingerprint", None)
        return part

    @property
    def block_sizes(self) -> np.ndarray:
        return np.diff([*range(0, len(self.chosen), self._rows), len(self.chosen)])

    def __len__(self) -> int:
        return -(-len(self.chosen) // self._rows)

    def __getitem__(self, index: Any) -> Any:
        start = range(len(self))[index] * self._rows
        images = self.chosen[start : start + self._rows]
        pixels = self.pixels(images)
        pixels = pixels.astype(np.float32, copy=False) if self.deep else pixels
        return {"inputs": pixels, "targets": self.labels[images]}

    @cached_property
    def fingerprint(self) -> int:
        """Of the keys, the labels and the shape."""
        names = "\n".join([str(self.shape), *(self.keys[i] for i in self.chosen)])
        return zlib.crc32(self.labels[self.chosen].data, zlib.crc32(ascii(names).encode()))


class ImagesInMemory(Images):
    """`images` is `[N, C, H, W]`. Another `size` or other `channels` are made as they are read."""

    def __init__(
        self,
        source: object,
        images: np.ndarray,
        labels: np.ndarray,
        classes: list[str],
        size: Size,
        channels: int | None,
    ) -> None:
        shape_of(images.shape[1], images.shape[2:])
        shape = shape_of(channels or images.shape[1], images.shape[2:] if size is None else size)
        if len(images) != len(labels) or not len(images):
            raise UserError(f"{source} has {len(images):,} images and {len(labels):,} labels")
        if len(wrong := labels[(labels < 0) | (labels >= len(classes))]):
            raise UserError(f"{source} has the label {wrong[0]}, of {len(classes):,} classes")
        super().__init__(source, shape, [str(i) for i in range(len(images))], labels, classes)
        self._images = images

    def pixels(self, images: np.ndarray) -> np.ndarray:
        found = self._images[images]
        if found.shape[1:] == self.shape:
            return found
        as_image = extras.require("PIL.Image", "images").fromarray
        planes = found[:, 0] if found.shape[1] == 1 else found.transpose(0, 2, 3, 1)
        return np.stack([fitted(as_image(image), self.shape) for image in planes])
