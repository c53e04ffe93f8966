"""Writes an `argsort`, which leaves equal values in the order that torch does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from torchnerv.compiler.backends.c.formulas import Formulas
from torchnerv.compiler.backends.c.memory import Place
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.backends.c.text import Code
from torchnerv.compiler.ir.order import Ties
from torchnerv.compiler.ir.schedule import Access, Nest, accesses, dense_strides
from torchnerv.compiler.ir.values import Value, make


@dataclass(frozen=True)
class SortWork:
    """The nest of an `argsort`, whose last loop fills `entries` with keys and their positions."""

    nest: Nest
    entries: Value

    visits_once = False

    @classmethod
    def of(cls, nest: Nest) -> "SortWork":
        result = nest.stores[0].target.array
        return cls(nest, make("entries", (result,), (nest.sizes[-1], 2), torch.int64))

    @property
    def reads(self) -> list[Access]:
        return accesses(self.nest.stores)

    @property
    def writes(self) -> list[Access]:
        return [self.nest.stores[0].target, Access(self.entries, 0, ())]

    def _sorting(self, entries: str) -> Iterator[str]:
        """Yield the calls that put the first entries in the order that torch gives them."""
        result, size = self.nest.stores[0].target.array, self.nest.sizes[-1]
        (axis, _, ties), whole = result.attr, f"{entries}, {size}"
        count = result.shape[axis]
        if ties is Ties.STABLE or (ties.is_topk and 64 * count <= size):
            yield f"@sort_by_heap({entries}, {count}, {size}, {int(ties is Ties.STABLE)});"
        elif ties is Ties.SORT:
            yield f"@introsort({whole});"
        else:
            yield f"@introselect({whole}, {count - 1});"
            if ties is Ties.TOPK:
                yield f"@introsort({entries}, {count - 1});"

    def write(self, code: Code, places: Mapping[Value, Place], tables: Tables) -> None:
        sizes, _, (store,) = self.nest
        result, entries = store.target.array, places[self.entries].pointer
        counters = [f"i{axis}" for axis in range(len(sizes))]
        formulas, last = Formulas(code, places, tables, sizes, counters), counters[-1]
        with ExitStack() as loops:
            for counter, size in zip(counters[:-1], sizes, strict=False):
                loops.enter_context(code.loop(counter, size))
            with code.loop(last, sizes[-1]):
                formulas.compute([store.element])
                key = formulas.number(store.element)
                key = f"@sort_key({key})" if store.element.dtype.is_floating_point else key
                code.add(f"{entries}[2 * {last}] = {'~(int64_t)' * result.attr.descending}{key};")
                code.add(f"{entries}[2 * {last} + 1] = {last};")
            code.add(*self._sorting(entries))
            stride = dense_strides(result.shape)[result.attr.axis]
            target = store.target._replace(strides=(*store.target.strides[:-1], stride))
            with code.loop(last, result.shape[result.attr.axis]):
                element = places[result].element(places[result].position(target, counters))
                code.add(f"{element} = {entries}[2 * {last} + 1];")
