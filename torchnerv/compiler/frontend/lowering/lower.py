"""From a trace to a loop of the lowered form. It is done once for each key."""

import inspect
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering import spectra
from torchnerv.compiler.frontend.lowering.assumed import Assumptions, assumptions
from torchnerv.compiler.frontend.lowering.batch_axes import Places, on_first_axes, with_rows_found
from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm
from torchnerv.compiler.frontend.lowering.leaves import Batch, Draw, Leaves, Scalar, Source
from torchnerv.compiler.frontend.lowering.operations import KEEPING_HALVES, OPERATIONS
from torchnerv.compiler.frontend.lowering.rows import MixesRows, Rows, aligned, of_one_row
from torchnerv.compiler.frontend.lowering.schemas import entry_arguments
from torchnerv.compiler.frontend.lowering.site import Site, common_dtype
from torchnerv.compiler.frontend.lowering.tensor_rows import TensorRows
from torchnerv.compiler.frontend.lowering.views import VIEWS, Move, View, viewed, written
from torchnerv.compiler.frontend.recording.custom_functions import (
    Custom,
    interleaved,
    is_linear,
    nonlinear_refusal,
)
from torchnerv.compiler.frontend.recording.trace import Literal, Operation, Slot, Trace
from torchnerv.compiler.ir import values
from torchnerv.compiler.ir.loop import Loop
from torchnerv.compiler.ir.values import HALVES, Value
from torchnerv.compiler.unsupported import Unsupported

_DETACH = Move("detach")
_SUMMING = {"sum", "mean", "mm", "bmm", "mv", "dot"}
_PROMOTING = {"add", "sub", "mul", "div", "pow"}


class Lowered(NamedTuple):
    """A step as a loop over `rows` rows. A tensor that has no rows is repeated for each.

    Attributes:
        inputs: The position in `given` of each `input` leaf that is read.
        sources, numbers: What the other leaves stand for.
        given, results: The layouts of the carries and then of `x`, or of `y`.
        draws, noises, row_numbers: As `Leaves` has them, for the leaves that are read.
        script: In their order, the result of each random operation and the answer of each test.
            Of dropout's results, it has the mask.
        leaves: All that were made, also those that the loop does not read.
        customs, slots: The custom gradients and the results of the step that it was lowered from.
    """

    loop: Loop
    rows: int
    inputs: dict[Value, int]
    sources: dict[Value, Source]
    numbers: dict[int, Scalar | float]
    given: list[TensorRows]
    results: list[TensorRows]
    draws: list[Draw]
    noises: dict[Value, tuple[int, Batch | None]]
    row_numbers: Value | None
    assumed: Assumptions
    script: list[tuple[Value, TensorRows] | bool | None]
    leaves: Leaves
    customs: Sequence[Custom]
    slots: Sequence[Slot]


def check_dtype(dtype: torch.dtype, dtypes: Collection[torch.dtype]) -> None:
    if dtype.is_complex:
        cure = "Keep that work off the carry's path, or write it with real and imaginary parts"
        raise Unsupported("computes with complex numbers, which have no fused form", cure)
    if dtype not in dtypes:
        floats = "real floats" if HALVES.issubset(dtypes) else "float32 or float64"
        raise Unsupported(f"needs kernels that compute in {floats}, not in {dtype}")


def _widened(item: Any) -> Any:
    if isinstance(item, Rows) and item.dtype in HALVES:
        return item.like(item.value.cast(torch.float32))
    return item


