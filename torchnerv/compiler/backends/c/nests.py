"""Writes a loop nest, on vectors along one of its loops if that pays.

The last vector of a loop overlaps the one before, so no access ever leaves its array.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch

from torchnerv.compiler.backends.c import expressions
from torchnerv.compiler.backends.c.formulas import ADDRESSED, Formulas, along
from torchnerv.compiler.backends.c.memory import Place
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.backends.c.text import TYPES, Code, literal, width_for
from torchnerv.compiler.ir.primitives import cost_of
from torchnerv.compiler.ir.schedule import Access, Nest, Store, accesses
from torchnerv.compiler.ir.values import REDUCTIONS, Value

_SHORT_SUM = 1024  # terms, which may be added one after another
_FOLDS = {"sum": "add", "max": "maximum"}


def _cost_on_vectors(nest: Nest, axis: int, tables: Tables) -> float:
    """Return the time of one element in additions, if that loop runs on vectors."""
    size, values = nest.sizes[axis], nest.values()
    varying, width, apart = along(values, axis), width_for(size), 0
    for value in varying:
        if value.op not in ADDRESSED:
            if value.op == "at" or not expressions.has_vector_form(value):
                return math.inf
        elif value.dtype != torch.float32 or not varying.isdisjoint(value.args):
            return math.inf
        elif value.args or not tables.is_free_to_move(value.attr, nest.sizes):
            apart += value.attr.strides[axis] not in (0, 1)
    for store in nest.stores:
        if store.target.array.dtype != torch.float32 or store.how not in ("set", *REDUCTIONS):
            return math.inf
        apart += store.target.strides[axis] not in (0, 1)
    cost = -(-size // width) * (sum(map(cost_of, values)) + 3 * width * apart) / size
    kept = len(nest.sizes) - nest.reduced
    return cost + (3 * math.log2(width) / math.prod(nest.sizes[kept:]) if axis >= kept else 0)


def _least(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return 0 if dtype == torch.bool else torch.iinfo(dtype).min


def _narrowed(number: str, dtype: torch.dtype) -> str:
    """Return a number in the type of an array's elements."""
    return number if dtype.itemsize >= 4 else f"({TYPES[dtype]}){number}"


class NestWork(NamedTuple):
    """A nest, with the loop that runs on vectors of `width` lanes, unless that is 1."""

    nest: Nest
    axis: int
    width: int

    @classmethod
    def of(cls, nest: Nest, tables: Tables) -> "NestWork":
        axes = [axis for axis, size in enumerate(nest.sizes) if width_for(size) > 1]
        costs = {axis: _cost_on_vectors(nest, axis, tables) for axis in reversed(axes)}
        best = min(costs, key=costs.__getitem__, default=-1)
        if best < 0 or costs[best] >= sum(map(cost_of, nest.values())):
            return cls(nest, -1, 1)
        return cls(nest, best, width_for(nest.sizes[best]))

    @property
    def reads(self) -> list[Access]:
        return accesses(self.nest.stores)

    @property
    def writes(self) -> list[Access]:
        return [store.target for store in self.nest.stores]

    @property
    def _counters(self) -> list[str]:
        return [f"i{axis}" for axis in range(len(self.nest.sizes))]

    @property
    def _is_exact(self) -> bool:
        return self.width == 1 or self.nest.sizes[self.axis] % self.width == 0

    @property
    def visits_once(self) -> bool:
        return self._is_exact and not any(x.op == "load" and x.args for x in self.nest.values())

    def _loops(self, code: Code, axes: range) -> ExitStack:
        stack = ExitStack()
        for axis in sorted(axes, key=lambda own: own == self.axis):
            counter, size = f"i{axis}", self.nest.sizes[axis]
            if axis == self.axis:
                stack.enter_context(
                    code.tiles(counter, size, f"@LANES_{self.width}", self._is_exact)
                )
            else:
                stack.enter_context(code.loop(counter, size))
        return stack

    def _folded(self, store: Store, total: str, term: str) -> str:
        op, dtype = _FOLDS[store.how], store.element.dtype
        if self.width == 1:
            return expressions.on_numbers(op, dtype, dtype, total, term)
        if self.axis >= len(self.nest.sizes) - self.nest.reduced and not self._is_exact:
            due = f"i{self.axis}_due - i{self.axis}"
            term = f"@without_first_{self.width}({term}, {due})" if op == "add" else term
        return expressions.on_vectors(op, dtype, self.width, total, term)

    def _total(self, name: str, store: Store) -> str:
        """Return the declaration of a reduction's running result."""
        dtype = store.element.dtype
        start = literal(_least(dtype) if store.how == "max" else 0, dtype)
        if self.width == 1:
            return f"{expressions.variable_type(dtype)} {name} = {start};"
        return f"@floats_{self.width} {name} = @splat_{self.width}({start});"

    def _is_long_sum(self, store: Store) -> bool:
        terms = math.prod(self.nest.sizes[len(self.nest.sizes) - self.nest.reduced :])
        return (store.how, store.element.dtype) == ("sum", torch.float32) and terms > _SHORT_SUM

    def _stored(self, store: Store, place: Place, value: str) -> str:
        position = place.position(store.target, self._counters)
        if self.width == 1:
            return f"{place.element(position)} = {_narrowed(value, store.element.dtype)};"
        if stride := store.target.strides[self.axis]:
            return place.store(position, stride, self.width, value)
        return f"{place.element(position)} = @{store.how}_of_lanes_{self.width}({value});"

    def _scattered(self, store: Store, place: Place, formulas: Formulas) -> str:
        (term, offset), dtype = map(formulas.number, store.element.args), store.element.dtype
        element = place.element(
            place.position(store.target, self._counters, f"(ptrdiff_t){offset}")
        )
        total = expressions.on_numbers("add", dtype, dtype, element, term)
        return f"{element} = {_narrowed(f'({total})', dtype)};"

    def write(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> None:
        sizes, reduced, stores = self.nest
        formulas = Formulas(code, places, tables, sizes, self._counters, self.axis, self.width)
        kept = len(sizes) - reduced
        totals = {f"total{k}": own for k, own in enumerate(stores) if own.how in REDUCTIONS}
        with self._loops(code, range(kept)) if kept else code.block():
            code.add(*(self._total(*pair) for pair in totals.items()))
            long = [name for name, own in totals.items() if self._is_long_sum(own)]
            code.add(*(self._total(f"earlier_{name}", totals[name]) for name in long))
            code.add(*(f"uint8_t terms_{name} = 0;" for name in long))
            with self._loops(code, range(kept, len(sizes))):
                formulas.compute([store.element for store in stores])
                for name, own in totals.items():
                    code.add(f"{name} = {self._folded(own, name, formulas.lanes(own.element))};")
                for name in long:  # 256 terms at a time, so that less is lost to rounding
                    with code.block(f"if (++terms_{name} == 0)"):
                        code.add(f"earlier_{name} += {name};", f"{name} = @splat_{self.width}(0);")
                for store in stores:
                    place = places[store.target.array]
                    if store.how == "set":
                        code.add(self._stored(store, place, formulas.lanes(store.element)))
                    elif store.how == "add":
                        code.add(self._scattered(store, place, formulas))
            code.add(*(f"{name} += earlier_{name};" for name in long))
            for name, store in totals.items():
                code.add(self._stored(store, places[store.target.array], name))
