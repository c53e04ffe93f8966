"""What a kernel does, as text for people."""

import textwrap

import torch

from torchnerv.compiler.frontend.split.arrange import Way
from torchnerv.compiler.frontend.split.parts import Carry
from torchnerv.compiler.ir.schedule import Phase
from torchnerv.compiler.runtime.program import Executable
from torchnerv.compiler.runtime.self_check import has_failed
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.fusing.split_step import SplitStep


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def products_of(kernel: FusedStep) -> str:
    """Return text such as "1 product in the loop, 1 before it"."""
    schedule = kernel.program.schedule
    before, within, after = (len(schedule.products(phase)) for phase in Phase)
    text = f"{counted(within, 'product')} in the loop"
    if before:
        text += f", {before} before it"
    if after:
        text += f", {after} after it"
    return text


def _executable(kernel: FusedStep) -> Executable:
    """Return the kernels that a call takes whose tensors are like those of the recorded step."""
    lowered, trace = kernel.lowered, kernel.trace
    given = [trace.values[slot.number] for slot in trace.given]
    tensors = dict(zip(lowered.loop.carries, given, strict=False))
    tensors |= {leaf: given[k] for leaf, k in lowered.inputs.items()}
    tensors |= zip(lowered.sources, kernel.tensors, strict=True)
    wanted = (leaf for leaf, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    options = kernel.backend, kernel.numbers, kernel.private
    return kernel.program.executable_for(frozenset(wanted), *options)


def has_failed_check(kernel: FusedStep) -> bool:
    """Whether `"auto"` has found the step's kernel to be wrong."""
    return kernel.backend.needs_self_check and has_failed(kernel.lowered, _executable(kernel))


def way_of(kernel: FusedStep) -> str:
    """Return text such as "in one kernel". On a GPU, only compiling may show which form fits."""
    executable = _executable(kernel)
    forward, scored = executable.forward.describe(), frozenset(executable.differentiable)
    backward = executable.backward(scored).kernel.describe() if scored else forward
    return forward if backward == forward else f"{forward} (backward {backward})"


def _rows_of(kernel: FusedStep) -> str:
    return counted(kernel.lowered.rows, "row")


def whole(kernel: FusedStep, steps: str) -> str:
    """Return a line on a kernel that runs these steps, and after it the kernel's lowered form."""
    title = f"{steps} of {_rows_of(kernel)} {way_of(kernel)}, with {products_of(kernel)}"
    return f"{title}\n{textwrap.indent(kernel.program.text, '  ')}"


def parts(step: SplitStep, steps: str) -> str:
    """Return a line on a split that runs these steps, and after it one for each part."""
    lines = list[str]()
    for part, runner in zip(step.split.parts, step.runners, strict=True):
        names = [own[0].name for own in part.operations if not (own[0].is_view or own[0].is_test)]
        if isinstance(runner, FusedStep):
            rows = "the whole batch" if part.way is Way.WHOLE_BATCH else _rows_of(runner)
            title = f"{rows} {way_of(runner)}, with {products_of(runner)}"
        else:
            title = "stepped" if part.way is Way.STEPPED else "torch, many steps at once"
            names += ("delay" for item in part.items if isinstance(item, Carry))
        if names or part.carries:
            lines.append(
                f"  {len(lines) + 1}. {title}: {', '.join(dict.fromkeys(names)) or 'delay'}"
            )
    chunk = counted(step.chunk_steps, "step")
    return "\n".join(
        [f"{steps} in {counted(len(lines), 'part')}, in chunks of up to {chunk}", *lines]
    )


def sources_of(kernel: FusedStep) -> dict[str, str]:
    """Return the source of both kernels, for the case that all that can have a gradient has."""
    loop, outside = kernel.program.loop, zip(kernel.lowered.sources, kernel.tensors, strict=True)
    leaves = (
        *loop.carries,
        *kernel.lowered.inputs,
        *(leaf for leaf, x in outside if x.requires_grad),
    )
    executable = kernel.program.executable(
        frozenset(leaf for leaf in leaves if leaf.dtype.is_floating_point), kernel.backend
    )
    backward = executable.backward(frozenset([*loop.carries, *loop.results])).kernel
    return {"forward": executable.forward.source, "backward": backward.source}
