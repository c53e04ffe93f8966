"""What a kernel does, as text for people."""

from typing import Any

from torchnerv.ops.scan.passes.hoist import Phase
from torchnerv.ops.scan.record import Fusable


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def products_of(fusable: Fusable) -> str:
    """Return text such as "1 product in the loop, 1 before it"."""
    schedule = fusable.program.schedule
    before, within, after = (len(schedule.products(phase)) for phase in Phase)
    outside = f", {before} before it" * bool(before) + f", {after} after it" * bool(after)
    return f"{counted(within, 'product')} in the loop{outside}"


def way_of(fusable: Fusable) -> str:
    """Return text such as "in one kernel"."""
    if not fusable.target.chip:
        return "in one kernel"
    kernel: Any = fusable.program.passes(frozenset(), fusable.target).forward
    kind, _, parts = kernel.likely.strategy
    if kind == "graph":
        return "in a CUDA graph of products and Triton kernels"
    return "in one Triton kernel" + f", each row in {parts.number} parts" * (parts.number > 1)


def sources_of(fusable: Fusable) -> dict[str, str]:
    """Return the source of both kernels, for the case that all that can have a gradient has."""
    loop, outside = fusable.program.loop, zip(fusable.lowered.sources, fusable.tensors, strict=True)
    leaves = (
        *loop.carries,
        *fusable.lowered.inputs,
        *(leaf for leaf, x in outside if x.requires_grad),
    )
    passes = fusable.program.passes(
        frozenset(leaf for leaf in leaves if leaf.dtype.is_floating_point), fusable.target
    )
    _, backward = passes.backward(frozenset([*loop.carries, *loop.results]))
    return {"forward": passes.forward.source, "backward": backward.source}
