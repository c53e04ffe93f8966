"""Takes down what a step does to tensors, while it runs as it would without us.

This is done at every call, so it does as little as it can. `trace` reads the record afterwards.
"""

import sys
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext
from inspect import currentframe
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from torchnerv._compat.modes import DispatchMode, saving_with_hooks
from torchnerv._compat.tensors import READING_BASE, base_of
from torchnerv.compiler.frontend.recording.batch_norm import (
    spelled_out,
    updated_statistics,
)
from torchnerv.compiler.frontend.recording.events import (
    OPERATORS,
    Event,
    Operator,
    PythonCall,
    Reading,
    is_one_mask,
    new_event,
    operator_of,
    outside_write,
    storage_of,
    suspect_operator,
    tensors_in,
)
from torchnerv.compiler.frontend.recording.readings import learnt
from torchnerv.compiler.frontend.recording.recurrent import LAYERS, run_layer
from torchnerv.compiler.frontend.recording.truth import TESTS, spelled_test
from torchnerv.compiler.frontend.trust import is_trusted
from torchnerv.compiler.unsupported import Place, Unsupported
from torchnerv.utils.operators import RECORDING, recording

MAX_OPERATIONS = 4_000

PAUSES = sys.version_info < (3, 12)
"""Whether to pause the watch within torch's functions. Before Python 3.12 a watch slows all code,
and from then on it is switching one off and on that takes time."""

_NO_HOOKS = nullcontext()
_INDEXING = Tensor.__getitem__, Tensor.__setitem__
_BACKWARD_CALLS = {torch.autograd.backward, torch.autograd.grad, Tensor.backward}
_UNDISPATCHED = {*_BACKWARD_CALLS, Tensor.detach_, torch.detach_, Tensor.requires_grad_}
_UNDISPATCHED |= {Tensor.apply_, Tensor.map_, Tensor.map2_, READING_BASE}
_OF_THE_OBJECT = Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__  # type: ignore[union-attr]
_FREEZING = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_CUTTING = {torch.tensor_split, Tensor.tensor_split}  # which read a tensor of positions unseen
_FOR_GOOD = {Tensor.data.__set__, Tensor.grad.__set__, Tensor.register_hook, Tensor.retain_grad}  # type: ignore[attr-defined, union-attr]
_FOR_GOOD |= {Tensor.register_post_accumulate_grad_hook, Tensor.detach_, torch.detach_}
_FOR_GOOD |= {Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.numpy, Tensor.__array__}
"""What may change a tensor behind the dispatcher's back, which a dry run could not undo."""

SPECIAL_FUNCTIONS = {*_CUTTING, *_UNDISPATCHED, *_OF_THE_OBJECT, *_FREEZING, *LAYERS, F.one_hot}
SPECIAL_FUNCTIONS |= {*TESTS, *_FOR_GOOD}


