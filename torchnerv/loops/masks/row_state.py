"""Makes `lengths` and `resets` hold for state that a step keeps in attributes, or refuses them.

The first steps of such a call are watched. If one reads a tensor that it also replaces, they are
undone, and the call starts again with that tensor as one more part of its carry.
"""

from collections.abc import Callable, Sequence
from types import CellType, FrameType, GeneratorType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchnerv._compat.modes import uncached_weights
from torchnerv._compat.tensors import is_written, pytree, unrecorded_copy, write_mark
from torchnerv.compiler.frontend.effects.bytecode import Line
from torchnerv.compiler.frontend.effects.captured_state import has_arrays, load, store
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, Change
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import UserError
from torchnerv.loops.call import Call, batch_axes, pair
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused import KernelStart
from torchnerv.loops.masks.batch_first import find_axes, from_front, possible_axes, with_batch_first
from torchnerv.loops.reference import PlainLoop
from torchnerv.loops.trees import Tree

Outcome = TypeVar("Outcome")

_INTO_THE_CARRY = "Pass that state in init, and return it in the carry"


def masks_of(call: Call) -> str:
    """Return which of `lengths` and `resets` a call has, in words."""
    given = {"lengths": call.lengths, "resets": call.reset_to}
    return " and ".join(name for name, value in given.items() if value is not None)


class MasksRefused(UserError):
    """`lengths` or `resets` cannot reach a step's state, for a `cause`."""

    masks: str
    cause: str


def refusal(masks: str, what: str, cure: str = _INTO_THE_CARRY) -> UserError:
    error = MasksRefused(
        f"scan cannot apply {masks} to the state that the step keeps: {what}. {cure}"
    )
    error.masks, error.cause = masks, what
    return error


class KeepsState(Exception):
    """A step replaces tensors outside its carry.

    Attributes:
        read: The places that it also reads.
        unread: Others that hold a tensor for each row, which should stop at that row's end.
    """

    def __init__(self, read: list[Change], unread: list[Change]) -> None:
        super().__init__()
        self.read, self.unread = read, unread


def _is_alike(before: Any, after: Any) -> bool:
    (olds, structure), (news, other) = pytree.tree_flatten(before), pytree.tree_flatten(after)
    return structure == other and all(
        isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
        for old, new in zip(olds, news, strict=True)
    )


def _has_rows(change: Change, rows: int | None) -> bool:
    """Whether a change replaces tensors that have a batch by others of the same shapes."""
    is_alike = change.key is not None and _is_alike(change.before, change.after)
    return is_alike and all(batch_axes(x.shape, rows) for x in pytree.tree_leaves(change.after))


class _CheckedWatch(Watch):
    """A watch that also notices writes to tensors, and is judged as soon as its step has ended."""

    def __init__(
        self,
        roots: Sequence[Any],
        dry_run: bool,
        judge: Callable[["_CheckedWatch"], None],
        rows: int | None,
    ) -> None:
        self._rows = rows
        self._marks: list[tuple[Tensor, int | Tensor]] = []
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        super().__init__(roots, dry_run, self._mark)
        self._judge: Callable[[_CheckedWatch], None] | None = judge

    def _mark(self, tensor: Tensor) -> None:
        if not isinstance(tensor, torch.nn.Parameter):
            self._marks.append((tensor, write_mark(tensor)))

    def _before_line(self, line: Line, frame: FrameType) -> None:
        super()._before_line(line, frame)
        if "data" in frame.f_code.co_names:  # a write through `.data` leaves no mark
            for x, _ in self._marks:
                if id(x) not in self._copies and self._rows in x.shape:
                    self._copies[id(x)] = x, unrecorded_copy(x)

    def has_written(self) -> bool:
        """Whether the step has written to a tensor from outside that is more than a scalar."""
        marks = *self._marks, *self._copies.values()
        return any(is_written(x, mark) and x.dim() for x, mark in marks)

    def has_sent(self) -> bool:
        """Whether the step may have sent values to a generator, which could keep them."""
        sends = self.effect and any("send" in code.co_names for code in self.codes)
        return bool(sends) and GeneratorType in map(type, self.seen.values())

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        judge, self._judge, self.on_tensor = self._judge, None, None
        if judge and kind is None:
            judge(self)