class _Lowering:
    """The value of each slot so far. A view is read through its base, which a write replaces."""

    def __init__(
        self, trace: Trace, rows: int, leaves: Leaves, dtypes: Collection[torch.dtype]
    ) -> None:
        self._dtypes = dtypes
        self.leaves, self._trace, self._rows = leaves, trace, rows
        self.tests: list[tuple[Value, bool]] = []
        self.script: list[tuple[Value, TensorRows] | bool | None] = []
        self.pooling: dict[Value, Operation] = {}  # what has made each `pooled` leaf
        self.bases: dict[Slot, Rows | None] = {}
        self._views: dict[Slot, tuple[Slot, View]] = {}
        self._made_with_grad: dict[Slot, bool] = {}
        self._summed = set[Slot]()  # sums over the batch, of which each row has its own term
        self._parts_of_spectra = set[Slot]()

    def read(self, slot: Slot) -> Rows:
        base, view = self._views.get(slot, (slot, ()))
        if base not in self.bases:
            check_dtype((layout := self._trace.outside[base]).dtype, self._dtypes)
            self.bases[base] = Rows(self.leaves.outside(base, layout), None, self.leaves)
        if (rows := self.bases[base]) is None:
            raise NoFusedForm
        return viewed(rows, view)

    def _decoded(self, item: Any, slots: list[Slot]) -> Any:
        if isinstance(item, Slot):
            if not isinstance(self._trace.values[item.number], Tensor):
                return Scalar(item)
            slots.append(item)
            return self.read(item)
        if isinstance(item, Literal):
            return item.value
        if isinstance(item, complex):
            raise NoFusedForm
        return tuple(self._decoded(x, slots) for x in item) if type(item) is tuple else item

    def blamed(self, refusal: Unsupported, operation: Operation) -> Unsupported:
        operator, *_, results = operation
        refusal.reason += f" ({operator.name})"
        refusal.place, refusal.slot = self._trace.places[results[0]], results[0]
        return refusal

    def add(self, operation: Operation) -> None:
        operator, encoded, *_, results = operation
        if operator.is_test:
            tested, (_, answer) = encoded
            self.script.append(tested and answer)
            if tested:
                self.tests.append((self.read(tested).value, answer))
            return
        try:
            self._add(operation)
        except Unsupported as refusal:
            raise self.blamed(refusal, operation) from None
        self.pooling |= dict.fromkeys(self.leaves.pools.keys() - self.pooling.keys(), operation)
        if operator.is_random:
            drawn = self.read(results[1 if operator.name == "native_dropout" else 0])
            self.script.append((drawn.value, TensorRows(drawn.shape, drawn.batch)))

    def _add(self, operation: Operation) -> None:
        operator, encoded, named, grad_enabled, results = operation
        if operator.name == "detach" and self.bases.get(encoded[0], True) is None:
            self.bases[results[0]] = None  # autograd saves a result that has no fused form
            return
        read: list[Slot] = []
        args = self._decoded(encoded, read)
        kwargs = {key: self._decoded(x, read) for key, x in named if key != "out"}
        args, kwargs = entry_arguments(operator, args, kwargs)
        example = self._trace.values[results[0].number]
        is_view = operator.is_view or operator.restrides
        entry = VIEWS.get(operator.pure) if is_view else OPERATIONS.get(operator.pure)
        is_complex = example.is_complex() or any(self.read(x).dtype.is_complex for x in read)
        if not (is_complex and self.leaves.is_standalone):
            check_dtype(example.dtype, self._dtypes)
        elif not (is_view and entry):
            is_view, entry = False, spectra.entry_for(operator)
            self._parts_of_spectra.update(results if operator.is_view else ())
        if entry is None or len(operator.writes) > 1:
            raise NoFusedForm
        site = Site(self.leaves, example.dtype, operator.name != operator.pure)
        if operator.writes and operator.pure in _PROMOTING and example.is_floating_point():
            site = site._replace(dtype=torch.promote_types(example.dtype, common_dtype(*args[:2])))
        if is_view and args[0].dtype != example.dtype:
            raise NoFusedForm
        if site.dtype in HALVES and not is_view and operator.pure not in KEEPING_HALVES:
            # Like torch, compute in float32 and round once.
            site, args = site._replace(dtype=torch.float32), tuple(map(_widened, args))
        arguments = (args[0].shape, *args[1:]) if is_view else (site, *args)
        self._follow_sums(operation, read)
        try:
            inspect.signature(entry).bind(*arguments, **kwargs)
            made: Any = entry(*arguments, **kwargs)
        except TypeError:  # an overload or an option that the entry does not know
            raise NoFusedForm from None
        if self.leaves.has_summed_rows:
            self._summed.update(results)
        if is_view:
            base, view = self._views.get(read[0], (read[0], ()))
            for slot, own in zip(results, made if isinstance(made, list) else [made], strict=True):
                self._views[slot] = base, (*view, *own) if grad_enabled else (*view, *own, _DETACH)
                self.read(slot)  # which may show that it mixes rows
            return
        for slot, rows in zip(results, [made] if isinstance(made, Rows) else made, strict=True):
            if rows:
                recorded = self._trace.values[slot.number]
                if rows.shape != recorded.shape:  # the entry has misread an argument
                    raise NoFusedForm
                value = rows.value.cast(recorded.dtype)
                rows = rows.like(value if grad_enabled else value.detach())
            if operator.writes:
                self._write(slot, rows, grad_enabled)
            else:
                self.bases[slot], self._made_with_grad[slot] = rows, grad_enabled

    def _follow_sums(self, operation: Operation, read: list[Slot]) -> None:
        """Allow only linear work on a sum over the batch, which may then be taken last."""
        operator, encoded, *_ = operation
        self.leaves.has_summed_rows = summed = not self._summed.isdisjoint(read)
        self.leaves.may_sum_rows = self.leaves.in_backward and operator.pure in _SUMMING
        if summed:
            operands = encoded[0] if type(encoded[0]) is tuple else encoded[:2]
            linear = is_linear(
                operator.pure, operator.is_view, [x in self._summed for x in operands]
            )
            on_a_view = operator.writes and read[0] in self._views
            if not linear or on_a_view or any(self.read(slot).batch for slot in read):
                raise MixesRows

    def _write(self, slot: Slot, new: Rows, grad_enabled: bool) -> None:
        base, view = self._views.get(slot, (slot, ()))
        if base in self._parts_of_spectra:  # which are copies here, and views in torch
            raise spectra.write_refusal()
        if base in self._trace.state and (grad_enabled or not self._trace.state[base]):
            self._made_with_grad[base] = grad_enabled
        if self._made_with_grad.get(base) and not grad_enabled and _DETACH not in view:
            # Autograd takes the new values for the old ones, as `cosine_similarity` has it do.
            (value, old), batch = aligned([new, self.read(slot)])
            new = Rows(values.custom(value, [old], lambda g, _: [g]), batch, self.leaves)
        elif self._made_with_grad.get(base) != grad_enabled or (grad_enabled and _DETACH in view):
            raise Unsupported("writes to a tensor behind autograd's back")
        if new.shape != self.read(slot).shape:
            raise NoFusedForm
        self.bases[base] = written(self.read(base), view, new)

    def _set(self, slot: Slot, rows: Rows) -> None:
        """Give a slot a value of its own, which nothing may write to."""
        self._made_with_grad.pop(self._views.pop(slot, (slot, ()))[0], None)
        self.bases[slot] = rows

    def add_custom(self, custom: Custom) -> None:
        results = [self.read(slot) for slot in custom.results]
        place = self._trace.places.get(custom.results[0])
        if self._rows > 1 and not custom.is_linear and not all(rows.batch for rows in results):
            raise nonlinear_refusal(place)
        if len({rows.dtype for rows in results}) > 1:
            raise Unsupported("has a Function with results of several dtypes", place=place)
        flat = [rows.value.reshape((rows.value.size,)) for rows in results]
        whole = results[0].value if len(results) == 1 else values.concat(flat, 0)

        def assign(slots: Sequence[Slot], value: Value) -> None:
            start = 0
            for slot, rows in zip(slots, results, strict=True):
                stop = start + rows.value.size
                part = value if len(results) == 1 else value.slice(0, start, stop)
                self._set(slot, rows.like(part.reshape(rows.value.shape)))
                start = stop

        cotangent, result = values.placeholder(whole), values.placeholder(whole)
        assign(custom.cotangents, cotangent)
        assign(custom.results, result)
        self.leaves.in_backward = True
        for operation in custom.operations:
            self.add(operation)
        self.leaves.in_backward = self.leaves.may_sum_rows = False
        # The forward kernel also checks what the backward pass assumes, such as an index's range.
        required = self.leaves.required
        if cotangent in (known := values.rewrite(required, {result: whole})):
            raise Unsupported("has a Function that must check its gradient's values", place=place)
        self.leaves.required = {known[test]: or_fail for test, or_fail in required.items()}
        pairs = [self._gradient(*pair, shared=not results[0].batch) for pair in custom.gradients]
        assign(custom.results, values.with_gradient(whole, cotangent, result, pairs))

    def _gradient(self, source: Slot, slot: Slot, shared: bool) -> tuple[Value, Value]:
        x, gradient = self.read(source), self.read(slot)
        if slot in self._summed and x.batch:
            raise MixesRows
        (value, formula), batch = aligned([x, gradient])
        if not (batch or shared or slot in self._summed or _is_zero(formula)):
            raise MixesRows
        return value, formula.cast(x.dtype)


