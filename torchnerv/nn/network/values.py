"""What the layers so far have given, as packed rows that their readers share."""

from torch import Tensor

from torchnerv.nn.network.call import Call
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.stretches import Stretch
from torchnerv.nn.network.timeline import Timeline


class Values:
    """
    Attributes:
        state: The next one, as far as it is known.
    """

    def __init__(self, call: Call) -> None:
        self._call, self.line = call, Timeline(call.like, call.lengths, call.resets)
        self._by_delay: dict[Port, dict[int, Tensor]] = {}
        self._settled: set[Port] = set()
        self.state, self.rows = dict(call.state), sum(self.line.counts)
        for name, dense in call.inputs.items():
            self.add(Port(name), self.line.pack(dense))

    def _history(self, port: Port) -> Tensor | None:
        graph = self._call.graph
        return self._call.state[graph.state_key(port)] if port in graph.history else None

    def add(self, port: Port, rows: Tensor) -> None:
        self._by_delay[port] = {0: rows}
        if port not in self._settled and (history := self._history(port)) is not None:
            key = self._call.graph.state_key(port)
            self.state[key] = self.line.history_after(
                self._call.widened(rows), history, self._call.fill
            )

    def settle(self, port: Port, history: Tensor) -> None:
        """Take a port's next state as given."""
        self.state[self._call.graph.state_key(port)] = history
        self._settled.add(port)

    def free(self, port: Port) -> None:
        self._by_delay.pop(port, None)

    def read(self, edge: Edge) -> Tensor:
        known = self._by_delay[edge.port]
        if edge.delay not in known:
            rows, history = self._call.widened(known[0]), self._history(edge.port)
            known[edge.delay] = self.line.delayed(rows, edge.delay, history, self._call.fill)
        return known[edge.delay]

    def stretches(self, edge: Edge) -> list[Stretch]:
        """The same rows where they lie. Without lengths and resets, a delay copies nothing."""
        if not edge.delay or self.line.lengths is not None or self.line.resets is not None:
            return [Stretch(self.read(edge), slice(0, self.rows), 0)]
        rows, history = self._by_delay[edge.port][0], self._history(edge.port)
        return self.line.shifted(rows, edge.delay, history, self._call.fill)
