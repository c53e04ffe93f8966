"""Tries the step of a call that is being exported, to learn whether it draws or writes.

torch's loops refuse a step that writes to a tensor from outside. So each such tensor becomes a part
of the loop's state, and the step gets a copy in its place.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnerv._compat.dynamo import untraced
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.frontend.recording.recurrent import LAYERS, run_layer
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.dispatch import leaving_no_mark
from torchnerv.loops.trees import Tree
from torchnerv.utils.operators import recording


class Findings(NamedTuple):
    """What a trial has shown. The defaults hold for a step that has not been tried.

    Attributes:
        may_draw: Whether the step or `until` draws random numbers.
        carries: The numbers of the carries to which the step writes.
        lasting: Those of them that it hands on, so that `init` takes the writes of all steps.
        captured: The other tensors to which it writes.
        are_statistics: Whether each of those is a batch norm's, which must not require a gradient.
    """

    may_draw: bool = True
    carries: Sequence[int] = ()
    lasting: Sequence[int] = ()
    captured: Sequence[Tensor] = ()
    are_statistics: Sequence[bool] = ()


class Swapped(TorchFunctionMode):
    """Within it, torch's functions get each of the `copies` in the place of its original."""

    def __init__(self, originals: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        super().__init__()
        self.pairs = list(zip(originals, copies, strict=True))

    def _swapped(self, item: Any) -> Any:
        if type(item) is list or type(item) is tuple:
            return type(item)(map(self._swapped, item))
        for original, copy in self.pairs if isinstance(item, Tensor) else ():
            if item is original:
                return copy
        return item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
        if func in LAYERS:  # for ONNX torch would compile it apart, which fails within a mode
            return run_layer(func, self._swapped(args), named)
        return func(*self._swapped(args), **named)


class _Nested(Exception):
    """The step that is being tried has a scan of its own."""


class _Trial:
    """The first step of a call, on copies of its carry and its frames."""

    def __init__(self, call: Call) -> None:
        with untraced(), leaving_no_mark(call.roots) as new_watch:
            given, frames = [x.clone() for x in call.init], [x[0].clone() for x in call.xs]
            with (recorder := Recorder()).listening(), new_watch():
                carry, y = call.apply(given, frames)
                if call.until is not None:
                    call.until(call.carry_tree.filled(carry))
        self._call, self._given, self._frames = call, given, frames
        self._carry, self._ys, events = carry, Tree.of("y", y)[1], recorder.events
        self._draws = any(event.operator.is_random for event in events)

        fresh = [e.result for e in events if not (e.operator.is_view or e.operator.writes)]
        self._made = _storages(tensors_in(fresh))
        targets = (x for e in events for x in e.operator.written(e.args, e.kwargs))
        self._written = _storages(targets) - self._made
        norms = [e.args[3:5] for e in events if "batch_norm" in e.operator.name]
        self._statistics = {*map(id, tensors_in(norms)), *recorder.running_statistics}

        own = tensors_in([given, frames, [e.result for e in events if not e.operator.writes]])
        read = tensors_in([carry, self._ys, [(e.args, [*e.kwargs.values()]) for e in events]])
        known = {*map(id, own)}
        self._outside = list({id(x): x for x in read if id(x) not in known}.values())

    def _copies_would_do(self, found: Findings) -> bool:
        """Whether nothing else sees the writes, as an output or a view of the memory would."""
        call, carry = self._call, self._carry
        firsts = [*(call.init[k] for k in found.carries), *found.captured]
        users = Counter(map(storage_of, (*call.init, *call.xs, *self._outside)))
        later = [*(carry[k] for k in found.carries), *found.captured]
        results = Counter(map(storage_of, (*carry, *self._ys, *found.captured)))
        return (
            all(users[storage_of(x)] == 1 for x in firsts)
            and all(results[storage_of(x)] == 1 for x in later)
            and all(k in found.lasting or storage_of(carry[k]) in self._made for k in found.carries)
            and self._written.isdisjoint(_storages(self._frames))
            and not any(x.is_leaf and x.requires_grad for x in found.captured)
        )

    def findings(self) -> Findings:
        """Return them, without the writes if those need the plain loop."""
        carries = [k for k, x in enumerate(self._given) if storage_of(x) in self._written]
        lasting = [k for k in carries if self._carry[k] is self._given[k]]
        captured = [x for x in self._outside if storage_of(x) in self._written]
        are_statistics = [id(x) in self._statistics for x in captured]
        found = Findings(self._draws, carries, lasting, captured, are_statistics)
        has_rows = any(x.dim() and id(x) not in self._statistics for x in captured)
        needs_masks = (has_rows and self._call.rows is not None) or (
            carries and self._call.lengths is not None
        )
        return found if self._copies_would_do(found) and not needs_masks else Findings(self._draws)


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {*map(storage_of, tensors)}


def findings_of(call: Call) -> Findings:
    """Try a call's first step on fake tensors, and leave no mark on the graph or on the step."""
    if torch.compiler.is_dynamo_compiling():
        return Findings()
    if recording():
        raise _Nested
    try:
        return _Trial(call).findings()
    except Exception:  # the step that is traced meets it again, if it is the user's
        return Findings()