def _is_zero(value: Value) -> bool:
    return value is values.zeros(value.shape, value.dtype)


def _lower(
    trace: Trace,
    customs: Sequence[Custom],
    results: Sequence[Slot],
    carries: int,
    masked: bool,
    dtypes: Collection[torch.dtype],
    is_standalone: bool,
    rows: int,
    places: Places,
) -> Lowered:
    own = Leaves(len(trace.given) - carries, is_standalone)
    lowering, given, leaves = _Lowering(trace, rows, own, dtypes), [], []
    for k, (slot, batch) in enumerate(zip(trace.given, places, strict=True)):
        tensor = trace.values[slot.number]
        shape = tuple(tensor.shape)
        op, number = ("carry", k) if k < carries else ("input", k - carries)
        leaves.append(values.make(op, (), of_one_row(shape, batch), tensor.dtype, number))
        lowering.leaves.given[leaves[-1]] = k
        lowering.bases[slot] = Rows(leaves[-1], batch, lowering.leaves)
        given.append(TensorRows(shape, batch))

    for item in interleaved(trace.operations, customs):
        if isinstance(item, Custom):
            try:
                lowering.add_custom(item)
            except Unsupported as refusal:
                refusal.slot = item.results[0]
                raise
        else:
            lowering.add(item)

    made = [lowering.read(slot) for slot in results]
    for k, batch in enumerate(places[:carries]):
        try:
            if not batch and (found := made[k].batch):
                raise MixesRows({k: found})
            made[k] = made[k].with_batch(batch)
        except MixesRows as refusal:
            refusal.place = trace.places.get(results[k])
            refusal.slot = refusal.place and results[k]
            raise
    if masked and rows > 1:  # each row's outputs end with that row
        made = [y.with_batch(Batch(0, 1, rows)) if y.shape[:1] == (rows,) else y for y in made]
    for slot, result in zip(results, made, strict=True):
        recorded = trace.values[slot.number]
        if result.shape != recorded.shape or result.dtype != recorded.dtype:
            raise Unsupported("changes the shape of a result in place")
        if result.dtype.is_complex:
            cure = "Take its abs(), or its real and imag"
            raise Unsupported("returns complex numbers", cure, trace.places.get(slot))
    assumed = assumptions(lowering.tests, own)
    ys = *(y.value for y in made[carries:]), *assumed.outputs
    # Autocast may change a carry's dtype, and such a step then does not stand for the next.
    after = {c: new.value.cast(c.dtype) for c, new in zip(leaves[:carries], made, strict=False)}
    loop = Loop(after, {values.leaf("output", k, y): y for k, y in enumerate(ys)})
    drawn = (entry[0] for entry in lowering.script if isinstance(entry, tuple))
    may_replay = assumed.outputs or trace.has_tests  # which another part of the step may have
    used = set(values.ancestors([*loop.roots, *(drawn if may_replay else ())]))
    for pool in filter(used.__contains__, lowering.pooling):
        raise lowering.blamed(MixesRows(), lowering.pooling[pool])
    if any(value.size == 0 for value in used):
        raise Unsupported("has a tensor with no elements")
    return Lowered(
        loop,
        rows,
        {leaf: k for k, leaf in enumerate(leaves) if k >= carries and leaf in used},
        {leaf: source for leaf, source in own.sources.items() if leaf in used},
        own.numbers,
        given,
        [TensorRows(rows.shape, rows.batch) for rows in made],
        own.draws,
        {leaf: source for leaf, source in own.noises.items() if leaf in used},
        own.row_numbers if own.row_numbers in used else None,
        assumed,
        lowering.script,
        own,
        customs,
        results,
    )