def _generator(args: Any, kwargs: dict[str, Any]) -> torch.Generator:
    """Return the one from which an operation with these arguments draws."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, torch.Generator):
            return argument
    device = kwargs.get("device") or next((x.device for x in tensors_in(args)), None)
    if device is None or device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[torch.empty(0, device=device).device.index]


def _is_quiet(result: Any) -> bool:
    """Whether the result of a call tells Python nothing, since it has tensors or declines."""
    return result is NotImplemented or (type(result) is not torch.Size and bool(tensors_in(result)))


def _reading(function: Any, args: Any, kwargs: dict[str, Any] | None, place: Place) -> Reading:
    return Reading(function, (*args, *kwargs.values()) if kwargs else args, place)


class _Calls(TorchFunctionMode):
    """Sees the calls from Python, some of which never reach the dispatcher."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pauses = PAUSES and (type(func) is not FunctionType or is_trusted(func.__module__))
        if pauses:
            tracer = sys.gettrace()
            sys.settrace(None)
        try:
            recorder, frame = self._recorder, currentframe().f_back  # type: ignore[union-attr]
            assert frame
            while frame.f_globals.get("__name__", "").startswith(recorder.hidden) and frame.f_back:
                frame = frame.f_back
            recorder.place = place = recorder.subject, frame.f_code.co_filename, frame.f_lineno
            recorder.call = func, args, kwargs
            if func in SPECIAL_FUNCTIONS:
                return self._call_special(func, args, kwargs or {}, place)
            result = func(*args, **kwargs) if kwargs else func(*args)
            if type(result) is not Tensor and not _is_quiet(result):
                recorder.readings.append(_reading(func, args, kwargs, place))
            if recorder.has_selection:
                recorder.calls.append(PythonCall(func, args, kwargs or {}, result, place))
            return result
        finally:
            if pauses:
                sys.settrace(tracer)

    def _call_special(self, func: Any, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
        recorder = self._recorder
        if recorder.dry_run and func in _BACKWARD_CALLS:
            raise Unsupported(f"runs a backward pass of its own ({func.__name__})", place=place)
        if recorder.dry_run and func in _FOR_GOOD and not recorder.has_made(args[0]):
            learnt(Reading(func, args, place), {id(args[0])}, ())  # which raises
        if func in _OF_THE_OBJECT:
            args = recorder.originals.get(id(args[0]), args[0]), *args[1:]
        if func is F.one_hot:
            return recorder.one_hot(*args, **kwargs)
        if (answer := spelled_test(func, args, kwargs)) is not None:
            return bool(answer)
        if func in _CUTTING:
            cuts = [x for key, x in kwargs.items() if key != "input"]
            recorder.readings.append(Reading(func, [*args[1:], *cuts], place))
        required = args[0].requires_grad if func in _FREEZING else None
        result = run_layer(func, args, kwargs) if func in LAYERS else func(*args, **kwargs)
        if required is not None and required != args[0].requires_grad:
            recorder.switched.setdefault(args[0], (required, place))
        if func in _UNDISPATCHED or not _is_quiet(result):
            recorder.readings.append(_reading(func, args, kwargs, place))
        if recorder.has_selection:
            recorder.calls.append(PythonCall(func, args, kwargs, result, place))
        return result


class Recorder(DispatchMode):
    """Lists the operations that reach torch's dispatcher, up to one more than `MAX_OPERATIONS`.

    Args:
        dry_run: Whether to stop the step, with `Unsupported`, before it changes a tensor that it
            has not made. Generators are then put back as they were.
        restorable: The ids of tensors that such a step may change, and that are put back too.

    Attributes:
        originals: For the id of each alias that the step is given, the tensor that gets its hooks.
        selected: The views that are recorded as copies, whose memory must not be written to.
        switched: For each tensor whose `requires_grad` the step has changed, what that was at
            first, and where it changed.
        has_selection: Whether the step has taken an `x[mask]`, and `calls`: all since then.
        running_statistics: The ids of those that a batch norm has updated, unseen by autograd.
        hidden: How the names of the modules start whose lines are never an operation's place.
        draws_apart: Whether a dry run gets other random numbers than the steps after it will.
    """

    hidden: tuple[str, ...] = ("torch.",)
    draws_apart = False

    def __init__(self, dry_run: bool = False, restorable: Container[int] = ()) -> None:
        super().__init__()
        self._restorable = restorable
        self._backups: dict[Tensor, Tensor] = {}
        self.events: list[Event] = []
        self.readings: list[Reading] = []
        self.dry_run, self.subject = dry_run, "the step"
        self.place: Place = self.subject, "", 0
        self.call: tuple[Any, Any, Any] = None, (), None
        self.originals: dict[int, Tensor] = {}
        self.selected: list[Tensor] = []
        self.switched: dict[Tensor, tuple[bool, Place]] = {}
        self.has_selection = False
        self.calls: list[PythonCall] = []
        self.running_statistics: set[int] = set()
        self._own: set[int] = set()
        self._generators: dict[torch.Generator, Tensor] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        before, RECORDING.recorder = RECORDING.recorder, self
        # Checkpointing must not count a step that may be dropped.
        hooks = saving_with_hooks() and saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        try:
            with hooks or _NO_HOOKS, _Calls(self), self:
                yield
        finally:
            RECORDING.recorder = before
            if self.dry_run:
                self._undo()

    def _undo(self) -> None:
        for generator, state in self._generators.items():
            generator.set_state(state)
        for tensor, before in reversed(self._backups.items()):
            tensor.detach_().data.copy_(before)  # a batch norm may have saved it
        for tensor, (required, _) in self.switched.items():
            if tensor.is_leaf:
                tensor.requires_grad_(required)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operator = OPERATORS.get(id(op)) or operator_of(op)
        if operator.is_special:
            if operator.is_composite:  # inference mode leaves these whole
                with self:
                    return op.decompose(*args, **kwargs)
            if operator.is_inert:
                return op(*args, **kwargs)
            if operator.restrides:
                self._keep_shape(args[0])
            else:
                self._note_lifted(args[0])
        if self.dry_run:
            self._protect(operator, args, kwargs)
        result = op(*args, **kwargs)
        event = new_event((operator, args, kwargs, result, torch.is_grad_enabled(), self.place))
        is_rewritten = operator.may_be_rewritten and self._rewrite(event)
        if not is_rewritten and len(self.events) <= MAX_OPERATIONS:
            self.events.append(event)
        if self.dry_run and not operator.is_view:
            self._own.update(map(storage_of, tensors_in(result)))
            self._own.difference_update(map(storage_of, self._backups) if operator.writes else ())
        return result

    def _keep_shape(self, tensor: Tensor) -> None:
        """Record an alias, which shows the shape that a tensor has had until now."""
        operator = operator_of(torch.ops.aten.alias.default)
        alias = operator.op(tensor).requires_grad_(tensor.requires_grad)
        self.events.append(
            Event(operator, (tensor,), {}, alias, torch.is_grad_enabled(), self.place)
        )

    def _note_lifted(self, tensor: Tensor) -> None:
        """Note that `torch.tensor([a, b])` has read those values behind the dispatcher's back."""
        function, given, named = self.call
        if function in _INDEXING and isinstance(given[1], tuple):
            given = given[1]
        if tensor.dim():
            lists = [x for x in (*given, *(named or {}).values()) if not isinstance(x, Tensor)]
            self.readings.append(Reading(torch.tensor, lists, self.place))

    def _rewrite(self, event: Event) -> bool:
        """Record an event in another form if it needs one, and return whether it has."""
        operator, args, _, result, grad_enabled, place = event
        if operator.name == "detach" and self._is_just_made(args[0]):
            self.events[-1] = self.events[-1]._replace(result=result)
        elif operator.name == "select" and self._is_just_read(args[2]):
            indices = [*[None] * args[1], self.events[-1].args[0]]
            index = operator_of(torch.ops.aten.index.Tensor)
            last = self.events[-1]._replace(operator=index, args=(args[0], indices), result=result)
            self.events[-1] = last
            self.selected.append(result)
        elif (
            operator.name == "as_strided"
            and self.call[0] in (torch.stft, Tensor.stft)
            and args[2][2]
        ):
            x, (_, _, width), (_, hop, stride) = args[:3]  # its frames, whatever the strides are
            unfold = operator_of(torch.ops.aten.unfold.default)
            self.events.append(event._replace(operator=unfold, args=(x, 1, width, hop // stride)))
        elif operator.is_batch_norm and (updated := updated_statistics(args)):
            self.running_statistics.update(map(id, updated))
            for own, *call in spelled_out(operator.op, args, result):
                self.events.append(new_event((operator_of(own), *call, grad_enabled, place)))
        else:
            self.has_selection |= operator.name == "index" and is_one_mask(args[1])
            return False
        return True

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Return a copy that the step may write to, even in a dry run. It has the same strides."""
        if (copy := tensor.clone()).stride() != tensor.stride():
            once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            copy = tensor.new_empty_strided(once.shape, tensor.stride()).copy_(once)
            copy = copy if once.shape == tensor.shape else copy.expand_as(tensor)
        self._own.add(storage_of(copy))
        return copy

    def has_made(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory is the step's own, in a dry run."""
        return storage_of(tensor) in self._own

    def generators(self) -> set[torch.Generator]:
        """Return those from which the step has drawn."""
        return {_generator(x.args, x.kwargs) for x in self.events if x.operator.is_random}

    def one_hot(self, tensor: Tensor, num_classes: int = -1) -> Tensor:
        """Record it whole. Its parts read the ids' range in Python, which differs at each step."""
        start, result = len(self.events), F.one_hot(tensor, num_classes)
        if num_classes > 0 and start < len(self.events) <= MAX_OPERATIONS:
            whole, args = operator_of(torch.ops.aten.one_hot.default), (tensor, num_classes)
            event = Event(whole, args, {}, result, torch.is_grad_enabled(), self.place)
            self.events[start:] = [event]
        return result

    def _is_just_made(self, tensor: Tensor) -> bool:
        """Whether it is the result of a function such as `zeros`, which hands Python an alias."""
        last = self.events[-1] if self.events else None
        return bool(
            last and last.result is tensor and last.place is self.place and last.operator.is_factory
        )

    def _is_just_read(self, position: int) -> bool:
        """Whether it comes from a scalar tensor in `x[i]`, which is then recorded as an index."""
        if not self.events or (last := self.events[-1]).place is not self.place:
            return False
        if not (last.operator.is_test and self.call[0] in _INDEXING and last.result == position):
            return False
        # Torch skips a slice that takes all, so in `x[i:, 0]` the 0 follows the reading of `i`.
        index = self.call[1][1]
        slices = (x for x in (index if isinstance(index, tuple | list) else ()) if type(x) is slice)
        return not any(tensors_in((x.start, x.stop, x.step)) for x in slices)

    def _protect(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        if operator.is_suspect:  # which may have any effect
            raise suspect_operator(operator, self.place)
        hidden = updated_statistics(args) if operator.is_batch_norm else []
        for tensor in hidden or operator.written(args, kwargs):
            whole = tensor if (base := base_of(tensor)) is None else base
            if id(tensor) in self._restorable and storage_of(tensor) not in self._own:
                # Neither a shape can be put back, nor the history of a view.
                trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
                if operator.restrides or (trains and base is not None):
                    raise outside_write(operator, tensor, self.place)
            if storage_of(tensor) in self._own or whole in self._backups:
                continue
            if id(whole) not in self._restorable or whole.requires_grad:
                raise outside_write(operator, tensor, self.place)
            self._backups[whole] = whole.clone()
        if operator.is_random and (generator := _generator(args, kwargs)) not in self._generators:
            state = self._generators[generator] = generator.get_state()
            if self.draws_apart:
                generator.manual_seed(zlib.crc32(state.numpy().data))


def name_subject(subject: str) -> None:
    """Name the part of a step that runs from here on, for messages."""
    if not torch.compiler.is_dynamo_compiling() and recording():
        RECORDING.recorder.subject = subject
