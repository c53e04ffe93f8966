"""Making a whole model's convolutions binary, and packing them."""

import copy
import sys
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from torchnerv._compat import convolves_as_torch
from torchnerv.nn.conv import Conv2d
from torchnerv.nn.packed_conv import PackedConv2d
from torchnerv.ops.packed.reference import words_for

Skip = str | nn.Module | Iterable[str | nn.Module] | Callable[[str, nn.Module], bool] | None


def _plain(layer: nn.Module) -> bool:
    """Whether it is a convolution whose class computes nothing of its own."""
    own = Conv2d if isinstance(layer, Conv2d) else nn.Conv2d
    return convolves_as_torch(layer) and type(layer).forward is own.forward


def _packable(model: nn.Module) -> list[Conv2d]:
    return [m for m in model.modules() if isinstance(m, Conv2d) and m.binary and _plain(m)]


def stored_bytes(model: nn.Module) -> int:
    """Of its parameters and buffers."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _packed_bytes(model: nn.Module) -> int:
    total = stored_bytes(model)
    for layer in _packable(model):
        each = 4 * words_for(layer.weight[0].numel()) + 2 * layer.weight.itemsize
        kept = 0 if layer.activation is None else stored_bytes(layer.activation)
        total += layer.out_channels * each + kept - stored_bytes(layer)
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


def binarize_model(model: nn.Module, skip: Skip = None, *, verbose: bool = True) -> nn.Module:
    """Make a model's convolutions binary `Conv2d` layers, in place, and return it.

    Their parameters and hooks stay, so the model's state dict and optimizer still fit.

    Args:
        skip: What stays in float: modules or their names, which may have wildcards, or a function
            of a convolution's name and the convolution. By default the first; `[]` for none.
        verbose: Print the size now, and what it will be after `pack_binary`, on standard error.
    """
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Conv2d)}
    skipped, before, left = _skipped(model, layers, skip), stored_bytes(model), []
    for name, layer in layers.items():
        if layer not in skipped and type(layer) is nn.Conv2d:
            Conv2d.adopt(layer).binary = True
        elif layer not in skipped and isinstance(layer, Conv2d):
            layer.binary = True
        elif not getattr(layer, "binary", False):
            left.append(name if layer in skipped else f"{name} (a {type(layer).__name__})")
    if verbose:
        after = _packed_bytes(model)
        print(
            f"{len(layers) - len(left)} of {len(layers)} convolutions are binary: {before:,} bytes "
            f"in float, {after:,} once packed ({before / max(1, after):.1f} times smaller)."
            + (f" Left in float: {', '.join(left)}" if left else ""),
            file=sys.stderr,
        )
    return model


def pack_binary(model: nn.Module) -> nn.Module:
    """A copy for inference, whose binary `Conv2d` layers are `PackedConv2d`.

    It is in evaluation mode, and its parameters need no gradients.
    """
    packed = {id(layer): PackedConv2d(layer) for layer in _packable(model)}
    return copy.deepcopy(model, packed).eval().requires_grad_(False)
