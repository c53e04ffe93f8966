"""The real frames of a chunk as rows, and the same rows some steps earlier or later."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.nn.network.stretches import Stretch
from torchnerv.utils.masks import where
from torchnerv.utils.transfer import to_device

_LONG_AGO = -(2**62)


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


class Timeline:
    """Rows are packed step by step, and within a step by falling length of their batch row.

    So the rows of a step are the first `counts[t]` of the step before, and if all lengths are
    equal, packing is a view.

    Attributes:
        steps: Of the longest batch row.
        lengths: None if all rows have that many.
    """

    def __init__(self, like: Tensor, lengths: Tensor | None, resets: Tensor | None) -> None:
        (self._padded_steps, self.batch), self._device = like.shape[:2], like.device
        self.steps = len(like) if lengths is None else int(lengths.max())
        self.lengths = None if lengths is None or int(lengths.min()) == self.steps else lengths
        self.resets = None if resets is None else resets[: self.steps]
        self.counts = [self.batch] * self.steps
        self._valid: dict[int, Tensor] = {}
        if self.lengths is not None:
            ordered, self._order = self.lengths.sort(descending=True, stable=True)
            real = torch.arange(self.steps, device="cpu")[:, None] < ordered
            self._counts, (self._times, self._ranks) = real.sum(1), real.nonzero().unbind(1)
            self._offsets = self._counts.cumsum(0) - self._counts
            self.counts = self._counts.tolist()
            self._places = self._sent(self._times * self.batch + self._order[self._ranks])

    def _sent(self, index: Tensor) -> Tensor:
        return to_device(index, self._device)

    def running(self, time: int) -> Tensor:
        """Return the batch rows that are real at a step, in their order, if the lengths differ."""
        return self._order[: self.counts[time]]

    def pack(self, dense: Tensor) -> Tensor:
        rows = (dense if len(dense) == self.steps else dense[: self.steps]).flatten(0, 1)
        return rows if self.lengths is None else rows.index_select(0, self._places)

    def unpack(self, rows: Tensor, padded: bool) -> Tensor:
        """`[steps, B, ...]`, or if `padded` with as many steps as the call. Padding is zeros."""
        steps = self._padded_steps if padded else self.steps
        if self.lengths is not None:
            rows = rows.new_zeros(steps * self.batch, *rows.shape[1:]).index_copy(
                0, self._places, rows
            )
        elif steps > self.steps:
            rows = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, (steps - self.steps) * self.batch))
        return rows.unflatten(0, (steps, self.batch))

    def in_order(self, history: Tensor) -> Tensor:
        """A state `[d, B, ...]` with its batch rows in the order of a step's."""
        return history if self.lengths is None else history.index_select(1, self._sent(self._order))

    @cached_property
    def _began(self) -> Tensor:
        """`[steps, B]`: the step at which the sequence that a step is in began."""
        assert self.resets is not None
        times, resets = torch.arange(self.steps, device=self._device)[:, None], self.resets
        if self.lengths is not None:
            resets = resets & (times < self._sent(self.lengths))
        return torch.where(resets, times, _LONG_AGO).cummax(0).values

    @cached_property
    def _since(self) -> Tensor:
        """`[steps, B]`: how many steps ago that was."""
        return torch.arange(self.steps, device=self._device)[:, None] - self._began

    def unbroken(self, delay: int) -> Tensor | None:
        """For each row, whether no reset lies between it and `delay` steps on. None if all are."""
        if self.resets is None:
            return None
        if delay not in self._valid:
            since = self._since
            if delay > 0:
                times = torch.arange(self.steps, device=self._device)
                later = (times + delay).clamp(max=self.steps - 1)
                since = times[:, None] - self._began[later]
            self._valid[delay] = self.pack(since >= max(-delay, 0))
        return self._valid[delay]

    def _beyond(self, rows: Tensor, delay: int, history: Tensor | None, fill: float) -> Tensor:
        """What a delay reads from outside the chunk, for as many steps as it does."""
        if history is not None and delay < 0:
            return self.in_order(history[delay:][: self.steps]).flatten(0, 1).to(rows.dtype)
        return rows.new_full((min(delay, self.steps) * self.batch, *rows.shape[1:]), fill)

    def shifted(
        self, rows: Tensor, delay: int, history: Tensor | None, fill: float
    ) -> list[Stretch]:
        """`delayed`, if all lengths are equal, in two stretches and with no regard to resets."""
        beyond = self._beyond(rows, delay, history, fill)
        shift, rest = len(beyond), len(rows) - len(beyond)
        if delay < 0:
            return [Stretch(beyond, slice(0, shift), 0), Stretch(rows, slice(0, rest), shift)]
        return [Stretch(rows, slice(shift, len(rows)), 0), Stretch(beyond, slice(0, shift), rest)]

    def delayed(self, rows: Tensor, delay: int, history: Tensor | None, fill: float) -> Tensor:
        """Each row's value `delay` steps on. `history` has the steps before the chunk."""
        if self.lengths is None:
            stretches = self.shifted(rows, delay, history, fill)
            shifted = torch.cat([source[taken] for source, taken, _ in stretches])
        else:
            then = self._times + delay
            inside = then.clamp(0, self.steps - 1)
            found = (then == inside) & (self._ranks < self._counts[inside])
            beyond = self._times * self.batch + self._ranks if delay < 0 else 0
            index = torch.where(found, self._offsets[inside] + self._ranks, len(rows) + beyond)
            both = torch.cat([rows, self._beyond(rows, delay, history, fill)])
            shifted = both.index_select(0, self._sent(index))
        return shifted if (valid := self.unbroken(delay)) is None else where(valid, shifted, fill)

    def history_after(self, rows: Tensor, history: Tensor, fill: float) -> Tensor:
        """The last steps of each batch row's last sequence, in memory of their own."""
        depth = len(history)
        if self.lengths is None:
            latest = rows[-min(depth, self.steps) * self.batch :].unflatten(0, (-1, self.batch))
            result = torch.cat([history[self.steps :], latest])
        else:
            times = self.lengths + torch.arange(-depth, 0, device="cpu")[:, None]
            index = self._offsets[times.clamp(min=0)] + self._order.argsort()
            earlier = (times + depth).clamp(max=depth - 1), torch.arange(self.batch, device="cpu")
            result = where(
                self._sent(times >= 0),
                rows[self._sent(index.clamp(max=len(rows) - 1))],
                history[tuple(map(self._sent, earlier))],
            )
        if self.resets is None:
            return result
        if self.lengths is None:  # nothing comes from the host, so a CUDA graph can capture this
            times = torch.arange(self.steps - depth, self.steps, device=self._device)[:, None]
        return where(self._sent(times) >= self._began[-1], result, fill)
