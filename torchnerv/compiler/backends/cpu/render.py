"""A schedule as Python source, which writes the kernel's LLVM IR when `kernel.py` runs it.

All that enters the source is numbers and the compiler's own words.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import count, groupby

import torch

from torchnerv.compiler.backends.cpu.memory_map import SHARE_UNIT, MemoryMap, block_rows, heads_of
from torchnerv.compiler.backends.cpu.primitives import target
from torchnerv.compiler.backends.cpu.registers import fits_in_registers
from torchnerv.compiler.ir.loop import ROLES
from torchnerv.compiler.ir.schedule import Access, Nest, Phase, Product, Schedule, dense_strides
from torchnerv.compiler.ir.values import REDUCTIONS, Block, Value, leaf
from torchnerv.compiler.passes.columns import shared_width
from torchnerv.compiler.passes.contractions import Contraction, best_tile, divided
from torchnerv.compiler.passes.nests import is_uniform, vector_axis


def _indented(lines: Iterable[str]) -> list[str]:
    """Indent a body, in which one barrier stands for several in a row."""
    kept: list[str] = []
    for line, run in groupby(lines):
        kept += [line] if "barrier" in line else run
    return [f"    {line}" for line in kept]


def _within(context: str, lines: Sequence[str]) -> list[str]:
    return [f"with {context}():", *_indented(lines)] if lines else []


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Renderer:
    def __init__(self, schedule: Schedule, memory: MemoryMap) -> None:
        self._schedule, self._memory, self._numbers = schedule, memory, count()
        self._names: dict[object, str] = {}
        self._declarations: list[str] = []
        self._width = shared_width(schedule, SHARE_UNIT) if memory.packs else 0
        self._prefix, self._unrolls = "", fits_in_registers(schedule)

    def _declared(self, key: object, name: str, text: str) -> str:
        if key not in self._names:
            self._names[key] = name
            self._declarations.append(f"{name} = {text}")
        return self._names[key]

    def _tensor(self, value: Value) -> str:
        fields = [self._memory.tensors.index(value), 0, _dtype(value.dtype)]
        fields += [ROLES[value.op].axes == 2, ROLES[value.op].axes > 0, value.size]
        text = f"Array({', '.join(map(str, fields))})"
        return self._declared(value, value.name, text)

    def _array(self, value: Value) -> str:
        buffer, offset = self._schedule.places[value]
        if buffer == value.name:
            return self._tensor(value)
        text = f"Array({buffer!r}, {offset}, {_dtype(value.dtype)})"
        name = f"{self._prefix}{buffer}_{offset}"
        return self._declared(name, name, text)

    def _matrix(self, weight: Value, block: Block) -> str:
        rows, columns = weight.shape[-2:]
        shape = heads_of(weight), len(block.rows), len(block.columns)
        scratch = (self._memory.packed | self._memory.partials).get((weight, block), 0)
        start = block.rows.start * columns + block.columns.start
        fields = self._tensor(weight), start, shape, (rows * columns, columns), block.transposed
        text = f"Matrix({', '.join(map(str, fields))}, {scratch})"
        return self._declared((weight, block), f"matrix{len(self._names)}", text)

    def _operand(self, access: Access, depth: int) -> str:
        strides = (0, *access.strides)[-3:]
        return f"Operand({self._array(access.array)}, {access.offset}, {depth}, {strides})"

    @staticmethod
    def _index(access: Access) -> str:
        terms = [f"{s} * i{k}" if s != 1 else f"i{k}" for k, s in enumerate(access.strides) if s]
        if access.offset or not terms:
            terms.insert(0, str(access.offset))
        return " + ".join(terms)

    def _at(self, access: Access) -> str:
        return f"frame, {self._array(access.array)}, {self._index(access)}"

    def _expression(self, value: Value, names: dict[Value, str], axis: int) -> str:
        dtype, args = _dtype(value.dtype), [names[arg] for arg in value.args]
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
        return f"contract(frame, {work.sizes}, {result}, ({a}, {b}), {tile})"

    def _nest(self, nest: Nest, shared: bool) -> list[str]:
        contractions, rest = ([], nest) if self._schedule.narrow else divided(nest)
        loops = self._loops(rest, shared) if rest.stores else []
        return [*loops, *map(self._contraction, contractions)]

    def _loops(self, nest: Nest, shared: bool) -> list[str]:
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
        for store in nest.stores:
            at, element = self._at(store.target), names[store.element]
            if store.how == "argsort":
                array = store.target.array
                (along, descending, ties), source = array.attr, _dtype(store.element.dtype)
                sizes = f"{nest.sizes[-1]}, {array.shape[along]}"
                stride = dense_strides(array.shape)[along]
                body.append(f"put_keys(i{axis}, {element}, {descending})")
                after.append(f"argsort({at}, {stride}, {source}, {sizes}, {ties.value!r})")
            elif store.how in REDUCTIONS:
                name, dtype = f"r{next(self._numbers)}", _dtype(store.element.dtype)
                before.append(f"{name} = reduction({store.how!r}, {dtype}, {lanes})")
                body.append(f"{name}.take({element})")
                after.append(
                    f"store({at}, {name}.{'by_lane' if axis < kept else 'of_all_lanes'}())"
                )
            else:
                body.append(f"{'store' if store.how == 'set' else 'add_to'}({at}, {element})")
        for k, size in reversed([*enumerate(nest.sizes)]):
            vectors = "own_features(s, " if shared else "vectors("
            counter = f"{vectors}{size}, {lanes})" if k == axis else f"loop({size})"
            counter = f"range({size})" if self._unrolls else counter
            body = [f"for i{k} in {counter}:", *_indented(body)]
            body = [*before, *body, *after] if k == kept else body
        return body

    def _product(self, phase: Phase, span: str, product: Product) -> str:
        _, result, operand, weight, block = product
        operands = (self._operand(at, result.array.shape[-2]) for at in (result, operand))
        arguments = [span, *operands, self._matrix(weight, block)]
        if self._width and phase != Phase.AFTER and len(block.width) % self._width == 0:
            arguments.append(str(self._width))
        function = "multiply" if self._memory.packs else "multiply_unpacked"
        return f"{function}({', '.join(arguments)})"

    def _phase(self, phase: Phase, span: str) -> Iterator[str]:
        shared, places = phase == Phase.LOOP and self._width > 0, self._schedule.places
        for nests, products in self._schedule.phases[phase]:
            if lines := [
                line for nest in nests if nest.stores for line in self._nest(nest, shared)
            ]:
                yield f"for frame in {'all_frames' if shared else 'frames'}({span}):"
                yield from _indented(lines)
            if products:
                yield f"barrier({span})"
            yield from (self._product(phase, span, product) for product in products)
            # A thread that keeps to its own features may go on, unless it could then overwrite
            # what the others are still multiplying.
            if any(not shared or places[p.operand.array].buffer == "step" for p in products):
                yield f"barrier({span})"

    def _checkpoints(self, restoring: bool) -> Iterator[str]:
        yield "for frame in checkpoints(band):"
        for carry in self._schedule.carries:
            kept = (
                f"Array('checkpoint', {self._schedule.places[carry].offset}, {_dtype(carry.dtype)})"
            )
            to, source = (self._array(carry), kept) if restoring else (kept, self._array(carry))
            yield f"    copy(frame, {to}, {source}, {carry.size})"

    def _steps(self, span: str) -> list[str]:
        return [f"for s in steps({span}):", *_indented([*self._phase(Phase.LOOP, "s")] or ["pass"])]

    def _bands(self, summed: Sequence[Value]) -> list[str]:
        """Return the work of a chunk whose rows are independent."""
        body, replay = list[str](), self._schedule.replay
        if replay and self._schedule.backward:
            forward = copy(self)  # which adds to the same declarations
            forward._schedule, forward._prefix = replay, "replayed_"
            body = _within("replaying", [*forward._checkpoints(True), *forward._steps("band")])
        elif replay:
            body = [*self._checkpoints(False)]
        body += self._steps("band")
        body += (f"bank({self._array(value)}, {value.size})" for value in summed)
        return ["for band in bands(chunk):", *_indented(body), "barrier(chunk)"]

    def _chunk(self, summed: Sequence[Value]) -> Iterator[str]:
        yield from self._phase(Phase.BEFORE, "chunk")
        yield from ("barrier(chunk)", *self._steps("chunk"))
        yield from ("barrier(chunk)", *self._phase(Phase.AFTER, "chunk"), "barrier(chunk)")
        for gradient, block, depth, *factors in self._schedule.outers:
            operands = ", ".join(self._operand(factor, depth) for factor in factors)
            yield f"add_outer(chunk, {self._matrix(gradient, block)}, {operands})"
        yield from (f"bank({self._array(value)}, {value.size})" for value in summed)
        yield "barrier(chunk)"

    def _ends(self, end: str) -> Iterator[str]:
        if self._schedule.carries:
            yield f"for frame in rows({end!r}):"
        for carry in self._schedule.carries:
            pair = [self._array(carry), self._tensor(leaf(end, carry.attr, carry))]
            to, source = pair if end == "first" else pair[::-1]
            yield f"    copy(frame, {to}, {source}, {carry.size})"

    def source(self) -> str:
        memory = self._memory
        summed = [value for value in self._schedule.places if value.op == "weight_grad"]
        start = [*(f"prepare({self._matrix(*key)})" for key in memory.packed), *self._ends("first")]
        body = [*_within("at_start", start), "barrier()", "for chunk in chunks():"]
        chunk = self._bands if self._schedule.has_independent_rows else self._chunk
        body += [*_indented(chunk(summed)), *self._ends("last")]
        end = []
        for key in memory.partials:  # two blocks of one gradient may overlap
            end += ["barrier()", f"collect({self._matrix(*key)})"]
        if summed:
            end.append("barrier()")
        end += (f"collect_sums({self._tensor(v)}, {self._array(v)}, {v.size})" for v in summed)
        body += [*end[:1], *_within("at_end", end[1:])]  # the first barrier is met at a pause too
        sizes = {"backward": self._schedule.backward, "tensors": len(memory.tensors)}
        sizes |= {"numbers": len(memory.numbers), "packed": memory.packed_bytes}
        sizes |= {"partials": memory.partial_bytes, **memory.widths}
        begin = f"begin({', '.join(f'{name}={size}' for name, size in sizes.items())})"
        return "\n".join(["def kernel():", *_indented([begin, *self._declarations, *body]), ""])


def render(schedule: Schedule, memory: MemoryMap) -> str:
    """Return the source of a function `kernel`. It depends on neither the batch nor the length."""
    return _Renderer(schedule, memory).source()
