"""Records the backward pass of each custom `autograd.Function` in a step.

The forward record does not fix it: two surrogate gradients with different slopes look alike there.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import is_python_node, node_outputs
from torchnerv.compiler.frontend.recording.events import (
    Event,
    storage_of,
    switches_gradients,
    tensors_in,
)
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.frontend.recording.trace import Operation, Slot, Trace
from torchnerv.compiler.unsupported import Place, Unsupported

_LINEAR_IN_ALL = {"add", "sub", "cat", "stack"}
_LINEAR_IN_ONE = {"mul", "mm", "bmm", "mv", "dot"}
_LINEAR_IN_FIRST = {"div", "neg", "clone", "_to_copy", "sum", "mean", "flip", "roll", "repeat"}
_LINEAR_IN_FIRST |= {"zeros_like", "threshold_backward", "hardtanh_backward", "tanh_backward"}


class Custom(NamedTuple):
    """One application of a `Function` whose results vary.

    Attributes:
        gradients: Each input that gets a gradient, with that gradient.
        is_linear: Whether the gradients are known to be linear in the cotangents.
    """

    results: tuple[Slot, ...]
    cotangents: tuple[Slot, ...]
    operations: tuple[Operation, ...]
    gradients: tuple[tuple[Slot, Slot], ...]
    is_linear: bool


def is_linear(name: str, is_view: bool, flags: Sequence[bool]) -> bool:
    """Whether an operation is linear in those of its operands that are flagged."""
    if name in _LINEAR_IN_ALL:
        return all(flags)
    in_first = flags[0] and (is_view or name in _LINEAR_IN_FIRST)
    return sum(flags) == 1 and (in_first or name in _LINEAR_IN_ONE)


def _is_zero(x: Any) -> bool:
    return not (x.any() if isinstance(x, Tensor) else x)


def _all_linear(
    events: Iterable[Event], cotangents: Iterable[Tensor], gradients: Iterable[Tensor]
) -> bool:
    dependent = {*map(storage_of, cotangents)}

    def flagged(x: Any) -> bool:
        return isinstance(x, Tensor) and storage_of(x) in dependent

    for operator, args, kwargs, result, *_ in events:
        if not any(map(flagged, tensors_in((args, [*kwargs.values()])))):
            continue
        if operator.pure in ("where", "masked_fill", "index_put"):
            mask, *parts = args[:3] if operator.pure == "where" else (args[1], args[0], args[2])
            linear = not any(map(flagged, tensors_in(mask))) and all(
                flagged(x) or _is_zero(x) for x in parts
            )
        else:
            operands = args[0] if isinstance(args[0], list) else args[:2]
            linear = is_linear(operator.pure, operator.is_view, [*map(flagged, operands)])
        if not linear or kwargs.get("rounding_mode"):
            return False
        dependent.update(map(storage_of, tensors_in(result)))
    return all(flagged(gradient) or _is_zero(gradient) for gradient in gradients)


def nonlinear_refusal(place: Place | None) -> Unsupported:
    reason = "changes a weight's gradient at every step, in a way that may not be linear"
    return Unsupported(reason, "Apply that Function before the loop", place)


def _nodes(
    events: Iterable[Event], varying: Collection[int]
) -> dict[Any, tuple[Place, dict[int, Tensor]]]:
    """Return autograd's node for each application, with its results by their numbers."""
    nodes: dict[Any, tuple[Place, dict[int, Tensor]]] = {}
    for event in events:
        for tensor in tensors_in(event.result):
            if not tensor.requires_grad:
                continue
            if is_python_node(node := tensor.grad_fn):
                if event.grad_enabled:
                    reason = "has a Function whose result was not made without gradients"
                    raise Unsupported(reason, place=event.place)
                nodes.setdefault(node, (event.place, {}))[1].setdefault(tensor.output_nr, tensor)
            elif (
                node and not (event.grad_enabled or event.operator.writes) and id(tensor) in varying
            ):
                reason = "gives a gradient to a tensor that was made without one"
                raise Unsupported(reason, place=event.place)
    return nodes


def _backward(node: Any, cotangents: dict[int, Tensor], subject: str) -> tuple[Recorder, list[Any]]:
    """Run a node's backward pass, and return the gradients of the inputs that require one.

    If that switches gradients off, it is run again as for a second derivative, to see where.
    """
    for building in (False, True):
        recorder = Recorder(dry_run=True)
        recorder.subject = f"the backward pass of {subject}"
        with torch.set_grad_enabled(building), recorder.listening():
            gradients = node.apply(*map(cotangents.get, range(node_outputs(node))))
        if not building and not any(
            switches_gradients(x) and x.place[1] != __file__ for x in recorder.readings
        ):
            recorder.events[:] = (event._replace(grad_enabled=True) for event in recorder.events)
            break
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    pairs = zip(gradients, node.needs_input_grad, strict=False)
    return recorder, [gradient for gradient, needed in pairs if needed]


