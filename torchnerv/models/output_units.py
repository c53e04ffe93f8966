"""Giving a regression model a last layer that turns its outputs into the targets' units."""

from collections.abc import Collection

from torch import nn

from torchnerv._compat.modules import uncompiled
from torchnerv.models.speech_dnn import SpeechDNN
from torchnerv.nn import Denormalize, Network


def _path_of_last_layer(model: nn.Module) -> list[str]:
    """Return the names that lead to the layer whose result is the model's, as far as is known."""
    if type(model) is SpeechDNN:
        name = "output"
    elif type(model) is nn.Sequential and len(model):
        *_, (last, _) = model.named_modules(remove_duplicate=False)
        name = last.partition(".")[0]
    elif type(model) is Network:
        name = model.graph.outputs[0].port.name
        declared = model.layers.as_declared()
        readers = [reader for reader, edge in model.graph.edges() if edge.port.name == name]
        alone = readers == [None] and name not in declared.values()
        own = isinstance(declared.get(name), nn.Module) and not model.graph.outputs[0].delay
        return ["layers", name] if alone and own else []
    else:
        return []
    return [name, *_path_of_last_layer(model.get_submodule(name))]


def denormalize_of(model: nn.Module) -> Denormalize | None:
    """Return the model's last `Denormalize`, if it has one."""
    return next((m for m in [*model.modules()][::-1] if isinstance(m, Denormalize)), None)


def add_denormalize(model: nn.Module) -> None:
    """Replace a final `nn.Linear` by a `Sequential` of it and a `Denormalize`, in place.

    That is done in a `SpeechDNN`, an `nn.Sequential` and a `Network` that have no `Denormalize`.
    """
    model = uncompiled(model)
    path = _path_of_last_layer(model)
    layer = model.get_submodule(".".join(path))
    if path and isinstance(layer, nn.Linear) and denormalize_of(model) is None:
        both = nn.Sequential(layer, Denormalize(layer.out_features).to(layer.weight))
        model.get_submodule(".".join(path[:-1])).add_module(path[-1], both.train(layer.training))


def add_stored_denormalize(model: nn.Module, names: Collection[str]) -> None:
    """Call `add_denormalize` if the weights with those names were saved after it."""
    if ".".join([*_path_of_last_layer(uncompiled(model)), "1", "std"]) in names:
        add_denormalize(model)
