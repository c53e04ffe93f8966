"""One call of a network, checked and in the form that every backend takes."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.nn.network.graph import Graph, Port
from torchnerv.nn.network.layers import Layers, State
from torchnerv.nn.network.probe import Traits


class Call(NamedTuple):
    graph: Graph
    layers: Layers
    traits: Traits
    fill: float
    prototype: Tensor  # has the dtype and device of the state
    inputs: dict[str, Tensor]  # [T, B, ...]
    state: State
    lengths: Tensor | None  # int64, on the host
    resets: Tensor | None  # boolean

    @property
    def like(self) -> Tensor:
        return next(iter(self.inputs.values()))

    def widened(self, rows: Tensor) -> Tensor:
        """Under autocast too, the state and what a delayed edge gives have the weights' dtype."""
        own = self.prototype.dtype
        return rows if rows.dtype == own else rows.to(torch.promote_types(rows.dtype, own))

    def filled(self, port: Port, rows: int) -> Tensor:
        return self.prototype.new_full((rows, *self.traits.rows[port].shape), self.fill)

    def zeros(self, port: Port, *sizes: int) -> Tensor:
        shape, integer = self.traits.rows[port]
        return self.prototype.new_zeros((*sizes, *shape), dtype=integer)


Result = tuple[dict[str, Tensor], State]
