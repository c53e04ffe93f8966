"""A call of a single step, as in a model that is deployed a frame at a time.

There is nothing to schedule then, so the layers are simply called in order. What takes time is
checking the call, and that is one native test if it is like the one before.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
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
    LSTM_CELLS,
    is_sequence_layer,
    is_stock,
    on_sequences,
)
from torchnerv.nn.network.schedule import watched
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.wiring import Add, Concat, Multiply, Scale, Split
from torchnerv.utils.masks import where
from torchnerv.utils.operators import autocasting, recording
from torchnerv.utils.saved import own_mask, own_values
from torchnerv.utils.transfer import traced

_WIDEST_ONE_HOT = 256  # beyond which the schedule's look-up is quicker than building one
_ON_LAST_AXIS = {
    *(Add, Concat, Multiply, Scale, Split, nn.Linear, nn.LayerNorm, nn.Identity, nn.Dropout),
    *(nn.Sigmoid, nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus),
}

_FRAMES = WeakKeyDictionary[nn.Module, "Frame"]()


def _picker(slots: Sequence[int]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


class Frame:
    """The layers of a network as a flat program, in which each value has a numbered slot.

    The slots hold the inputs, then what the delayed edges read, and then the layers' results.
    """

    def __init__(self, call: Call) -> None:
        graph, traits = call.graph, call.traits
        self._call = call._replace(
            inputs={}, state={}, resets=None, prototype=call.prototype.new_empty(0)
        )
        slots: dict[Any, int] = {(Port(name), 0): k for k, name in enumerate(graph.inputs)}
        self._delayed: list[tuple[str | None, Edge]] = []
        for _, edge in graph.edges():
            if edge.delay and (edge.port, edge.delay) not in slots:
                slots[edge.port, edge.delay] = len(slots)
                self._delayed.append((graph.state_key(edge.port) if edge.delay < 0 else None, edge))
        self._of_state = range(len(graph.inputs), len(slots))
        self._program: list[tuple[str, Any, Any, bool]] = []
        for name in (name for group in graph.groups for name in group.layers):
            layer = call.layers[name]
            pick = _picker([slots[edge.port, edge.delay] for edge in graph.arguments[name]])
            special = is_sequence_layer(layer) or isinstance(layer, LSTM_CELLS)
            copies = name in traits.in_place or name in traits.stateful
            self._program.append((name, layer, pick, not (special or copies)))
            slots |= {(Port(name, i), 0): len(slots) + i for i in range(traits.results[name])}
        self._is_stock = is_stock(call.layers)
        self._keeps_time = all(
            plain and type(layer) in _ON_LAST_AXIS and not watched(layer)
            for _, layer, _, plain in self._program
        ) and all(len(row.shape) == 1 for row in traits.rows.values())
        self._outputs = [(edge.text, slots[edge.port, edge.delay]) for edge in graph.outputs]
        self._kept = [
            (graph.state_key(p), slots[p, 0], depth) for p, depth in graph.history.items()
        ]

        # What the program holds for:
        modules = [*call.layers.modules()]
        self._is_overridden = override_test(
            [layer for _, layer, _, plain in self._program if plain]
        )
        self._tables = [own for own in map(own_children, modules) if own]
        self._children = [*map(dict, self._tables)]
        self._flagged = [vars(m) for m in modules if "inplace" in vars(m) or not is_stock(m)]
        self._flags = [own.get("inplace") for own in self._flagged]
        self._keys = [*call.inputs], [*call.state]
        self.like = call.prototype.dtype, call.prototype.device
        self._is_alike: Callable[..., bool] = bool

    def holds_for(self, network: Any) -> bool:
        call = self._call
        return (
            self._tables == self._children
            and own_children(network)["layers"] is call.layers
            and network.fill == call.fill
            and (not self._flagged or [own.get("inplace") for own in self._flagged] == self._flags)
        )

    def remember(self, call: Call, resets: Any) -> None:
        """Take a checked call as the example, whose resets the caller has passed in this form."""
        masks = [resets] if isinstance(resets, Tensor) and resets is call.resets else []
        self._keys = [*call.inputs], [*call.state]
        self._is_alike = tensor_guard([*call.inputs.values(), *call.state.values(), *masks])

    def again(self, inputs: Any, state: Any, resets: Any) -> Result | None:
        """Run a call that nothing has checked, if it is like the example."""
        names, keys = self._keys
        if type(state) is not dict or [*state] != keys:
            return None
        if isinstance(inputs, Tensor) and len(names) == 1:
            given = [inputs]
        elif type(inputs) is dict and [*inputs] == names:
            given = [*inputs.values()]
        else:
            return None
        try:
            alike = self._is_alike(*given, *state.values(), *() if resets is None else (resets,))
        except TypeError:
            return None
        return self.run(given, state, resets) if alike else None

    def _special(self, name: str, layer: Any, arguments: Any, state: Any, resets: Any) -> Any:
        if not is_sequence_layer(layer):
            return self._call.on_rows(name, arguments)
        results, own = on_sequences(name, layer, [x[None] for x in arguments], state, None, resets)
        state.update(own)
        return [result[0] for result in results]

    def run(self, inputs: Sequence[Tensor], before: Mapping[str, Tensor], resets: Any) -> Result:
        call, state, unhooked = self._call, dict(before), not self._is_overridden()
        if torch.is_grad_enabled():
            inputs, resets = [*map(own_values, inputs)], own_mask(resets)
            state = {key: own_values(x) for key, x in state.items()}
        for key, _, depth in self._kept if resets is not None else ():
            state[key] = where(~resets.expand(depth, -1), state[key], call.fill)
        values = [*inputs]
        for kept, edge in self._delayed:
            past = state[kept] if kept else call.filled(edge.port, values[0].shape[1])[None]
            values.append(past if past.shape[0] == 1 else past.narrow(0, edge.delay, 1))
        # Taking the axis of time away and putting it back takes as long as a small layer.
        as_rows = not (self._keeps_time and unhooked)
        values = [x.squeeze(0) for x in values] if as_rows else values
        # Outside inference mode, a user's layer is watched for writes to its arguments.
        direct = unhooked and (self._is_stock or torch.is_inference_mode_enabled())
        for name, layer, pick, plain in self._program:
            if plain and direct:
                results = layer.forward(*pick(values))
            else:
                results = self._special(name, layer, pick(values), state, resets)
            if isinstance(results, Tensor):
                values.append(results)
            else:
                values += results
        for key, slot, depth in self._kept:
            new = values[slot] if values[slot].dtype == self.like[0] else call.widened(values[slot])
            if depth == 1:
                state[key] = torch.unsqueeze_copy(new, 0) if as_rows else new.clone()
            else:
                state[key] = torch.cat([state[key][1:], new[None] if as_rows else new])
        outputs = {}
        for text, slot in self._outputs:
            own = values[slot].clone() if slot in self._of_state else values[slot]
            outputs[text] = own.unsqueeze(0) if as_rows else own
        return outputs, state


def _is_deployed(network: Any) -> bool:
    """In training, the long way makes sure that every parameter gets a gradient."""
    learning = network.training and torch.is_grad_enabled()
    return not learning and network.backend == "auto" and not (traced() or in_dispatch_mode())


def repeated(network: Any, inputs: Any, state: Any, resets: Any) -> Result | None:
    """Return the results of a call that is like the network's last one of a single step."""
    if not _is_deployed(network) or (frame := _FRAMES.get(network)) is None:
        return None
    return frame.again(inputs, state, resets) if frame.holds_for(network) else None


def run(network: Any, call: Call, resets: Any) -> Result | None:
    """Return the results of a checked call if it is one for a `Frame`, and remember it."""
    if not _is_deployed(network) or call.like.shape[0] != 1 or call.lengths is not None:
        return None
    wide = any(
        isinstance(m, OneHot) and m.vocab_size > _WIDEST_ONE_HOT for m in call.layers.children()
    )
    if wide or recording() or autocasting(call.like.device):
        return None
    if call.resets is not None and call.traits.stateful:  # their values need a check each time
        return None
    frame, like = _FRAMES.get(network), (call.prototype.dtype, call.prototype.device)
    if frame is None or not frame.holds_for(network) or frame.like != like:
        frame = _FRAMES[network] = Frame(call)
    frame.remember(call, resets)
    return frame.run([*call.inputs.values()], call.state, call.resets)
