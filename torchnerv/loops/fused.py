"""Runs the steps that a kernel takes over, and joins them to those of the plain loop."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import no_longer_a_view
from torchnerv.compiler.frontend.effects.captured_state import CapturedState
from torchnerv.compiler.ir.interpreter import evaluate, outside_values
from torchnerv.compiler.ir.values import Value, ancestors
from torchnerv.compiler.runtime.assumptions import SameDraws, steps_that_held
from torchnerv.compiler.runtime.autograd import leaf_tensors, run_kernels
from torchnerv.compiler.runtime.launch import Launch
from torchnerv.compiler.runtime.noise import draw_noise
from torchnerv.compiler.runtime.self_check import is_lowered_right, is_trusted
from torchnerv.loops.call import Call
from torchnerv.loops.check_lowering import lowering_fault
from torchnerv.loops.recorded_step import Fusable
from torchnerv.loops.reference import PlainLoop, Result


class KernelStart(NamedTuple):
    """A kernel that takes over from a plain `loop` after `done` steps.

    Attributes:
        state: The carry that the loop had then, and after it the tensors of the `captured` state.
    """

    fusable: Fusable
    done: int
    state: list[Tensor]
    loop: PlainLoop
    captured: CapturedState


def _launch(call: Call, fusable: Fusable, state: Sequence[Tensor]) -> tuple[Launch, list[Tensor]]:
    """Return a call's launch, and the tensors of all its leaves but the random numbers."""
    lowered, backend, numbers = fusable.lowered, fusable.backend, fusable.numbers
    tensors = leaf_tensors(lowered, [*state, *call.xs], fusable.tensors, backend.device)
    pairs = tensors.items() if torch.is_grad_enabled() else ()
    wanted = frozenset(leaf for leaf, x in pairs if x.requires_grad)
    executable = fusable.program.executable_for(wanted, backend, numbers)
    shapes = [layout.kernel_shape(lowered.rows) for layout in lowered.results]
    shapes += ((lowered.rows, *value.shape) for value in lowered.assumed.outputs)
    extent = backend.extent(call.steps, lowered.rows, call.lengths, call.reverse)
    leaves = [*tensors, *lowered.noises]
    launch = Launch(fusable.program, executable, leaves, shapes, extent, numbers, call.dim != 0)
    return launch, [*tensors.values()]


def _script(
    call: Call, fusable: Fusable, state: Sequence[Tensor], noise: dict[Value, Tensor]
) -> list[Tensor | bool | None]:
    """Return the random draws and the answers that the kernel has had in a call's only step."""
    lowered, script = fusable.lowered, list[Tensor | bool | None]()
    device = fusable.backend.device
    tensors = leaf_tensors(lowered, [*state, *call.xs], fusable.tensors, device) | noise
    for entry in lowered.script:
        if not isinstance(entry, tuple):
            script.append(entry)
            continue
        value, layout = entry
        rows = lowered.rows if layout.batch else 1
        read = {leaf: tensors[leaf].detach() for leaf in ancestors([value]) if leaf in tensors}
        read = {
            leaf: x.narrow(int(leaf.op == "input"), 0, rows) if leaf.batched else x
            for leaf, x in read.items()
        }
        evaluate(
            [value], known := outside_values([value], read, fusable.numbers, rows, device), rows
        )
        frames = known[value].expand(rows, *value.shape).reshape(layout.kernel_shape(rows))
        script.append(layout.leave(frames, rows, 0))
    return script


def _fall_back(
    call: Call, failed: int, fusable: Fusable, state: list[Tensor], noise: dict[Value, Tensor]
) -> Result:
    """Run the plain loop from the step that has broken an assumption, with that step's draws."""
    carry = state[: len(call.init)]
    plain = PlainLoop(call.part(failed, call.steps)._replace(init=carry))
    if noise:
        drawn = {leaf: x[call.span(failed, failed + 1)] for leaf, x in noise.items()}
        with SameDraws(_script(call.part(failed, failed + 1), fusable, state, drawn)):
            results = call.apply(carry, plain.frame())
        plain.advance(*results)
    return plain.finish()


class BrokenAssumption(Exception):
    """A kernel's results are of no use, and nothing has been changed."""


class NotTrusted(Exception):
    """A kernel has not agreed with the plain loop, and nothing has been changed."""


def run_fused(call: Call, start: KernelStart, checks: bool, falls_back: bool = True) -> Result:
    """Return the results of the whole call.

    Args:
        checks: Whether the kernel must have passed any self-check that its backend needs.
        falls_back: Whether the plain loop goes on where an assumption fails. Else that raises.
    """
    fusable, done, state, loop, captured = start
    lowered, carries, rest = fusable.lowered, len(call.init), call.part(done, call.steps)
    launch, tensors = _launch(rest, fusable, state)
    checks = checks and call.backend.needs_self_check
    draw = partial(draw_noise, lowered, fusable.trace.values, launch.device, rest.steps)
    if checks and not (
        is_trusted(launch, lambda: [*tensors, *draw(made_up=True).values()])
        and is_lowered_right(lowered, launch, partial(lowering_fault, rest, fusable, state, launch))
    ):
        raise NotTrusted
    noise, stop = draw(), len(lowered.results)
    results = run_kernels(lowered, launch, [*tensors, *noise.values()], checks)
    good = steps_that_held(lowered.assumed, results[stop:], call.reverse)

    if good is not None and not falls_back:
        raise BrokenAssumption
    if good:  # what came after may hold anything, which a backward pass would meet
        launch, tensors = _launch(rest.part(0, good), fusable, state)
        drawn = (x[rest.span(0, good)] for x in noise.values())
        results = run_kernels(lowered, launch, [*tensors, *drawn], checks)

    loop.rewind(done, state[:carries])
    loop._stack()
    pieces = list(loop._pieces)
    if good != 0:
        fusable.check_before_backward(results)
        ys = (y.movedim(0, call.dim) if call.dim else y for y in results[len(state) : stop])
        pieces.append([*map(no_longer_a_view, ys)])
        state = [*map(no_longer_a_view, results[: len(state)])]
    carry = state[:carries]
    captured.put(state[carries:])
    if good is not None:
        carry, _, plain_ys = _fall_back(rest, good, fusable, state, noise)
        pieces.append(plain_ys)
    columns = zip(*(pieces[::-1] if call.reverse else pieces), strict=True)
    joined = [torch.cat(own, call.dim) if len(own) > 1 else own[0] for own in columns]
    return carry, loop.y_tree, joined
