"""C's spelling of types, numbers, strings and loops."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.uint32: "uint32_t",
    torch.int64: "int64_t",
}
"""The type of an array's elements."""

WIDTHS = 16, 8, 4, 1
"""The lanes that code may ask for. It gets fewer where the processor's vectors are shorter."""


def width_for(size: int) -> int:
    """Return the most lanes that a loop of this size fills."""
    return next(width for width in WIDTHS if width <= size)


def literal(number: float, dtype: torch.dtype) -> str:
    """Return a constant that has exactly this value."""
    if dtype == torch.uint32:
        return f"{number:#x}u"
    if not dtype.is_floating_point:
        return "INT64_MIN" if number == -(2**63) else str(int(number))
    with np.errstate(over="ignore"):
        exact = np.float32(number) if dtype == torch.float32 else np.float64(number)
    if math.isfinite(exact):
        return f"{exact!s}f" if dtype == torch.float32 else str(exact)
    return "NAN" if math.isnan(exact) else "INFINITY" if exact > 0 else "-INFINITY"


def string(text: str) -> str:
    """Return a string constant in UTF-8, which may also stand in a comment.

    All is escaped that could end either, or be read as a trigraph.
    """
    escaped = re.sub(
        rb'[^ -~]|["\\?*]', lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'


def index(offset: int, strides: Iterable[int], counters: Iterable[str]) -> str:
    """Return `offset + sum(strides[k] * counters[k])`."""
    pairs = zip(strides, counters, strict=False)
    terms = [name if stride == 1 else f"{stride} * {name}" for stride, name in pairs if stride]
    return " + ".join([str(offset), *terms] if offset or not terms else terms).replace("+ -", "- ")


def by_width(choices: Sequence[int]) -> str:
    """Return a constant that is one of some choices, by the lanes of the processor's vectors."""
    *pairs, (_, last) = zip(WIDTHS, choices, strict=True)
    tests = (f"@LANES == {lanes} ? {own} : " for lanes, own in pairs if own != last)
    return "".join(tests).replace(f"== {WIDTHS[0]} ", f">= {WIDTHS[0]} ") + str(last)


class Code:
    """Lines of C, indented by their blocks."""

    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth = depth

    def add(self, *lines: str) -> None:
        self.lines += ("    " * self._depth + line if line else "" for line in lines)

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    @contextmanager
    def loop(
        self, counter: str, size: int | str, step: int | str = 1, hint: str = ""
    ) -> Iterator[None]:
        advance = f"++{counter}" if step == 1 else f"{counter} += {step}"
        with self.block(f"{hint} for (ptrdiff_t {counter} = 0; {counter} < {size}; {advance})"):
            yield

    @contextmanager
    def tiles(self, counter: str, size: int, step: int | str, is_exact: bool) -> Iterator[None]:
        """Loop in steps. Unless they divide the size, the last one overlaps the one before."""
        with self.loop(counter if is_exact else f"{counter}_due", size, step):
            if not is_exact:
                due, last = f"{counter}_due", f"{size} - {step}"
                self.add(f"const ptrdiff_t {counter} = {due} < {last} ? {due} : {last};")
            yield
