"""Making a whole model's layers binary, and packing them."""

import copy
import sys
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from torchnerv.nn.binary_layer import BinaryLayer
from torchnerv.nn.binary_report import report, stored_bytes
from torchnerv.nn.conv import Conv1d, Conv2d
from torchnerv.nn.overrides import modules_named_by, replaced_methods, weights_read_by
from torchnerv.nn.packed_conv import (
    HOOK_ATTRIBUTES,
    PackedConv1d,
    PackedConv2d,
    PackedLayer,
    PackedLinear,
)
from torchnerv.nn.packing import OUR_LAYERS, packable_layers
from torchnerv.utils.arguments import non_negative, switch

__all__ = ["binarize_model", "pack_binary", "stored_bytes"]

Skip = str | nn.Module | Iterable[str | nn.Module] | Callable[[str, nn.Module], bool] | None
Kind = type[nn.Module]


def _packed(layer: Any) -> PackedLayer:
    if isinstance(layer, Conv2d):
        return PackedConv2d(layer)
    return PackedConv1d(layer) if isinstance(layer, Conv1d) else PackedLinear(layer)


def _torchs_kinds(kinds: Kind | Iterable[Kind]) -> tuple[Kind, ...]:
    """Return torch's classes, for which ours may stand."""
    given: list[Any] = [kinds] if isinstance(kinds, type | str) else list(kinds)
    if not given or any(kind not in (*OUR_LAYERS, *OUR_LAYERS.values()) for kind in given):
        raise ValueError(f"kinds must be some of nn.Conv2d, nn.Conv1d and nn.Linear, got {kinds!r}")
    return tuple(kind for kind, ours in OUR_LAYERS.items() if kind in given or ours in given)


def _weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """Return the layers whose weight another module reads for itself, with that one's class.

    A `Conv2d` is never among them.
    """
    paths = {kind: weights_read_by(kind) for kind in {type(m) for m in model.modules()}}
    return {
        layer: type(module).__name__
        for module in model.modules()
        if paths[type(module)]
        for path, layer in module.named_modules(remove_duplicate=False)
        if path in paths[type(module)] and not isinstance(layer, nn.Conv2d)
    }


def _obstacle(layer: nn.Module, readers: dict[nn.Module, str]) -> str | None:
    """Return why a layer would lose something, or stay in float, as one of ours."""
    if layer in readers:
        return f"its {readers[layer]} reads its weight"
    if isinstance(layer, BinaryLayer):
        return None
    if (ours := OUR_LAYERS.get(type(layer))) is None:
        return f"a {type(layer).__name__}"
    options = *ours.OPTIONS, "norm", "activation"
    own = replaced_methods(layer) + [name for name in options if hasattr(layer, name)]
    return f"it has its own {own[0]}" if own else None


def _first_layer(model: nn.Module) -> nn.Module | None:
    """Return the first layer of any kind that has a matrix of weights, which takes the raw data."""
    for module in model.modules():
        if isinstance(module, (*OUR_LAYERS, PackedLayer)):
            return module
        has_matrix = any(not is_lazy(p) and p.dim() > 1 for p in module.parameters(recurse=False))
        if has_matrix and not any(True for _ in module.children()):
            return module
    return None


def _skipped(model: nn.Module, layers: dict[str, nn.Module], skip: Skip) -> set[nn.Module]:
    if skip is None:
        return set(list(layers.values())[:1])
    if isinstance(skip, str | nn.Module):
        skip = [skip]
    elif callable(skip):
        return {layer for name, layer in layers.items() if skip(name, layer)}
    found, named = set[nn.Module](), list(model.named_modules(remove_duplicate=False))
    for entry in skip:
        holders = [
            module
            for name, module in named
            if module is entry or (isinstance(entry, str) and fnmatchcase(name, entry))
        ]
        if not (within := {m for holder in holders for m in holder.modules()} & {*layers.values()}):
            raise ValueError(
                f"skip has {entry!r}, but the layers of those kinds are {list(layers)[:20]}"
            )
        found |= within
    return found


