"""The whole sequences that pass between the parts of a graph, and what a delayed edge reads."""

import torch
from torch import Tensor

from torchnerv.nn.network.call import Call
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.layers import widened
from torchnerv.utils.masks import step_masks, where
from torchnerv.utils.transfer import to_device


class Values:
    """What each port has given, as `[T, B, ...]` or as the rows of its real frames.

    Attributes:
        state: The next one, as far as it is known.
    """

    def __init__(self, call: Call) -> None:
        self._call, self.state = call, dict(call.state)
        (self._steps, self._batch), device = call.like.shape[:2], call.like.device
        self._lengths = None if call.lengths is None else to_device(call.lengths, device)
        self._real, self._starts = step_masks(
            self._lengths, call.resets, self._steps, reverse=False
        )
        self._places = None  # of the real frames. An exported graph runs the padding too.
        if call.lengths is not None and not call.is_exported:
            real = torch.arange(self._steps, device="cpu")[:, None] < call.lengths
            self._places = to_device(real.flatten().nonzero()[:, 0], device)
        # Each port's forms that have been made: by delay, as "rows", and "all" after the state.
        self._sequences: dict[Port, dict[int | str, Tensor]] = {}
        self._masks: dict[int, Tensor] = {}
        self._numbers: Tensor | None = None
        for name, x in call.inputs.items():
            self.add(Port(name), self._unpadded(x) if call.is_exported else x)

    def _unpadded(self, x: Tensor) -> Tensor:
        return x if self._real is None else where(self._real, x, x.new_zeros(()))

    def add(self, port: Port, sequence: Tensor, state: Tensor | None = None) -> None:
        """Take a port's sequence, and its next state if that is known already."""
        self._sequences[port] = {0: sequence}
        self._advance(port, state)

    def add_rows(self, port: Port, rows: Tensor) -> None:
        """Take a port's real frames."""
        self._sequences[port] = {"rows": rows}
        self._advance(port, None)

    def free(self, port: Port) -> None:
        self._sequences.pop(port, None)

    def rows(self, edge: Edge) -> Tensor:
        """Return what an edge reads in the real frames, step after step."""
        known, key = self._sequences[edge.port], f"rows{edge.delay or ''}"
        if key not in known:
            rows = self.read(edge).flatten(0, 1)
            known[key] = rows if self._places is None else rows.index_select(0, self._places)
        return known[key]

    def _sequence(self, port: Port) -> Tensor:
        if 0 not in (known := self._sequences[port]):
            rows = known["rows"]
            if self._places is not None:
                padded = rows.new_zeros(self._steps * self._batch, *rows.shape[1:])
                rows = padded.index_copy_(0, self._places, rows)
            known[0] = rows.unflatten(0, (self._steps, self._batch))
        return known[0]

    def _after_state(self, port: Port) -> Tensor:
        """Return a port's sequence with the steps that the state holds before it."""
        if "all" not in (known := self._sequences[port]):
            own = widened(self._sequence(port), self._call.prototype.dtype)
            known["all"] = torch.cat([self._call.past(port), own])
        return known["all"]

    def _ahead(self, x: Tensor, delay: int, fill: float) -> Tensor:
        delay = delay if self._call.is_exported else min(delay, self._steps)
        return torch.cat([x, x.new_full((delay, *x.shape[1:]), fill)])[delay:]

    def read(self, edge: Edge) -> Tensor:
        """Return what an edge reads at all steps. The padding may hold anything."""
        (port, delay), call = edge.source, self._call
        if not delay:
            return self._sequence(port)
        if delay not in (known := self._sequences[port]):
            if delay < 0:
                x = self._after_state(port)[call.graph.history[port] + delay : delay]
            else:
                x = widened(self._sequence(port), call.prototype.dtype)
                x = self._ahead(x, delay, call.fill)
            unbroken = self.unbroken(delay)
            known[delay] = x if unbroken is None else where(unbroken, x, call.fill)
        return known[delay]

    def output(self, edge: Edge) -> Tensor:
        """Return what an edge reads, with zeros in the padding."""
        x, call = self.read(edge), self._call
        if self._real is None:
            return x.clone() if edge.delay else x  # a port's delays are views of one tensor
        is_padded = edge.delay or edge.port.name in call.inputs or call.is_exported
        return self._unpadded(x) if is_padded else x

    def _sequence_numbers(self) -> Tensor:
        """Return which of its row's sequences each step is in. 0 is the state's."""
        if self._numbers is None:
            assert self._starts is not None
            self._numbers = self._starts.long().cumsum(0)
        return self._numbers

    def unbroken(self, delay: int) -> Tensor | None:
        """Return `[T, B]`: whether no reset and no row's end lies within a delay, if one could."""
        real = None if self._real is None or delay < 0 else self._ahead(self._real, delay, False)
        if self._starts is None:
            return real
        if delay == -1:
            return ~self._starts
        if delay not in self._masks:
            numbers = self._sequence_numbers()
            if delay > 0:
                then = self._ahead(numbers, delay, 0)
            else:
                then = torch.cat([numbers.new_zeros(-delay, self._batch), numbers])[:delay]
            self._masks[delay] = then == numbers if real is None else (then == numbers) & real
        return self._masks[delay]

    def _latest(self, x: Tensor, depth: int) -> Tensor:
        """Return each row's last real steps, of a sequence that has `depth` more at its start."""
        if self._lengths is None:
            return x[-depth:].clone()
        times = self._lengths + torch.arange(depth, device=x.device)[:, None]
        return x.gather(0, times[(..., *[None] * (x.dim() - 2))].expand(depth, *x.shape[1:]))

    def _advance(self, port: Port, state: Tensor | None) -> None:
        if not (depth := self._call.graph.history.get(port)):
            return
        if state is None:
            state = self._latest(self._after_state(port), depth)
            if self._starts is not None:
                numbers = self._sequence_numbers()
                own = torch.cat([numbers.new_zeros(depth, self._batch), numbers])
                state = where(self._latest(own, depth) == numbers[-1], state, self._call.fill)
        self.state[self._call.graph.state_key(port)] = state
