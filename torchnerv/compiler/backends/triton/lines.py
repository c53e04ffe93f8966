"""The lines of a kernel's body, as they are being written."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count


class Lines:
    """Gives each value a name of its own, and keeps apart what is defined before the loop."""

    def __init__(self) -> None:
        self._numbers, self._before, self._lines = count(), list[str](), list[str]()
        self._known: list[dict[str, str]] = [{}, {}]  # before the loop, and in each open block

    def emit(self, *lines: str) -> None:
        self._lines += ("    " * (len(self._known) - 2) + line for line in lines)

    def let(self, text: str, name: str = "v", before: bool = False) -> str:
        """Define a new variable, here or `before` the loop, and return its name."""
        line = f"{(name := f'{name}{next(self._numbers)}')} = {text}"
        if before:
            self._before.append(line)
        else:
            self.emit(line)
        return name

    def once(self, text: str, name: str = "c", before: bool = True) -> str:
        """Do as `let` does, unless a variable with that text is in scope."""
        scopes = self._known[:1] if before else self._known
        if (found := next((own[text] for own in scopes if text in own), None)) is None:
            found = scopes[-1][text] = self.let(text, name, before)
        return found

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self._known.append({})
        start = len(self._lines)
        yield
        if len(self._lines) == start:
            self.emit("pass")
        self._known.pop()

    def all(self) -> list[str]:
        return [*self._before, *self._lines]
