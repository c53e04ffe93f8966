"""Runs a cycle through the compiler of `scan`, or says why it has no kernel.

A layer never sees padding. So where a recorded step turns out to have no kernel, it is not `scan`'s
plain loop that goes on from it but `run_cycle`, which works on the real rows alone.
"""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat.modules import has_hooks
from torchnerv.compiler.backends.registry import has_kernels
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import BackendError
from torchnerv.loops import call as scans
from torchnerv.loops import costs, dispatch
from torchnerv.loops.compiled import compiled_scan
from torchnerv.loops.fused import KernelStart, run_fused
from torchnerv.loops.fused_step import FusedStep, NotTrusted
from torchnerv.loops.recorded_step import Fusable, side_effect
from torchnerv.loops.reference import PlainLoop, Result
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.cell import Tensors, Wiring
from torchnerv.nn.network.cycle import run_cycle
from torchnerv.nn.network.graph import Port
from torchnerv.nn.network.schedule import Stage
from torchnerv.nn.network.stepped import Loop
from torchnerv.nn.network.timeline import Timeline
from torchnerv.nn.network.values import Values
from torchnerv.utils.operators import recording
from torchnerv.utils.transfer import to_device

FEWEST_TURNS = costs.FEWEST_STEPS
"""A stepped loop of fewer turns takes less time than recording one of them."""

_MOST_CARRIED = 16_384  # numbers of one row, all of which a kernel moves at each step
_RECORD_IN_TURNS = 6


def _layers(call: Call, stage: Stage) -> list[nn.Module]:
    return [call.layers[step.layer] for step in stage.steps]


def _check(call: Call, stage: Stage) -> None:
    for step in stage.steps:
        if any(map(has_hooks, call.layers[step.layer].modules())):
            raise Unsupported(
                "has a hook, which must see every step", place=(f"layer {step.layer!r}", "", 0)
            )


def _scan_call(
    call: Call, wiring: Wiring, step: Any, xs: list[Tensor], line: Timeline
) -> scans.Call:
    init = wiring.init(call, line.batch)
    scanned = scans.checked(
        step, init, tuple(xs), line.steps, 0, wiring.reverse, line.lengths, line.resets, call.fill
    )
    return scanned._replace(rows=line.batch)


def _on_rows(scanned: scans.Call, rows: Tensor, time: int) -> scans.Call:
    """Return the call of one step on some rows."""
    rows = to_device(rows, scanned.backend.device)
    init, xs = [x[rows] for x in scanned.init], [x[time, rows][None] for x in scanned.xs]
    return scanned._replace(init=init, xs=xs, steps=1, lengths=None, rows=len(rows))


def _ragged(
    real: scans.Call, trial: scans.Call, line: Timeline, roots: list[nn.Module], auto: bool
) -> KernelStart | None:
    """Return a kernel for rows of unequal lengths, which must serve every number of them.

    The first step runs on its real rows. Only if it changes nothing is it tried on all.
    """
    time = line.steps - 1 if real.reverse else 0
    first = _on_rows(real, line.running(time), time)
    with Watch(roots) as watch:
        first.apply(first.init, [x[0] for x in first.xs])
    if watch.effect:
        raise watch.effect
    if changes := watch.changes():
        raise side_effect(changes)
    start = dispatch.dry_run(trial, roots)
    if start.done:
        raise Unsupported("needs its first step to run apart, which lengths do not allow")
    times = {
        count: t
        for t, count in enumerate(line.counts)
        if count < line.batch and start.fusable.trace.reads_sizes
    }
    if auto and len(times) * _RECORD_IN_TURNS > line.steps:
        return None
    for time in times.values():
        fewer = dispatch.dry_run(_on_rows(trial, line.running(time), time), roots)
        if fewer.done or not fewer.fusable.computes_as(start.fusable, gradients=True):
            raise Unsupported("computes with the number of rows, which falls where a row ends")
    return start


def _kept(wiring: Wiring, values: Values, carry: Any, ys: Any) -> dict[Port, Tensor]:
    for port, state in wiring.next_states(carry).items():
        values.settle(port, state)
    return {port: values.line.pack(y) for port, y in zip(wiring.outputs, ys, strict=True)}


def _fresh(real: scans.Call, start: KernelStart) -> PlainLoop:
    loop = PlainLoop(real)
    loop.y_tree = start.loop.y_tree
    return loop


