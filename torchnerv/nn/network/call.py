"""One call of a network, checked and in the form that every backend takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.nn.network.graph import Graph, Port
from torchnerv.nn.network.layers import Layers, State
from torchnerv.nn.network.probe import Traits
from torchnerv.utils.operators import exporting_onnx
from torchnerv.utils.saved import own_mask, own_values


class Call(NamedTuple):
    graph: Graph
    layers: Layers
    traits: Traits
    fill: float
    backend: str
    prototype: Tensor  # has the dtype and device of the state
    inputs: dict[str, Tensor]  # [T, B, ...]
    state: State
    lengths: Tensor | None  # int64, on the host
    resets: Tensor | None  # boolean

    @property
    def like(self) -> Tensor:
        return next(iter(self.inputs.values()))

    @property
    def is_exported(self) -> bool:
        """Whether it stands for calls of any length, whose `lengths` are not known."""
        return exporting_onnx() or torch.compiler.is_exporting()

    def with_own_arguments(self) -> "Call":
        """Return the call with copies of what its caller could refill before the backward pass."""
        return self._replace(
            inputs={name: own_values(x) for name, x in self.inputs.items()},
            state={key: own_values(x) for key, x in self.state.items()},
            lengths=own_mask(self.lengths),
            resets=own_mask(self.resets),
        )

    def trimmed(self) -> "Call":
        """Return the call up to its last real step, with `lengths` only if they differ."""
        if self.lengths is None or self.is_exported:
            return self
        shortest, longest = map(int, self.lengths.aminmax())
        return self._replace(
            inputs={k: x if len(x) == longest else x[:longest] for k, x in self.inputs.items()},
            lengths=None if shortest == longest else self.lengths,
            resets=None if self.resets is None else self.resets[:longest],
        )

    def past(self, port: Port) -> Tensor:
        """Return the steps of a port that the state holds."""
        return self.state[self.graph.state_key(port)]

    def filled(self, port: Port, *sizes: int) -> Tensor:
        return self.prototype.new_full((*sizes, *self.traits.rows[port].shape), self.fill)

    def zeros(self, port: Port, *sizes: int) -> Tensor:
        shape, integer = self.traits.rows[port]
        return self.prototype.new_zeros((*sizes, *shape), dtype=integer)


Result = tuple[dict[str, Tensor], State]
