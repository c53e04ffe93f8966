"""One call of a network, checked and in the form that every backend takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.nn.network.graph import Graph, Port
from torchnerv.nn.network.layers import Layers, State, on_shared_rows
from torchnerv.nn.network.probe import Traits
from torchnerv.utils.operators import exporting_onnx
from torchnerv.utils.saved import own_mask, own_values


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

    def with_own_arguments(self) -> "Call":
        """Return the call with copies of what its caller could refill before the backward pass."""
        return self._replace(
            inputs={name: own_values(x) for name, x in self.inputs.items()},
            state={key: own_values(x) for key, x in self.state.items()},
            lengths=own_mask(self.lengths),
            resets=own_mask(self.resets),
        )

    def check_kept_state(self) -> None:
        """Refuse what would have to reach the state that a layer keeps in an attribute."""
        longest = None if self.lengths is None or not len(self.lengths) else self.lengths.max()
        if exporting_onnx() or torch.compiler.is_exporting():
            cause = "an exported graph cannot carry"
        elif self.lengths is not None and self.lengths.unique().numel() > 1:
            cause = "unequal `lengths` cannot stop at a row's end"
        elif self.resets is not None and self.resets[:longest].any():
            cause = "`resets` cannot start anew"
        else:
            return
        name, where = next(iter(self.traits.stateful.items()))
        raise UserError(
            f"layer {name!r} keeps state in {where}, which {cause}. Let it take and return its "
            f'state, and feed that back by an edge such as "{name}.1@-1"'
        )

    def on_rows(self, name: str, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a layer's results for rows that others read too."""
        results = on_shared_rows(self.layers[name], arguments, name in self.traits.in_place)
        # A result may be the layer's state itself, which its next step changes in place.
        return [y.clone() for y in results] if name in self.traits.stateful else results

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
