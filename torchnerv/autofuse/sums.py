"""What `sum(...)` of a generator expression adds to, once that has been rewritten as a loop."""

from typing import Any

from torch import Tensor


class Terms:
    """The terms of a sum so far, none of which is a tensor.

    They are left to the built-in `sum`, which rounds floats more exactly than `+` does.
    """

    __slots__ = ("_earlier", "_last")

    def __init__(self, last: Any, earlier: "Terms | None" = None) -> None:
        self._last, self._earlier = last, earlier

    def __add__(self, term: Any) -> Any:
        return total(self) + term if isinstance(term, Tensor) else Terms(term, self)


def total(terms: Any) -> Any:
    """Return the sum that a loop has left."""
    if type(terms) is not Terms:
        return terms
    found = []
    while terms:
        found.append(terms._last)
        terms = terms._earlier
    return sum(found[-2::-1], found[-1])
