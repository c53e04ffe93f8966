"""Characters and their ids."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchnerv.errors import UserError

_PIECE = 1 << 22  # characters encoded at once, which bounds the temporary memory


@dataclass(frozen=True)
class Vocabulary:
    """A character's id is its position in `characters`."""

    characters: str = ""

    def __len__(self) -> int:
        return len(self.characters)

    def extended(self, text: str) -> "Vocabulary":
        """This vocabulary with the text's new characters at the end. No id changes."""
        return Vocabulary(self.characters + "".join(sorted(set(text) - set(self.characters))))

    def encode(self, text: str, source: str = "the text") -> Tensor:
        """The ids, as uint8 if they fit and else int32. `source` names the text in an error."""
        if unknown := self.extended(text).characters[len(self) :]:
            named = ", ".join(f"{c!r} (U+{ord(c):04X})" for c in unknown[:8])
            more = f" and {len(unknown) - 8} more" if len(unknown) > 8 else ""
            raise UserError(
                f"{source} has characters that are not in the vocabulary: {named}{more}"
            )
        table = np.zeros(sys.maxunicode + 1, np.uint8 if len(self) <= 256 else np.int32)
        table[_code_points(self.characters)] = np.arange(len(self))
        ids = np.empty(len(text), table.dtype)
        for start in range(0, len(text), _PIECE):
            ids[start : start + _PIECE] = table[_code_points(text[start : start + _PIECE])]
        return torch.from_numpy(ids)

    def decode(self, ids: Tensor | Iterable[int]) -> str:
        return "".join(self.characters[i] for i in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
