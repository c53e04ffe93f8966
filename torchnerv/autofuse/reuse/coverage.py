"""Checks that guards on a walk's objects cover all that a proof rests on.

Each check raises `NotRepeatable` if they do not.
"""

import gc
import re
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from torchnerv._compat.tensors import has_sizes_from_values
from torchnerv.autofuse.reuse.walk import VALUES, Walk, is_unique
from torchnerv.autofuse.trial.numbers import NUMBERS
from torchnerv.autofuse.trial.proof import Proof
from torchnerv.autofuse.trial.structures import holders_of, parts_of
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.compiler.frontend.recording.events import storage_of, tensors_in
from torchnerv.compiler.frontend.recording.readings import shows_sizes, shows_values_unseen
from torchnerv.compiler.frontend.trust import words
from torchnerv.loops.graphs.constant_work import NotRepeatable

_STAND_INS = Trial.__module__.rpartition(".")[0]
_QUERY = re.compile("_?(is|get|are|current|initial)_")
_COVERED_QUERIES = words(
    """is_tensor is_grad_enabled is_inference_mode_enabled is_available is_autocast_enabled
    is_compiling is_scripting is_tracing get_default_dtype"""
)
"""Any other such function of torch's may tell of a setting that no guard compares."""


def check_record(proof: Proof) -> None:
    """Python must not have learnt of a tensor's values in a way that no operation shows."""
    trial, constants = proof.trial, proof.fusable.trace.constants
    if proof.unknown or trial.state.arrays:
        raise NotRepeatable
    if any(map(shows_values_unseen, trial.recorder.readings)):
        raise NotRepeatable
    if any(has_sizes_from_values(own.operator.op, own.args) for own in constants):
        raise NotRepeatable


def check_walk(trial: Trial, walk: Walk) -> None:
    """The walk must have found all that the step has come to."""
    known = {*walk.entered, *trial.givens}
    known.update(key for made, _ in trial.copies.values() for key in holders_of(made))
    holders = (holder for holder, key, _ in trial.watch.reads if key != "__class__")
    for item in (*trial.watch.seen.values(), *holders):
        if is_unique(item) and callable(item):
            known.update(map(id, getattr(item, "__closure__", None) or ()))  # which has its class
            name = getattr(item, "__qualname__", "")
            if _QUERY.match(name) and name not in _COVERED_QUERIES:
                raise NotRepeatable
        is_ours = type(item).__module__.startswith(_STAND_INS)
        is_value = item is None or issubclass(type(item), NUMBERS)  # whose holder is covered
        if not (id(item) in known or is_value or is_ours or is_unique(item)):
            raise NotRepeatable


def _held_by(roots: Sequence[Any]) -> Iterator[Any]:
    """Yield the objects that some hold, short of classes, modules and the globals of functions."""
    met, pending = set[int](), [*roots]
    while pending:
        kind = type(item := pending.pop())
        if id(item) not in met and kind not in VALUES:
            met.add(id(item))
            if kind is FunctionType:
                pending += item.__closure__, item.__defaults__
            elif not is_unique(item):
                yield item
                pending += gc.get_referents(item)


def holds_real_objects(kept: Sequence[Any], walk: Walk) -> bool:
    """Whether what is to be kept has a tensor or a container of this run, which would go stale."""
    for item in _held_by(kept):
        is_real = id(item) in walk.entered and parts_of(item) is not None
        is_trial = issubclass(type(item), Trial | weakref.ProxyType)
        if issubclass(type(item), Tensor) or is_trial or (is_real and type(item) is not tuple):
            return True
    return False


def time_axes(proof: Proof, walk: Walk) -> dict[int, int]:
    """Return the axis along which a tensor may have any length, by the id of each that has one.

    The step has done nothing with such a tensor but to take its frames along that axis.
    """
    trial, tensors = proof.trial, [walk.objects[k] for k in walk.entered.values()]
    if proof.fusable.trace.reads_layout:
        return {}
    used = [(own.args, *own.kwargs.values()) for own in trial.recorder.events]
    used += (own.args for own in trial.recorder.readings if shows_sizes(own))
    fixed = {*map(id, tensors_in(used)), *trial.indexing.measured}
    fixed.update(id(own.original) for own in trial.flow.carries)
    fixed.update(proof.fusable.captured, *(watch.seen for watch in proof.watches[1:]))
    sharers = Counter(storage_of(x) for x in tensors if issubclass(type(x), Tensor))
    axes: dict[int, int] = {}
    for tensor, bound in trial.indexing.bounds:
        # Whether writes overlap with what else is in that memory depends on the lengths.
        is_shared = (storage := storage_of(tensor)) in trial.changed_storages and sharers[
            storage
        ] > 1
        if is_shared or axes.setdefault(id(tensor), bound.axis) != bound.axis:
            fixed.add(id(tensor))
    return {key: axis for key, axis in axes.items() if key in walk.entered and key not in fixed}