def lower(
    trace: Trace,
    customs: Sequence[Custom],
    results: Sequence[Slot],
    carries: int,
    rows: int | None,
    dtypes: Collection[torch.dtype],
    whole_batch: bool = False,
    is_standalone: bool = False,
) -> Lowered:
    """Return the loop for a step whose first results and first arguments are so many `carries`.

    Args:
        rows: The size of the batch, which is then the first axis of the tensors that have it. If
            it is None, the batch is sought on any axis.
        dtypes: Those that the backend has.
        whole_batch: Whether all is one row, so that the step may work across its batch.
        is_standalone: As for `Leaves`. The step may then take a spectrum.

    Raises:
        MixesRows: It does that, and `whole_batch` is false.
    """
    shapes = [tuple(trace.values[slot.number].shape) for slot in trace.given]
    options = rows is not None, dtypes, is_standalone
    attempt = partial(_lower, trace, customs, results, carries, *options)
    if whole_batch:
        return attempt(1, on_first_axes(shapes, 1))
    if rows is None:
        made = (tuple(trace.values[slot.number].shape) for slot in trace.places)
        return with_rows_found(attempt, shapes, carries, made)
    lowered = attempt(rows, on_first_axes(shapes, rows))
    if any(own.batch and own.batch[:2] != (0, 1) for own in lowered.results):
        raise MixesRows  # lengths mask the first axis
    return lowered
