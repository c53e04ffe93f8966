"""Checks that a loop or a schedule is well formed, so that a fault is found where it is made.

It runs after lowering and after each pass if `TORCHNERV_VERIFY=1` is in the environment, as it is
in the tests. The rules for single values are in `type_rules`, and those for schedules in
`schedule_rules`.
"""

import math
import os
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torchnerv.compiler.ir.loop import ROLES, Arguments, Extent, Loop, Outer, Use
from torchnerv.compiler.ir.printer import named, type_of
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.ir.schedule_rules import schedule_faults
from torchnerv.compiler.ir.type_rules import block_fault, value_fault
from torchnerv.compiler.ir.values import Value

P = ParamSpec("P")
R = TypeVar("R")

enabled = os.environ.get("TORCHNERV_VERIFY") == "1"

_CARRIES = "carry", "carry_grad"
_READ_FORWARD = {"carry", "input", "row", "weight", "number", "constant", "index"}
_READ_BACKWARD = {"carry_grad", "cotangent", "tape"}
_WRITTEN = {"tape", *(op for op, role in ROLES.items() if role.use is not Use.READ)} - {"last"}


class VerificationError(Exception):
    """A stage of the compiler has made something that is not well formed, which is a bug in it."""


def _kind(value: Value) -> tuple[Any, ...]:
    return value.shape, value.dtype


def _outer_fault(outer: Outer) -> str | None:
    target, block, left, right = outer
    if target.op != "weight_grad":
        return "is no weight's gradient"
    if fault := block_fault(block, target):
        return fault
    heads, depth = target.shape[:-2], left.shape[-2:-1]
    for factor, side in ((left, block.rows), (right, block.columns)):
        if _kind(factor) != ((*heads, *depth, len(side)), target.dtype) or not depth:
            return f"cannot take the outer product of {type_of(left)} and {type_of(right)}"
    return None


def _loop_faults(loop: Loop) -> Iterator[tuple[Value, str]]:
    """Yield each value that breaks a rule, with a phrase that says how."""
    values = loop.values()
    for value in values:
        if fault := value_fault(value):
            yield value, fault
    targets = [*loop.results, *(outer.target for outer in loop.outers)]
    # A backward loop reads the forward pass's carries too, until `with_tape` has replaced them.
    is_backward = any(place.op.endswith("_grad") for place in (*loop.carries, *targets))
    own = "carry_grad" if is_backward else "carry"
    for value in values:
        if value.args:
            continue
        if value.op not in _READ_FORWARD and value.op not in _READ_BACKWARD:
            yield value, "is a leaf that no step can read"
        if value.op == own and value not in loop.carries:
            yield value, "is read, but the loop gives it no next value"
        if value in loop.results:
            yield value, "is both read and written"
    for carry, value in loop.carries.items():
        if carry.op not in _CARRIES:
            yield carry, "is carried, but is no carry"
        if _kind(carry) != _kind(value):
            yield carry, f"has a next value of {type_of(value)}"
    for target, value in loop.results.items():
        if target.op not in _WRITTEN:
            yield target, "is no place for a result"
        if _kind(target) != _kind(value):
            yield target, f"is given a value of {type_of(value)}"
    for outer in loop.outers:
        if fault := _outer_fault(outer):
            yield outer.target, fault
    by_name: dict[str, Value] = {}
    for leaf in (*values, *loop.carries, *loop.results):
        is_named = not leaf.args and leaf.op not in ("constant", "index")
        if is_named and (other := by_name.setdefault(leaf.name, leaf)) is not leaf:
            yield leaf, f"has the name of another leaf, of {type_of(other)}"


def _raise_first(faults: Iterator[tuple[Value, str]], loop: Loop, stage: str) -> None:
    for value, fault in faults:
        raise VerificationError(f"after {stage}, {named(value, loop)} {fault}")


def verify(made: Any, stage: str) -> None:
    """Check a loop, a schedule, or those among a tuple's items.

    Args:
        stage: The pass that has made it.

    Raises:
        VerificationError: The message names the stage, and the value as the printer shows it.
    """
    if isinstance(made, Loop):
        _raise_first(_loop_faults(made), made, stage)
    elif isinstance(made, Schedule):
        _raise_first(schedule_faults(made), made.loop, stage)
    elif isinstance(made, tuple):
        for item in made:
            if isinstance(item, Loop | Schedule):
                verify(item, stage)


def verified(run: Callable[P, R]) -> Callable[P, R]:
    """Make a pass check what it returns, whenever the verifier is enabled."""

    @wraps(run)
    def run_and_verify(*args: P.args, **kwargs: P.kwargs) -> R:
        made = run(*args, **kwargs)
        if enabled:
            verify(made, run.__name__)
        return made

    return run_and_verify


def verify_arguments(tensors: Arguments, extent: Extent) -> None:
    """Check a kernel's tensors against their leaves, since the kernel itself sees only memory."""
    for leaf, tensor in tensors.items():
        axes = ROLES[leaf.op].axes
        leading, rest = tensor.shape[:axes], tensor.shape[axes:]
        needed = (extent.steps, extent.batch)[2 - axes :]
        fits = (
            tensor.dtype == leaf.dtype
            and len(leading) == axes
            and all(size >= least for size, least in zip(leading, needed, strict=True))
            and math.prod(rest) == leaf.size
        )
        if not fits or not tensor[(0,) * axes].is_contiguous():
            raise VerificationError(
                f"at a launch on {extent.steps} steps of {extent.batch} rows, {leaf.name}: "
                f"{type_of(leaf)} is given {tensor.dtype} {list(tensor.shape)} "
                f"with the strides {list(tensor.stride())}"
            )
