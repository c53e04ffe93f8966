"""A network's modules by name, and how each kind is called."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic

from torchnerv._compat.modes import constant_when_compiled
from torchnerv._compat.modules import has_hooks, own_children
from torchnerv._compat.tensors import version
from torchnerv.errors import UserError
from torchnerv.nn.gru import GRU
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.network.graph import Graph, hint
from torchnerv.nn.normalize import Denormalize, Normalize
from torchnerv.nn.one_hot import OneHot
from torchnerv.nn.recurrent.arguments import mode_of, state_widths
from torchnerv.nn.recurrent.layer import RecurrentLayer
from torchnerv.nn.recurrent.quantized import QuantizedLayer
from torchnerv.nn.recurrent.replace import PassesMasks
from torchnerv.nn.rnn import RNN
from torchnerv.nn.wiring import Add, Concat, DuplicateLayer, Multiply, Scale, Split
from torchnerv.utils.operators import recording

State = dict[str, Tensor]

LSTM_CELLS = (nn.LSTMCell, dynamic.LSTMCell)
"""They take their state as one pair."""

TAKE_IDS = GRU, LSTM, RNN
"""They take token ids in the place of one-hot rows."""

_READ_ROWS_AS_TIME = (nn.RNNBase, nn.MultiheadAttention)
_RECURRENT = (RecurrentLayer, QuantizedLayer)
_ON_LAST_AXIS = {
    *(Add, Concat, DuplicateLayer, Multiply, Scale, Split, Normalize, Denormalize),
    *(nn.Linear, nn.LayerNorm, nn.Identity, nn.Dropout),
    *(nn.Sigmoid, nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus),
}


class Nested(nn.Module):
    """What a network needs to know of another that is one of its layers."""

    graph: Graph

    @abstractmethod
    def state_shapes(self, batch_size: int) -> dict[str, tuple[int, ...]]: ...


def is_sequence_layer(layer: nn.Module) -> bool:
    return isinstance(layer, (*_RECURRENT, Nested))


def is_stock(layer: nn.Module) -> bool:
    """Whether it is made only of torch's and torchnerv's own classes."""
    return all(type(m).__module__.startswith(("torch.nn.", "torchnerv.")) for m in layer.modules())


@constant_when_compiled
def _is_patched(kind: type[nn.Module]) -> bool:
    """Whether it is a class whose meaning is taken for granted, with another `forward`."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    if kind in TAKE_IDS:
        return home != RecurrentLayer.__module__
    return (kind in _ON_LAST_AXIS or kind is OneHot) and home != kind.__module__


def watched(layer: nn.Module) -> bool:
    """Whether someone would notice how the layer is called, or that it is not."""
    return has_hooks(layer) or "forward" in vars(layer) or _is_patched(type(layer))


def works_on_last_axis(layer: nn.Module) -> bool:
    """Whether it is known to treat all other axes as a batch of rows, and to do nothing else."""
    return type(layer) in _ON_LAST_AXIS and not watched(layer)


