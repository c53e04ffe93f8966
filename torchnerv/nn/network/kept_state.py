"""Finds out whether a layer keeps state in its attributes, as a spiking neuron may."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torchnerv._compat.modules import own_buffers
from torchnerv._compat.tensors import is_written
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.nn.network.layers import on_rows

_LONGEST_MEMORY = 64  # calls after which the state of a layer, such as a delay line, must show


@contextmanager
def undone(layer: nn.Module) -> Iterator[Callable[[], bool]]:
    """Put a layer back as it was afterwards. Yield a test of whether it has changed so far."""
    tensors: list[tuple[Tensor, Tensor, Tensor]] = []  # each with its memory and its values

    def remember(x: Tensor) -> None:
        is_dense = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
        if is_dense and not (x.is_inference() or x.is_meta or x.is_quantized or x.is_nested):
            tensors.append((x, x.detach(), x.detach().clone()))

    def written() -> list[tuple[Tensor, Tensor, Tensor]]:
        """Compare values, since a write through `.data` leaves a tensor's version as it is."""
        return [own for own in tensors if is_written(own[0], own[2])]

    watch = Watch([layer, *layer.buffers()], on_tensor=remember)
    try:
        with watch:
            yield lambda: bool(watch.effect or watch.changes() or written())
    finally:
        watch.restore()
        for tensor, memory, before in written():
            tensor.data = memory.data.copy_(before)


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def _size_lazy_modules(layer: nn.Module, arguments: list[Tensor]) -> None:
    """Call a layer for the sake of its lazy modules, and let the others keep their attributes."""
    others = [module for module in layer.modules() if not _is_lazy(module)]
    tables = [own for m in others for own in (vars(m), *vars(m).values()) if type(own) is dict]
    copies = [*map(dict, tables)]
    with suppress(Exception):  # the try proper says what is wrong
        on_rows(layer, arguments, copy=False)
    for table, before in zip(tables, copies, strict=True):
        table.clear()
        table.update(before)


def _observed(layer: nn.Module, arguments: list[Tensor]) -> dict[str, Tensor]:
    """Call a layer. Return copies of its results, and of what it then holds for each row."""
    with torch.random.fork_rng([arguments[0].device] if arguments[0].is_cuda else []):
        results = on_rows(layer, arguments, copy=False)
    found = {}
    for path, module in layer.named_modules():
        for name, value in (own_buffers(module) | vars(module)).items():
            values = list(value.values()) if isinstance(value, dict) else value
            for k, x in enumerate(values if isinstance(values, list | tuple) else [values]):
                if type(x) is Tensor and x.shape[:1] == arguments[0].shape[:1]:
                    found[f"{path}.{name}:{k}".lstrip(".")] = x.clone()
    return found | {f":{k}": y.clone() for k, y in enumerate(results)}


def kept_state(layer: nn.Module, sample: Callable[[], list[Tensor]]) -> str | None:
    """Return where a layer keeps something that bears on its next call, or None.

    That is so if it changes, and if the same arguments then give other results, or leave it with
    other values for its rows. So a layer that only stores its last result keeps no state.

    Args:
        layer: In evaluation mode, and with gradients off.
        sample: Returns new arguments for it, with the same values each time.
    """
    if any(map(_is_lazy, layer.modules())):
        _size_lazy_modules(layer, sample())
    if any(map(_is_lazy, layer.modules())):
        return None
    with undone(layer) as has_changed, suppress(Exception):  # the try proper says what is wrong
        first = _observed(layer, sample())
        for _ in range(_LONGEST_MEMORY // 3 + 1 if has_changed() else 0):
            for _ in range(2):
                _observed(layer, [3 * x if x.is_floating_point() else x + 1 for x in sample()])
            again = _observed(layer, sample())
            for key in filter(again.__contains__, first):
                if not torch.equal(first[key].nan_to_num(), again[key].nan_to_num()):
                    name = key.partition(":")[0]
                    return f"its attribute {name}" if name else "an attribute"
    return None
