"""Turns a step's record into a key, and the tensors and numbers that the key is run with.

A tensor that depends on the carry or on the step's input *varies*, and the operations on such
tensors make up the key. All other operations would give the same at every step. Their results from
the recorded step are used as they are, with their place in autograd's graph.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchnerv.compiler.frontend.recording.events import (
    Event,
    Operator,
    PythonCall,
    Reading,
    outside_write,
    storage_of,
    suspect_operator,
    switches_gradients,
    tensors_in,
)
from torchnerv.compiler.frontend.recording.readings import Learnt, control_flow, learnt
from torchnerv.compiler.frontend.recording.recorder import MAX_OPERATIONS
from torchnerv.compiler.frontend.recording.selections import DenseRecord, misuse
from torchnerv.compiler.unsupported import Place, Unsupported
from torchnerv.utils.operators import wants_plain_operations

_LARGE_BYTES = 2**16
_PLAIN_POWERS = {0, 0.5, 1, 2, 3, 4, -0.5, -1, -2}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNIFORM = {"zero_", "fill_", "zeros", "ones", "full", "new_zeros", "new_ones", "new_full"}
_UNIFORM |= {"zeros_like", "ones_like", "full_like"}


class Slot:
    """Stands for a tensor or a float in a key. There is one object for each number."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


_SLOTS: dict[int, Slot] = {}


class Literal(NamedTuple):
    """A float or bool that is part of a key, where it must not equal an integer."""

    kind: type
    value: Any


Operation = tuple[Operator, tuple[Any, ...], tuple[tuple[str, Any], ...], bool, tuple[Slot, ...]]
"""An operator, its arguments and keywords, whether it passes gradients, and its results."""


class Outside(NamedTuple):
    """A tensor that is the same at every step.

    Attributes:
        repeated: The axes along which it only repeats itself.
        transposed: Whether it is dense with its last two axes swapped.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    repeated: tuple[int, ...]
    transposed: bool


def check_tensor(tensor: Tensor) -> None:
    """Raise `Unsupported` unless a kernel can read the tensor's memory."""
    if (
        type(tensor) not in (Tensor, nn.Parameter)
        or tensor.layout != torch.strided
        or tensor.is_nested
    ):
        raise Unsupported(f"reads a {tensor.layout} {type(tensor).__name__}, not a dense tensor")


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)


