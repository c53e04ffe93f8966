"""What `binarize_model` says of a model: its size now and once packed, and what stays in float."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from torchnerv.nn.packed_conv import PackedLayer
from torchnerv.nn.packing import packable_layers
from torchnerv.ops.binary.reference import words_for


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in set(tensors) if not is_lazy(tensor))


def stored_bytes(model: nn.Module) -> int:
    """Return the size of a model's parameters and buffers in bytes. Lazy ones have none yet."""
    return _bytes((*model.parameters(), *model.buffers()))


def _packed_bytes(model: nn.Module) -> int:
    """Return what `pack_binary` would store. A weight that a float layer shares stays as well."""
    layers, total = packable_layers(model), 0
    for layer in layers:
        weight = layer.weight
        each = 4 * words_for(weight.shape[1:].numel()) + 2 * weight.itemsize
        total += len(weight) * each + layer.binary_input
        total += 0 if layer.activation is None else stored_bytes(layer.activation)
    kept, modules = list[Tensor](), [model]
    for module in modules:
        if module not in layers:
            kept += *module.parameters(recurse=False), *module.buffers(recurse=False)
            modules += module.children()
    return total + _bytes(kept)


def _other_layers(model: nn.Module, kinds: tuple[type[nn.Module], ...]) -> str:
    """Count the float layers with parameters that are of no such kind, by class, largest first."""
    binary = packable_layers(model)
    within = {
        part
        for module in model.modules()
        if isinstance(module, (*kinds, PackedLayer)) or module in binary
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
            sizes[kind] += _bytes((*tensors, *module.buffers(False)))
    return ", ".join(f"{counts[kind]} {kind} ({n:,} bytes)" for kind, n in sizes.most_common())


def report(model: nn.Module, kinds: tuple[type[nn.Module], ...], left: list[str]) -> str:
    """Describe a model whose layers of those kinds are binary, but for those that are `left`."""
    layers = [module for module in model.modules() if isinstance(module, kinds)]
    signs = sum(getattr(layer, "binary_input", False) is True for layer in layers)
    before, after, others = stored_bytes(model), _packed_bytes(model), _other_layers(model, kinds)
    noun = "layers" if nn.Linear in kinds else "convolutions"
    return (
        f"{len(layers) - len(left)} of {len(layers)} {noun} are binary"
        + (f", {signs} with binary inputs" if signs else "")
        + f": {before:,} bytes in float, {after:,} once packed "
        + f"({before / max(1, after):.1f} times smaller)."
        + (f" Left in float: {', '.join(left)}" if left else "")
        + (f"\nOther layers left in float: {others}" if others else "")
    )
