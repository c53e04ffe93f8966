"""The exception by which any stage of the compiler declines a step."""

from typing import Any

from torch import Tensor

Place = tuple[str, str, int]
"""The part of a step that is running, such as a layer, and the file and line of the user's code."""


class Unsupported(Exception):
    """Says what a step does that cannot be fused, as a phrase such as "mixes rows (mean)".

    Attributes:
        cure: What the user can do about it.
        written: The tensor from outside that the step writes to, if that is the cause.
        slot: The first result of the recorded operation that is to blame, if one is.
    """

    def __init__(self, reason: str, cure: str = "", place: Place | None = None) -> None:
        super().__init__(reason)
        self.reason, self.cure, self.place = reason, cure, place
        self.written: Tensor | None = None
        self.slot: Any = None

    def __str__(self) -> str:
        return f"{self.place[0] if self.place else 'the step'} {self.reason}"