class Trace:
    """The operations on tensors that vary, given those that a step starts from.

    Args:
        state: Those of the `given` tensors that it may write to.
        calls: Those from Python since the step first selected by a mask, if it has.

    Attributes:
        values: What each slot stands for. The first are the `given` tensors.
        places: Of the operations in the user's code.
        captured: Tensors that the step has read, but has neither been given nor made.
        constants: The events that are the same at every step.
        reads_sizes: Whether its Python has asked for a varying tensor's shape.
        reads_layout: Likewise, for its strides or for whether it requires a gradient.
        has_tests: Likewise, for whether one is true.
        may_spot_first_step: Whether any of those tests is not one that torch validates with.
        may_hide_functions: Whether it has switched gradients off, as a custom Function does.
        writes: Whether it writes to a tensor.
    """

    def __init__(
        self,
        given: Sequence[Tensor],
        events: list[Event],
        readings: list[Reading],
        state: Sequence[Tensor] = (),
        calls: Sequence[PythonCall] = (),
    ) -> None:
        if len(events) > MAX_OPERATIONS:
            raise Unsupported(
                f"has over {MAX_OPERATIONS:,} operations", "Make an inner loop a scan"
            )
        self._grad_enabled = torch.is_grad_enabled()
        self.writes = any(event.operator.writes for event in events)
        self.may_hide_functions = self._grad_enabled and (
            not all(event.grad_enabled for event in events)
            or any(map(switches_gradients, readings))
        )
        self.values: list[Any] = []
        self._events: list[Event] = []
        self.outside: dict[Slot, Outside] = {}
        self.places: dict[Slot, Place] = {}
        self.captured: dict[int, Tensor] = {}
        self.constants: list[Event] = []
        self.reads_sizes = self.reads_layout = self.has_run_backward = False
        self.has_tests = self.may_spot_first_step = False
        # Tensors are known by their ids.
        self.varying: dict[int, Slot] = {}
        self._outside_slots: dict[int, Slot] = {}
        self._made: dict[int, Tensor] = {}  # each with the first that is equal to it
        self._repeats: dict[Hashable, Tensor] = {}
        self._expanded: set[int] = set()
        self._uniform: set[int] = set()
        self._identified: set[int] = set()
        self._selections: set[int] = set()
        self.given = tuple(map(self.vary, given))
        self.state = {self.varying[id(tensor)]: tensor.requires_grad for tensor in state}
        self._state = {*map(storage_of, state)}
        self.operations = self.add(events, readings, calls)

    def with_own_values(self) -> "Trace":
        """Return a copy whose `values` may be replaced."""
        trace = object.__new__(Trace)
        trace.__dict__ = self.__dict__ | {"values": [*self.values]}
        return trace

    def without_tensors(self) -> "Trace":
        """Return a copy that holds no memory, with tensors on the meta device for its values."""
        trace = self.with_own_values()
        trace.values = [_on_meta(x) if isinstance(x, Tensor) else x for x in self.values]
        trace._events, trace.constants = [], []
        trace.captured, trace._made, trace._repeats = {}, {}, {}
        return trace

    def drop_results(self) -> None:
        """Let go of what varies and is large, for which tensors on the meta device then stand."""
        self._events.clear()
        for k in {slot.number for slot in self.varying.values()}:
            if k >= len(self.given) and (x := self.values[k]).nbytes >= _LARGE_BYTES:
                self.values[k] = _on_meta(x)

    def _new_slot(self, value: Any) -> Slot:
        number = len(self.values)
        self.values.append(value)
        return _SLOTS.get(number) or _SLOTS.setdefault(number, Slot(number))

    def vary(self, tensor: Tensor) -> Slot:
        slot = self.varying[id(tensor)] = self._new_slot(tensor)
        return slot

    def identify(self, tensor: Tensor, original: Tensor) -> None:
        """Take one tensor for another, whatever operation has made it."""
        self._identified.add(id(tensor))
        if id(original) in self.varying:
            self.varying[id(tensor)] = self.varying[id(original)]
        else:
            self._made[id(tensor)] = self.values[self.slot(original).number]

    def slot(self, tensor: Tensor) -> Slot:
        if slot := self.varying.get(id(tensor)):
            return slot
        if id(tensor) in self._selections:
            raise misuse("as a result")
        if (made := self._made.get(id(tensor))) is None:
            made = self.captured[id(tensor)] = tensor
        if (slot := self._outside_slots.get(id(made))) is None:
            check_tensor(made)
            slot = self._outside_slots[id(made)] = self._new_slot(made)
            self.outside[slot] = self._described(made)
        return slot

    def _described(self, tensor: Tensor) -> Outside:
        shape = tensor.shape
        if id(tensor) in self._uniform and not tensor.requires_grad:
            return Outside(
                shape, tensor.dtype, tuple(a for a, size in enumerate(shape) if size > 1), False
            )
        if tensor.is_contiguous():
            return Outside(shape, tensor.dtype, (), False)
        strides, repeated = tensor.stride(), ()
        # Its gradient would be right only as a sum, which is what that of `expand` takes.
        if id(tensor) in self._expanded or not tensor.requires_grad:
            repeated = tuple(a for a, size in enumerate(shape) if size > 1 and not strides[a])  # type: ignore[assignment]
        transposed = len(shape) > 1 and strides[-2:] == (1, shape[-2])
        return Outside(shape, tensor.dtype, repeated, transposed)

    def _encoded(self, items: Any, literal: bool = False) -> tuple[Any, ...]:
        encoded = []
        for item in items:
            if (kind := type(item)) is int:
                pass
            elif isinstance(item, Tensor):
                item = self.varying.get(id(item)) or self.slot(item)
            elif (kind is float and not literal) or kind is torch.Generator:
                item = self._new_slot(item)
            elif kind is float or kind is bool:
                item = Literal(kind, item)
            elif kind is list or kind is tuple:
                item = self._encoded(item)
            encoded.append(item)
        return tuple(encoded)

    def add(
        self, events: list[Event], readings: list[Reading], calls: Sequence[PythonCall] = ()
    ) -> tuple[Operation, ...]:
        """Return the operations among `events` that vary."""
        self._events += events  # which keep their tensors, and so their ids, alive
        new: set[int] = set()
        if calls:
            given = (self.values[slot.number] for slot in self.varying.values())
            dense = DenseRecord(events, calls, given)
            events, new = dense.events, dense.new
            self._events += events
            self._selections.update(dense.selections)
        operations: list[Operation] = []
        varying, vary = self.varying, self.vary
        writes = any(event.operator.writes for event in events)
        written_late = self._written_late(events, new) if writes else new
        unwritten: dict[int, Place] = {}
        for position, event in enumerate(events):
            operator, args, kwargs, result, grad_enabled, place = event
            if id(result) in self._identified:
                continue
            if operator.is_suspect or grad_enabled > self._grad_enabled:
                self._check(event)
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            varies = (
                operator.is_random
                or id(event) in written_late
                or not varying.keys().isdisjoint(map(id, tensors))
            )
            if self.has_run_backward:  # without gradients, which a second derivative needs
                varies = varies or any(tensor.requires_grad for tensor in tensors)
            results = [result] if type(result) is Tensor else tensors_in(result)
            if operator.writes:
                for tensor in operator.written(args, kwargs):
                    if id(tensor) not in (varying if varies else self._made):
                        raise outside_write(operator, tensor, place)
                    unwritten.pop(storage_of(tensor), None)
            elif operator.name in _ALLOCATIONS and result.numel():
                unwritten[storage_of(result)] = place
            if not varies:
                self.constants.append(event)
            if operator.is_test and isinstance(result, bool) and not self.has_run_backward:
                tested = self.slot(args[0]) if varies else None
                self.has_tests |= varies
                validates = bool(operations) and operations[-1][0].name == "_is_all_true"
                self.may_spot_first_step |= varies and not validates
                operations.append(
                    (operator, (tested, Literal(bool, varies and result)), (), True, ())
                )
                continue
            if operator.name == "_linalg_check_errors":  # a kernel assumes that there is none
                continue
            if operator.is_random and self.has_run_backward:
                raise Unsupported(f"draws random numbers ({operator.name})", place=place)
            if not varies:
                self._add_constant(event, tensors, results, writes)
                continue
            literal = operator.may_have_literals and (
                operator.pure != "pow" or (type(args[1]) is float and args[1] in _PLAIN_POWERS)
            )
            named: tuple[tuple[str, Any], ...] = ()
            if kwargs:
                named = tuple(zip(kwargs, self._encoded(kwargs.values(), literal), strict=True))
            encoded = self._encoded(args, literal)
            if operator.writes and not operator.restrides:
                slots = tuple(map(self.slot, results))
            else:
                if operator.restrides:  # the event before has an alias with the earlier shape
                    self.values[encoded[0].number] = events[position - 1].result
                slots = tuple(map(vary, results))
            if not slots:
                raise _no_tensor(event)
            self.places[slots[0]] = place
            operations.append(
                (operator, encoded, named, grad_enabled or not self._grad_enabled, slots)
            )
        for place in unwritten.values():
            raise Unsupported("has a tensor filled by code outside torch (empty)", place=place)
        found = {learnt(reading, varying, self._made) for reading in readings}
        self.reads_sizes |= Learnt.SIZES in found
        self.reads_layout |= Learnt.LAYOUT in found
        return tuple(operations)

    def _check(self, event: Event) -> None:
        operator, place = event.operator, event.place
        if operator.is_suspect:
            raise suspect_operator(operator, place)
        # Autocast switches them on for its cached copy of a weight.
        is_cast = operator.name == "_to_copy" and id(event.args[0]) not in self.varying
        is_export = wants_plain_operations()  # which has no backward pass
        if event.grad_enabled and not (self._grad_enabled or is_cast or is_export):
            raise Unsupported("switches gradients on", place=place)

    def _written_late(self, events: list[Event], known: set[int]) -> set[int]:
        """Return the ids of the events whose results must count as varying because of a write.

        That is a write of something that varies, or one to a tensor that has been used by then.

        Args:
            known: The ids of events that count as varying in any case.
        """
        fresh = (e for e in events if not (e.operator.is_view or e.operator.writes))
        makers = {storage_of(tensor): e for e in fresh for tensor in tensors_in(e.result)}
        found, more = set(known), True
        while more:
            varying, used, more = set(self.varying), list[Tensor](), False
            for event in events:
                operator, args, kwargs = event[:3]
                tensors = tensors_in((*args, *kwargs.values()))
                varies = (
                    operator.is_random
                    or id(event) in found
                    or not varying.isdisjoint(map(id, tensors))
                )
                varies |= self.has_run_backward and any(x.requires_grad for x in tensors)
                for tensor in operator.written(args, kwargs) if operator.writes else ():
                    if (
                        (storage := storage_of(tensor)) in self._state
                        and id(tensor) in varying
                        and not self.has_run_backward
                    ):
                        continue
                    if (maker := makers.get(storage)) is None:
                        raise outside_write(operator, tensor, event.place)
                    if id(tensor) not in varying and (varies or storage in map(storage_of, used)):
                        more |= id(maker) not in found
                        found.add(id(maker))
                if varies:
                    used += tensors
                    varying.update(map(id, tensors_in(event.result)))
        return found

    def _add_constant(
        self, event: Event, tensors: list[Tensor], results: list[Tensor], writes: bool
    ) -> None:
        """Note the results of an operation that is the same at every step, each only once."""
        operator, made = event.operator, self._made
        if operator.name != "lift_fresh":
            self.captured.update((id(t), t) for t in tensors if id(t) not in made)
        made.update((id(result), result) for result in results)
        if operator.writes:
            self._uniform.clear()
            self._repeats.clear()
        if operator.name in _UNIFORM:
            self._uniform.add(id(results[0]))
        if len(results) != 1 or not tensors:
            return
        if operator.is_view and (
            id(tensors[0]) in self._expanded
            or (operator.name == "expand" and 0 not in tensors[0].stride())
        ):
            self._expanded.add(id(results[0]))
        if (
            event.grad_enabled == self._grad_enabled
            and not operator.writes
            and (operator.is_view or not writes)
        ):
            same = (
                id(made.get(id(x), x)) if isinstance(x, Tensor) else repr(x) for x in event.args
            )
            if len(tensors) == sum(isinstance(x, Tensor) for x in event.args):
                key = operator, *same, repr(event.kwargs) if event.kwargs else None
                made[id(results[0])] = self._repeats.setdefault(key, results[0])


def _no_tensor(event: Event) -> Unsupported:
    name = event.operator.name
    if event.result is None:
        return Unsupported(f"uses an operation that has no fused form ({name})", place=event.place)
    return control_flow("item" if "scalar" in name else name, event.place)
