"""All that a step's kernels depend on, taken anew at every call."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from torchnerv.ops.fused.cell import Cell, Unsupported
from torchnerv.ops.fused.recorder import Node, Recorder, mapped
from torchnerv.ops.fused.snapshot import Snapshots

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


class Survey(NamedTuple):
    """
    Attributes:
        weights: Parameters, buffers and other tensors, each once, by their names in the step.
        attributes: The code and settings of all its modules, and their tensors' shapes and dtypes.
        opaque: Whether the step may read something that `attributes` does not show.
    """

    weights: dict[str, Tensor]
    attributes: Hashable
    opaque: bool


def survey(step: nn.Module) -> Survey:
    weights, numbers, snapshots = {}, dict[int, int](), Snapshots()
    attributes: list[Any] = []
    for prefix, module in step.named_modules():
        attributes.append(snapshots.of(type(module)))
        extra = [pair for pair in vars(module).items() if pair[0] not in _OF_EVERY_MODULE]
        for name, item in (*module._parameters.items(), *module._buffers.items(), *extra):
            if not isinstance(item, Tensor):
                attributes.append((name, snapshots.of(item)))
                continue
            if id(item) not in numbers:
                numbers[id(item)], weights[f"{prefix}.{name}".lstrip(".")] = len(numbers), item
            attributes.append((name, numbers[id(item)], item.shape, item.dtype, item.requires_grad))
    return Survey(weights, tuple(attributes), snapshots.opaque)


def _rehearsal(
    step: Callable[..., Any], cell: Cell, weights: Iterable[Tensor], dtype: torch.dtype
) -> tuple[list[Node], Any]:
    """The operations of a step on two rows, and those that are its results."""
    rows = [torch.ones(2, *shape, dtype=dtype, device="cpu") for shape in cell.arguments]
    with torch.no_grad(), Recorder([*weights, *rows]) as recorder:
        results = mapped(recorder.node, Tensor, step(*rows))
    return recorder.nodes, results


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class _Guard(nn.Module):
    """Refuses a step that changes its attributes, and undoes the change."""

    def __init__(self, step: nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, *rows: Tensor) -> None:
        before = [
            (module, name, item, item.copy())
            for module in self.step.modules()
            for name, item in [("", vars(module)), *vars(module).items()]
            if isinstance(item, list | dict)
        ]
        self.step(*rows)
        changes = []
        for module, name, item, was in before:
            old, new = ({(key, id(entry)) for key, entry in _entries(c)} for c in (was, item))
            if changed := old ^ new:
                key = name if name not in ("", *_OF_EVERY_MODULE) else changed.pop()[0]
                changes.append(f"a {type(module).__name__} changes its own attribute ({key})")
                item.clear()
                item.update(was) if isinstance(item, dict) else item.extend(was)
        if changes:
            raise Unsupported(changes[0])


def sizes_within(cell: Cell, weights: dict[str, Tensor], dtype: torch.dtype) -> set[int]:
    """Of all axes in a step. This is the first try of a step, and leaves no mark on it."""
    copies, guard = (
        {f"step.{name}": w.detach().clone() for name, w in weights.items()},
        _Guard(cell.step),
    )
    nodes, _ = _rehearsal(lambda *rows: functional_call(guard, copies, rows), cell, (), dtype)
    sizes = set[int]()
    mapped(lambda tensor: sizes.update(tensor.shape), Tensor, [node.example for node in nodes])
    return sizes


def conduct(cell: Cell, weights: dict[str, Tensor], dtype: torch.dtype) -> Hashable:
    """What a step does now. This catches a change in what a survey cannot see into."""
    nodes, results = _rehearsal(cell.step, cell, weights.values(), dtype)
    names: dict[Node, Any] = {node: number for number, node in enumerate(nodes)}
    calls = []
    for node in nodes[len(weights) + len(cell.arguments) :]:
        if node.op is None:
            tensor = node.example
            names[node] = id(tensor), tensor.shape, tensor.dtype, tensor.requires_grad
        elif node.op is torch.ops.aten.lift_fresh.default:  # made by `torch.tensor`
            calls.append((node.op, repr(node.example.tolist())))
        else:
            calls.append((node.op, repr(mapped(names.get, Node, (node.args, node.kwargs)))))
    return *calls, *map(names.get, results)
