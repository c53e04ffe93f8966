"""CIFAR-10's official archives: the binary and the Python version, packed or unpacked."""

import http.client
import io
import os
import pickle
import re
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch.hub import download_url_to_file

from torchnerv.data.readers.cache import prepared
from torchnerv.data.readers.images import ImagesInMemory, Size
from torchnerv.errors import UserError

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905

_BATCHES = {"train": r"data_batch_\d(\.bin)?", "test": r"test_batch(\.bin)?"}
_SHAPE = (3, 32, 32)
_RECORD = 1 + 3 * 32 * 32  # the label, and the planes


def fetch_cifar10() -> Path:
    """The binary archive, downloaded into the cache once and checked against its SHA-256."""

    def download(folder: Path) -> dict[str, Any]:
        try:
            download_url_to_file(URL, str(folder / "cifar-10-binary.tar.gz"), SHA256)
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            raise UserError(
                f"cannot fetch {URL} ({error}): try again, or give a copy as data.path"
            ) from error
        return {}

    return prepared("cifar10", SHA256, [], download)[1] / "cifar-10-binary.tar.gz"


class _ArraysOnly(pickle.Unpickler):
    """A plain unpickler would run whatever a file names."""

    def find_class(self, module: str, name: str) -> Any:
        known = {"ndarray": np.ndarray, "dtype": np.dtype}
        known["_reconstruct"] = np.empty(0).__reduce__()[0]  # type: ignore[assignment]
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin-1")
        if module.partition(".")[0] != "numpy" or name not in known:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return known[name]


def _decoded(name: str, contents: bytes) -> tuple[np.ndarray, np.ndarray]:
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(contents, np.uint8).reshape(-1, _RECORD)
            return records[:, 1:].reshape(-1, *_SHAPE), records[:, 0]
        stored = _ArraysOnly(io.BytesIO(contents), encoding="latin-1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
        return np.asarray(batch["data"], np.uint8).reshape(-1, *_SHAPE), np.array(
            batch["labels"], int
        )
    except Exception as error:  # an unpickler fails on other files in every possible way
        raise UserError(f"{name} is cut off, or is no batch of CIFAR-10 ({error})") from error


def batch_files(folder: Path, split: str) -> list[Path]:
    """Those in a folder, or in the one that unpacking has made within it."""
    files = (*folder.glob("*_batch*"), *folder.glob("cifar-10-batches-*/*_batch*"))
    return sorted(file for file in files if re.fullmatch(_BATCHES[split], file.name))


def _batches(path: Path, split: str) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        yield from ((str(file), file.read_bytes()) for file in batch_files(path, split))
        return
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and re.fullmatch(_BATCHES[split], Path(member.name).name):
                    stream: Any = archive.extractfile(member)
                    yield f"{path}: {member.name}", stream.read()
    except (EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"{path} is cut off, or is no tar archive") from error


class Cifar10Reader(ImagesInMemory):
    """Reads CIFAR-10's images and their labels.

    Args:
        path: An archive, or its folder once unpacked. By default it is fetched.
        split: `"train"` or `"test"`.
        size, channels: By default 32 and 3.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        split: str = "train",
        *,
        size: Size = None,
        channels: int | None = None,
    ) -> None:
        if split not in _BATCHES:
            raise UserError(f"split must be train or test, got {split!r}")
        place = fetch_cifar10() if path is None else Path(path).expanduser()
        # By their number, so that a folder with both versions gives each batch once.
        found = {Path(name).stem: _decoded(name, data) for name, data in _batches(place, split)}
        if not found:
            raise UserError(
                f"{place} has no {split} batch of CIFAR-10. An archive of class folders must be "
                "unpacked first"
            )
        if split == "train" and len(found) < 5:
            warnings.warn(f"{place} has only {len(found)} of the 5 training batches", stacklevel=2)
        images, labels = map(np.concatenate, zip(*(found[k] for k in sorted(found)), strict=True))
        super().__init__(place, images, labels, list(CLASSES), size, channels)
