"""From a forward loop with its constants to the parts of an export: state, tables and functions."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.backends.c.constants import folded, with_sums, without_repeats
from torchnerv.compiler.backends.c.memory import Memory
from torchnerv.compiler.backends.c.rings import Ring, with_rings
from torchnerv.compiler.backends.c.tables import Tables
from torchnerv.compiler.backends.c.text import TYPES, Code, literal
from torchnerv.compiler.backends.c.works import Work, works_of
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.schedule import ALIGNMENT
from torchnerv.compiler.ir.values import Shape, Value, apply, leaf, make
from torchnerv.compiler.passes.schedule import schedule


class Argument(NamedTuple):
    """A pointer of the `process` function, to frames of that shape."""

    name: str
    dtype: torch.dtype
    shape: Shape
    is_input: bool

    @property
    def declaration(self) -> str:
        return f"{'const ' * self.is_input}{TYPES[self.dtype]} *{self.name}"


class Program(NamedTuple):
    """The code of an export, with `@` for the prefix of its names.

    Attributes:
        members: The lines of the state's struct.
        reset, frame: The lines that start a stream, and those that run one frame.
        state_bytes, stack_bytes: Those of the arrays in either place.
    """

    arguments: list[Argument]
    members: list[str]
    reset: list[str]
    frame: list[str]
    tables: Tables
    state_bytes: int
    stack_bytes: int


def outer_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the caller has a tensor. Integers are int32, or else bytes."""
    if dtype == torch.bool:
        return torch.uint8
    return dtype if dtype.is_floating_point or dtype.itemsize == 1 else torch.int32


def _any_unequal(a: Value, b: Value) -> Value:
    return apply("not_equal", a, b).max(range(len(a.shape))).reshape(())


def _with_outer_dtypes(
    loop: Loop, inputs: Sequence[Value], fault: Value | None
) -> tuple[Loop, list[Value], Value | None]:
    """Return the loop on the caller's dtypes, its inputs and outputs, and the leaf of its fault.

    That leaf is one more result. An integer that does not fit its new dtype is a fault too.
    """
    given = {x: make("input", (), x.shape, outer_dtype(x.dtype), x.attr) for x in inputs}
    results, faults = {}, [fault] if fault else []
    faults += (
        _any_unequal(new.cast(old.dtype).cast(new.dtype), new)
        for old, new in given.items()
        if old.dtype == torch.int16
    )
    for k, value in enumerate(loop.results.values()):
        narrowed = value.cast(outer_dtype(value.dtype))
        results[leaf("output", k, narrowed)] = narrowed
        if value.dtype == torch.int64:
            faults.append(_any_unequal(narrowed.cast(value.dtype), value))
    pointers, flag = [*given.values(), *results], None
    if faults:
        results[flag := leaf("output", len(results), faults[0])] = reduce(operator.or_, faults)
    casts = {old: new.cast(old.dtype) for old, new in given.items()}
    return Loop(loop.carries, results).rewritten(casts), pointers, flag


def _arguments(leaves: Sequence[Value]) -> dict[Value, Argument]:
    found = {}
    for own in leaves:
        letter, count = "x" if own.op == "input" else "y", sum(x.op == own.op for x in leaves)
        name = f"{letter}{own.attr}" if count > 1 else letter
        found[own] = Argument(name, own.dtype, own.shape, own.op == "input")
    return found


def _reset(memory: Memory, starts: Mapping[Value, Tensor], tables: Tables) -> list[str]:
    code = Code(1)
    code.add("memset(state, 0, sizeof *state);")
    for carry, start in starts.items():
        pointer, offset, *_ = memory.places[carry]
        if (distinct := without_repeats(start)).numel() > 1:
            table = tables.name(start)
            code.add(f"memcpy(&{pointer}[{offset}], {table}, sizeof {table});")
        elif distinct.any() or distinct.signbit().any():
            number = literal(distinct.item(), carry.dtype)
            with code.loop("i", memory.state[carry].size):
                code.add(f"{pointer}[i] = {number};")
    return code.lines


def _frame(
    works: Sequence[Work],
    memory: Memory,
    tables: Tables,
    rings: Mapping[Value, Ring],
    flag: Value | None,
) -> list[str]:
    code, places = Code(1), memory.places
    code.add(*(f"@ALIGNED {array.declaration}" for array in memory.stack))
    for work in works:
        work.write(code, places, tables)
    for target, source in memory.copies:
        size = source.size * source.dtype.itemsize
        code.add(f"memcpy({target}, {places[source].pointer}, {size});")
    for ring in rings.values():
        head = places[ring.line].head
        code.add(f"{head} = (int32_t)@wrap({head} + {ring.advance}, {ring.line.size});")
    if flag:
        code.add(f"state->faults += {places[flag].element('0')};")
    return code.lines


def emit(
    loop: Loop,
    tensors: Mapping[Value, Tensor],
    numbers: Mapping[int, float],
    inputs: Sequence[Value],
    fault: Value | None,
) -> Program:
    """Return the code of a loop for one row, which has no gradient rules.

    Args:
        tensors, numbers: The value of each weight and number, and the first of each carry.
        inputs: All that the caller passes, whether or not the loop reads them.
        fault: A boolean, whose true frames the state counts.
    """
    loop, pointers, flag = _with_outer_dtypes(loop, inputs, fault)
    loop, weights = folded(with_sums(loop), tensors, numbers)
    loop, starts, rings = with_rings(loop, tensors)
    tables, arguments = Tables(weights), _arguments(pointers)
    works = [*works_of(schedule(loop), rings, tables)]
    names = {own: argument.name for own, argument in arguments.items()}
    memory = Memory(works, loop.carries, rings, names, [flag] if flag else [])
    arrays = sorted([*memory.state.values(), *memory.scratch], key=lambda x: -x.dtype.itemsize)
    heads = [memory.places[carry].head.removeprefix("state->") for carry in rings]
    words = [*(f"int32_t {head};" for head in heads), "uint32_t faults;"]
    long = sum(array.dtype.itemsize >= 4 for array in arrays)  # in this order there are no gaps
    members = [array.declaration for array in arrays]
    members[long:long] = words
    size = sum(array.bytes for array in arrays) + 4 * len(words)
    return Program(
        [*arguments.values()],
        members,
        _reset(memory, starts, tables),
        _frame(works, memory, tables, rings, flag),
        tables,
        size + -size % max([4, *(array.dtype.itemsize for array in arrays)]),
        sum(array.bytes + -array.bytes % ALIGNMENT for array in memory.stack),
    )
