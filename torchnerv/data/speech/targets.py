"""Labels as a model's targets."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchnerv.data.readers.files import expand, lines
from torchnerv.data.readers.table import IGNORED, Arrays, Table
from torchnerv.errors import UserError

MAX_CLASSES = 2**20

_WHOLE = re.compile(r"(\d+)(?:\.0*)?")


def read_classes(classes: str | os.PathLike[str] | Sequence[object]) -> list[str]:
    """Names from a list, or from a file with one on each line."""
    if isinstance(classes, str | os.PathLike):
        names = [line for file in expand(classes) for _, line in lines(file)]
    else:
        names = [str(name) for name in classes]
    if not names or len(set(names)) < len(names):
        twice = f": {Counter(names).most_common(1)[0][0]!r} comes twice" if names else ""
        raise UserError(f"data.classes must name each class once{twice}")
    return names


def whole_number(name: str) -> int | None:
    """Return the id that a label such as `3` or `3.0` stands for, and else None."""
    return min(int(match[1]), MAX_CLASSES) if (match := _WHOLE.fullmatch(name)) else None


def _number(name: str, source: str) -> float:
    try:
        if math.isfinite(value := float(name)):
            return value
    except ValueError:
        pass
    raise UserError(f"{source} has the label {name!r}, but this loss needs numbers, like 1.5")


class Targets(Table):
    """Class ids as int64 `[rows]`, or real values as float32 `[rows, width]`.

    Args:
        classes: The names of the ids. Without them, labels that are names must be whole numbers.
        regression: Take all labels for real values. Those that are floating-point always are.
    """

    def __init__(self, labels: Table, classes: list[str] | None, regression: bool) -> None:
        super().__init__(labels.source, labels.keys, labels.block_sizes, labels.files)
        self._labels, self._regression, self._names = labels, regression, labels.classes
        self.settings = [classes, regression]
        names = labels.classes or []
        if regression:
            self._values = np.array([_number(name, self.source) for name in names], np.float32)
        else:
            ids = {name: i for i, name in enumerate(classes or ())}
            ids = ids or {name: i for name in names if (i := whole_number(name)) is not None}
            self._values = np.array([ids.get(name, -1) for name in names], np.int64)

    def _named(self, labels: np.ndarray, where: str) -> np.ndarray:
        assert self._names is not None
        if not (counted := labels != IGNORED).all() and self._regression:
            raise UserError(f"{where} has frames without a label, which only classes can have")
        values = self._values[np.where(counted, labels, 0)]
        if self._regression:
            return values
        if (unknown := labels[counted & (values < 0)]).size:
            raise UserError(
                f"{where} has the label {self._names[unknown[0]]!r}, which is none of the model's "
                "classes: those of the training data, or of data.classes"
            )
        return np.where(counted, values, IGNORED)

    def read_rows(self, index: int, start: int, stop: int) -> Arrays:
        labels = self._labels.read_rows(index, start, stop)["targets"]
        where = f"{self.source}: {self.keys[index]!r}"
        if self._names is not None:
            labels = self._named(labels, where)
        width = math.prod(labels.shape[1:])
        if self._regression or labels.dtype.kind == "f":
            return {"targets": labels.astype(np.float32, copy=False).reshape(len(labels), width)}
        if width != 1:
            raise UserError(f"{where} has {width} integers for each frame, and a class is one")
        return {"targets": labels.astype(np.int64, copy=False).reshape(-1)}
