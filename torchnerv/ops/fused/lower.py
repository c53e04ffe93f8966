"""From a trace to values of one row, with nothing of any device in them.

Each traced operation is one of three kinds.

- On rows. It becomes a `Value`.
- On weights alone. PyTorch does it once for each call, and the kernel reads the result.
- A sum over the batch, as in a weight's gradient. The kernel sums over all steps too, and PyTorch
  then does once whatever follows.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch

from torchnerv.ops.fused.cell import Cell, Shape, Unsupported
from torchnerv.ops.fused.moves import MAX_PIECES, MIXES, batch_axis, moved
from torchnerv.ops.fused.operations import (
    FULL,
    MOVE,
    PRODUCT,
    Elementwise,
    Reduction,
    aten,
    rule_of,
)
from torchnerv.ops.fused.recorder import Node, needed
from torchnerv.ops.fused.trace import Trace
from torchnerv.ops.fused.values import (
    REDUCTIONS,
    Matrix,
    Pool,
    Value,
    apply,
    columns,
    join,
    reduced,
    spread,
)

_EXACT = (torch.float32, torch.bool, torch.int32, torch.int64)
_UNCHANGED = (aten.t.default, aten.detach.default)


class Flow(NamedTuple):
    """One direction of a step.

    Attributes:
        outputs: What is written for every frame.
        carried: What each carry is, `delay` steps on.
        sums: What is summed over all frames: one value, or the outer product of two.
    """

    outputs: Sequence[Value | None]
    carried: Sequence[Value]
    sums: Sequence[tuple[Value, ...]] = ()


class Lowered(NamedTuple):
    """Backwards, the inputs and carries are the cotangents of the outputs and of the carries.
    Their numbers follow the forward ones.

    Attributes:
        vectors, matrices: What `shared` values and products read.
        summed: The node that each of the backward sums stands for.
        gradients: Of the weights, from those.
    """

    forward: Flow
    backward: Flow
    nodes: list[Node]
    vectors: list[Node]
    matrices: list[Node]
    summed: list[Node]
    gradients: list[Node | None]


def _shape(node: Node) -> Shape:
    example = node.example[0] if isinstance(node.example, list | tuple) else node.example
    return tuple(example.shape)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage holds its elements in order, and nothing else."""
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