class Guard:
    """Watches the first steps of a call with `lengths` or `resets`, for state outside the carry.

    Args:
        dry_run: Whether the steps are only tried.
        carried: The places whose tensors are part of the carry already.

    Attributes:
        watches: Of the steps that have run.
    """

    def __init__(
        self,
        call: Call,
        roots: Sequence[Any],
        dry_run: bool = False,
        carried: Sequence[Change] = (),
    ) -> None:
        self._call, self._options, self._carried = call, (roots, dry_run), carried
        self.watches: list[Watch] = []
        self._is_decided = False

    def new_watch(self) -> Watch:
        """Return a watch for the next step, which raises if that shows state."""
        options = self._options
        checks = self._judge, self._call.rows
        watch = Watch(*options) if self._is_decided else _CheckedWatch(*options, *checks)
        self.watches.append(watch)
        for change in self._carried:
            watch.snapshot.add(change.holder)
        return watch

    def _refuse_hidden(self, watch: _CheckedWatch, changes: list[Change]) -> None:
        """Raise if the step keeps state where nothing can take its place."""
        if watch.has_written():
            raise refusal(masks_of(self._call), "it writes to a tensor in place")
        if watch.has_sent():
            raise refusal(masks_of(self._call), "it sends values to a generator")
        arrays = (own.holder for own in changes if isinstance(own.holder, np.ndarray))
        if any(own.shape[:1] == (self._call.rows,) for own in arrays):
            raise refusal(masks_of(self._call), "it writes to a NumPy array in place")

    def _judge(self, watch: _CheckedWatch) -> None:
        self._refuse_hidden(watch, changes := watch.changes())
        reads = {(id(holder), key) for holder, key, _ in watch.reads} if changes else set()

        def is_read(change: Change) -> bool:
            holder, key = change.holder, change.key
            is_whole = key is None or isinstance(holder, CellType) or id(holder) in watch.opened
            return is_whole or (id(holder), key) in reads

        stored = [own for own in changes if has_arrays(own.after, watch.seen)]
        kept = [*filter(is_read, stored)]
        # A step that counts may do at any later step what it has not done so far.
        numbers = [own for own in changes if type(own.after) in (bool, int, float)]
        counts = any(
            is_read(own) or (own.before is ABSENT and len(self.watches) == 1) for own in numbers
        )
        if len(self.watches) > 2:  # too many steps have run to start again
            if kept:
                raise refuse_state(self._call, KeepsState(kept, []))
            self._is_decided = not counts
            return
        is_second = len(self.watches) > 1  # the first may only have made a tensor that then stays
        others = (own for own in stored if not any(own is other for other in kept))
        unread = [own for own in others if _has_rows(own, self._call.rows)]
        if kept and (is_second or all(_is_alike(own.before, own.after) for own in kept)):
            raise KeepsState(kept, unread)
        may_start_again = not (self._carried or any(own.effect for own in self.watches))
        if stored and may_start_again and (made := self._made_in_only_step(stored)):
            raise KeepsState(made, [])
        if unread and not kept and may_start_again and self._call.lengths is not None:
            raise KeepsState([], unread)
        self._is_decided = (is_second or not stored) and not counts

    def _made_in_only_step(self, stored: list[Change]) -> list[Change]:
        """Return what no second step can show to be state, if some row has no step at all."""
        call = self._call
        if call.steps > 1 or call.lengths is None or call.lengths.all():
            return []
        made = (own._replace(before=own.after) for own in stored)
        return [own for own in made if _has_rows(own, call.rows)]

    def undo(self) -> None:
        """Undo what the steps have changed in Python."""
        while self.watches:
            self.watches.pop().restore()

    def watch_plain_steps(self, loop: PlainLoop) -> None:
        """Run steps until it is known that none keeps state."""
        while not self._is_decided and loop.remaining:
            loop.step(self.new_watch())
            del self.watches[2:]


def refuse_state(call: Call, found: KeepsState) -> UserError:
    return refusal(masks_of(call), f"it replaces {[*found.read, *found.unread][0]}")


def _first_step(call: Call, roots: Sequence[Any], places: list[Change], state: list[Any]) -> Any:
    """Return what the first step makes of a state, and leave no mark."""
    with dispatch.leaving_no_mark(roots) as new_watch:
        watch, loop = new_watch(), PlainLoop(call)
        for place, value in zip(places, state, strict=True):
            watch.snapshot.add(place.holder)
            store(place.holder, place.key, value)
        frame = loop.frame()
        with Recorder(dry_run=True).listening(), watch:
            results = call.apply(call.init, frame)
        after = [load(place.holder, place.key) for place in places]
        return [x for x in pytree.tree_leaves([results, after]) if x is not None]


