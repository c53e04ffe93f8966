"""A step as one loop with all its constants, from which an exporter writes code of its own."""

from collections.abc import Container, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.tensors import pytree
from torchnerv.compiler.frontend.effects.captured_state import CapturedState, arrays_in, load
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.compiler.ir.interpreter import interpret
from torchnerv.compiler.ir.loop import Extent, Loop
from torchnerv.compiler.ir.values import Value, make
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import UserError
from torchnerv.loops.call import Call, Step, checked, pair
from torchnerv.loops.first_steps import with_tensors
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.fusing.fused_step import FusedStep
from torchnerv.loops.trees import Tree, flattened, others_in
from torchnerv.utils.operators import plain_operations

_FACTORS = None, 1, -1, 0.01, -0.01, 1e4, -1e4


class Standalone(NamedTuple):
    """A step that needs neither torch nor Python.

    Attributes:
        call: Of one step, on the example.
        loop: Has no gradient rules. Its results are the tensors of `y`.
        tensors, numbers: The value of each weight and number, and the first of each carry.
        inputs: A leaf for each tensor of `x`, whether or not the loop reads it.
        fault: Is true at a frame that `scan` would hand to the plain loop, if one can occur.
        captured: The last of the carries, which the step keeps in attributes.
    """

    call: Call
    loop: Loop
    tensors: dict[Value, Tensor]
    numbers: dict[int, float]
    inputs: list[Value]
    y_tree: Tree
    fault: Value | None
    captured: CapturedState

    @torch.no_grad()
    def run_plainly(self, xs: Sequence[Tensor], steps: int) -> tuple[list[Tensor], list[Tensor]]:
        """Run the step itself from its start, and leave no mark on it.

        Returns:
            Its outputs, and the tensors among which its state is afterwards.
        """
        outputs, captured = [], self.captured
        with dispatch.leaving_no_mark(self.call.roots) as new_watch, ExitStack() as undoing:
            watch = new_watch()
            undoing.enter_context(plain_operations())
            if captured.before:
                undoing.enter_context(Recorder(True, watch.seen).listening())
            carry = [x.clone() for x in self.call.init]
            with watch if captured.before else nullcontext():
                for time in range(steps):
                    carry, y = self.call.apply(carry, [x[time].clone() for x in xs])
                    outputs.append([x.clone() for x in self.y_tree.tensors(y, "a later step")])
            new = (x for own in watch.changes() for x in arrays_in(own.after, {}))
            old = (x for x in captured.written if id(x) in watch.seen)
            state = [x.clone() for x in (*carry, *old, *new) if isinstance(x, Tensor)]
        return [*map(torch.stack, zip(*outputs, strict=True))], state


def frames_like(example: Tensor, frames: int, generator: torch.Generator) -> Tensor:
    """Return frames that differ from one another, and that a step is likely to take."""
    shape = frames, *example.shape
    if example.is_floating_point():
        noise = torch.randn(shape, generator=generator, dtype=example.dtype)
        return torch.where(example == 0, noise / 2, example * (noise / 4).exp())
    low, high = min(int(example.min()), 0), min(max(int(example.max()), 1), 2**31 - 1)
    return torch.randint(max(low, -(2**31)), high + 1, shape, generator=generator).to(example.dtype)


def _without_numbers(call: Call, init: Any) -> Call:
    """Return the call with a tensor for each number in `init`, shaped as the step makes it."""
    (starts, structure), x = flattened(with_tensors(init, call)), [x[0] for x in call.xs]
    with (
        dispatch.leaving_no_mark(call.roots) as new_watch,
        Recorder(True, (watch := new_watch()).seen).listening(),
        watch,
    ):
        carry = structure.unflatten(pytree.tree_map_only(Tensor, Tensor.clone, starts))
        after = flattened(pair(call.step(carry, call.x_tree.filled([*map(Tensor.clone, x)])))[0])[0]
    grown = [
        start.to(new.dtype).expand_as(new)
        if isinstance(new, Tensor) and old is not start
        else start
        for old, start, new in zip(flattened(init)[0], starts, after, strict=False)
    ]
    tree, tensors = Tree.of("init", structure.unflatten([*grown, *starts[len(grown) :]]))
    return call._replace(carry_tree=tree, init=tensors)