class _Lowering:
    def __init__(self, batch: int, dtype: torch.dtype) -> None:
        self.pool, self._batch, self._dtype = Pool(), batch, dtype
        self.rows: dict[Node, Any] = {}
        self.vectors: dict[Node, int] = {}
        self.matrices: dict[Node, int] = {}
        self.sums: dict[Node, tuple[Value, ...]] = {}
        self._after_sums: dict[Node, Node] = {}  # each with the sum that it follows
        self._cuts = defaultdict[tuple[int, bool], set[int]](set)

    def add(self, node: Node) -> None:
        blamed = node
        try:
            if node.op is operator.getitem and node.args[0] in self.rows:
                self.rows[node] = node.call(self.rows.get)
                return
            summed = next(filter(None, map(self._after_sums.get, node.inputs)), None)
            on_rows = any(other in self.rows for other in node.inputs)
            batched = batch_axis(_shape(node), self._batch) is not None
            if summed and (batched or on_rows):
                blamed = summed
                raise Unsupported(MIXES)
            if batched:
                self.rows[node] = self._on_rows(node)
            elif on_rows:
                self.sums[node], self._after_sums[node] = self._summed(node), node
            elif summed:
                self._after_sums[node] = summed
        except Unsupported as error:
            raise Unsupported(f"{blamed.origin[0]} {error} ({blamed.origin[1]})") from None

    def value(self, node: Node) -> Any:
        if node in self.rows or not (size := node.example.numel()):
            return self.rows.get(node)
        if rule_of(node.op) is FULL:
            return self._full(node, size)
        return self.pool.make("shared", (), size, self.vectors.setdefault(node, len(self.vectors)))

    def _full(self, node: Node, width: int) -> Value | None:
        return spread(self.pool.of(node.example.flatten()[0].item()), width) if width else None

    def _moved(self, function: Any, *operands: Node) -> Any:
        return moved(function, [(self.value(n), _shape(n)) for n in operands], self._batch)

    def _on_rows(self, node: Node) -> Any:
        rule, inputs = rule_of(node.op), list(dict.fromkeys(node.inputs))
        if rule is MOVE and ("as_strided" not in node.op.name() or _is_plain(inputs[0].example)):
            return self._moved(
                lambda *xs: node.call(dict(zip(inputs, xs, strict=True)).get), *inputs
            )
        if rule is FULL:
            return self._full(node, node.example.numel() // self._batch)
        if rule is PRODUCT:
            return self._product(*node.args)
        if isinstance(rule, Reduction):
            self._require_dtype(node, exact=True)
            return self._reduced(rule.op, *node.args[:2])
        if (
            not isinstance(rule, Elementwise)
            or (result := self._formula(rule, node)) is NotImplemented
        ):
            raise Unsupported("uses an operation that has no fused form")
        return result

    def _require_dtype(self, node: Node, exact: bool = False) -> None:
        if (dtype := node.example.dtype) != self._dtype and not (exact and dtype in _EXACT):
            raise Unsupported(f"computes in {dtype} as well as {self._dtype}")

    def _formula(self, rule: Elementwise, node: Node) -> Any:
        shape, dtype = _shape(node), node.example.dtype
        # The kernel's floats hold counts and masks of any dtype, but neither round nor have bits.
        rounds = any(other.example.dtype == self._dtype for other in node.inputs) or (
            not dtype.is_floating_point and any(n.example.is_floating_point() for n in node.inputs)
        )
        self._require_dtype(
            node, dtype == torch.bool or not (rounds or "bitwise" in node.op.name())
        )

        def broadcast(other: Node) -> Value:
            if _shape(other) == shape or math.prod(_shape(other)) == 1:
                return self.value(other)
            return self._moved(lambda x: x.expand(shape), other)

        if not node.example.numel():
            return None
        if (result := node.call(broadcast, rule.formula)) is NotImplemented:
            return result
        result = apply("unequal", result, 0) if dtype == torch.bool else result
        return spread(result, math.prod(shape) // self._batch)

    def _reduced(self, op: str, x: Node, dims: Sequence[int]) -> Value:
        axes = sorted(axis % len(_shape(x)) for axis in dims)
        count, value = math.prod(_shape(x)[axis] for axis in axes), self.value(x)
        results = value.width // count
        if min(count, results) > MAX_PIECES:
            raise Unsupported(f"reduces over {MAX_PIECES} stretches of features")
        later = [n for axis, n in enumerate(_shape(x)) if axis > axes[0] and axis not in axes]
        if math.prod(n for n in later if n != self._batch) == 1:
            starts = range(0, value.width, count)
            return join(reduced(op, columns(value, at, at + count)) for at in starts)
        value = self._moved(lambda x: x.movedim(axes, list(range(len(axes)))), x)
        terms = (columns(value, at, at + results) for at in range(0, value.width, results))
        return reduce(partial(apply, REDUCTIONS[op]), terms)

    def _product(self, a: Node, b: Node) -> Value:
        """What does not depend on a carry gets a product of its own, which can leave the loop. The
        gradient's product is cut at the same places, so that the same part can follow the loop."""
        if a in self.rows and b in self.rows:
            raise Unsupported(MIXES)
        self._require_dtype(a)
        x, weight, transposed = (
            (self.rows[a], b, False) if a in self.rows else (self.rows[b], a, True)
        )
        size = _shape(weight)[not transposed]
        while weight.op in _UNCHANGED:
            weight, transposed = weight.args[0], transposed ^ (weight.op is aten.t.default)
        source = self.matrices.setdefault(weight, len(self.matrices))
        parts = []
        for _, alike in groupby(x.pieces(), lambda pair: pair[1].recurrent):
            (start, *_), pieces = zip(*alike, strict=True)
            self._cuts[source, not transposed].add(start)
            parts.append((join(pieces), start))

        def term(part: Value, start: int, span: range) -> Value:
            matrix = Matrix(source, transposed, range(start, start + part.width), span)
            return self.pool.make("product", [part], len(span), matrix)

        spans = [
            range(*ends) for ends in pairwise(sorted(self._cuts[source, transposed] | {0, size}))
        ]
        return join(reduce(operator.add, (term(*part, span) for part in parts)) for span in spans)

    def _summed(self, node: Node) -> tuple[Value, ...]:
        rule = rule_of(node.op)
        if not (rule is PRODUCT or rule == Reduction("total")):
            raise Unsupported(MIXES)
        self._require_dtype(node)
        return tuple(self.rows[other] for other in node.inputs)


def lower(cell: Cell, trace: Trace) -> Lowered:
    lowering, inputs, carries = (
        _Lowering(trace.batch, trace.results[0].example.dtype),
        len(cell.inputs),
        len(cell.carries),
    )
    pool, weights = lowering.pool, len(trace.gradients) - len(cell.arguments)
    widths, result_widths = ([*map(math.prod, shapes)] for shapes in (cell.arguments, cell.results))
    given = [
        pool.make("input", (), width, k)
        if k < inputs
        else pool.make("carry", (), width, k - inputs)
        for k, width in enumerate(widths)
    ]
    for result, width in enumerate(result_widths):
        terms = [("input", inputs + k) for k, own in enumerate(cell.outputs) if own == result]
        terms += [("carry", carries + k) for k, c in enumerate(cell.carries) if c.result == result]
        given.append(reduce(operator.add, (pool.make(op, (), width, k) for op, k in terms)))
    lowering.rows.update(zip(trace.nodes[weights:], given, strict=False))
    nodes = needed(trace.nodes, (trace.results, trace.gradients))
    for node in nodes:
        if node not in lowering.rows:
            lowering.add(node)

    def of_rows(node: Node | None, width: int) -> Value:
        if node is not None and batch_axis(_shape(node), trace.batch) != 0:
            raise Unsupported(f"{node.origin[0]} {MIXES} ({node.origin[1]})")
        return spread(pool.of(0), width) if node is None else lowering.rows[node]

    results = [*map(of_rows, trace.results, result_widths)]
    gradients = [*map(of_rows, trace.gradients[weights:], widths)]
    return Lowered(
        Flow([results[k] for k in cell.outputs], [results[carry.result] for carry in cell.carries]),
        Flow(gradients[:inputs], gradients[inputs:], list(lowering.sums.values())),
        trace.nodes,
        list(lowering.vectors),
        list(lowering.matrices),
        list(lowering.sums),
        trace.gradients[:weights],
    )