def _as_tensors(value: Any, place: Change, number: float) -> Any:
    """Return the value in a place, or, if the step has yet to make it, tensors full of a number."""
    if _is_alike(value, place.after):
        return value
    number = value if type(value) in (int, float) and value else number
    return pytree.tree_map(lambda x: torch.full_like(x, number), place.after)


def _start(call: Call, roots: Sequence[Any], places: list[Change], before: list[Any]) -> list[Any]:
    """Return the state as tensors. Where the first step makes it, try which number that is."""
    if all(_is_alike(value, own.after) for value, own in zip(before, places, strict=True)):
        return before
    for number in dict.fromkeys([call.reset_number or 0, 0]):
        state = [_as_tensors(*own, number) for own in zip(before, places, strict=True)]
        try:
            results = [_first_step(call, roots, places, own) for own in (before, state)]
        except Unsupported:
            break
        if all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(*results, strict=True)):
            return state
    raise refusal(masks_of(call), f"it is not known how {places[0]} starts")


def _with_state_carried(
    call: Call, roots: Sequence[Any], read: list[Change], unread: list[Change]
) -> tuple[Call, Callable[[list[Tensor]], None]]:
    """Return the call with its state after its carry, and what puts such a state in its places."""
    for own in read:
        if not _has_rows(own, call.rows):
            what = f"{own} is not made of tensors that keep one shape with an axis for the batch"
            raise refusal(masks_of(call), what)
    places = read + unread
    before = [load(own.holder, own.key) for own in places]
    start, reset_to = _start(call, roots, read, before[: len(read)]), call.reset_to
    is_zero = call.reset_number is None and reset_to is not None
    if is_zero and any(x.any() for x in pytree.tree_leaves(start)):
        cure = "Give the number that it starts from, as in reset_to=0, or keep it in the carry"
        raise refusal("resets", f"{read[0]} is not zero, so its start is not known", cure)
    start += (_as_tensors(*own, 0) for own in zip(before[len(read) :], unread, strict=True))
    tensors, structure = pytree.tree_flatten(start)
    if reset_to is not None:
        reset_to = [*reset_to, *(x.new_full((), call.reset_number or 0) for x in tensors)]
    count = len(call.init)

    def put(values: Sequence[Any]) -> None:
        for own, value in zip(places, values, strict=True):
            store(own.holder, own.key, value)

    def step(carry: tuple[Tensor, ...], x: Any) -> tuple[tuple[Tensor, ...], Any]:
        put(structure.unflatten(carry[count:]))
        try:
            after, y = pair(call.step(call.carry_tree.filled(carry[:count]), x))
            state = structure.flatten_up_to([load(own.holder, own.key) for own in places])
        finally:
            put(before)
        return (*call.checked_carry(after), *state), y

    def until(carry: tuple[Tensor, ...]) -> Any:
        put(structure.unflatten(carry[count:]))
        try:
            return call.until and call.until(call.carry_tree.filled(carry[:count]))
        finally:
            put(before)

    tree, init = Tree.of("init", (*call.init, *tensors))
    carried = call._replace(
        step=step, carry_tree=tree, init=init, reset_to=reset_to, until=call.until and until
    )
    if any(axes := find_axes(carried, possible_axes(carried, count), roots)):
        carried = with_batch_first(carried, axes, moves_outputs=False)
    return carried, lambda state: put(structure.unflatten(from_front(state, axes[count:])))


def with_row_state(
    call: Call, roots: Sequence[Any], run: Callable[[Call, Guard], Outcome], dry_run: bool = False
) -> tuple[Outcome, Callable[[list[Tensor]], None]]:
    """Run a call under a guard, and once more with its state in the carry if it has any.

    Returns:
        The outcome, and what puts the tensors that were added to the carry back in their places.
    """
    guard = Guard(call, roots, dry_run)
    try:
        return run(call, guard), lambda state: None
    except KeepsState as found:
        if any(watch.effect for watch in guard.watches):  # which cannot be undone
            raise refuse_state(call, found) from None
        read, unread = found.read, found.unread
    guard.undo()
    carried, put = _with_state_carried(call, roots, read, unread)
    try:
        return run(carried, Guard(call, roots, dry_run, read + unread)), put
    except KeepsState as found:
        raise refuse_state(call, found) from None


def dry_run_with_state(call: Call, roots: Sequence[Any]) -> KernelStart:
    """Return the kernel that a call with `lengths` or `resets` would use, and leave no mark."""

    def attempt(call: Call, guard: Guard) -> KernelStart:
        try:
            return dispatch.find_kernel(call, guard.new_watch)
        finally:
            guard.undo()

    with uncached_weights():
        return with_row_state(call, roots, attempt, dry_run=True)[0]