class Fusion:
    """Runs a network's cycles, and knows how each is wired. A copy starts afresh."""

    def __init__(self) -> None:
        self._wirings: dict[str, Wiring] = {}  # by each cycle's first layer

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, ()

    def _wiring(self, call: Call, stage: Stage) -> Wiring:
        if (name := stage.steps[0].layer) not in self._wirings:
            self._wirings[name] = Wiring(call, stage)
        return self._wirings[name]

    def kernels(self, call: Call, stage: Stage, backend: str) -> Fusable | str:
        """Return a cycle's program for made-up rows, or why it has none. It leaves no mark."""
        wiring, batch = self._wiring(call, stage), 2
        ports = [*(edge.port for edge in wiring.outer), *(Port(s.layer) for s in wiring.looking)]
        try:
            with torch.inference_mode(False), torch.enable_grad():
                xs = [call.zeros(port, 1, batch) for port in ports]
                init = [
                    call.zeros(port, batch, depth) if depth > 1 else call.zeros(port, batch)
                    for port, depth in wiring.depths.items()
                ]
                for x in (*init, *xs):
                    x.requires_grad_(x.is_floating_point())
                scanned = scans.checked(partial(wiring.step, call), tuple(init), tuple(xs), 1)
                chosen = dispatch.check_mode([*init, *xs], backend)
                _check(call, stage)
                body = dispatch.dry_run(
                    scanned._replace(rows=batch, backend=chosen), _layers(call, stage)
                ).fusable.body
                return body if isinstance(body, FusedStep) else str(body.refusal or "it is split")
        except Unsupported as refusal:
            return str(refusal)
        except Exception as error:  # a layer can refuse made-up rows in any way
            return f"a layer cannot be tried ({type(error).__name__}: {error})"

    def _attempt(
        self, call: Call, stage: Stage, values: Values, done: list[dict[Port, Tensor]], backend: str
    ) -> Result | None:
        """Return the scan's results, or None if a kernel does not pay. Real steps go to `done`."""
        wiring, line, roots = self._wiring(call, stage), values.line, _layers(call, stage)
        auto = backend == "auto"
        dispatch.check_mode([call.prototype.new_empty(1)], backend)
        _check(call, stage)

        def real_step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            done.append(made := wiring.turn(call, carry, x))
            return wiring.results(call, carry, made)

        xs = [line.unpack(rows, padded=False) for rows in wiring.inputs(call, values)]
        real = _scan_call(call, wiring, real_step, xs, line)
        real = real._replace(backend=dispatch.check_mode([*real.init, *real.xs], backend))
        if line.lengths is None:
            if (
                start := dispatch.record_steps(loop := PlainLoop(real), partial(Watch, roots))
            ) is None:
                return loop.finish()
        else:
            start = _ragged(real, real._replace(step=partial(wiring.step, call)), line, roots, auto)
        if start:
            dispatch.check_kernel(real, start.fusable, backend)
            if line.lengths is not None and (
                not isinstance(start.fusable.body, FusedStep) or start.fusable.trace.has_tests
            ):
                return None
        turns = line.steps // abs(stage.stride)
        if start and (not auto or turns >= costs.fewest_steps(start.fusable, len(done))):
            with suppress(NotTrusted):
                start = start if line.lengths is None else start._replace(loop=_fresh(real, start))
                run_fused(start, auto)
                return start.loop.finish()
        return None

    def _may_pay(self, call: Call, stage: Stage, line: Timeline) -> bool:
        if line.steps < FEWEST_TURNS * abs(stage.stride) or not has_kernels(call.prototype.device):
            return False
        wiring = self._wiring(call, stage)
        sizes = (
            depth * math.prod(call.traits.rows[port].shape)
            for port, depth in wiring.depths.items()
            if depth > 1
        )
        return sum(sizes) <= _MOST_CARRIED

    def _run(self, call: Call, stage: Stage, values: Values, backend: str) -> dict[Port, Tensor]:
        done, auto = list[dict[Port, Tensor]](), backend == "auto"
        if recording() or (auto and not self._may_pay(call, stage, values.line)):
            return run_cycle(call, stage, values)
        line, wiring, results = values.line, self._wiring(call, stage), None
        identity, turns = (id(wiring), line.batch), line.steps // abs(stage.stride)
        kind = costs.kind_of_call(identity, turns, [call.prototype]) if auto else None
        if not costs.is_worth_recording(kind):
            return run_cycle(call, stage, values)
        try:
            results = self._attempt(call, stage, values, done, backend)
        except Unsupported as refusal:
            if not auto:
                raise BackendError(
                    f'backend="{backend}" cannot run the cycle through {stage.steps[0].layer!r}: '
                    f'{refusal}. Use backend="auto", which runs such a cycle stepped.'
                ) from None
        costs.note_way(kind, results is not None)
        if results:
            return _kept(wiring, values, results[0], results[2])
        return run_cycle(call, stage, values, done)

    def loop(self, backend: str, fusable: tuple[str, ...] = ()) -> Loop:
        """Return what runs each cycle.

        Args:
            backend: With any but `"auto"`, a cycle that has no kernel is an error.
            fusable: Under `torch.compile`, the first layers of the cycles that have one.
        """
        if not torch.compiler.is_dynamo_compiling():
            return partial(self._run, backend=backend)
        insist = backend != "auto"

        def compiled(call: Call, stage: Stage, values: Values) -> dict[Port, Tensor]:
            line = values.line
            long = insist or line.steps >= FEWEST_TURNS * abs(stage.stride)
            if stage.steps[0].layer in fusable and line.lengths is None and long:
                wiring = Wiring(call, stage)
                xs = [line.unpack(rows, padded=False) for rows in wiring.inputs(call, values)]
                scanned = _scan_call(call, wiring, partial(wiring.step, call), xs, line)
                return _kept(
                    wiring,
                    values,
                    *compiled_scan(scanned, backend, warn=False),
                )
            if insist:
                return torch.compiler.disable(self._run)(call, stage, values, backend)
            return run_cycle(call, stage, values)

        return compiled
