"""Adds to an export the routines that it calls, and no others, since compilers warn of those.

`library.inc` has them, each after a line `//: name`. In one whose name ends in `_$`, the `$` stands
for the width of its vectors, and code that calls it has a number there.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

_NAME = re.compile(r"@(\w+?)(?:_(\d+))?\b")


@cache
def _sections() -> dict[str, str]:
    text = files(__package__).joinpath("library.inc").read_text("utf-8")
    _, *parts = re.split(r"^//: (\S+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))


def definitions(code: str, known: set[str]) -> Iterator[str]:
    """Yield the definitions that some code needs, each after its own, and add them to `known`."""
    for found in _NAME.finditer(code):
        name, width = found.groups()
        section = _sections().get(f"{name}_$" if width else name)
        if section and found[0] not in known:
            known.add(found[0])
            text = section.replace("$", width or "")
            yield from definitions(text, known)
            yield text


def with_prefix(code: str, prefix: str) -> str:
    """Put the export's name in the place of each `@`, in capitals if a macro's name follows."""
    return re.sub(r"@(?=[A-Z])", f"{prefix.upper()}_", code).replace("@", f"{prefix}_")
