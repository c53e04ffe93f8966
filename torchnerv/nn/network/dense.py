"""A network for `torch.export` and ONNX. Values stay `[T, B, ...]`, so both T and B are free."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchnerv.loops.scan import scan
from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.cell import Wiring
from torchnerv.nn.network.graph import Edge, Group, Port
from torchnerv.nn.network.layers import is_sequence_layer, on_rows, on_sequences
from torchnerv.nn.network.schedule import Stage, Step
from torchnerv.utils.masks import step_masks, where


def _shifted(x: Tensor, delay: int, beyond: Tensor) -> Tensor:
    """Return `x` at `delay` steps on, with the steps that lie `beyond` it on that side."""
    if delay > 0:
        return torch.cat([x, beyond])[delay:]
    return torch.cat([beyond[delay:], x])[:delay]


class _Values:
    """What each port has given so far.

    Attributes:
        sequence: Which of its row's sequences a step is in, if there are resets. 0 is the state's.
    """

    def __init__(self, call: Call) -> None:
        self._call, (steps, _), device = call, call.like.shape[:2], call.like.device
        self.lengths = None if call.lengths is None else call.lengths.to(device)
        self.real, starts = step_masks(self.lengths, call.resets, steps, reverse=False)
        self.sequence = None if starts is None else starts.long().cumsum(0)
        self.ports = {Port(name): self.unpadded(x) for name, x in call.inputs.items()}

    def unpadded(self, x: Tensor) -> Tensor:
        return x if self.real is None else where(self.real, x, x.new_zeros(()))

    def read(self, edge: Edge) -> Tensor:
        call, x, delay = self._call, self.ports[edge.port], edge.delay
        if not delay:
            return x

        def shifted(x: Tensor, fill: float) -> Tensor:
            return _shifted(x, delay, x.new_full((abs(delay), *x.shape[1:]), fill))

        x = (
            shifted(x, call.fill)
            if delay > 0
            else _shifted(x, delay, call.state[call.graph.state_key(edge.port)])
        )
        if self.real is not None and delay > 0:
            x = where(shifted(self.real, False), x, call.fill)
        if self.sequence is not None:
            x = where(shifted(self.sequence, 0) == self.sequence, x, call.fill)
        return x

    def _latest(self, past: Tensor, x: Tensor) -> Tensor:
        """Return as many of each row's last real steps as `past` has."""
        depth, both = past.shape[0], torch.cat([past, x])
        if self.lengths is None:
            return both[-depth:]
        times = self.lengths + torch.arange(depth, device=x.device)[:, None]
        return both.gather(0, times[(..., *[None] * (x.dim() - 2))].expand(past.shape))

    def next_state(self, port: Port) -> Tensor:
        past = self._call.state[self._call.graph.state_key(port)]
        latest = self._latest(past, self.ports[port])
        if self.sequence is None:
            return latest
        own = self._latest(self.sequence.new_zeros(past.shape[:2]), self.sequence)
        return where(own == self.sequence[-1], latest, self._call.fill)


def _cycle(call: Call, group: Group, values: _Values) -> dict[Port, Tensor]:
    steps = tuple(Step(name, call.graph.arguments[name]) for name in group.layers)
    ports = tuple(Port(name, i) for name in group.layers for i in range(call.traits.results[name]))
    read = {edge.port for reader, edge in call.graph.edges() if reader not in group.layers}
    kept = tuple(port for port in ports if port in read or port in call.graph.history)
    wiring = Wiring(call, Stage(steps, -group.delay, kept))
    _, ys = scan(
        partial(wiring.step, call),
        wiring.init(call, call.like.shape[1]),
        tuple(map(values.read, wiring.outer)),
        length=call.like.shape[0],
        reverse=wiring.reverse,
        lengths=values.lengths,
        resets=call.resets,
        reset_to=call.fill,
        backend="stepped",
    )
    return dict(zip(wiring.outputs, ys, strict=True))


def run(call: Call) -> Result:
    graph, values, after = call.graph, _Values(call), dict(call.state)

    def once(name: str) -> Sequence[Tensor]:
        layer, arguments = call.layers[name], [values.read(e) for e in graph.arguments[name]]
        if is_sequence_layer(layer):
            results, own = on_sequences(
                name, layer, arguments, call.state, call.lengths, call.resets
            )
            after.update(own)
            return results
        rows = on_rows(layer, [a.flatten(0, 1) for a in arguments], name in call.traits.in_place)
        return [result.unflatten(0, call.like.shape[:2]) for result in rows]

    for group in graph.groups:
        if group.delay:
            values.ports |= _cycle(call, group, values)
        else:
            values.ports |= {
                Port(group.layers[0], i): x for i, x in enumerate(once(group.layers[0]))
            }
    after |= {graph.state_key(port): values.next_state(port) for port in graph.history}
    return {edge.text: values.unpadded(values.read(edge)) for edge in graph.outputs}, after
