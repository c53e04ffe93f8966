"""One call of `scan`, checked and in the form that every way of running it takes."""

from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnerv._compat.sizes import is_certain
from torchnerv._compat.tensors import is_all_true
from torchnerv.compiler.backends import Backend
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.errors import UserError
from torchnerv.loops.trees import Tree
from torchnerv.utils.arguments import Lengths, as_lengths, as_resets, at_least
from torchnerv.utils.masks import step_masks, where_in_each
from torchnerv.utils.operators import recording, wants_plain_operations
from torchnerv.utils.saved import own_mask
from torchnerv.utils.transfer import to_device

Step = Callable[[Any, Any], tuple[Any, Any]]
Until = Callable[[Any], Any]
RETURNED = "the carry that the step returns"


class Call(NamedTuple):
    """The arguments of `scan`, with lists of tensors for its trees.

    Attributes:
        xs: With time first. If there are resets, the last is the mask of the rows to reset.
        reset_to: None if there are no resets.
        reset_number: `reset_to`, if the caller has given one number for all state.
        rows: The size of the batch, if lengths or resets give it.
        backend: That of its kernels, if it gets any.
        until: Takes the tree of a carry, and returns a checked boolean, which may be a tensor.
        is_standalone: Whether the step is being exported, as code that runs without torch.
    """

    step: Step
    carry_tree: Tree
    x_tree: Tree
    init: list[Tensor]
    xs: list[Tensor]
    steps: int
    dim: int = 0
    reverse: bool = False
    lengths: Tensor | None = None
    reset_to: list[Tensor] | None = None
    reset_number: float | None = None
    rows: int | None = None
    backend: Backend = CPU
    until: Until | None = None
    is_standalone: bool = False

    def arguments(self, carry: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[Any, Any]:
        """Return the trees that the step is given, after any resets."""
        if self.reset_to is not None:
            *x, fresh = x
            pairs = zip(self.reset_to, carry, strict=True)
            starts = [to if to.dtype == own.dtype else to.to(own) for to, own in pairs]
            carry = where_in_each(fresh, starts, carry, ranks=carry)
        return self.carry_tree.filled(carry), self.x_tree.filled(x)

    def apply(self, carry: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        """Run one step with its resets, and return the next carry's tensors and the tree `y`."""
        after, y = pair(self.step(*self.arguments(carry, x)))
        return self.checked_carry(after), y

    def ends(self, carry: Sequence[Tensor]) -> bool:
        """Ask `until` about the carry that a step has left."""
        if self.until is None:
            return False
        answer = self.until(self.carry_tree.filled(carry))
        # A record takes this form of test for one whose answer is likely to stay.
        is_assumed = recording() and isinstance(answer, Tensor) and not wants_plain_operations()
        return bool(is_all_true(answer) if is_assumed else answer)

    @property
    def roots(self) -> list[Any]:
        """All that the Python code of a step starts from."""
        return [self.step, self.until] if self.until else [self.step]

    def span(self, start: int, stop: int) -> slice:
        """Return the times of some steps, which are counted in the order in which they run."""
        return slice(self.steps - stop, self.steps - start) if self.reverse else slice(start, stop)

    def part(self, start: int, stop: int, xs: list[Tensor] | None = None) -> "Call":
        """Return the call for those steps, with the same `init`.

        Args:
            xs: Its sequences, if they have been cut already.
        """
        if stop - start == self.steps:
            return self
        span = self.span(start, stop)
        lengths = (
            None if self.lengths is None else (self.lengths - span.start).clamp(0, stop - start)
        )
        xs = [x[span] for x in self.xs] if xs is None else xs
        return self._replace(xs=xs, steps=stop - start, lengths=lengths)

    def checked_carry(self, carry: Any) -> list[Tensor]:
        tensors = self.carry_tree.tensors(carry, RETURNED)
        for k, old in enumerate(self.init):
            if old.shape != (new := tensors[k]).shape:
                raise UserError(
                    f"{self.carry_tree.path(k)} is {_type(old)}, but in {RETURNED} it is "
                    f"{_type(new)}. A carry must keep its shape: give init that of the result"
                )
        return tensors

    def check_output(self, tree: Tree, ys: Sequence[Tensor]) -> None:
        for k, y in enumerate(ys):
            if not -y.dim() - 1 <= self.dim <= y.dim():
                raise UserError(
                    f"{tree.path(k)} is {_type(y)}, so its steps cannot be axis {self.dim}"
                )
            if self.lengths is not None:
                _require_rows(tree, k, y, self.rows)


def pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)):
        found = f"a {type(result).__name__}"
    elif len(result) != 2:
        found = f"{len(result)} values"
    else:
        return result[0], result[1]
    raise UserError(f"the step must return (carry, y), got {found}. Its y may be None")


def _type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _answer(until: Until, carry: Any) -> Any:
    answer = until(carry)
    if isinstance(answer, Tensor):
        if answer.dtype == torch.bool and answer.numel() == 1:
            return answer
        found = _type(answer)
    elif isinstance(answer, bool | np.bool_):
        return answer
    else:
        found = repr(answer)
    raise UserError(
        f"until must return one boolean, got {found}. Compare, and reduce with all() or any()"
    )


def _require_rows(tree: Tree, number: int, tensor: Tensor, rows: int | None) -> None:
    if tensor.dim() == 0 or tensor.shape[0] != rows:
        raise UserError(
            f"{tree.path(number)} has {list(tensor.shape[:1]) or 'no axis'} for its rows, but with "
            f"lengths or resets that must be the batch of {rows} rows"
        )


