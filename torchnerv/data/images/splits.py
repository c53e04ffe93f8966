"""Which images a path holds, for training and for validation."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torchnerv.data.readers.cifar import CLASSES, Cifar10Reader, batch_files, fetch_cifar10
from torchnerv.data.readers.idx import IdxReader, idx_files
from torchnerv.data.readers.image_folder import ImageFolderReader, image_files, subfolders
from torchnerv.data.readers.images import Images
from torchnerv.errors import UserError

Opener = Callable[..., Images]
"""Takes `classes`, `size` and `channels`."""

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_TRAIN = "train", "training"
_VAL = "val", "valid", "validation", "dev", "test", "testing", "t10k"


def named_set(name: str | None) -> Path:
    if name == "cifar10":
        return fetch_cifar10()
    if name == "fashion_mnist" and FASHION_MNIST.is_dir():
        return FASHION_MNIST
    if name == "fashion_mnist":
        raise UserError(
            "install Debian's dataset-fashion-mnist, or give data.path a folder with its four files"
        )
    raise UserError(
        "data.path=... is required: a folder of class folders, IDX files or a CIFAR-10 archive"
    )


def _cifar(path: Path, split: str, classes: list[str] | None, **form: Any) -> Images:
    if classes not in (None, CLASSES):
        raise UserError(f"{path} has CIFAR-10's classes, and training had others")
    return Cifar10Reader(path, split, **form)


def _idx_splits(folder: Path, files: dict[str, Path]) -> tuple[Path | None, Path | None]:
    train, val = (
        [file for start, file in files.items() if start.rstrip("-_.").endswith(names)]
        for names in (_TRAIN, _VAL)
    )
    if len(files) == 1:
        return (None, val[0]) if val else (next(iter(files.values())), None)
    if len(train) != 1 or len(val) != 1:
        raise UserError(
            f"{folder} has several sets of IDX files: name the images as data.path and "
            "data.val_path"
        )
    return train[0], val[0]


def _folder_splits(place: Path) -> tuple[Path | None, Path | None]:
    """A class may well be called "train", but seldom has folders of its own."""
    below = {folder.name.lower(): folder for folder in subfolders(place)}
    train, val = (
        next((below[name] for name in names if name in below and subfolders(below[name])), None)
        for names in (_TRAIN, _VAL)
    )
    if (marked := train or val) is None:
        return place, None
    others = (folder for name, folder in below.items() if name not in _TRAIN + _VAL)
    if other := next(filter(image_files, others), None):
        if not (train and val):
            raise UserError(
                f"{marked} may be a class or a set of classes, and {other} beside it has images "
                "too: rename it, or give it as data.path"
            )
        warnings.warn(f"only {train} and {val} are used, and not {other}", stacklevel=2)
    return train, val


def splits(path: str | os.PathLike[str]) -> tuple[Opener | None, Opener | None]:
    """For training and for validation. Images that are not marked as either are the first."""
    if not isinstance(path, str | os.PathLike) or not (place := Path(path).expanduser()).exists():
        raise UserError(f"there is no file or folder {path}")
    if place.is_file() and place.suffix.lower() in (".zip", ".7z", ".rar"):
        raise UserError(f"{place} must be unpacked first")
    if place.is_file() and not {".tar", ".tgz"} & {suffix.lower() for suffix in place.suffixes}:
        return partial(IdxReader, place), None
    if place.is_file() or batch_files(place, "train"):
        return partial(_cifar, place, "train"), partial(_cifar, place, "test")
    reader: Any = IdxReader
    if files := idx_files(place, "images"):
        train, val = _idx_splits(place, files)
    else:
        reader, (train, val) = ImageFolderReader, _folder_splits(place)
    return partial(reader, train) if train else None, partial(reader, val) if val else None


def third_split(path: str | os.PathLike[str], val: str) -> Opener | None:
    """Return the opener of a folder's `test` set, if the images at `val` validate in its place."""
    if not (place := Path(path).expanduser()).is_dir():
        return None
    for folder in subfolders(place):
        if folder.name.lower() in ("test", "testing") and not folder.samefile(val):
            is_a_set = _folder_splits(place)[0] not in (None, place) and subfolders(folder)
            return partial(ImageFolderReader, folder) if is_a_set else None
    return None
