"""What a kernel does, as text for people."""

import torch

from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.runtime.program import Executable
from torchnerv.compiler.runtime.self_check import has_failed
from torchnerv.loops.recorded_step import Fusable


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def products_of(fusable: Fusable) -> str:
    """Return text such as "1 product in the loop, 1 before it"."""
    schedule = fusable.program.schedule
    before, within, after = (len(schedule.products(phase)) for phase in Phase)
    text = f"{counted(within, 'product')} in the loop"
    if before:
        text += f", {before} before it"
    if after:
        text += f", {after} after it"
    return text


def _executable(fusable: Fusable) -> Executable:
    """Return the kernels that a call takes whose tensors are like those of the recorded step."""
    lowered, trace = fusable.lowered, fusable.trace
    given = [trace.values[slot.number] for slot in trace.given]
    tensors = dict(zip(lowered.loop.carries, given, strict=False))
    tensors |= {leaf: given[k] for leaf, k in lowered.inputs.items()}
    tensors |= zip(lowered.sources, fusable.tensors, strict=True)
    wanted = (leaf for leaf, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    return fusable.program.executable_for(frozenset(wanted), fusable.backend, fusable.numbers)


def has_failed_check(fusable: Fusable) -> bool:
    """Whether `"auto"` has found the step's kernel to be wrong."""
    return fusable.backend.needs_self_check and has_failed(fusable.lowered, _executable(fusable))


def way_of(fusable: Fusable) -> str:
    """Return text such as "in one kernel". On a GPU, only compiling may show which form fits."""
    executable = _executable(fusable)
    forward, scored = executable.forward.describe(), frozenset(executable.differentiable)
    backward = executable.backward(scored).kernel.describe() if scored else forward
    return forward if backward == forward else f"{forward} (backward {backward})"


def sources_of(fusable: Fusable) -> dict[str, str]:
    """Return the source of both kernels, for the case that all that can have a gradient has."""
    loop, outside = fusable.program.loop, zip(fusable.lowered.sources, fusable.tensors, strict=True)
    leaves = (
        *loop.carries,
        *fusable.lowered.inputs,
        *(leaf for leaf, x in outside if x.requires_grad),
    )
    executable = fusable.program.executable(
        frozenset(leaf for leaf in leaves if leaf.dtype.is_floating_point), fusable.backend
    )
    backward = executable.backward(frozenset([*loop.carries, *loop.results])).kernel
    return {"forward": executable.forward.source, "backward": backward.source}
