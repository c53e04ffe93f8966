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
    """Maps characters to ids and back. A character's id is its position in `characters`.

    Example:
        >>> vocabulary = Vocabulary().extended("hello")
        >>> vocabulary.encode("hole")
        tensor([1, 3, 2, 0], dtype=torch.uint8)
        >>> vocabulary.decode([1, 0])
        'he'
    """

    characters: str = ""

    def __len__(self) -> int:
        return len(self.characters)

    def extended(self, text: str) -> "Vocabulary":
        """Return a vocabulary with the text's new characters sorted at the end. No id changes."""
        return Vocabulary(self.characters + "".join(sorted(set(text) - set(self.characters))))

    def encode(self, text: str, source: str = "the text") -> Tensor:
        """Turn a text into ids.

        Args:
            text: The characters to encode.
            source: What an error calls the text.

        Returns:
            One id for each character, as uint8 if the vocabulary fits that and else as int32.

        Raises:
            UserError: The text has characters that are not in the vocabulary.
        """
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
        """Return the text that the ids stand for."""
        return "".join(self.characters[i] for i in ids)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
