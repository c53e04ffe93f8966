"""The loops of one nest as a Triton tensor, which has a program's rows on its first axis."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torchnerv.compiler.backends.triton.strategy import padded
from torchnerv.compiler.ir.schedule import Access
from torchnerv.compiler.ir.values import Shape
from torchnerv.compiler.passes.parts import identity


class Tile(NamedTuple):
    """Loops of `sizes`, of which a program takes `blocks` at a time.

    Attributes:
        divided: The loop of which the program has only one part, if any.
        counters: The name of each loop's counter, which is a tensor along that loop's axis.
    """

    rows: int
    sizes: Shape
    blocks: Shape
    divided: int | None
    counters: tuple[str, ...] = ()

    @classmethod
    def of(cls, rows: int, sizes: Shape, divided: int | None, most: int | None) -> "Tile":
        """Return the tile of at `most` so many elements, which prefers the inner loops."""
        if most is None:
            return cls(rows, sizes, tuple(map(padded, sizes)), divided)
        blocks, room = list[int](), max(1, most // rows)
        for size in reversed(sizes):
            blocks.insert(0, min(padded(size), room))
            room //= blocks[0]
        return cls(rows, sizes, tuple(blocks), divided)

    @property
    def is_whole(self) -> bool:
        return all(block >= size for block, size in zip(self.blocks, self.sizes, strict=True))

    def by_row(self, name: str) -> str:
        """Return a tensor that has an element for each row, with this tile's rank."""
        return f"{name}[:{', None' * len(self.sizes)}]" if self.sizes else name

    def arange(self, axis: int) -> str:
        index = (":" if k == axis else "None" for k in range(-1, len(self.sizes)))
        return f"tl.arange(0, {self.blocks[axis]})[{', '.join(index)}]"

    def shape(self, strides: Iterable[int] | None = None) -> list[int]:
        """Return that of the tile, or of the elements that an access with such strides has."""
        used = zip(self.blocks, self.blocks if strides is None else strides, strict=True)
        return [self.rows, *(block if stride else 1 for block, stride in used)]

    def by_part(self, access: Access) -> int:
        """Return the elements from where one part's access starts to where the next one's does."""
        axis = self.divided
        return 0 if axis is None else access.strides[axis] * self.sizes[axis]

    def terms(self, access: Access, by_part: bool = True) -> list[str]:
        """Return the terms of an access's position in its array."""
        terms = [str(access.offset)] if access.offset else []
        if by_part and self.by_part(access):
            terms.append(f"part * {self.by_part(access)}")
        pairs = zip(self.counters, access.strides, strict=True)
        return terms + [name if n == 1 else f"{name} * {n}" for name, n in pairs if n]

    def bounds(self, strides: Iterable[int] | None = None) -> list[str]:
        """Return the tests that leave out the padding, along all loops or those with a stride."""
        used = self.blocks if strides is None else strides
        loops = zip(self.counters, self.sizes, self.blocks, used, strict=True)
        return [f"({name} < {size})" for name, size, block, own in loops if own and size % block]

    def key(self, access: Access) -> Hashable:
        """Return what is equal for accesses whose tensors differ by no more than a reshape."""
        loops: list[tuple[int, int]] = []
        for size, stride in zip(self.sizes, access.strides, strict=True):
            if stride and size > 1:
                merges = loops and size == padded(size) and loops[-1][1] == size * stride
                loops.append((size * (loops.pop()[0] if merges else 1), stride))
        return identity(access.array), access.offset, self.by_part(access), *loops
