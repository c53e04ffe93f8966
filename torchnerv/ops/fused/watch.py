"""All that a step's kernels depend on, taken anew at every call."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchnerv._compat import own_buffers, own_parameters
from torchnerv.ops.fused.snapshot import Snapshots

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


class Survey(NamedTuple):
    """
    Attributes:
        weights: Parameters, buffers and other tensors, each once, by their names in the step.
        slots: For each attribute that holds one of them, the name of that.
        settings: The code, modes and other attributes of all its modules.
        kinds: Of the weights.
        held: The modules, and the objects that their code can reach.
        opaque: Whether the step may read something that `settings` does not show.
    """

    weights: dict[str, Tensor]
    slots: dict[str, str]
    settings: Hashable
    kinds: Hashable
    held: list[Any]
    opaque: bool


def survey(step: nn.Module) -> Survey:
    weights, slots, names, snapshots = {}, {}, dict[int, str](), Snapshots()
    settings: list[Any] = []
    for prefix, module in step.named_modules():
        settings.append(snapshots.of(type(module)))
        snapshots.held.append(module)
        extra = [pair for pair in vars(module).items() if pair[0] not in _OF_EVERY_MODULE]
        for name, item in (*own_parameters(module).items(), *own_buffers(module).items(), *extra):
            if isinstance(item, Tensor):
                slot = f"{prefix}.{name}".lstrip(".")
                slots[slot] = names.setdefault(id(item), slot)
                weights[slots[slot]] = item
            else:
                settings.append((name, snapshots.of(item)))
    kinds = *slots.items(), *((w.shape, w.dtype, w.requires_grad) for w in weights.values())
    return Survey(weights, slots, tuple(settings), kinds, snapshots.held, snapshots.opaque)
