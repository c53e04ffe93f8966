"""The source of a block's work on one row. A value of width 1 is a vector with equal lanes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from torchnerv.ops.fused.schedule import ALIGNMENT, Block, Place, Store, is_literal
from torchnerv.ops.fused.values import REDUCTIONS, Value, ancestors

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_LONGEST = 48  # characters of an expression that is written into its only reader


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _access(place: Place) -> str:
    """A row and an index, for the vector at `j` of a place."""
    whole = place.width % ALIGNMENT == 0
    row = place.buffer if whole else f"until({place.buffer}, {place.start + place.width})"
    return f"{row}, {f'{place.start} + ' * bool(place.start)}j"


class _Row:
    def __init__(self, block: Block, numbers: Iterator[int]) -> None:
        self._block, self._numbers, self._texts = block, numbers, dict[Value, str]()
        self._open = set[Value]()  # those whose text needs brackets

    def _vector(self, value: Value) -> str:
        return f"splat(shared, {value.detail})" if is_literal(value) else self._texts[value]

    def _expression(self, value: Value) -> str:
        if place := self._block.found.get(value):
            wide = f"load({_access(place)})"
            return wide if value.width > 1 else f"splat(shared, {place.buffer}[{place.start}])"
        args = [str(arg.detail) if is_literal(arg) else self._texts[arg] for arg in value.args]
        if all(map(is_literal, value.args)):
            args[0] = self._vector(value.args[0])
        if value.op not in _INFIX:
            return args[0] if value.op == "spread" else f"{value.op}({', '.join(args)})"
        sides = (
            f"({text})" if arg in self._open else text
            for arg, text in zip(value.args, args, strict=True)
        )
        return f" {_INFIX[value.op]} ".join(sides)

    def _computed(self, stores: Sequence[Store], width: int) -> Iterator[str]:
        """What is stored has a name. So all loads come before the first store."""
        found, stored = self._block.found, [store.value for store in stores]
        values = ancestors(stored, found.__contains__)
        readers = Counter(arg for value in values if value not in found for arg in value.args)
        for value in values:
            if value.width != width or is_literal(value):
                continue
            self._open.discard(value)
            self._texts[value] = text = self._expression(value)
            if width == 1 or readers[value] > 1 or value in stored or len(text) > _LONGEST:
                self._texts[value] = name = f"v{next(self._numbers)}"
                yield f"{name} = {text}"
            elif value.op in _INFIX and value not in found:
                self._open.add(value)

    def _loop(self, stores: Sequence[Store], width: int) -> list[str]:
        before, body, after = [], list(self._computed(stores, width)), []
        for how, place, value in stores:
            name, at = self._vector(value), _access(place)
            if how not in REDUCTIONS:
                body.append(f"store({at}, {f'load({at}) + ' * (how == 'add')}{name})")
                continue
            part = f"{how}{next(self._numbers)}"
            more = f"{part} + {name}" if how == "total" else f"maximum({part}, {name})"
            more = f"first({width} - j, {more}, {part})" if width % ALIGNMENT else more
            before.append(f"{part} = splat(shared, {'0.0' if how == 'total' else '-math.inf'})")
            body.append(f"{part} = {more}")
            after.append(f"{place.buffer}[{place.start}] = {how}({part})")
        return [*before, f"for j in range(0, {width}, lanes(shared)):", *indented(body), *after]

    def lines(self) -> Iterator[str]:
        by_width = defaultdict[int, list[Store]](list)
        for store in self._block.stores:
            by_width[store.value.width].append(store)
        yield from self._computed(self._block.stores, 1)
        for how, (buffer, start, _), value in by_width.pop(1, []):
            earlier = f"{buffer}[{start}] + " * (how == "add")
            yield f"{buffer}[{start}] = {earlier}one({self._vector(value)})"
        for width, stores in by_width.items():
            yield from self._loop(stores, width)


def on_a_row(blocks: Iterable[Block]) -> list[str]:
    """Lines in which each buffer's name stands for its row."""
    numbers = count()
    return [line for block in blocks for line in _Row(block, numbers).lines()]
