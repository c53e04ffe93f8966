"""From torch's recurrent layers to torchnerv's, and back. A layer changes its class in place."""

import warnings
from collections import OrderedDict
from functools import cache
from inspect import getattr_static
from itertools import takewhile
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from torchnerv._compat.modules import HOOK_TABLES
from torchnerv._compat.recurrent import CALLED_BY_RNN_FORWARD
from torchnerv.nn.gru import GRU
from torchnerv.nn.gru_cell import GRUCell
from torchnerv.nn.lstm import LSTM
from torchnerv.nn.overrides import has_own
from torchnerv.nn.recurrent.parameters import Recurrent, own_options
from torchnerv.nn.rnn import RNN

Model = TypeVar("Model", bound=nn.Module)

OURS: dict[Any, Any] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN}
TORCHS: dict[Any, Any] = {ours: theirs for theirs, ours in OURS.items()} | {GRUCell: nn.GRUCell}


class PassesMasks(nn.Module):
    """A container whose recurrent layers get lengths and resets, and so cannot be torch's."""


def _blank(subclass: type, ours: type) -> nn.Module:
    """Return an empty layer to unpickle into. Stored pickles call this function by its name."""
    return object.__new__(_combined(subclass, ours))


@cache
def _combined(subclass: type, ours: type) -> type:
    """Return the class that runs as `ours`, and has all that a subclass of torch's layer adds."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclass, ours), self.__getstate__()

    own = {"__module__": subclass.__module__, "__reduce_ex__": reduce, "_was": subclass}
    added = takewhile(lambda kind: kind not in OURS, subclass.__mro__)
    names = {name for kind in added for name in vars(kind) if not name.startswith("__")}
    own |= {name: getattr_static(subclass, name) for name in names | {"reset_parameters"}}
    return type(subclass.__name__, (ours, subclass), own)


def change_class(module: nn.Module, kind: type) -> None:
    """Make a module one of that class, and keep its parametrizations."""
    if parametrize.is_parametrized(module):  # which has made a subclass, for its properties
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    object.__setattr__(module, "__class__", kind)


def _become(layer: nn.Module, kind: type) -> None:
    vars(layer).pop("forward", None)  # the former class's, which a wrapper may have put back there
    change_class(layer, kind)


def _warn(name: str, layer: nn.Module, cause: str) -> None:
    where = f"{name} ({type(layer).__name__})" if name else f"the {type(layer).__name__}"
    warnings.warn(f"{where} is left as it is, since {cause}", stacklevel=3)


def replace_rnns(model: Model) -> Model:
    """Turn every `torch.nn.GRU`, `LSTM` and `RNN` in a model into torchnerv's, in place.

    Each layer stays the same object, with the same parameters, hooks and parametrizations. So the
    state dict and an optimizer need no change. A subclass keeps its own attributes and methods. One
    with a `forward` of its own is left alone, with a warning.

    Args:
        model: Any module, which may itself be such a layer.

    Returns:
        The same model.

    Example:
        >>> model = replace_rnns(nn.Sequential(nn.Linear(3, 4), nn.LSTM(4, 8)))
        >>> type(model[1]).__module__
        'torchnerv.nn.lstm'
    """
    for name, layer in model.named_modules():
        theirs = next((kind for kind in OURS if isinstance(layer, kind)), None)
        if theirs is None or isinstance(layer, Recurrent):
            continue
        kind = parametrize.type_before_parametrizations(layer)
        if own := [n for n in ("forward", *CALLED_BY_RNN_FORWARD) if has_own(layer, n, theirs)]:
            _warn(name, layer, f"it has a {own[0]} of its own")
            continue
        _become(layer, OURS[theirs] if kind is theirs else _combined(kind, OURS[theirs]))
        if not hasattr(layer, "backend"):
            layer.backend = "auto"
        layer.flatten_parameters()
    return model


def restore_rnns(model: Model) -> Model:
    """Turn torchnerv's `GRU`, `LSTM`, `RNN` and `GRUCell` in a model into torch's, in place.

    This serves tools that look a layer up by its exact type. The layers then take no token ids,
    lengths or resets. One that has an option which torch's lacks, that is of a subclass of ours or
    has its own `forward`, or that runs over a `Network`'s sequences, is left alone, with a warning.

    Args:
        model: Any module, which may itself be such a layer.

    Returns:
        The same model.

    Example:
        >>> type(restore_rnns(LSTM(4, 8))) is nn.LSTM
        True
    """
    masked = {m for own in model.modules() if isinstance(own, PassesMasks) for m in own.children()}
    for name, layer in model.named_modules():
        if not isinstance(layer, Recurrent):
            continue
        kind = parametrize.type_before_parametrizations(layer)
        if (theirs := TORCHS.get(kind) or vars(kind).get("_was")) is None:
            _warn(name, layer, "it is of a subclass")
        elif has_own(layer, "forward"):
            _warn(name, layer, "it has a forward of its own")
        elif layer in masked and isinstance(layer, nn.RNNBase):
            _warn(name, layer, "a Network cannot run torch's")
        elif options := own_options(layer):
            _warn(name, layer, f"torch's has no {options}")
        else:
            _become(layer, theirs)
            _as_torch_has_it(layer)
    return model


def _as_torch_has_it(layer: Any) -> None:
    vars(layer).pop("_flat", None)
    if isinstance(layer, nn.RNNBase):
        vars(layer).setdefault("proj_size", 0)
        layer.flatten_parameters()


def twin(layer: nn.Module, kind: type) -> Any:
    """Return a module of that class with the layer's parameters and options, but not its hooks."""
    other: Any = object.__new__(kind)
    vars(other).update(vars(layer), **{table: OrderedDict() for table in HOOK_TABLES})
    return other
