"""A step that is split at its cycles, with the tensors and numbers of one call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.backends import Backend
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.frontend.split.arrange import Way
from torchnerv.compiler.frontend.split.parts import Part
from torchnerv.compiler.runtime.assumptions import BrokenAssumption, Script
from torchnerv.compiler.runtime.torch_parts import Draws, TorchPart
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.fused_step import FusedStep, Outcome, are_alike
from torchnerv.loops.fusing.plans import SplitPlan

_CHUNK_BYTES, _CHUNK_BYTES_ON_A_GPU = 2**22, 2**27
"""The most that one tensor has of a chunk of steps, unless it has more of a single step."""


class SplitStep:
    """The parts of a step, ready to run one after another on a chunk of steps.

    Attributes:
        runners: What runs each part.
    """

    def __init__(self, plan: SplitPlan, trace: Trace, backend: Backend) -> None:
        self.plan, self.split, self.trace, self.backend = plan, plan.split, trace, backend
        self._values: list[Any] = [*self.split.examples]  # which keeps no result of the record
        for k, value in enumerate(trace.values):
            self._values[k] = self._values[k] if isinstance(value, Tensor) else value
        for slot in trace.outside:
            self._values[slot.number] = trace.values[slot.number]
        self.runners = list[FusedStep | TorchPart]()
        for part, runner, private in zip(self.split.parts, plan.runners, plan.private, strict=True):
            if isinstance(runner, TorchPart):
                self.runners.append(runner)
                continue
            assert part.lowered
            kernel = FusedStep.of(part.lowered, runner, part.as_trace(trace, self._values), backend)
            self.runners.append(kernel._replace(private=private))

    @property
    def kernels(self) -> list[FusedStep]:
        return [runner for runner in self.runners if isinstance(runner, FusedStep)]

    @property
    def refusal(self) -> Unsupported | None:
        """Why a cycle is stepped, if one is."""
        return next((own.error(self.trace) for own in self.plan.refusals if own), None)

    @property
    def has_draws(self) -> bool:
        return any(operation[0].is_random for operation in self.split.script)

    @property
    def is_checked_on_host(self) -> bool:
        """Whether the plain loop may have to take over, other than to raise an error."""
        return self.trace.has_tests or any(own.is_checked_on_host for own in self.kernels)

    @property
    def chunk_steps(self) -> int:
        """The steps that run at once, which are so few that their tensors stay in the cache."""
        most = _CHUNK_BYTES_ON_A_GPU if self.backend.is_launch_bound else _CHUNK_BYTES
        return max(1, most // self.split.step_bytes)

    def computes_as(self, other: object, gradients: bool) -> bool:
        """Whether two steps are the same function, with the same gradients."""
        if not (isinstance(other, SplitStep) and self.plan is other.plan):
            return False
        outside = ([own._values[x.number] for x in own.trace.outside] for own in (self, other))
        numbers = ([repr(x) for x in own._values if type(x) is float] for own in (self, other))
        return next(numbers) == next(numbers) and are_alike(*outside)

    def _run_parts(
        self,
        call: Call,
        state: Sequence[Tensor],
        draws: Draws,
        run_kernel: Callable[[Part, FusedStep, Call, list[Tensor]], Outcome],
    ) -> Outcome:
        split, values, state, steps = self.split, list(self._values), list(state), call.steps
        for slot, x in zip(split.inputs, call.xs, strict=True):
            values[slot.number] = x.flip(0) if call.reverse else x
        for part, runner in zip(split.parts, self.runners, strict=True):
            if isinstance(runner, TorchPart):
                run = runner.run_stepped if part.way is Way.STEPPED else runner.run_at_once
                run(values, state, steps, draws)
            else:
                xs = [values[slot.number] for slot in part.inputs]
                own = call._replace(xs=xs, dim=0, reverse=False)
                first = [state[carry.number] for carry in part.carries]
                last, ys = run_kernel(part, runner, own, first)
                for carry, x in zip(part.carries, last, strict=True):
                    state[carry.number] = x
                for slot, y in zip(part.outputs, ys, strict=True):
                    values[slot.number] = y
            for slot in part.spent:
                values[slot.number] = None
        ys = [values[slot.number] for slot in split.outputs]
        pairs = zip(split.outputs, ys, strict=True)
        ys = [y if slot in split.varying else y.expand(steps, *y.shape) for slot, y in pairs]
        return state, [y.flip(0) for y in ys] if call.reverse else ys

    def run(self, call: Call, state: Sequence[Tensor], draws: Draws, checks: bool) -> Outcome:
        """Run all steps of a call from a state, or raise `BrokenAssumption` or `NotTrusted`.

        With `lengths`, the call has none, but real frames in the padding and a mask of it.

        Args:
            checks: Whether a kernel must have passed any self-check that its backend needs.
        """
        try:
            # The record has autocast's casts already.
            with torch.autocast(self.backend.device.type, enabled=False):
                return self._run_parts(
                    call, state, draws, lambda _, kernel, *args: kernel.run(*args, draws, checks)
                )
        except (RuntimeError, IndexError) as error:
            # Some step has an index out of range, say. If the loop gets there, it will raise.
            raise BrokenAssumption(call.steps // 2, is_exact=call.steps == 1) from error

    def script(self, call: Call, state: Sequence[Tensor], draws: Draws) -> Script:
        """Return the random draws and the answers that the parts have had in a call's only step."""
        entries: dict[int, Any] = {}

        def run_kernel(part: Part, kernel: FusedStep, own: Call, first: list[Tensor]) -> Outcome:
            noted = (id(x) for x in part.operations if x[0].is_random or x[0].is_test)
            entries.update(zip(noted, kernel.script(own, first, draws), strict=True))
            return kernel.run(own, first, draws, checks=False)

        with torch.no_grad(), suppress(BrokenAssumption, RuntimeError, IndexError):
            self._run_parts(call, state, draws, run_kernel)
        script = Script()
        for operation in self.split.script:
            operator, encoded, *_ = operation
            if operator.is_test:
                script.append(encoded[0] and encoded[1].value)
            elif drawn := draws.at(operation, draws.first):
                is_whole = len(drawn) == 1 or operator.name == "native_dropout"
                script.append(drawn[-1].detach() if is_whole else None)
            else:
                script.append(entries.get(id(operation)))
        return script
