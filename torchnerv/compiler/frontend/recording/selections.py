"""Rewrites `y[mask] = f(x[mask])` as work on all entries, whose shapes are the same at every step.

A *selection* is `x[mask]`, or what is computed from it entry by entry. Its dense form has an entry
for each element of the mask. Before every operation, the entries that are not selected are set to
a harmless number. So they cause no error, and no gradient comes back from them, not even a NaN.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import CAST
from torchnerv.compiler.frontend.recording import per_entry
from torchnerv.compiler.frontend.recording.events import (
    Event,
    PythonCall,
    is_one_mask,
    operator_of,
    storage_of,
    tensors_in,
)
from torchnerv.compiler.unsupported import Place, Unsupported

aten = torch.ops.aten


def misuse(name: str, place: Place | None = None) -> Unsupported:
    reason = f"depends on how many elements a mask selects ({name})"
    return Unsupported(reason, "Compute all elements, and choose with torch.where", place)


class _Dense(NamedTuple):
    """The dense form of a selection.

    Attributes:
        left_out: The inverse of its mask, which is one object for equal masks.
        rows: How much of the first axis each entry takes.
    """

    tensor: Tensor
    left_out: Tensor
    rows: int = 1


class _Expressions:
    """Numbers tensors so that two share a number if they are computed alike, as `x > 0` twice."""

    def __init__(self) -> None:
        self._made: dict[int, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._writes = Counter[int]()

    def of(self, x: Any) -> Hashable:
        if isinstance(x, Tensor):
            writes = self._writes[storage_of(x)]
            return (id(x), writes) if writes or id(x) not in self._made else self._made[id(x)]
        return tuple(map(self.of, x)) if isinstance(x, list | tuple) else repr(x)

    def add(self, event: Event) -> None:
        operator, args, kwargs, result, *_ = event
        if operator.writes:
            self._writes.update(map(storage_of, operator.written(args, kwargs)))
        elif isinstance(result, Tensor) and not operator.is_random:
            key = operator, self.of(args), self.of([*kwargs.items()])
            self._made[id(result)] = self._numbers.setdefault(key, len(self._numbers))


class DenseRecord:
    """A step's events with no selection in them, or else `Unsupported`.

    The new events must count as varying, since their tensors only show shapes and dtypes.

    Args:
        calls: All from Python since the first selection.
        varying: The tensors that differ from step to step before the first event.

    Attributes:
        new: The ids of the events that the step itself has not run.
        selections: The dense form of each, by its id.
    """

    def __init__(
        self, events: Sequence[Event], calls: Sequence[PythonCall], varying: Iterable[Tensor]
    ) -> None:
        self.events, self.new, self.selections = list[Event](), set[int](), dict[int, _Dense]()
        self._inverses, self._expressions = dict[Hashable, Tensor](), _Expressions()
        self._assignments = {id(call.place) for call in calls if call.name == "__setitem__"}
        changing = {*map(storage_of, varying)}
        for event in events:
            self._event, operator = event, event.operator
            tensors = tensors_in((*event.args, *event.kwargs.values()))
            if varies := operator.is_random or not changing.isdisjoint(map(storage_of, tensors)):
                changing.update(map(storage_of, tensors_in(event.result)))
            if chosen := [self.selections[id(x)] for x in tensors if id(x) in self.selections]:
                self._rewrite(event, chosen)
            elif varies and operator.name == "index" and is_one_mask(event.args[1]):
                self._select(event.args[0], event.args[1][0], event.result)
            else:
                self.events.append(event)
            self._expressions.add(event)
        for call in calls:
            if per_entry.depends_on_count(call, self._is_selection):
                raise misuse(call.name, call.place)

    def _is_selection(self, x: Any) -> bool:
        return id(x) in self.selections

    def _emit(self, op: Any, args: Any, result: Any, kwargs: dict[str, Any] | None = None) -> Any:
        own = self._event
        # Activation checkpointing detaches what autograd saves, with gradients off.
        if own.grad_enabled != torch.is_grad_enabled() and own.operator.name != "detach":
            raise Unsupported("switches gradients off for what a mask selects", place=own.place)
        self.events.append(Event(operator_of(op), args, kwargs or {}, result, *own[4:]))
        self.new.add(id(self.events[-1]))
        return result

    def _viewed(self, x: Tensor, shape: Sequence[int], op: Any = aten.view.default) -> Tensor:
        return x if x.shape == tuple(shape) else self._emit(op, (x, [*shape]), op(x, shape))

    def _filled(self, x: Tensor, left_out: Tensor, is_index: bool = False) -> Tensor:
        result = _example(x, torch.broadcast_shapes(x.shape, left_out.shape))
        return self._emit(aten.masked_fill.Scalar, (x, left_out, not is_index), result)

    def _select(self, x: Tensor, mask: Tensor, result: Tensor) -> None:
        if (key := self._expressions.of(mask)) not in self._inverses:
            self._inverses[key] = self._emit(aten.logical_not.default, (mask,), _example(mask))
        copy = self._emit(aten.clone.default, (x,), _example(x), _CONTIGUOUS)
        dense = self._viewed(copy, (mask.numel(), *result.shape[1:]))
        self.selections[id(result)] = _Dense(dense, self._inverses[key])

    def _left_out(self, dense: _Dense, rank: int) -> Tensor:
        """Return where a tensor of that rank has the entries that are not selected."""
        mask, count = dense.left_out, dense.left_out.numel()
        if dense.rows > 1:
            mask = self._viewed(
                self._viewed(mask, (count, 1)), (count, dense.rows), aten.expand.default
            )
            mask = self._emit(aten.clone.default, (mask,), _example(mask), _CONTIGUOUS)
        return self._viewed(mask, (count * dense.rows, *[1] * (rank - 1)))

    def _rewrite(self, event: Event, chosen: list[_Dense]) -> None:
        operator, first = event.operator, chosen[0]
        is_alike = all(own.left_out is first.left_out and own.rows == first.rows for own in chosen)
        written = operator.written(event.args, event.kwargs)
        if operator.is_random:
            reason = f"draws random numbers for what a mask selects ({operator.name})"
            raise Unsupported(reason, "Draw for all elements, and select afterwards", event.place)
        if operator.pure == "index_put" and len(chosen) == 1 and self._goes_back(event, first):
            self._put(event, first)
        elif operator.name == "view" and id(event.place) in self._assignments:
            self.selections[id(event.result)] = first  # it drops a first axis of length 1
        elif operator.name in per_entry.RESHAPING:
            if (rows := per_entry.rows_after_reshape(event, first.rows)) is None:
                raise misuse(operator.name, event.place)
            shape = first.left_out.numel() * rows, *event.result.shape[1:]
            dense = self._view(event, (first.tensor, [*shape]))
            self.selections[id(event.result)] = _Dense(dense, first.left_out, rows)
        elif (
            is_alike
            and tensors_in(event.result)
            and not operator.restrides
            and all(map(self._is_selection, written))
            and per_entry.keeps_entries_apart(event, self._is_selection)
        ):
            self._apply(event, first, written)
        else:
            raise misuse(operator.name, event.place)

    def _view(self, event: Event, args: Any) -> Any:
        try:
            return self._emit(
                event.operator.op, args, event.operator.op(*args, **event.kwargs), event.kwargs
            )
        except RuntimeError:  # the strides allow it only for so few entries
            raise misuse(event.operator.name, event.place) from None

    def _apply(self, event: Event, like: _Dense, written: list[Tensor]) -> None:
        """Record an operation on the dense forms of its selections."""
        operator, results = event.operator, tensors_in(event.result)

        def argument(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [*map(argument, x)]
            if not isinstance(x, Tensor):
                return x
            if not self._is_selection(x):
                return self._shared(x, like, results[0]) if per_entry.is_elementwise(event) else x
            dense = self.selections[id(x)].tensor
            if operator.is_view or dense.dtype == torch.bool:
                return dense
            left_out = self._left_out(like, dense.dim())
            if any(x is own for own in written):
                return self._emit(aten.masked_fill_.Scalar, (dense, left_out, True), dense)
            return self._filled(dense, left_out, operator.pure in per_entry.INDEXING)

        args = tuple(map(argument, event.args))
        if operator.is_view:
            made = self._view(event, args)
        else:
            made = [
                self.selections[id(x)].tensor
                if written
                else _example(x, (len(like.tensor), *x.shape[1:]))
                for x in results
            ]
            kwargs = {name: argument(x) for name, x in event.kwargs.items()}
            self._emit(operator.op, args, made[0] if len(made) == 1 else made, kwargs)
        for real, dense in zip(results, tensors_in(made), strict=True):
            self.selections[id(real)] = like._replace(tensor=dense)

    def _shared(self, x: Tensor, like: _Dense, result: Tensor) -> Tensor:
        """Return an operand of all entries, which gets gradients from the selected ones alone."""
        if not (x.is_floating_point() and result.is_floating_point()):
            return x
        if (x.dtype, x.device) != (result.dtype, result.device) and not x.dim():
            to = {"dtype": result.dtype, "device": result.device}
            x = self._emit(CAST, (x,), _example(result, ()), to)
        left_out = self._left_out(like, result.dim())
        padded = (len(left_out), *(1,) * result.dim(), *x.shape)
        shape = len(left_out), *padded[len(padded) - result.dim() + 1 :]
        return self._filled(self._viewed(x, shape, aten.expand.default), left_out)

    def _goes_back(self, event: Event, dense: _Dense) -> bool:
        """Whether an assignment puts a selection under the mask that has selected it."""
        target, indices, value = event.args[:3]
        return (
            self._is_selection(value)
            and is_one_mask(indices)
            and self._inverses.get(self._expressions.of(indices[0])) is dense.left_out
            and dense.rows == 1
            and dense.tensor.dim() == 1 + target.dim() - dense.left_out.dim()
        )

    def _put(self, event: Event, dense: _Dense) -> None:
        target, mask, value = event.args[0], dense.left_out, dense.tensor
        value = self._emit(aten.clone.default, (value,), _example(value), _CONTIGUOUS)
        value = self._viewed(value, (*mask.shape, *value.shape[1:]))
        mask = self._viewed(mask, (*mask.shape, *[1] * (target.dim() - mask.dim())))
        if any(event.args[3:]):  # it accumulates
            value = self._emit(aten.add.Tensor, (target, value), _example(event.result))
        result = _example(target) if event.operator.writes else event.result
        self._emit(aten.where.self, (mask, target, value), result)
        if event.operator.writes:
            self._emit(aten.copy_.default, (target, result), target)


_CONTIGUOUS = {"memory_format": torch.contiguous_format}


def _example(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return a tensor that stands for a result of that kind."""
    zeros = like.new_zeros(like.shape if shape is None else shape)
    return zeros.requires_grad_(like.requires_grad)
