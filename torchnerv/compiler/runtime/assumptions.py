"""Checks what a kernel has assumed, and lets the plain loop repeat the step that broke it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import DispatchMode
from torchnerv._compat.tensors import assert_on_device
from torchnerv.compiler.frontend.lowering.assumed import Assumptions
from torchnerv.compiler.frontend.lowering.rerun import dropped
from torchnerv.compiler.frontend.recording.events import operator_of
from torchnerv.compiler.frontend.recording.truth import SpelledTests
from torchnerv.compiler.ir.interpreter import evaluate

Script = list[Tensor | bool | None]
"""The result of each random operation of a step and the answer of each test, in their order.

That of dropout is its mask. It is None for a draw that is not known, and for a test of a tensor
that is the same at every step.
"""


class BrokenAssumption(Exception):
    """The results of some steps are of no use, and nothing has been changed.

    Attributes:
        step: The number of steps that are worth running again.
        is_exact: Whether the one after those is known to be at fault.
    """

    def __init__(self, step: int, is_exact: bool = True) -> None:
        super().__init__(step)
        self.step, self.is_exact = step, is_exact


def steps_that_held(assumed: Assumptions, outputs: Sequence[Tensor], reverse: bool) -> int | None:
    """Return the number of steps before the first that breaks an assumption, if one does."""
    if not assumed.tests and (
        assumed.broken is None or (outputs[-1].is_cpu and not outputs[-1].any())
    ):
        return None
    if assumed.are_errors and not outputs[-1].is_cpu:  # which torch finds on the device too
        assert_on_device(
            ~outputs[-1].any(), "a scan's step has an index, a divisor or odds out of range"
        )
        return None
    steps = len(outputs[0])
    known = {
        leaf: frames.sum(1, dtype=frames.dtype) if how == "sum" else frames.amax(1)
        for (leaf, (how, _)), frames in zip(assumed.pools.items(), outputs, strict=False)
    }
    evaluate(assumed.tests, known, steps)
    failures = [~known[test].flatten() for test in assumed.tests]
    if assumed.broken:
        failures.append(outputs[-1].any(1))
    failed = torch.stack(failures).any(0).cpu().nonzero()
    if not len(failed):
        return None
    return steps - 1 - int(failed[-1]) if reverse else int(failed[0])


class SameDraws(DispatchMode):
    """Gives a step the random numbers that it had in the kernel, until a test has another answer.

    Fresh ones would favour the answer that was assumed, since it would get a second chance.
    """

    def __init__(self, script: Script) -> None:
        super().__init__()
        self._script = list(reversed(script))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with SpelledTests(), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(op), kwargs or {}
        if operator.is_composite:
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if self._script and (operator.is_random or (operator.is_test and isinstance(result, bool))):
            expected = self._script.pop()
            if isinstance(expected, Tensor) and operator.name == "native_dropout":
                result[0].copy_(dropped(args[0], args[1], expected))
                result[1].copy_(expected)
            elif (
                isinstance(expected, Tensor)
                and operator.is_random
                and isinstance(result, Tensor)  # cuDNN's layers draw their own dropout
                and expected.shape == result.shape
            ):
                result.copy_(expected)
            elif expected is not None and expected is not result:
                self._script.clear()
        return result