def _first_state(captured: CapturedState, found: Container[int]) -> list[Tensor]:
    """Return the state that a step's attributes hold now. What it has yet to make counts as zeros.

    Args:
        found: The ids of all that the first step has found in Python's objects.
    """
    starts = {id(x): x if id(x) in found else torch.zeros_like(x) for x in captured.before}
    for holder, key, later, _ in captured.changes:
        pairs = zip(pytree.tree_leaves(later), pytree.tree_leaves(load(holder, key)), strict=False)
        for x, now in pairs:
            if isinstance(now, Tensor) and isinstance(x, Tensor) and now.shape in (x.shape, ()):
                starts[id(x)] = now.to(x.dtype).expand_as(x)
            elif isinstance(x, Tensor) and type(now) in (int, float):
                starts[id(x)] = torch.full_like(x, now)
    return [starts[id(x)] for x in captured.before]


def _is_near(found: Tensor, expected: Tensor) -> bool:
    if (found.numel(), found.dtype) != (expected.numel(), expected.dtype):
        return False
    found, expected = found.double().flatten(), expected.double().flatten()
    return found.allclose(
        expected, 0, 1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-6, True
    )


def _require_same_start(own: Standalone, steps: int) -> None:
    """Refuse a step whose first steps are not what the loop makes of the presumed first state.

    A step that makes its state of its first input may agree for some inputs. So outputs and state
    are compared for inputs of either sign and of many sizes.
    """
    generator, count = torch.Generator().manual_seed(0), len(own.loop.carries)
    for factor in _FACTORS:
        xs = [frames_like(x[0], steps, generator) for x in own.call.xs]
        xs = [x.abs() * factor if x.is_floating_point() and factor else x for x in xs]
        try:
            ys, state = own.run_plainly(xs, steps)
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError):
            if not factor:
                raise
            continue  # the step does not take such values
        tensors = own.tensors | dict(zip(own.inputs, xs, strict=True))
        found = interpret(own.loop, Extent(steps, 1, None, False), tensors, own.numbers)
        is_kept = all(any(_is_near(carry, x) for x in state) for carry in found[:count])
        if not (is_kept and all(map(_is_near, found[count:], ys))):
            reason = "begins otherwise than it goes on, from a state that is unknown"
            raise Unsupported(reason, "Pass all state in init, as the first step would make it")


def _call_of(step: Step, init: Any, x: Any) -> Call:
    """Return the call for one step, on copies of the caller's tensors."""
    (x_tree, frame), has_numbers = Tree.of("x", x), bool(others_in(init))
    xs = x_tree.filled([own.detach()[None].clone() for own in frame])
    call = checked(step, None if has_numbers else init, xs, 1)._replace(x_tree=x_tree)
    call = _without_numbers(call, init) if has_numbers else call
    if elsewhere := [own.device for own in (*call.init, *call.xs) if not own.is_cpu]:
        raise UserError(f"init and x must be on the CPU with the model, not on {elsewhere[0]}")
    dispatch.check_mode([*call.init, *call.xs], "cpu")
    return call._replace(init=[own.detach().clone() for own in call.init], is_standalone=True)


@torch.no_grad()
def standalone(step: Step, init: Any, x: Any) -> Standalone:
    """Return a step as one loop, given one frame `x`, or raise `Unsupported`. It leaves no mark."""
    call, watches = _call_of(step, init, x), list[Watch]()
    with dispatch.leaving_no_mark(call.roots) as new_watch, plain_operations():

        def kept_watch() -> Watch:
            watches.append(new_watch())
            return watches[-1]

        first_call = call._replace(init=[*map(Tensor.clone, call.init)])
        start = dispatch.find_kernel(first_call, kept_watch)
    body = start.fusable.body
    assert isinstance(body, FusedStep)
    forward, lowered = body.program.forward, body.lowered
    firsts = [*call.init, *_first_state(start.captured, watches[0].seen)]
    pairs = zip((*lowered.sources, *forward.carries), (*body.tensors, *firsts), strict=True)
    results = [*forward.results.items()]
    fault = results.pop()[1] if lowered.assumed.broken else None
    own = Standalone(
        call,
        Loop(forward.carries, dict(results)),
        {leaf: x.detach().to(leaf.dtype).reshape(leaf.shape) for leaf, x in pairs},
        body.numbers,
        [make("input", (), tuple(x.shape[1:]), x.dtype, k) for k, x in enumerate(call.xs)],
        start.loop.y_tree,
        fault,
        start.captured,
    )
    if start.done:
        _require_same_start(own, start.done + 1)
    return own
