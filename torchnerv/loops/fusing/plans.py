"""Decides how a recorded step runs: as one kernel, or split into parts. It is done once a key."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchnerv.compiler.backends import Backend
from torchnerv.compiler.frontend.lowering.formulas import NoFusedForm
from torchnerv.compiler.frontend.lowering.keyed_noise import with_keyed_noise
from torchnerv.compiler.frontend.lowering.lower import Lowered, check_dtype, lower
from torchnerv.compiler.frontend.lowering.rows import MixesRows
from torchnerv.compiler.frontend.recording.custom_functions import Custom
from torchnerv.compiler.frontend.recording.events import storage_of
from torchnerv.compiler.frontend.recording.recurrent import MOST_STEPS
from torchnerv.compiler.frontend.recording.trace import Slot, Trace
from torchnerv.compiler.frontend.split.arrange import Way
from torchnerv.compiler.frontend.split.dataflow import Dataflow
from torchnerv.compiler.frontend.split.parts import Part, Split, is_faster_in_torch, split
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.runtime.program import Program, program_of
from torchnerv.compiler.runtime.torch_parts import TorchPart
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import Call


class Refusal(NamedTuple):
    """An `Unsupported` that holds for all steps with one key, wherever their code stands."""

    reason: str
    cure: str
    slot: Slot | None

    @classmethod
    def of(cls, error: Unsupported, trace: Trace) -> "Refusal":
        slots = (slot for slot, place in trace.places.items() if place is error.place)
        return cls(error.reason, error.cure, next(slots, None))

    def error(self, trace: Trace) -> Unsupported:
        return Unsupported(self.reason, self.cure, trace.places[self.slot] if self.slot else None)


class KernelPlan(NamedTuple):
    lowered: Lowered
    program: Program


class SplitPlan(NamedTuple):
    """The parts of a step.

    Attributes:
        runners: What runs each of them.
        refusals: For each, why it is stepped, if it is.
        private: For each, its `FusedStep.private`.
    """

    split: Split
    runners: list[Program | TorchPart]
    refusals: list[Refusal | None]
    private: list[frozenset[Value]]


Plan = KernelPlan | SplitPlan | Refusal


def _lowered(
    backend: Backend,
    trace: Trace,
    customs: Sequence[Custom],
    results: Sequence[Slot],
    carries: int,
    whole_batch: bool = False,
    rows: int | None = None,
) -> Lowered:
    for slot in trace.given:
        check_dtype(trace.values[slot.number].dtype, backend.dtypes)
    lowered = lower(trace, customs, results, carries, rows, backend.dtypes, whole_batch)
    if missing := backend.missing_ops.intersection(value.op for value in lowered.loop.values()):
        raise Unsupported(f"needs an operation that these kernels lack ({min(missing)})")
    return lowered if "scramble" in backend.missing_ops else with_keyed_noise(lowered)


class _Planner(NamedTuple):
    call: Call
    trace: Trace
    customs: Sequence[Custom]
    results: Sequence[Slot]
    carries: int

    def kernel(self, whole_batch: bool = False) -> KernelPlan | Unsupported:
        """Return the plan with one kernel for all, or why there is none."""
        if self.call.lengths is not None and self.carries > len(self.call.init):
            return Unsupported("keeps state that belongs to no row")  # which the padding changes
        try:
            lowered = _lowered(self.call.backend, *self[1:], whole_batch, self.call.rows)
        except Unsupported as refusal:
            return refusal
        pools_numbers = any(leaf.dtype != torch.bool for leaf in lowered.assumed.pools)
        if self.call.lengths is not None and (self.trace.may_spot_first_step or pools_numbers):
            return Unsupported("tests values, among which are the padding's")  # which it skips
        return KernelPlan(lowered, program_of(lowered.loop))

    def parts(self) -> SplitPlan | Unsupported:
        """Return the plan with the step split at its cycles, or why there is none."""
        backend = self.call.backend
        state = range(len(self.call.init), self.carries)  # a row's own is in the carry by now
        masks = [k not in state for k in range(len(self.results))]
        try:
            flow = Dataflow(*self[1:], masks if self.call.lengths is not None else ())
            found = split(
                flow,
                lambda *args: _lowered(backend, *args),
                backend.dtypes,
                backend.is_launch_bound,
            )
        except Unsupported as refusal:
            return refusal
        runners = [
            program_of(part.lowered.loop) if part.lowered else TorchPart(found, part)
            for part in found.parts
        ]
        refusals = [Refusal.of(x.refusal, self.trace) if x.refusal else None for x in found.parts]
        return SplitPlan(found, runners, refusals, [*map(self._private_inputs, found.parts)])

    def _private_inputs(self, part: Part) -> frozenset[Value]:
        """Return a kernel's inputs that share no memory with what the step's caller has."""
        trace, known = self.trace, len(self.trace.values)
        public = (
            trace.values[slot.number] for slot in (*trace.given, *trace.outside, *self.results)
        )
        storages = {storage_of(x) for x in public if isinstance(x, torch.Tensor)}
        leaves = part.lowered.inputs.items() if part.lowered else ()
        numbers = ((leaf, part.inputs[k - len(part.carries)].number) for leaf, k in leaves)
        return frozenset(
            leaf for leaf, k in numbers if k < known and storage_of(trace.values[k]) not in storages
        )

    def standalone(self) -> KernelPlan | Unsupported:
        """Return the plan for code that can leave nothing to torch, or why there is none."""
        trace, before = self.trace, ""
        for operator, args, *_, results in trace.operations:
            if operator.is_random:
                cure = "Call eval() on a model with dropout, or pass the numbers in x"
                reason = f"draws random numbers ({operator.name})"
                return Unsupported(reason, cure, trace.places[results[0]])
            if operator.is_test and args[0] and before != "_is_all_true":  # which only validates
                reason = "tests a tensor's value in Python"
                return Unsupported(
                    reason, "Use torch.where, or remove an assertion", trace.places.get(args[0])
                )
            if operator.name == "mkldnn_rnn_layer":
                reason = f"gives a recurrent layer over {MOST_STEPS} steps at once"
                cure = "Export one step, since the C function takes any number of frames"
                return Unsupported(reason, cure, trace.places[results[0]])
            before = operator.name
        try:
            lowered = lower(*self[1:], None, self.call.backend.dtypes, True, is_standalone=True)
        except NoFusedForm as refusal:
            refusal.cure = "Do that outside the step, or write it with other operations"
            return refusal
        except Unsupported as refusal:
            return refusal
        return KernelPlan(lowered, program_of(lowered.loop))

    def best(self) -> KernelPlan | SplitPlan | Unsupported:
        trace, plan, on_gpu = self.trace, None, self.call.backend.is_launch_bound
        if any(is_faster_in_torch(own, trace.values, on_gpu) for own in trace.operations):
            plan = self.parts()
            if isinstance(plan, SplitPlan) and plan.split.gains_in_torch:
                return plan
        if isinstance(whole := self.kernel(), KernelPlan):
            return whole
        plan = plan or self.parts()
        # Where one row is the whole batch, a kernel cannot end the rows one by one.
        if isinstance(whole, MixesRows) and self.call.lengths is None:
            has_no_batch = all(trace.values[slot.number].dim() < 2 for slot in trace.given)
            if (
                isinstance(plan, Unsupported)
                or has_no_batch
                or any(part.way is Way.WHOLE_BATCH for part in plan.split.parts)
            ):
                whole = self.kernel(whole_batch=True)
        return whole if isinstance(whole, KernelPlan) else plan


def plan_of(
    call: Call, trace: Trace, customs: Sequence[Custom], results: Sequence[Slot], carries: int
) -> Plan:
    """Return the plan for a step whose first results and first arguments are so many `carries`."""
    planner = _Planner(call, trace, customs, results, carries)
    plan = planner.standalone() if call.is_standalone else planner.best()
    return Refusal.of(plan, trace) if isinstance(plan, Unsupported) else plan
