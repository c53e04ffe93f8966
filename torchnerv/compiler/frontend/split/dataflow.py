"""A trace as a graph in which no tensor changes once it is made, so that it can be cut anywhere.

A write makes a new version of the memory that it goes to. A view belongs to no node: whoever reads
one takes it anew from the version of its base that is current.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.lowering.views import VIEWS
from torchnerv.compiler.frontend.recording.custom_functions import Custom, interleaved
from torchnerv.compiler.frontend.recording.events import Operator, operator_of
from torchnerv.compiler.frontend.recording.trace import Operation, Slot, Trace
from torchnerv.compiler.unsupported import Place, Unsupported

aten = torch.ops.aten

Item = Operation | Custom

_WITH_PURE_FORMS = {"add", "sub", "mul", "div", "neg", "exp", "clamp", "clamp_min", "clamp_max"}
_WITH_PURE_FORMS |= {"relu", "leaky_relu", "elu", "silu", "hardtanh", "sigmoid", "tanh"}
_OF_MEMORY = {"as_strided", "as_strided_scatter", "resize", "resize_as", "set"}


@dataclass(eq=False)
class Node:
    """Operations that stay together, or else a carry, which hands a value on to the next step.

    Attributes:
        reads: The tensors that vary and that it needs, some of which may be views.
        makes: For a carry, the value that enters the step.
        carry: Its number, if it is one.
    """

    items: tuple[Item, ...]
    reads: tuple[Slot, ...]
    makes: tuple[Slot, ...]
    carry: int | None = None

    @property
    def operations(self) -> list[Operation]:
        return [item for item in self.items if not isinstance(item, Custom)]


def _slots_in(encoded: Any) -> Iterator[Slot]:
    if isinstance(encoded, Slot):
        yield encoded
    elif type(encoded) is tuple:
        for own in encoded:
            yield from _slots_in(own)


def slots_read(item: Item) -> list[Slot]:
    """Return what an operation reads, or what a custom gradient needs of the forward pass."""
    if not isinstance(item, Custom):
        return [*_slots_in(item[1:3])]
    own = {*item.cotangents, *(slot for operation in item.operations for slot in operation[4])}
    read = (slot for operation in item.operations for slot in slots_read(operation))
    named = (*item.results, *read, *_slots_in(item.gradients))
    return [slot for slot in dict.fromkeys(named) if slot not in own]


def _renamed(encoded: Any, name: Callable[[Slot], Slot]) -> Any:
    if isinstance(encoded, Slot):
        return name(encoded)
    return tuple(_renamed(own, name) for own in encoded) if type(encoded) is tuple else encoded


class Dataflow:
    """The nodes of a step, in the order in which they have run.

    Args:
        results: The next carries, of which there are so many `carries`, and then the outputs.
        masks: Whether each result has its rows first, if a mask of the rows in the padding is to be
            one more input. In those results such rows then keep their carry, or give zeros.

    Attributes:
        values: The trace's, and after them an example for each slot that is added here.
        views: The operation that gives each view.
        script: The random operations and the tests, in their order.
    """

    def __init__(
        self,
        trace: Trace,
        customs: Sequence[Custom],
        results: Sequence[Slot],
        carries: int,
        masks: Sequence[bool] = (),
    ) -> None:
        self.trace, self.values, self.places = trace, list(trace.values), dict(trace.places)
        self.carries, self.inputs = trace.given[:carries], list(trace.given[carries:])
        self.nodes: list[Node] = []
        self.views: dict[Slot, Operation] = {}
        self.script: list[Operation] = []
        self.varying = set(trace.given)
        self._recorded_views: dict[Slot, Operation] = {}
        self._taken: dict[tuple[Slot, Slot], tuple[Slot, ...]] = {}
        self._versions: dict[Slot, Slot] = {}
        self._with_grad = dict(trace.state)  # whether a version was made with gradients on
        self._shared = set[Slot]()  # memory with an alias that is not followed here
        # Autograd takes the results of an "unsafe" view for new tensors, and so does this class.
        # Their base and they are then out of date once the other has been written to.
        self._twins: dict[Slot, list[Slot]] = {}
        self._outdated = set[Slot]()
        for item in interleaved(trace.operations, customs):
            if isinstance(item, Custom):
                self._add_custom(item)
            else:
                self._add_operation(item)
        last = [*map(self._current, results)]
        if masks:
            last = self._masked(last, masks)
        self.outputs = last[carries:]
        for k, (before, after) in enumerate(zip(self.carries, last, strict=False)):
            self.nodes.append(Node((), self._varying([after]), (before,), k))
        self.nodes += (Node((), self._varying([y]), ()) for y in self.outputs)
        self.next_carries = last[:carries]
        read = {self.base(slot) for node in self.nodes for slot in node.reads}
        self.nodes = [node for node in self.nodes if not _is_spare_copy(node, read)]

    def base(self, slot: Slot) -> Slot:
        """Return the tensor of which this one is a view, or else itself."""
        while slot in self.views:
            slot = self.views[slot][1][0]
        return slot

    def example(self, slot: Slot) -> Tensor:
        return self.values[slot.number]

    def _varying(self, slots: Sequence[Slot]) -> tuple[Slot, ...]:
        return tuple(slot for slot in slots if slot in self.varying)

    def _new_slot(self, example: Tensor, place: Place | None) -> Slot:
        self.varying.add(slot := Slot(len(self.values)))
        self.values.append(example)
        self.places[slot] = place or ("the step", "", 0)
        return slot

    def _like(self, slot: Slot) -> Slot:
        return self._new_slot(self.example(slot), self.places.get(slot))

    def _add(self, *items: Item) -> None:
        made = [x for item in items if not isinstance(item, Custom) for x in item[4]]
        makes = tuple(dict.fromkeys(map(self.base, made)))
        self.varying.update(makes)
        reads = (x for item in items for x in slots_read(item) if self.base(x) not in makes)
        self.nodes.append(Node(items, self._varying([*dict.fromkeys(reads)]), makes))

    def _current(self, slot: Slot) -> Slot:
        """Return the slot for what a tensor of the trace holds by now."""
        if slot in self._outdated:
            raise Unsupported("reads memory that it has written to through an unsafe view")
        if slot in self._versions or (view := self._recorded_views.get(slot)) is None:
            return self._versions.get(slot, slot)
        operator, (source, *arguments), named, grad_enabled, results = view
        if (key := (results[0], base := self._current(source))) not in self._taken:
            self._taken[key] = new = tuple(map(self._like, results))
            taken = operator, (base, *arguments), named, grad_enabled, new
            self.views |= dict.fromkeys(new, taken)
        return self._taken[key][results.index(slot)]

    def _recorded_base(self, slot: Slot) -> tuple[Slot, list[Operation]]:
        views = []
        while slot in self._recorded_views:
            views.append(self._recorded_views[slot])
            slot = views[-1][1][0]
        return slot, views

    def _refuse(self, reason: str, operation: Operation) -> Unsupported:
        place = self.places.get(operation[4][0])
        return Unsupported(f"{reason} ({operation[0].name})", place=place)

    def _has_dynamic_shape(self, operation: Operation) -> bool:
        operator, encoded, *_ = operation
        if operator.name == "index":
            dtypes = {self.example(x).dtype for x in _slots_in(encoded[1]) if x in self.varying}
            return not dtypes.isdisjoint((torch.bool, torch.uint8))
        if operator.name == "_pack_padded_sequence":
            return True
        return torch.Tag.dynamic_output_shape in operator.op.tags and operator.name != "one_hot"

    def _add_operation(self, operation: Operation) -> None:
        operator, encoded, named, grad_enabled, results = operation
        if operator.pure in _OF_MEMORY:
            raise self._refuse("depends on a tensor's place in memory", operation)
        if self._has_dynamic_shape(operation):
            raise self._refuse("has a tensor whose shape depends on values", operation)
        if operator.restrides:
            operator = _pure(operator)
        if operator.is_view and operator.pure in VIEWS:
            self._recorded_views |= dict.fromkeys(results, (operator, *operation[1:]))
            if "unsafe" in operator.name:
                self._set_apart(results, grad_enabled)
            return
        if operator.writes:
            self._add_write(operation)
        else:
            arguments, keywords = _renamed((encoded, named), self._current)
            self._add((operator, arguments, keywords, grad_enabled, results))
            self._with_grad |= dict.fromkeys(results, grad_enabled)
        if operator.is_view:
            self._shared.update([*results, self._recorded_base(encoded[0])[0]])
        if operator.is_random or operator.is_test:
            self.script.append(self.nodes[-1].operations[-1])

    def _set_apart(self, results: tuple[Slot, ...], grad_enabled: bool) -> None:
        base, _ = self._recorded_base(results[0])
        self._versions |= {slot: self._current(slot) for slot in results}
        if base in self._shared or any(x.number > base.number for x in self._twins.get(base, ())):
            self._shared.update(results, self._twins.get(base, ()))  # which may overlap
        self._twins.setdefault(base, []).extend(results)
        for slot in results:
            del self._recorded_views[slot]
            self._twins[slot], self._with_grad[slot] = [base], grad_enabled

    def _outdate_twins(self, written: Slot) -> None:
        """Mark all that a tensor is an unsafe view of, and all its own such views."""
        for is_later in (False, True):
            waiting = [written]
            while waiting:
                slot = waiting.pop()
                twins = self._twins.get(slot, ())
                waiting += (own := [x for x in twins if (x.number > slot.number) == is_later])
                self._outdated.update(own)

    def _add_write(self, operation: Operation) -> None:
        operator, encoded, named, grad_enabled, results = operation
        (position, name), *others = operator.writes
        target = encoded[position] if position < len(encoded) else dict(named)[name]
        if others or results != (target,):
            raise self._refuse("writes to several tensors at once", operation)
        base, views = self._recorded_base(target)
        with_grad = self._with_grad.get(base, True)
        is_detached = any(view[0].name == "detach" or not view[3] for view in views)
        if base in self._shared or (is_detached and with_grad and torch.is_grad_enabled()):
            raise self._refuse("writes to a tensor behind autograd's back", operation)
        if any(view[0].name.endswith("view") for view in views) and (
            not self.example(base).is_contiguous()
        ):
            raise self._refuse("writes to a view that depends on strides", operation)
        arguments, keywords = _renamed((encoded, named), self._current)
        old, new = self._current(base), self._new_slot(self.example(base), self.places[target])
        self._outdate_twins(base)
        self._versions[base], self._with_grad[base] = new, with_grad or grad_enabled
        examples = (self.example(x) for x in slots_read(operation))
        is_one_dtype = len({x.dtype for x in examples if isinstance(x, Tensor)}) == 1
        is_plain = operator.pure in _WITH_PURE_FORMS and not (views or position) and is_one_dtype
        if is_plain and (grad_enabled or not with_grad):
            self._add((_pure(operator), arguments, keywords, grad_enabled, (new,)))
            return
        dense = (("memory_format", torch.contiguous_format),) if views else ()
        copy = operator_of(aten.clone.default), (old,), dense, with_grad or grad_enabled, (new,)
        written = self._current(target)
        if position < len(encoded):
            arguments = *arguments[:position], written, *arguments[position + 1 :]
        else:
            keywords = tuple((key, written if key == name else x) for key, x in keywords)
        self._add(copy, (operator, arguments, keywords, grad_enabled, (written,)))

    def _add_custom(self, custom: Custom) -> None:
        """Give a Function's results new versions, which have its gradient."""
        names = {slot: self._current(slot) for slot in slots_read(custom)}
        known = self.varying | self.trace.outside.keys()
        if any(x not in known and isinstance(self.example(x), Tensor) for x in names.values()):
            raise Unsupported("has a Function whose backward pass reads a later result")
        copies = []
        for slot in custom.results:
            new = self._like(slot)
            copies.append((operator_of(aten.clone.default), (names[slot],), (), False, (new,)))
            names[slot] = self._versions[slot] = new
            self._shared.add(self._recorded_base(slot)[0])

        def renamed(encoded: Any) -> Any:
            return _renamed(encoded, lambda slot: names.get(slot, slot))

        self._add(*copies, Custom(*renamed(tuple(custom))))

    def _masked(self, results: list[Slot], masks: Sequence[bool]) -> list[Slot]:
        rows = next((len(self.example(x)) for x in compress(results, masks)), 1)
        padding = torch.empty(rows, dtype=torch.bool, device="meta")
        self.inputs.append(source := self._new_slot(padding, None))
        masked = list(results)
        for k, result in compress(enumerate(results), masks):
            shape = (rows, *[1] * (self.example(result).dim() - 1))
            mask, new = self._new_slot(padding.view(shape), None), self._like(result)
            self.views[mask] = operator_of(aten.view.default), (source, shape), (), True, (mask,)
            arguments: tuple[Any, ...]
            if k < len(self.carries):
                op, arguments = aten.where.self, (mask, self.carries[k], result)
            else:
                op, arguments = aten.masked_fill.Scalar, (result, mask, 0)
            self._add((operator_of(op), arguments, (), True, (new,)))
            masked[k] = new
        return masked


def _is_spare_copy(node: Node, read: set[Slot]) -> bool:
    """Whether it is a copy that only autograd has had a use for, as before a write."""
    is_copy = len(node.items) == 1 and node.operations[0][0].name == "clone"
    return is_copy and read.isdisjoint(node.makes)


def _pure(operator: Operator) -> Operator:
    """Return the counterpart of an operator that works in place."""
    overload = str(operator.op).rpartition(".")[2]
    packet = getattr(aten, operator.pure)
    return operator_of(getattr(packet, "int" if operator.pure == "transpose" else overload))
