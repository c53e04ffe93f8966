"""Image files, which are decoded as they are asked for."""

import os
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchnerv.data.readers.files import files_below, hidden
from torchnerv.data.readers.images import Images, Shape, Size, fitted, has_16_bits, shape_of
from torchnerv.data.readers.table import in_natural_order
from torchnerv.errors import UserError
from torchnerv.utils import extras

_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[bgnp]m)$", re.IGNORECASE)
_UNREADABLE = re.compile(r"\.(hei[cf]|jp2|j2k|jxl|dcm|tga|exr|dng|cr[23]|nef|arw)$", re.IGNORECASE)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MAYBE_DEEP = re.compile(r"\.(png|tiff?|p[gn]m)$", re.IGNORECASE)
_DEPTH_SAMPLE = 256  # files whose headers say whether a folder has images of 16 bits
_PARALLEL_FROM = 2**14  # bytes of an image. Smaller ones take less decoding than Python.


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not hidden(p.name) and p.is_dir())


def image_files(folder: Path) -> list[str]:
    """Return the images at any depth.

    Raises:
        UserError: A picture is there only in a format that cannot be read, such as HEIC.
    """
    images, others = list[str](), list[str]()
    for file in files_below(folder):
        (images if _SUFFIX.search(file) else others).append(file)
    if unreadable := list(filter(_UNREADABLE.search, others)):
        converted = {file.rpartition(".")[0] for file in images}
        if lost := [f for f in unreadable if converted.isdisjoint((f, f.rpartition(".")[0]))]:
            raise UserError(
                f"{lost[0]} is in a format that cannot be read ({len(lost):,} in {folder}): "
                "convert such images to JPEG or PNG, or move them away"
            )
    return images


def _upright(file: str, at_least: int | None = None) -> Any:
    """The picture as its EXIF tag turns it. A JPEG is decoded only as finely as needed."""
    pillow, operations = (extras.require(f"PIL.{n}", "images") for n in ("Image", "ImageOps"))
    try:
        with pillow.open(file, formats=_FORMATS) as image:
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise ValueError("its pixels have no fixed range: save them with 8 or 16 bits")
            if at_least:
                image.draft(None, (at_least, at_least))
            return operations.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise UserError(f"{file} is corrupt, or is no usable image file ({error})") from error


def _any_is_deep(files: list[str]) -> bool:
    pillow, found = extras.require("PIL.Image", "images"), list(filter(_MAYBE_DEEP.search, files))
    for file in found[:: len(found) // _DEPTH_SAMPLE + 1]:
        with (
            suppress(OSError, SyntaxError, ValueError, pillow.DecompressionBombError),
            pillow.open(file, formats=_FORMATS) as image,  # `_upright` names a corrupt one
        ):
            if has_16_bits(image):
                return True
    return False


def decode(files: list[str], shape: Shape, resize: bool = True, deep: bool = False) -> np.ndarray:
    """`[files, C, H, W]` of uint8, or with `deep` of float32, on as many threads as torch has."""
    pixels = np.empty((len(files), *shape), np.float32 if deep else np.uint8)

    def one(number: int) -> None:
        image = _upright(files[number], max(shape[1:]) if resize else None)
        if not resize and image.size != shape[:0:-1]:
            raise UserError(
                f"{files[number]} is {image.height}x{image.width}, and the first image "
                f"{shape[1]}x{shape[2]}: set data.size to scale all to one size"
            )
        pixels[number] = fitted(image, shape, deep)

    large = files and max(pixels[0].nbytes, os.path.getsize(files[0])) >= _PARALLEL_FROM  # noqa: PTH202
    with ThreadPoolExecutor(torch.get_num_threads() if large else 1, "torchnerv-decode") as pool:
        list(pool.map(one, range(len(files))))
    return pixels


class ImageFolderReader(Images):
    """Reads a folder that has a folder of images for each class.

    If it has grey images of 16 bits, all come as float32 from 0 to 255, and else as uint8.

    Args:
        classes: Their names in the order of their ids. By default the folders', sorted.
        size: A side, or rows and columns. Each image is scaled to cover that, and cut about its
            centre. By default all must have one size.
        channels: 3 for RGB, which is the default, or 1 for grey.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        classes: list[str] | None = None,
        size: Size = None,
        channels: int | None = None,
    ) -> None:
        root = Path(path).expanduser().absolute()
        found = {unicodedata.normalize("NFC", p.name): image_files(p) for p in subfolders(root)}
        if not (found := {name: files for name, files in found.items() if files}):
            raise UserError(
                f"{root} must have a folder for each class, with images like .jpg in it"
            )
        ids = {name: i for i, name in enumerate(classes or in_natural_order(found))}
        if unknown := found.keys() - ids.keys():
            raise UserError(f"{root} has the class {min(unknown)!r}, which training did not have")
        self.files = [file for files in found.values() for file in files]
        self._resize, self.deep = size is not None, _any_is_deep(self.files)
        shape = shape_of(
            channels or 3, _upright(self.files[0]).size[::-1] if size is None else size
        )
        keys = [file[len(str(root)) + 1 :].replace(os.sep, "/") for file in self.files]
        labels = np.repeat([ids[name] for name in found], [len(files) for files in found.values()])
        super().__init__(root, shape, keys, labels, list(ids))

    def pixels(self, images: np.ndarray) -> np.ndarray:
        return decode([self.files[i] for i in images], self.shape, self._resize, self.deep)
