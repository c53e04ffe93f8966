"""A schedule as Python source, which writes the kernel's LLVM IR when `kernel.py` runs it.

All that enters the source is numbers and the compiler's own words.
"""

from collections.abc import Iterator, Sequence
from copy import copy

from torchnerv.compiler.backends.cpu.memory_map import MemoryMap, heads_of
from torchnerv.compiler.backends.cpu.nest_source import NestSource, indented, name_of
from torchnerv.compiler.ir.schedule import Access, Phase, Product, Schedule
from torchnerv.compiler.ir.values import Block, Value, leaf
from torchnerv.compiler.passes.columns import Sharing


def _within(context: str, lines: Sequence[str]) -> list[str]:
    return [f"with {context}():", *indented(lines)] if lines else []


class _Renderer(NestSource):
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

    def _product(self, phase: Phase, span: str, product: Product) -> str:
        _, result, operand, weight, block = product
        operands = (self._operand(at, result.array.shape[-2]) for at in (result, operand))
        arguments = [span, *operands, self._matrix(weight, block)]
        width = self._memory.sharing.width
        if width and phase != Phase.AFTER and len(block.width) % width == 0:
            arguments.append(str(width))
        function = "multiply" if self._memory.packs else "multiply_unpacked"
        return f"{function}({', '.join(arguments)})"

    def _phase(self, phase: Phase, span: str) -> Iterator[str]:
        self._sharing = self._memory.sharing if phase == Phase.LOOP else Sharing()
        width, _, crosses, _ = self._sharing
        for nests, products in self._schedule.phases[phase]:
            if lines := [line for nest in nests if nest.stores for line in self._nest(nest)]:
                yield f"for frame in {'all_frames' if width else 'frames'}({span}):"
                yield from indented([*lines, "barrier(s)"] if crosses else lines)
            if products and not (crosses and lines):
                yield f"barrier({span})"
            yield from (self._product(phase, span, product) for product in products)
            # A thread that keeps to its own features may go on, unless it could then overwrite
            # what the others are still multiplying.
            buffers = [self._schedule.places[own.operand.array].buffer for own in products]
            if products and (crosses or not width or "step" in buffers):
                yield f"barrier({span})"

    def _checkpoints(self, restoring: bool) -> Iterator[str]:
        yield "for frame in checkpoints(band):"
        for carry in self._schedule.carries:
            offset = self._schedule.places[carry].offset
            kept = f"Array('checkpoint', {offset}, {name_of(carry.dtype)})"
            to, source = (self._array(carry), kept) if restoring else (kept, self._array(carry))
            yield f"    copy(frame, {to}, {source}, {carry.size})"

    def _steps(self, span: str) -> list[str]:
        return [f"for s in steps({span}):", *indented([*self._phase(Phase.LOOP, "s")] or ["pass"])]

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
        return ["for band in bands(chunk):", *indented(body), "barrier(chunk)"]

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
        body += [*indented(chunk(summed)), *self._ends("last")]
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
        return "\n".join(["def kernel():", *indented([begin, *self._declarations, *body]), ""])


def render(schedule: Schedule, memory: MemoryMap) -> str:
    """Return the source of a function `kernel`. It depends on neither the batch nor the length."""
    return _Renderer(schedule, memory).source()