def _by_edge(tensors: Iterable[Tensor]) -> dict[tuple[Any, int], Tensor]:
    """Return the first tensor at each of the ends of autograd's edges."""
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    return {
        (tensor.grad_fn, tensor.output_nr): tensor
        for tensor in reversed(tensors)
        if not tensor.is_leaf
    }


def _custom(
    trace: Trace, events: list[Event], node: Any, place: Place, results: dict[int, Tensor]
) -> Custom | None:
    cotangents = {number: torch.ones_like(result) for number, result in results.items()}
    recorder, gradients = _backward(node, cotangents, place[0])
    linear = _all_linear(
        recorder.events, cotangents.values(), [g for g in gradients if g is not None]
    )
    varies = [id(result) in trace.varying for result in results.values()]
    earlier = [value for value in trace.values if isinstance(value, Tensor)]
    if not any(varies) and linear:
        inputs = _by_edge(tensor for tensor in earlier if id(tensor) in trace.varying)
        leaves = (getattr(source, "variable", None) for source, _ in node.next_functions)
        if any(edge in inputs for edge in node.next_functions) or any(
            id(x) in trace.varying for x in leaves
        ):
            raise Unsupported("has a Function whose result is not made of its input", place=place)
        return None  # it may as well see the sum of all steps' gradients
    if not all(varies):
        raise nonlinear_refusal(place)

    read = tensors_in([event.args for event in recorder.events])
    edges = _by_edge([*results.values(), *earlier, *tensors_in([e.result for e in events]), *read])
    for tensor in read:  # autograd hands a saved result back as another object
        if (same := edges.get((tensor.grad_fn, tensor.output_nr), tensor)) is not tensor:
            trace.identify(tensor, same)
    slots = tuple(map(trace.vary, cotangents.values()))
    operations = trace.add(recorder.events, recorder.readings, recorder.calls)
    pairs = []
    for edge, gradient in zip((e for e in node.next_functions if e[0]), gradients, strict=True):
        if gradient is not None:
            source = edge[0].variable if hasattr(edge[0], "variable") else edges[edge]
            pairs.append((trace.slot(source), trace.slot(gradient)))
    return Custom(tuple(map(trace.slot, results.values())), slots, operations, tuple(pairs), linear)


def record_functions(trace: Trace, events: list[Event]) -> tuple[Custom, ...]:
    """Return the step's custom gradients, whose tensors and numbers are added to the `trace`."""
    customs, place = [], None
    try:
        for node, (place, results) in _nodes(events, trace.varying).items():
            trace.has_run_backward = True
            customs.append(_custom(trace, events, node, place, results))
    except Unsupported:
        raise
    except Exception as error:  # a backward pass can fail in any way, and the plain loop's will too
        reason = f"has a Function whose backward pass cannot be recorded ({error!r})"
        raise Unsupported(reason, place=place) from error
    return tuple(filter(None, customs))


def shows_all_functions(trace: Trace, events: list[Event]) -> bool:
    """Whether autograd would show no more of any Function if the carry required a gradient."""
    if not trace.may_hide_functions:
        return True
    inner = [event for event in events if not event.grad_enabled]
    made = [tensor for event in inner for tensor in tensors_in(event.result)]
    within = {*map(id, made)}
    entering = (x for event in inner for x in tensors_in(event.args) if id(x) not in within)
    nodes = {tensor.grad_fn for tensor in made if tensor.requires_grad} - {None}
    return (
        bool(inner)
        and within <= trace.varying.keys()
        and all(tensor.requires_grad for tensor in entering if id(tensor) in trace.varying)
        and all(source for node in nodes for source, _ in node.next_functions)  # type: ignore[union-attr]
    )


def interleaved(
    operations: Sequence[Operation], customs: Sequence[Custom]
) -> Iterator[Operation | Custom]:
    """Yield the operations, and each custom gradient where its Function's forward pass has ended.

    That is where its results are made and an operation passes gradients again.
    """
    waiting, made = list(customs), set[Slot]()
    for operation in operations:
        *_, grad_enabled, results = operation
        while waiting and grad_enabled and made.issuperset(waiting[0].results):
            yield waiting.pop(0)
        yield operation
        made.update(results)
    yield from takewhile(lambda custom: made.issuperset(custom.results), waiting)
