"""Says which parts of a variable or an attribute change from step to step, and how.

A *layout* is one of the classes here, or a dict with the layouts of a container's changing entries.
One trial finds it by comparing the values before and after its step. The next puts stand-ins there,
and proves it.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv.autofuse.trial.context import Unsteady
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying, has_tensor, stride_of, value_of
from torchnerv.autofuse.trial.structures import parts_of
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, same


class Kind(Enum):
    """The layouts that need no figures.

    Attributes:
        TENSOR: A tensor that is replaced, and `WRITTEN`: one that is written to in place.
        NUMBER: One that is replaced by any arithmetic.
        FILLED: A NumPy array that is assigned to at a moving index.
        UNREAD: Anything else, which the step must replace without looking at it.
    """

    TENSOR = auto()
    WRITTEN = auto()
    NUMBER = auto()
    FILLED = auto()
    UNREAD = auto()


@dataclass(frozen=True)
class Count:
    """An integer that grows by a stride."""

    stride: int


@dataclass(frozen=True)
class Item:
    """A number that comes from the values of tensors on a device."""

    device: torch.device


@dataclass(frozen=True)
class Listed:
    """A list that gains so many entries, or is filled in place. Below zero they go to its front.

    Attributes:
        numbers: Their layout, if they are read back and come from tensors.
    """

    growth: int
    numbers: Item | None = None


@dataclass(frozen=True)
class Grown:
    """A tensor that gains so many frames along an axis."""

    axis: int
    growth: int


Layout = Kind | Count | Item | Listed | Grown | dict[Any, Any] | None


class Place(NamedTuple):
    """An entry of a dict, a list or a closure cell, with its layout."""

    holder: Any
    key: Any
    layout: Layout


@dataclass
class Hints:
    """What earlier trials of a step have shown. A wrong hint costs a trial, and never a result.

    Attributes:
        places: Those that get stand-ins, by the id of their holder and their key.
        written: The numbers of the indexed tensors whose frames the step writes to.
        stacked: Likewise, of those whose slices are put together from such frames.
        guarded: The choices whose sides cannot be merged.
    """

    places: dict[tuple[int, Any], Place] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)
    stacked: set[int] = field(default_factory=set)
    guarded: set[Any] = field(default_factory=set)

    def add(self, holder: Any, key: Any, layout: Layout) -> bool:
        """Add to a place's layout, and return whether that has changed it."""
        old = known.layout if (known := self.places.get((id(holder), key))) else None
        self.places[id(holder), key] = Place(holder, key, new := _overlaid(old, layout))
        return new != old

    def unpace_attributes(self) -> bool:
        """Take each attribute that counts for any number, and return whether there is one.

        A count such as that of a solver's evaluations starts elsewhere in each run. A kept proof
        can follow that only for a number without a stride.
        """
        counts = [x for x in self.places.values() if isinstance(x.layout, Count)]
        attributes = [x for x in counts if type(x.holder) is dict]
        for holder, key, _ in attributes:
            self.add(holder, key, Kind.NUMBER)
        return bool(attributes)

    def forget_writes(self) -> None:
        """Drop the hints on writes, which may have been learnt while an index seemed constant."""
        self.written.clear()
        self.stacked.clear()
        places = (own._replace(layout=_without_writes(own.layout)) for own in self.places.values())
        self.places = {(id(own.holder), own.key): own for own in places if own.layout is not None}


def _overlaid(old: Layout, new: Layout) -> Layout:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _overlaid(old.get(key), own) for key, own in new.items()}
    return new


def _without_writes(layout: Layout) -> Layout:
    if not isinstance(layout, dict):
        return None if layout is Kind.WRITTEN else layout
    parts = {key: _without_writes(own) for key, own in layout.items()}
    return {key: own for key, own in parts.items() if own is not None}


def growth_of(before: Any, after: Any) -> Listed | None:
    """Return the layout of a list that has only gained entries at one end."""
    if (added := len(after) - len(before)) > 0:
        for growth, kept in ((added, after), (-added, after[added:])):
            if all(a is b for a, b in zip(before, kept, strict=False)):
                return Listed(growth)
    return None


def _of_tensors(before: Tensor, after: Tensor) -> Layout:
    if before.dim() == after.dim():
        gains = [(k, b - a) for k, (a, b) in enumerate(zip(before.shape, after.shape, strict=True))]
        gains = [own for own in gains if own[1]]
        if len(gains) == 1 and gains[0][1] > 0:
            return Grown(*gains[0])
    return Kind.TENSOR


def _of_numbers(layout: Layout, before: Any, after: Any) -> Layout:
    if has_tensor(after) and type(value_of(before)) is type(after.value):
        return Item(after.tensor.device)
    if isinstance(layout, Item):
        raise Unsteady("has a number that only some steps take from a tensor")
    if type(value_of(before)) is not type(value_of(after)) or type(value_of(before)) is bool:
        raise Unsteady("changes a flag, or the type of a number")
    if layout is Kind.NUMBER or stride_of(before) is None or stride_of(after) is None:
        return Kind.NUMBER
    stride = value_of(after) - value_of(before)
    is_guess = layout is None and type(after) is not Varying
    has_stride = is_guess or (stride_of(after) == stride and layout in (None, Count(stride)))
    return Count(stride) if stride and has_stride else Kind.NUMBER


def covering(layout: Layout, given: Any, after: Any) -> Layout:
    """Return a layout that covers a step's change to a value, which is `layout` if that does.

    Args:
        given: The value before the step, with the stand-ins of that layout in it.
    """
    if layout is None and (given is after or (type(after) is not Varying and same(given, after))):
        return None
    if isinstance(layout, Listed | Grown) or layout in (Kind.TENSOR, Kind.WRITTEN, Kind.UNREAD):
        return layout
    if layout is Kind.FILLED and given is after:
        return layout
    if isinstance(given, Tensor) and isinstance(after, Tensor):
        return _of_tensors(given, after)
    if isinstance(given, NUMBERS) and isinstance(after, NUMBERS):
        return _of_numbers(layout, given, after)
    if type(given) is not type(after) or given is ABSENT:
        raise Unsteady("has a variable or an attribute whose type changes from step to step")
    old, new = parts_of(given), parts_of(after)
    if old is None or new is None or [*old] != [*new]:
        is_sequence = layout is None and type(given) in (list, tuple)
        return (growth_of(given, after) if is_sequence else None) or Kind.UNREAD
    known = layout if isinstance(layout, dict) else {}
    parts = {key: covering(known.get(key), old[key], new[key]) for key in old}
    return {key: own for key, own in parts.items() if own is not None}