def binarize_model(
    model: nn.Module,
    skip: Skip = None,
    *,
    inputs: bool = False,
    kinds: Kind | Iterable[Kind] = (nn.Conv2d,),
    dot: float | None = None,
    verbose: bool = True,
) -> nn.Module:
    """Turn a model's layers into binary `Conv2d`, `Conv1d` and `Linear` layers, in place.

    Their parameters and hooks stay, so the model's state dict and optimizer still fit.

    Args:
        model: Any module. A subclass of torch's layer stays in float, which includes a lazy and a
            parametrized one. So does a layer with a `forward` of its own, and a `Conv1d` or
            `Linear` whose weight is read by a module around it, as in `nn.MultiheadAttention`.
        skip: The layers that stay in float: modules or their names, which may have wildcards, or a
            function of a layer's name and the layer. It replaces the default, which is the first
            layer of those `kinds`. `[]` skips none.
        inputs: Whether the layers that become binary also get `binary_input`. The first layer with
            a weight matrix in `model.modules()` does not, since its input is the data.
        kinds: The classes to convert, of `nn.Conv2d`, `nn.Conv1d` and `nn.Linear`.
        dot: The dot penalty's factor for every `Conv2d` that is not skipped. By default each keeps
            its own. Such a model trains only within `collect_penalties`.
        verbose: Print on standard error the size now and after `pack_binary`, and what is left in
            float.

    Returns:
        The same model.

    Raises:
        ValueError: An entry of `skip` matches no layer of those `kinds`, `kinds` has another class,
            or `dot` is negative or has no `Conv2d` among the `kinds`.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3))
        >>> binarize_model(model, dot=1e-3, verbose=False)[1]
        Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1), binary=True, dot=0.001)
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
        >>> binarize_model(model, inputs=True, kinds=[nn.Linear], verbose=False)[1]
        Linear(in_features=8, out_features=2, bias=True, binary=True, binary_input=True)
    """
    dot = None if dot is None else non_negative("dot", dot)
    inputs, kinds = switch("inputs", inputs), _torchs_kinds(kinds)
    if dot and nn.Conv2d not in kinds:
        raise ValueError("dot is a penalty of Conv2d layers, which are not among the kinds")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, kinds)}
    skipped, left = _skipped(model, layers, skip), []
    first, readers = _first_layer(model), _weight_readers(model)
    for name, layer in layers.items():
        obstacle = _obstacle(layer, readers)
        if layer not in skipped and not obstacle:
            binary = (
                layer if isinstance(layer, BinaryLayer) else OUR_LAYERS[type(layer)].adopt(layer)
            )
            binary.binary = True
            binary.binary_input |= inputs and layer is not first
            if dot is not None and isinstance(binary, Conv2d):
                binary.dot = dot
        elif not (isinstance(layer, BinaryLayer) and layer.binary):
            left.append((name or "the model") + ("" if layer in skipped else f" ({obstacle})"))
    if verbose:
        print(report(model, kinds, left), file=sys.stderr)
    return model


def _require_called(model: nn.Module) -> None:
    """Refuse a binary layer whose weight another module may use as it is, in floats."""
    readers = _weight_readers(model)
    for name, layer in model.named_modules():
        is_binary = isinstance(layer, BinaryLayer) and (layer.binary or layer.binary_input)
        if is_binary and layer in readers:
            raise ValueError(
                f"the {type(layer).__name__} {name!r} is binary, but its {readers[layer]} reads "
                "its weight, and so may compute in floats without calling it: put torch's layer "
                "there, or use a module that only calls the layer"
            )


def _require_copyable(model: nn.Module, packable: list[BinaryLayer]) -> None:
    """Refuse a model whose copy would run the original, unpacked or in training mode."""
    differing = {module for module in model.modules() if module.training}.union(packable)
    for name, module in model.named_modules():
        for named in modules_named_by(vars(module).get("forward")):
            if not differing.isdisjoint(named.modules()):
                raise ValueError(
                    f"{name or 'the model'} has a forward of its own that calls the original "
                    f"{type(named).__name__}, also in a copy: define it in a subclass instead"
                )


def pack_binary(model: nn.Module) -> nn.Module:
    """Copy a model for inference, with one bit for each weight of its binary layers.

    Args:
        model: Any module. It is left as it is.

    Returns:
        The copy, in which those layers are `PackedConv2d`, `PackedConv1d` and `PackedLinear`. It is
        in evaluation mode, and its parameters need no gradients.

    Raises:
        ValueError: A binary layer has a hook, a `forward` or a `norm` that a `PackedLayer` cannot
            keep, or a `forward` that is set on a module would run the original in the copy. Or a
            module reads the weight of a binary `Conv1d` or `Linear`, as `nn.MultiheadAttention`
            does in place of calling its `out_proj`.

    Example:
        >>> pack_binary(Conv2d(64, 64, 3, binary=True)).bits.nbytes
        4608
    """
    _require_called(model)
    layers = packable_layers(model)
    copies: dict[int, Any] = {id(layer): _packed(layer) for layer in layers}
    _require_copyable(model, layers)
    packed = copy.deepcopy(model, copies)
    for own in (vars(copies[id(layer)]) for layer in layers):  # a method's object is copied too
        own.update({name: copy.deepcopy(own[name], copies) for name in HOOK_ATTRIBUTES})
    return packed.eval().requires_grad_(False)
