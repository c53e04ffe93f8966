"""Makes what the kernel's steps would have put into lists, with the aliases of the original."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from torchnerv.autofuse.pending import Pending, entries_of
from torchnerv.autofuse.trial.aliases import Aliases, overlap
from torchnerv.autofuse.trial.flow import Results
from torchnerv.autofuse.trial.lists import Entries
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying
from torchnerv.autofuse.trial.structures import parts_of, with_parts
from torchnerv.autofuse.trial.trial import Trial
from torchnerv.compiler.frontend.effects.objects import ATOMS
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.unsupported import Unsupported

Column = Callable[[Results], list[Any]]
"""Returns what stands in one object's place at each step."""


def _constant(item: Any) -> Column:
    return lambda results: [item] * results.ahead.steps


def _shared() -> Unsupported:
    return Unsupported("keeps a view in a list, of memory that it also has elsewhere")


class Elements:
    """The entries that the step of a trial has put into lists.

    Args:
        varying: The ids of the tensors that are another at each step.
        lazy: For each list that may get placeholders, whether it is only ever stacked.
    """

    def __init__(
        self, trial: Trial, aliases: Aliases, varying: Container[int], lazy: dict[int, bool]
    ) -> None:
        self._trial, self._aliases, self._varying, self._lazy = trial, aliases, varying, lazy
        self._inputs = {id(own.given): own for own in trial.flow.inputs}
        self._columns: dict[int, Column] = {}
        self._made: dict[int, list[Any]] = {}
        self._uses: dict[int, int] = {}
        self._outputs: list[tuple[Tensor, Tensor, bool]] = []  # each with its source
        self._containers: list[tuple[type, bool]] = []  # mutable ones, and whether each was given
        for key, entries in trial.state.lists.items():
            for slot in entries.written:
                self._plan(slot.value, lazy.get(key, False))
        for k, (_, source, is_only_stacked) in enumerate(self._outputs):
            for _, other, is_other_stacked in self._outputs[:k]:
                if not (is_only_stacked and is_other_stacked) and overlap(source, other):
                    raise _shared()
        if any(
            is_given and (kind, False) in self._containers for kind, is_given in self._containers
        ):
            raise Unsupported("keeps the same container in a list at two steps")

    def _plan(self, item: Any, is_only_stacked: bool) -> None:
        self._uses[id(item)] = self._uses.get(id(item), 0) + 1
        if id(item) not in self._columns:
            plan = self._tensor if type(item) is Tensor else self._other
            self._columns[id(item)] = plan(item, is_only_stacked)

    def _column(self, item: Any, results: Results) -> list[Any]:
        if id(item) not in self._made:
            self._made[id(item)] = self._columns[id(item)](results)
        return self._made[id(item)]

    def _other(self, item: Any, is_only_stacked: bool) -> Column:
        trial = self._trial
        if type(item) is Varying:
            return lambda results: [*results.ahead.column(item)]
        is_old = id(item) in trial.watch.seen and id(item) not in trial.copies
        is_stand_in = type(item).__module__.startswith(__package__)
        is_atom = type(item) in ATOMS - {slice, object} or isinstance(item, NUMBERS)
        if (is_old or is_atom) and not is_stand_in:
            return _constant(item)
        if (parts := parts_of(item)) is None:
            raise Unsupported(f"keeps a new {type(item).__name__} in a list at each step")
        for part in parts.values():
            self._plan(part, False)
        _, original = trial.copies.get(id(item), (None, None))
        if not isinstance(item, tuple):
            if original is not None and id(item) not in trial.state.containers:
                raise Unsupported("moves a container from one list to another")
            self._containers.append((type(item), original is not None))

        def column(results: Results) -> list[Any]:
            steps = zip(*(self._column(part, results) for part in parts.values()), strict=True)
            rows = steps if parts else [()] * results.ahead.steps
            made = [with_parts(item, dict(zip(parts, row, strict=True))) for row in rows]
            return made if original is None else [original, *made[1:]]

        return column

    def _tensor(self, tensor: Tensor, is_only_stacked: bool) -> Column:
        trial, aliases, key = self._trial, self._aliases, id(tensor)
        carry, source = aliases.carries.get(key), aliases.source(tensor)[0]
        is_made = trial.recorder.has_made(source) and id(aliases.root(source)) not in aliases.kept
        is_fresh = is_made and storage_of(source) not in aliases.borrowed
        if vars(tensor):
            raise Unsupported("keeps something in an attribute of a tensor")
        if carry and key in aliases.kept:
            return _constant(carry.original)
        if carry and key not in trial.state.written and not (is_only_stacked and is_fresh):
            self._plan(carry.after, False)
            self._uses[id(carry.after)] += 1
            return lambda results: [carry.original, *self._column(carry.after, results)[:-1]]
        if (own := self._inputs.get(key)) and (each := own.each):
            return lambda results: [*each(results.ahead)]
        is_steady = key in trial.watch.seen or key not in self._varying
        if is_steady and not (key in trial.givens or is_made):
            return _constant(tensor)
        if not is_fresh:
            raise _shared()
        trial.flow.outputs[key] = tensor
        self._outputs.append((tensor, source, is_only_stacked))
        if carry and key in trial.state.written:
            self._uses[key] += 1
            return lambda results: [carry.original, *entries_of(results.stacked[key][1:])]
        return lambda results: entries_of(results.stacked[key])

    def put(self, results: Results) -> None:
        """Add to each list what the kernel's steps have made."""
        for key, entries in self._trial.state.lists.items():
            if entries.growth:
                self._extend(entries, key in self._lazy, results)
                continue
            for slot in entries.written:
                pairs = zip(
                    results.ahead.column(slot.index), self._column(slot.value, results), strict=True
                )
                for position, value in pairs:
                    entries.items[position] = value
        for key, carry in self._aliases.carries.items():
            if key in results.lasts and id(carry.after) in self._made:  # it is in a list too
                results.lasts[key] = self._made[id(carry.after)][-1]

    def _extend(self, entries: Entries, is_lazy: bool, results: Results) -> None:
        written, items = entries.written, entries.items
        key = id(written[0].value)
        is_alone = self._uses[key] == 1 and key in results.stacked and key not in self._made
        if is_lazy and is_alone and entries.growth == 1 and not entries.is_copied:
            frames = results.stacked[key]
            lag = min(max(slot.lag or 0 for slot in entries.slots.values()), len(frames))
            early, last = (
                frames.split_with_sizes([len(frames) - lag, lag]) if lag else (frames, None)
            )
            items += [Pending(early, items)] * len(early) if len(early) else []
            items += [] if last is None else entries_of(last)
            return
        columns = [self._column(slot.value, results) for slot in written]
        added = (
            columns[0]
            if len(columns) == 1
            else [x for row in zip(*columns, strict=True) for x in row]
        )
        if entries.is_copied:
            entries.items = type(items)(
                [*added[::-1], *items] if entries.growth < 0 else [*items, *added]
            )
        elif entries.growth < 0:
            items[:0] = added[::-1]
        else:
            items += added