def batch_axes(shape: Sequence[int], rows: int | None) -> list[int]:
    """Return the axes that could be a batch of that size, which the last of several cannot."""
    sizes = dict(enumerate(shape[:-1] or shape))
    # In an export, to compare a free size with a fixed one would rule out that value.
    free = {axis: size for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    sizes = free if free and isinstance(rows, torch.SymInt) else sizes
    first = next((axis for axis, size in sizes.items() if size == rows), None)
    return [axis for axis, size in sizes.items() if axis == first or is_certain(size == rows)]


def _masked_rows(lengths: Lengths | None, resets: Any, dim: int) -> int:
    """Return for how many rows the lengths or else the resets are, if they have the right rank."""
    if lengths is not None and not isinstance(lengths, Tensor):
        return len(lengths) if isinstance(lengths, Sized) else 1
    shape = torch.as_tensor(resets).shape if lengths is None else lengths.shape
    return shape[lengths is None and not dim] if len(shape) == 1 + (lengths is None) else 1


def _steps(tree: Tree, xs: list[Tensor], length: int | None, dim: int) -> int:
    if length is not None and not isinstance(length, torch.SymInt):
        length = at_least(0, "length", length)
    if length is None and not xs:
        raise UserError("scan needs xs or length, to know the number of steps")
    for k, x in enumerate(xs):
        if not -x.dim() <= dim < x.dim():
            raise UserError(f"{tree.path(k)} is {_type(x)}, which has no axis {dim} for the steps")
        if x.shape[dim] != (expected := xs[0].shape[dim] if length is None else length):
            other = f"{tree.path(0)} has" if length is None else "length is"
            raise UserError(f"{tree.path(k)} has {x.shape[dim]} steps, but {other} {expected}")
    return xs[0].shape[dim] if xs else length  # type: ignore[return-value]


def _reset_values(tree: Tree, init: list[Tensor], reset_to: Any) -> list[Tensor]:
    alike = reset_to is None or isinstance(reset_to, Tensor | int | float)
    if (given := [reset_to] * len(init) if alike else tree.leaves(reset_to)) is None:
        raise tree.mismatch(reset_to, "reset_to")
    values = []
    for k, (own, value) in enumerate(zip(init, given, strict=True)):
        if not isinstance(value, Tensor | int | float | None):
            raise tree.mismatch(reset_to, "reset_to")
        if isinstance(value, Tensor):
            value = value.to(own.device)
        else:  # the carry may turn to float64 later
            is_exact = not (value and isinstance(value, float) and (own.is_cpu or own.is_cuda))
            value = own.new_full((), value or 0, dtype=None if is_exact else torch.float64)
        sizes = zip(reversed(value.shape), reversed(own.shape), strict=False)
        if value.dim() > own.dim() or any(a != 1 and a != b for a, b in sizes):
            raise UserError(
                f"{tree.path(k)} is {_type(own)}, to which {_type(value)} does not broadcast"
            )
        values.append(value)
    return values


def checked(
    step: Step,
    init: Any,
    xs: Any,
    length: int | None = None,
    dim: int = 0,
    reverse: bool = False,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reset_to: Any = None,
    until: Until | None = None,
) -> Call:
    """Return the call for the arguments of `scan`."""
    if not callable(step):
        raise TypeError(f"step must be callable, got {type(step).__name__}")
    (carry_tree, carry), (x_tree, sequences) = Tree.of("init", init), Tree.of("xs", xs)
    steps = _steps(x_tree, sequences, length, dim)
    sequences = [x.movedim(dim, 0) for x in sequences] if dim else sequences
    call = Call(step, carry_tree, x_tree, carry, sequences, steps, dim, bool(reverse))
    if until is not None:
        if not callable(until):
            raise TypeError(f"until must be callable, got {type(until).__name__}")
        if lengths is not None:
            raise UserError(
                "until ends all rows at once, so it cannot be combined with lengths. Keep in the "
                "carry which rows have ended"
            )
        call = call._replace(until=partial(_answer, until))
    if lengths is None and resets is None:
        return call

    frames = carry or [x[:1].transpose(0, 1) for x in sequences if x.dim() > 1]
    if not frames or frames[0].dim() == 0:
        raise UserError("lengths and resets need a batch: give each tensor of init a first axis")
    axis, *_ = batch_axes(frames[0].shape, _masked_rows(lengths, resets, dim)) or [0]
    rows, device = frames[0].shape[axis if carry else 0], frames[0].device
    for k, own in enumerate(carry):
        if not batch_axes(own.shape, rows):
            raise UserError(
                f"{carry_tree.path(k)} is {_type(own)}, but with lengths or resets it needs an "
                f"axis for the batch of {rows} rows, before that of its features"
            )
    for k, x in enumerate(sequences if lengths is not None else ()):
        if x.dim() > 1 and x.shape[1] != rows:
            _require_rows(x_tree, k, x.transpose(0, 1), rows)
    if lengths is not None:
        lengths = own_mask(as_lengths(lengths, rows, device))
    if resets is None:
        return call._replace(rows=rows, lengths=lengths)
    mask = as_resets(resets, (rows, steps) if dim else (steps, rows), device)
    ends = None if lengths is None else to_device(lengths, device)
    fresh: Any = step_masks(ends, mask.t() if dim else mask, steps, call.reverse).fresh
    return call._replace(
        rows=rows,
        lengths=lengths,
        xs=[*sequences, fresh.clone()],
        reset_to=_reset_values(carry_tree, carry, reset_to),
        reset_number=reset_to if isinstance(reset_to, int | float) else None,
    )
