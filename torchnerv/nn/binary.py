"""Making a whole model's convolutions binary, and packing them."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from torchnerv.nn.binary_layer import BinaryLayer
from torchnerv.nn.conv import Conv1d, Conv2d
from torchnerv.nn.overrides import modules_named_by, replaced_methods
from torchnerv.nn.packed_conv import (
    HOOK_ATTRIBUTES,
    PackedConv1d,
    PackedConv2d,
    PackedLayer,
    PackedLinear,
)
from torchnerv.nn.packing import own_code
from torchnerv.ops.binary.reference import words_for
from torchnerv.utils.arguments import non_negative

Skip = str | nn.Module | Iterable[str | nn.Module] | Callable[[str, nn.Module], bool] | None

_OPTIONS = "binary", "dot", "dot_exact", "norm", "activation"


def _packable(model: nn.Module) -> list[BinaryLayer]:
    ours = (m for m in model.modules() if isinstance(m, BinaryLayer))
    return [layer for layer in ours if layer.binary and not own_code(layer)]


def _packed(layer: Any) -> PackedLayer:
    if isinstance(layer, Conv2d):
        return PackedConv2d(layer)
    return PackedConv1d(layer) if isinstance(layer, Conv1d) else PackedLinear(layer)


def _obstacle(layer: nn.Conv2d) -> str | None:
    """Return why a convolution would lose something, or stay in float, as one of ours."""
    if isinstance(layer, Conv2d):
        return None
    if type(layer) is not nn.Conv2d:
        return f"a {type(layer).__name__}"
    own = replaced_methods(layer) + [name for name in _OPTIONS if hasattr(layer, name)]
    return f"it has its own {own[0]}" if own else None


def stored_bytes(model: nn.Module) -> int:
    """Return the size of a model's parameters and buffers in bytes."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _packed_bytes(model: nn.Module) -> int:
    total = stored_bytes(model)
    for layer in _packable(model):
        each = 4 * words_for(layer.weight[0].numel()) + 2 * layer.weight.itemsize
        kept = 0 if layer.activation is None else stored_bytes(layer.activation)
        total += len(layer.weight) * each + kept - stored_bytes(layer)
    return total


def _skipped(model: nn.Module, layers: dict[str, nn.Conv2d], skip: Skip) -> set[nn.Module]:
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
            raise ValueError(f"skip has {entry!r}, but the convolutions are {list(layers)[:20]}")
        found |= within
    return found


def _other_layers(model: nn.Module) -> str:
    """Count the layers with parameters that are no convolutions, by their class, largest first."""
    within = {
        part
        for module in model.modules()
        if isinstance(module, nn.Conv2d | PackedConv2d)
        for part in module.modules()
    }
    counts, sizes = Counter[str](), Counter[str]()
    for module in model.modules():
        tensors = [*module.parameters(recurse=False)]
        if is_parametrized(module):
            originals: Any = module.parametrizations
            tensors += originals.parameters()
            within.update(originals.modules())
        if tensors and module not in within:
            counts[kind := type_before_parametrizations(module).__name__] += 1
            sizes[kind] += sum(tensor.nbytes for tensor in (*tensors, *module.buffers(False)))
    return ", ".join(f"{counts[kind]} {kind} ({n:,} bytes)" for kind, n in sizes.most_common())


def _report(model: nn.Module, convolutions: int, left: list[str]) -> str:
    before, after, others = stored_bytes(model), _packed_bytes(model), _other_layers(model)
    return (
        f"{convolutions - len(left)} of {convolutions} convolutions are binary: {before:,} bytes "
        f"in float, {after:,} once packed ({before / max(1, after):.1f} times smaller)."
        + (f" Left in float: {', '.join(left)}" if left else "")
        + (f"\nOther layers left in float: {others}" if others else "")
    )


def binarize_model(
    model: nn.Module, skip: Skip = None, *, dot: float | None = None, verbose: bool = True
) -> nn.Module:
    """Make a model's convolutions binary `Conv2d` layers, in place.

    Their parameters and hooks stay, so the model's state dict and optimizer still fit.

    Args:
        model: Any module. Its `Linear` and other layers stay in float, and so does a convolution
            with a `forward` of its own.
        skip: The convolutions that stay in float: modules or their names, which may have wildcards,
            or a function of a convolution's name and the convolution. It replaces the default,
            which is the first convolution. `[]` skips none.
        dot: The dot penalty's factor for every convolution that is not skipped. By default each
            keeps its own. Such a model trains only within `collect_penalties`.
        verbose: Print on standard error the size now and after `pack_binary`, and what is left in
            float.

    Returns:
        The same model.

    Raises:
        ValueError: An entry of `skip` matches no convolution, or `dot` is negative.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3))
        >>> binarize_model(model, dot=1e-3, verbose=False)[1]
        Conv2d(8, 8, kernel_size=(3, 3), stride=(1, 1), binary=True, dot=0.001)
    """
    dot = None if dot is None else non_negative("dot", dot)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Conv2d)}
    skipped, left = _skipped(model, layers, skip), []
    for name, layer in layers.items():
        if layer not in skipped and not _obstacle(layer):
            binary = layer if isinstance(layer, Conv2d) else Conv2d.adopt(layer)
            binary.binary, binary.dot = True, binary.dot if dot is None else dot
        elif not (isinstance(layer, Conv2d) and layer.binary):
            left.append(name if layer in skipped else f"{name} ({_obstacle(layer)})")
    if verbose:
        print(_report(model, len(layers), left), file=sys.stderr)
    return model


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
    """Copy a model for inference, with one bit for each weight of its binary `Conv2d` layers.

    Args:
        model: Any module. It is left as it is.

    Returns:
        The copy, in which those layers are `PackedConv2d`. It is in evaluation mode, and its
        parameters need no gradients.

    Raises:
        ValueError: A binary layer has a hook, a `forward` or a `norm` that `PackedConv2d` cannot
            keep, or a `forward` that is set on a module would run the original in the copy.

    Example:
        >>> pack_binary(Conv2d(64, 64, 3, binary=True)).bits.nbytes
        4608
    """
    layers = _packable(model)
    copies: dict[int, Any] = {id(layer): _packed(layer) for layer in layers}
    _require_copyable(model, layers)
    packed = copy.deepcopy(model, copies)
    for own in (vars(copies[id(layer)]) for layer in layers):  # a method's object is copied too
        own.update({name: copy.deepcopy(own[name], copies) for name in HOOK_ATTRIBUTES})
    return packed.eval().requires_grad_(False)