def widened(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast too, the state and what a delayed edge gives have the weights' dtype."""
    return rows if rows.dtype == dtype else rows.to(torch.promote_types(rows.dtype, dtype))


class Layers(PassesMasks):
    """`layers[name]`. A layer that shares another's weights is the same module, registered once."""

    def __init__(self, layers: Mapping[str, nn.Module | str]) -> None:
        super().__init__()
        self._names = list(layers)
        self._shares = {name: other for name, other in layers.items() if isinstance(other, str)}
        for name in layers:
            chain = [name]
            while isinstance(layer := layers[chain[-1]], str):
                if layer not in layers or layer in chain:
                    raise UserError(
                        f"layer {chain[-1]!r} shares the weights of {layer!r}, which is no module"
                        + hint(layer, layers.keys() - set(chain))
                    )
                chain.append(layer)
            if len(chain) == 1:
                self[name] = layer

    def __getitem__(self, name: str) -> nn.Module:
        while name in self._shares:
            name = self._shares[name]
        return own_children(self)[name]

    def __setitem__(self, name: str, layer: nn.Module) -> None:
        if name not in self._names:
            raise UserError(f"there is no layer {name!r} to replace{hint(name, self._names)}")
        if not isinstance(layer, nn.Module):
            raise UserError(
                f"layer {name!r} must be a module or another layer's name, got {layer!r}"
            )
        for inner in layer.modules() if not is_sequence_layer(layer) else ():
            if isinstance(inner, _READ_ROWS_AS_TIME) or is_sequence_layer(inner):
                raise UserError(
                    f"layer {name!r} would give its {type(inner).__name__} rows that it takes for "
                    "time. Make a torchnerv.nn.GRU, LSTM, RNN or Network a layer of its own, put a "
                    "cell on a cycle, or apply the module outside the Network"
                )
        if hasattr(self, name) and name not in own_children(self):
            raise UserError(f"{name!r} cannot be a layer's name, since every module has a .{name}")
        self._shares.pop(name, None)
        self.add_module(name, layer)

    def as_declared(self) -> dict[str, nn.Module | str]:
        """Return each layer's module, or the name of the layer whose weights it shares."""
        return {name: self._shares.get(name) or self[name] for name in self._names}

    def modules_within(self) -> list[nn.Module]:
        """Return all modules of each layer in turn, so those of a shared layer more than once."""
        return [module for name in self._names for module in self[name].modules()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def flagged_in_place(module: nn.Module) -> bool:
    return vars(module).get("inplace") is True


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """They rise with each write. A compiler, inference mode and a recorded step give none."""
    untracked = torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or recording()
    return [] if untracked else [version(t) for t in tensors if not t.is_inference()]


def on_rows(layer: nn.Module, arguments: Sequence[Tensor], copy: bool) -> Sequence[Tensor]:
    """A layer's results. One that works in place needs a `copy` of its arguments."""
    if copy:
        arguments = [argument.clone() for argument in arguments]
    if len(arguments) == 3 and isinstance(layer, LSTM_CELLS):
        return layer(arguments[0], tuple(arguments[1:]))
    results = layer(*arguments)
    return (results,) if isinstance(results, Tensor) else results


def on_shared_rows(layer: nn.Module, arguments: Sequence[Tensor], copy: bool) -> Sequence[Tensor]:
    """`on_rows`, for arguments that others read too."""
    before, results = versions(arguments), on_rows(layer, arguments, copy)
    if versions(arguments) != before:
        raise RuntimeError(
            f"a {type(layer).__name__} has changed its argument in place, which it did not do when "
            "it was tried. Set `self.inplace = True` in it, so that the Network gives it a copy"
        )
    return results


def _state_keys(name: str, layer: Any) -> list[str]:
    return [f"{name}/h", f"{name}/c"] if mode_of(layer) == "LSTM" else [name]


def state_shapes(name: str, layer: Any, batch_size: int) -> dict[str, tuple[int, ...]]:
    """A sequence layer's part of the outer state."""
    if isinstance(layer, _RECURRENT):
        parts = zip(_state_keys(name, layer), state_widths(layer), strict=True)
        count = cast(int, layer.num_layers) * (2 if layer.bidirectional else 1)
        return {key: (count, batch_size, width) for key, width in parts}
    inner = layer.state_shapes(batch_size) if isinstance(layer, Nested) else {}
    return {f"{name}/{key}": shape for key, shape in inner.items()}


def on_sequences(
    name: str, layer: Any, arguments: Sequence[Tensor], state: State, lengths: Any, resets: Any
) -> tuple[Sequence[Tensor], State]:
    """A sequence layer's results for arguments `[T, B, ...]`, and its part of the next state."""
    if len(arguments) != (takes := len(layer.graph.inputs) if isinstance(layer, Nested) else 1):
        sources = "sources" if takes > 1 else "source"
        raise TypeError(f"it takes {takes} {sources}: join others with a Concat")
    if not isinstance(layer, Nested):
        (input,), keys = arguments, _state_keys(name, layer)
        hx = tuple(map(state.get, keys)) if len(keys) > 1 and state else state.get(name)
        if layer.batch_first:
            input, resets = input.transpose(0, 1), None if resets is None else resets.t()
        output, h_n = layer(input, hx, lengths=lengths, resets=resets)
        own = dict(zip(keys, h_n if len(keys) > 1 else [h_n], strict=True))
        return (output.transpose(0, 1) if layer.batch_first else output,), own
    prefix = f"{name}/"
    own = {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}
    inputs = dict(zip(layer.graph.inputs, arguments, strict=True))
    outputs, after = layer(inputs, own or None, lengths=lengths, resets=resets)
    results = [outputs[edge.text] for edge in layer.graph.outputs]
    return results, {prefix + key: value for key, value in after.items()}
