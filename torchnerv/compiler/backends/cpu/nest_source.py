"""The part of a kernel's source that names its arrays and writes out its loop nests."""

from collections.abc import Iterable
from itertools import count, groupby

import torch

from torchnerv.compiler.backends.cpu.memory_map import MemoryMap, block_rows
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.registers import fits_in_registers
from torchnerv.compiler.ir.loop import ROLES
from torchnerv.compiler.ir.primitives import cost_of
from torchnerv.compiler.ir.schedule import Access, Nest, Schedule, dense_strides
from torchnerv.compiler.ir.values import REDUCTIONS, Value
from torchnerv.compiler.passes.columns import Sharing
from torchnerv.compiler.passes.contractions import Contraction, best_tile, divided
from torchnerv.compiler.passes.nests import is_uniform, vector_axis

_UNROLLED_WORK = 32  # additions in the body of an inner loop, beside which its counting is little
_FEWEST_FOLDS = 4  # results, from which the lanes of several are folded together


def indented(lines: Iterable[str]) -> list[str]:
    """Indent a body, in which one barrier stands for several in a row."""
    kept: list[str] = []
    for line, run in groupby(lines):
        kept += [line] if "barrier" in line else run
    return [f"    {line}" for line in kept]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _copies(nest: Nest) -> int:
    """Return how many turns of a nest's innermost loop are written out one after the other."""
    work = len(nest.stores) + sum(map(cost_of, nest.values()))
    return min(4, _UNROLLED_WORK // work) if len(nest.sizes) > 1 else 1


class NestSource:
    """Writes the lines for a schedule's nests, and collects the declarations that they need."""

    def __init__(self, schedule: Schedule, memory: MemoryMap) -> None:
        self._schedule, self._memory, self._numbers = schedule, memory, count()
        self._names: dict[object, str] = {}
        self._declarations: list[str] = []
        self._sharing = Sharing()  # of the phase that is being written
        self._prefix, self._in_registers = "", fits_in_registers(schedule)

    def _declared(self, key: object, name: str, text: str) -> str:
        if key not in self._names:
            self._names[key] = name
            self._declarations.append(f"{name} = {text}")
        return self._names[key]

    def _tensor(self, value: Value) -> str:
        fields = [self._memory.tensors.index(value), 0, name_of(value.dtype)]
        fields += [ROLES[value.op].axes == 2, ROLES[value.op].axes > 0, value.size]
        text = f"Array({', '.join(map(str, fields))})"
        return self._declared(value, value.name, text)

    def _array(self, value: Value) -> str:
        buffer, offset = self._schedule.places[value]
        if buffer == value.name:
            return self._tensor(value)
        buffer = "common" if buffer == "local" and self._sharing.crosses else buffer
        text = f"Array({buffer!r}, {offset}, {name_of(value.dtype)})"
        name = f"{self._prefix}{buffer}_{offset}"
        return self._declared(name, name, text)

    @staticmethod
    def _index(access: Access) -> str:
        terms = [f"{s} * i{k}" if s != 1 else f"i{k}" for k, s in enumerate(access.strides) if s]
        if access.offset or not terms:
            terms.insert(0, str(access.offset))
        return " + ".join(terms)

    def _at(self, access: Access) -> str:
        return f"frame, {self._array(access.array)}, {self._index(access)}"

    def _expression(self, value: Value, names: dict[Value, str], axis: int) -> str:
        dtype, args = name_of(value.dtype), [names[arg] for arg in value.args]
        if value.op in ("load", "at") and args:
            args.append(f"shared={is_uniform(value.args[-1], axis)}")
        if value.op == "at":
            return ", ".join(args)
        if value.op == "load":
            return f"load({', '.join([self._at(value.attr), *args])})"
        if value.op == "position":
            return f"position({self._index(value.attr)})"
        if value.op == "number":
            return f"number({self._memory.numbers.index(value)}, {dtype})"
        if value.op == "constant":
            return f"constant({value.attr!r}, {dtype})"
        if value.op == "cast":
            args.append(dtype)
        return f"{value.op}({', '.join(args)})"

    def _contraction(self, work: Contraction) -> str:
        result, a, b = (
            f"Strided({self._array(array)}, {start}, {strides})"
            for array, start, strides in (work.target, *work.factors)
        )
        tile = ", ".join(
            map(str, best_tile(work, target.CPU.vector_bytes, target.CPU.registers)[:-1])
        )
        team = ", team=s" if self._sharing.width else ""
        return f"contract(frame, {work.sizes}, {result}, ({a}, {b}), {tile}{team})"

    def _nest(self, nest: Nest) -> list[str]:
        contractions, rest = ([], nest) if self._schedule.narrow else divided(nest)
        width = self._sharing.width if id(nest) in self._sharing.by_features else 0
        lines = self._loops(rest, width) if rest.stores else []
        if lines and self._sharing.width and not width:
            lines = ["with by_first_thread():", *indented(lines)]
        if id(nest) in self._sharing.waits:
            lines.insert(0, "barrier(s)")
        return [*lines, *map(self._contraction, contractions)]

    def _loops(self, nest: Nest, width: int) -> list[str]:
        axis, lanes = -1, block_rows()
        if not self._schedule.narrow:
            axis, lanes = vector_axis(nest, target.CPU.vector_bytes)[:2]
        names = dict[Value, str]()
        body, before, after, kept = [], [], [], len(nest.sizes) - nest.reduced
        for value in nest.values():
            text = self._expression(value, names, axis)
            if value.op in ("constant", "at"):
                names[value] = text
            else:
                names[value] = f"v{next(self._numbers)}"
                body.append(f"{names[value]} = {text}")
        together = 0 < kept <= axis and min(nest.sizes[kept - 1], lanes) >= _FEWEST_FOLDS
        folded = list[str]()
        for store in nest.stores:
            at, element = self._at(store.target), names[store.element]
            if store.how == "argsort":
                array = store.target.array
                (along, descending, ties), source = array.attr, name_of(store.element.dtype)
                sizes = f"{nest.sizes[-1]}, {array.shape[along]}"
                stride = dense_strides(array.shape)[along]
                body.append(f"put_keys(i{axis}, {element}, {descending})")
                after.append(f"argsort({at}, {stride}, {source}, {sizes}, {ties.value!r})")
            elif store.how in REDUCTIONS:
                name, dtype = f"r{next(self._numbers)}", name_of(store.element.dtype)
                before.append(f"{name} = reduction({store.how!r}, {dtype}, {lanes})")
                body.append(f"{name}.take({element})")
                if together:
                    after.append(f"{name}.set_aside(i{kept - 1})")
                    folded.append(f"store({at}, {name}.folded_together())")
                else:
                    result = "by_lane" if axis < kept else "of_all_lanes"
                    after.append(f"store({at}, {name}.{result}())")
            else:
                body.append(f"{'store' if store.how == 'set' else 'add_to'}({at}, {element})")
        if folded:
            batches = f"completed_vectors(i{kept - 1}, {nest.sizes[kept - 1]}, {lanes})"
            after += [f"for i{kept - 1} in {batches}:", *indented(folded)]
        copies = _copies(nest)
        for k, size in reversed([*enumerate(nest.sizes)]):
            unrolled = f", {copies}" if k == len(nest.sizes) - 1 and copies > 1 else ""
            if self._in_registers:
                counter = f"range({size})"
            elif k != axis:
                counter = f"loop({size}{unrolled})"
            elif width:
                blocks = f", width={width}" if width < size else ""
                counter = f"own_features(s, {size}, {lanes}{blocks})"
            else:
                counter = f"vectors({size}, {lanes}{unrolled})"
            body = [f"for i{k} in {counter}:", *indented(body)]
            body = [*before, *body, *after] if k == kept else body
        return body
