"""Writes the formulas of one turn of a nest, on numbers or on vectors."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from torchnerv.compiler.backends.c import expressions
from torchnerv.compiler.backends.c.memory import Place
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.backends.c.text import Code, index, literal
from torchnerv.compiler.ir.schedule import Access, dense_strides
from torchnerv.compiler.ir.values import Value, ancestors, dependents

ADDRESSED = "load", "position"


def along(values: Sequence[Value], axis: int) -> set[Value]:
    """Return the values that differ along a loop."""
    return dependents(values, (x for x in values if x.op in ADDRESSED and x.attr.strides[axis]))


class Formulas:
    """Writes the values of one turn of some loops, each as a variable.

    Args:
        axis, width: The loop that runs on vectors, and their lanes. That is 1 if none does.
    """

    def __init__(
        self,
        code: Code,
        places: Mapping[Value, Place],
        tables: Tables,
        sizes: Sequence[int],
        counters: Sequence[str],
        axis: int = -1,
        width: int = 1,
    ) -> None:
        self._code, self._places, self._tables, self._sizes = code, places, tables, sizes
        self._counters, self._axis, self._width = counters, axis, width
        self._names: dict[Value, str] = {}
        self._varying: set[Value] = set()

    def compute(self, roots: Sequence[Value]) -> None:
        values = ancestors(roots)
        self._varying = along(values, self._axis) if self._width > 1 else set()
        uses = Counter([*roots, *(arg for value in values for arg in value.args)])
        # Some compilers join a product and a sum into one instruction only within an expression.
        terms = (x for value in values if value.op in ("add", "sub") for x in value.args)
        inline = {x for x in terms if x.op == "mul" and uses[x] == 1}
        for value in values:
            if value.op == "constant":
                text = literal(value.attr, value.dtype)
                text = f"({text})" if text.startswith("-") else text
                is_named = value.dtype == torch.float64 and not math.isfinite(value.attr)
                self._names[value] = f"(double){text}" if is_named else text
            elif value in inline:
                self._names[value] = f"({self._formula(value)})"
            elif value.op != "at":
                kind = expressions.variable_type(value.dtype)
                if value in self._varying:
                    kind = expressions.vector_type(value.dtype, self._width)
                name = f"v{len(self._names)}"
                self._code.add(f"const {kind} {name} = {self._formula(value)};")
                self._names[value] = name

    def number(self, value: Value) -> str:
        return self._names[value]

    def lanes(self, value: Value) -> str:
        """Return a value as a vector, or as a number if no loop runs on vectors."""
        name = self._names[value]
        if value in self._varying or self._width == 1:
            return name
        if value.dtype == torch.bool:
            return f"@splat_bits_{self._width}({name} ? ~0u : 0u)"
        return f"@splat_{self._width}({name})"

    def _formula(self, value: Value) -> str:
        if value.op == "position":
            return index(value.attr.offset, value.attr.strides, self._counters)
        if value.op == "load":
            return self._load(value)
        source = value.args[-1].dtype
        if value in self._varying:
            args = map(self.lanes, value.args)
            return expressions.on_vectors(value.op, source, self._width, *args)
        return expressions.on_numbers(value.op, value.dtype, source, *map(self.number, value.args))

    def _load(self, value: Value) -> str:
        access, tables, axis = value.attr, self._tables, self._axis
        stride = access.strides[axis] if value in self._varying else 0
        if access.array not in tables.weights:
            place = self._places[access.array]
        elif stride in (0, 1) or value.args or not tables.is_free_to_move(access, self._sizes):
            place = Place(tables.name(tables.weights[access.array]))
        else:
            moved = tables.read(access, self._sizes).movedim(axis, -1)
            *strides, stride = dense_strides(moved.shape)
            strides.insert(axis, stride)
            pairs = zip(strides, access.strides, strict=True)
            access = Access(access.array, 0, tuple(new if old else 0 for new, old in pairs))
            place = Place(tables.name(moved))
        further = "".join(f"(ptrdiff_t){self.number(arg)}" for arg in value.args)
        position = place.position(access, self._counters, further)
        return place.load(position, stride, self._width) if stride else place.element(position)
