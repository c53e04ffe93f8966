"""Specs for objects that were made in Python, so that a checkpoint can rebuild them.

Only what a checkpoint may name without being trusted is described. A module's spec is read from
its attributes, and counts only if it builds the same module again.
"""

import inspect
import pkgutil
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnerv._compat.modules import has_hooks, uncompiled
from torchnerv._compat.tensors import has_gradient_hooks
from torchnerv.models import CharRNN, ConvNet, GoNet, SpeechDNN
from torchnerv.nn import Conv1d, Conv2d, Denormalize, ImageInput, Linear, Network, Normalize
from torchnerv.serialization.specs import RECIPES, build


@cache
def _names() -> dict[Any, str]:
    return {pkgutil.resolve_name(name): name for name in sorted(RECIPES)}


def _from_attributes(module: nn.Module) -> dict[str, Any]:
    """Most modules keep each argument under its own name, and a bias as a parameter or None."""
    names = inspect.signature(type(module)).parameters.keys() - {"device", "dtype"}
    found = {name: getattr(module, name) for name in sorted(names) if hasattr(module, name)}
    if "bias" in found and isinstance(found["bias"], Tensor | None):
        found["bias"] = found["bias"] is not None
    return found


def _binary_layer(layer: Any) -> dict[str, Any]:
    return _from_attributes(layer) | {"batch_norm": layer.norm is not None}


def _char_rnn(model: CharRNN) -> dict[str, Any]:
    options = ("hidden_size", "num_layers", "bias", "bias_gates", "reset_after", "backend")
    return {name: getattr(getattr(model, model.cell), name) for name in options} | {
        "cell": model.cell,
        "vocab_size": model.output.out_features,
        "embedding_size": getattr(model.embedding, "embedding_dim", None),
        "dropout": model.dropout.p,
    }


def _speech_dnn(model: Any) -> dict[str, Any]:
    denormalize = isinstance(model.output, nn.Sequential)
    arguments = {
        "input_size": len(model.normalize.mean),
        "output_size": (model.output[0] if denormalize else model.output).out_features,
        "frames": model.frames,
        "hidden_sizes": [layer[0].out_features for layer in model.hidden],
    }
    for _, norm, activation, dropout in model.hidden[:1]:
        arguments |= {
            "activation": type(activation).__name__.lower(),
            "dropout": dropout.p,
            "batch_norm": isinstance(norm, nn.BatchNorm1d),
        }
    switches = {"denormalize": denormalize} | {
        name: any(getattr(layer[0], name, False) for layer in model.hidden)
        for name in ("binary", "binary_input")
    }
    return arguments | {name: True for name, is_on in switches.items() if is_on}


def _go_net(model: Any) -> dict[str, Any]:
    last, depth = model.layers[-2], len(model.layers) - 1
    return {"filters": last.out_channels, "depth": depth, "binary": last.binary, "dot": last.dot}


def _conv_net(model: Any) -> dict[str, Any]:
    options = {name: getattr(model.input, name) for name in ("crop", "pad", "flip")}
    return {"shape": model.shape, "layers": list(model.layers)} | options


_ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    CharRNN: _char_rnn,
    Conv1d: _binary_layer,
    Conv2d: _binary_layer,
    ConvNet: _conv_net,
    Denormalize: lambda layer: {"size": len(layer.mean)},
    GoNet: _go_net,
    Linear: _binary_layer,
    Network: Network.arguments,
    Normalize: lambda layer: {"size": len(layer.mean)},
    ImageInput: lambda layer: _from_attributes(layer) | {"channels": len(layer.normalize.mean)},
    SpeechDNN: _speech_dnn,
    nn.Sequential: lambda layers: {"_args_": list(layers)},
}


def _spec(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if type(value) is Tensor:
        return value.detach().cpu()
    if type(value) in (list, tuple):
        items = [_spec(item) for item in value]
        return items if any(isinstance(item, dict) for item in items) else type(value)(items)
    if type(value) is dict:
        return {_spec(key): _spec(item) for key, item in value.items()}
    if isinstance(value, nn.Module):
        arguments = _ARGUMENTS.get(type(value), _from_attributes)(value)
        return {"_target_": _names()[type(value)]} | _spec(arguments)
    factory = partial(value)
    arguments = factory.keywords | ({"_args_": list(factory.args)} if factory.args else {})
    return {"_target_": _names()[factory.func], "_partial_": True} | _spec(arguments)


def _outline(module: nn.Module) -> Any:
    """Return what two modules must share to be alike. Tied tensors are counted once."""
    shapes = {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
    patched = [("forward" in vars(part), has_hooks(part)) for part in module.modules()]
    trained = [(each.requires_grad, has_gradient_hooks(each)) for each in module.parameters()]
    return repr(module), shapes, trained, patched


def describe(value: Any) -> Any:
    """Return a spec for a module or a factory, such as an optimizer's, or None if it has none."""
    try:
        if not isinstance(value, nn.Module):
            return _spec(value)
        spec = _spec(value := uncompiled(value))
        with (
            torch.random.fork_rng([]),
            torch.device("meta"),
            warnings.catch_warnings(action="ignore"),
        ):
            return spec if _outline(build(spec)) == _outline(value) else None
    except Exception:  # a module that was changed after it was built can fail in any way
        return None
