"""A call of a single step, as in a model that is deployed a frame at a time.

That is one call of a step that has all the layers. What takes time is checking the call, and that
is one native test if it is like the one before.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchnerv._compat.modes import in_dispatch_mode
from torchnerv._compat.modules import override_test, own_children
from torchnerv._compat.tensors import tensor_guard
from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.graph import Edge, Port
from torchnerv.nn.network.layers import (
    State,
    is_sequence_layer,
    is_stock,
    on_sequences,
    watched,
    widened,
)
from torchnerv.nn.network.nodes import Node, nodes_of
from torchnerv.nn.network.step import Step
from torchnerv.utils.masks import where
from torchnerv.utils.operators import autocasting
from torchnerv.utils.saved import own_mask, own_values
from torchnerv.utils.transfer import traced

_STREAMS = WeakKeyDictionary[nn.Module, "Stream"]()

_CALL = Edge(Port("/call"), 0, "")
"""Gives a layer that runs over sequences the state, which it updates, and the resets."""


def _one_step(node: Node, call: tuple[State, Any], *rows: Tensor) -> list[Tensor]:
    state, resets = call
    results, own = on_sequences(node.name, node.layer, [x[None] for x in rows], state, None, resets)
    state.update(own)
    return [result[0] for result in results]


class Stream:
    """The step of a whole network, and what must stay as it is for that to be right."""

    def __init__(self, call: Call) -> None:
        graph, layers, traits = call.graph, call.layers, call.traits
        nodes = [
            node._replace(arguments=(_CALL, *node.arguments), function=partial(_one_step, node))
            if is_sequence_layer(node.layer)
            else node
            for group, _ in nodes_of(graph, layers, traits)
            for node in group
        ]
        latest = (Edge(port, 0, "") for port in graph.history)
        self._step = Step(nodes, [*graph.outputs, *latest], traits, call.fill)
        self._reads = [
            (graph.state_key(port), delay, graph.history[port]) if delay else (port.name, 0, 0)
            for port, delay, _ in self._step.inputs
        ]
        slots = iter(self._step.output_slots)
        self._outputs = [(next(slots), edge.text, edge.delay) for edge in graph.outputs]
        self._pasts = [
            (next(slots), graph.state_key(p), depth) for p, depth in graph.history.items()
        ]
        # Taking the axis of time away and putting it back takes as long as a small layer.
        is_flat = all(len(row.shape) == 1 for row in traits.rows.values())
        self._keeps_time = is_flat and self._step.is_row_wise

        modules = [*layers.modules()]
        self._layers, self._fill, self._is_stock = layers, call.fill, is_stock(layers)
        self._modules = [layers[name] for name in layers]
        self._kinds = [*map(type, self._modules)]
        self._is_overridden = override_test(self._modules)
        self._hooked = self._is_overridden() and [*map(watched, self._modules)]
        self._tables = [own for own in map(own_children, modules) if own]
        self._children = [*map(dict, self._tables)]
        self._flagged = [vars(m) for m in modules if "inplace" in vars(m) or not is_stock(m)]
        self._flags = [own.get("inplace") for own in self._flagged]
        self._dtype = call.prototype.dtype
        self._keys: tuple[list[str], list[str]] = [], []
        self._is_alike: Callable[..., bool] = bool

    def holds_for(self, network: Any) -> bool:
        return (
            self._tables == self._children
            and own_children(network)["layers"] is self._layers
            and [*map(type, self._modules)] == self._kinds
            and network.fill == self._fill
            and (self._is_overridden() and [*map(watched, self._modules)]) == self._hooked
            and (not self._flagged or [own.get("inplace") for own in self._flagged] == self._flags)
        )

    def remember(self, call: Call, resets: Any) -> None:
        """Take a checked call as the example, whose resets the caller has passed in this form."""
        masks = [resets] if isinstance(resets, Tensor) and resets is call.resets else []
        self._keys, self._dtype = ([*call.inputs], [*call.state]), call.prototype.dtype
        self._is_alike = tensor_guard([*call.inputs.values(), *call.state.values(), *masks])

    def again(self, inputs: Any, state: Any, resets: Any) -> Result | None:
        """Run a call that nothing has checked, if it is like the example."""
        names, keys = self._keys
        if type(state) is not dict or [*state] != keys:
            return None
        if isinstance(inputs, Tensor) and len(names) == 1:
            inputs = {names[0]: inputs}
        elif type(inputs) is not dict or [*inputs] != names:
            return None
        masks = () if resets is None else (resets,)
        try:
            alike = self._is_alike(*inputs.values(), *state.values(), *masks)
        except TypeError:
            return None
        return self.run(inputs, state, resets) if alike else None

    def run(self, inputs: dict[str, Any], state: State, resets: Any) -> Result:
        if torch.is_grad_enabled():
            inputs = {name: own_values(x) for name, x in inputs.items()}
            state, resets = {key: own_values(x) for key, x in state.items()}, own_mask(resets)
        else:
            state = dict(state)
        for _, key, depth in self._pasts if resets is not None else ():
            state[key] = where(~resets.expand(depth, -1), state[key], self._fill)
        as_rows = not self._keeps_time
        values: list[Any] = []
        for key, delay, depth in self._reads:
            if (x := state[key] if delay else inputs.get(key)) is None:
                values.append((state, resets))
                continue
            x = x.narrow(0, delay, 1) if depth > 1 else x
            values.append(x.squeeze(0) if as_rows else x)
        # Outside inference mode, a user's layer is watched for writes to its arguments.
        is_safe = self._is_stock or torch.is_inference_mode_enabled()
        self._step.apply_layers(values, is_safe and not self._hooked)
        for k, key, depth in self._pasts:
            new = values[k] if values[k].dtype is self._dtype else widened(values[k], self._dtype)
            if depth == 1:
                state[key] = torch.unsqueeze_copy(new, 0) if as_rows else new.clone()
            else:
                state[key] = torch.cat([state[key][1:], new[None] if as_rows else new])
        outputs = {}
        for k, text, delay in self._outputs:
            own = values[k].clone() if delay else values[k]
            outputs[text] = own.unsqueeze(0) if as_rows else own
        return outputs, state


def _is_deployed(network: Any) -> bool:
    """In training, the long way makes sure that every parameter gets a gradient."""
    learning = network.training and torch.is_grad_enabled()
    return not learning and network.backend == "auto" and not (traced() or in_dispatch_mode())


def repeated(network: Any, inputs: Any, state: Any, resets: Any) -> Result | None:
    """Return the results of a call that is like the network's last one of a single step."""
    if not _is_deployed(network) or (stream := _STREAMS.get(network)) is None:
        return None
    return stream.again(inputs, state, resets) if stream.holds_for(network) else None


def run(network: Any, call: Call, resets: Any) -> Result | None:
    """Return the results of a checked call, unless it is more than a frame of a stream."""
    if not _is_deployed(network) or len(call.like) != 1 or call.lengths is not None:
        return None
    if autocasting(call.like.device) or any(edge.delay > 0 for _, edge in call.graph.edges()):
        return None
    if call.resets is not None and any(map(call.traits.kept_state, call.layers)):
        return None
    if (stream := _STREAMS.get(network)) is None or not stream.holds_for(network):
        stream = _STREAMS[network] = Stream(call)
    stream.remember(call, resets)
    return stream.run(call.inputs, call.state, call.resets)
