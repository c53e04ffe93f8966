"""Runs a cycle as a fused kernel, or says why not. The compiler is imported when it is needed."""

from collections.abc import Iterable
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat import tracing_with_proxies, transforms_active
from torchnerv.errors import BackendError
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.cell import Wiring
from torchnerv.nn.network.cycle import run_cycle
from torchnerv.nn.network.graph import Port
from torchnerv.nn.network.schedule import Stage, watched
from torchnerv.nn.network.stepped import Loop
from torchnerv.nn.network.values import Values
from torchnerv.ops.fused.cell import Sequences

FEWEST_TURNS = 4  # of the stepped loop. Fewer take less time than preparing a kernel's launch.


def _objection_to_mode(dtype: torch.dtype) -> str | None:
    if transforms_active():
        return "torch.func and forward-mode gradients need plain torch operations"
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or tracing_with_proxies():
        return "tracing and exporting need plain torch operations"
    if dtype not in (torch.float32, torch.float64):
        return f"the kernels compute in float32 or float64, not in {dtype}"
    if dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
        return "the kernels do not follow autocast"
    return None


def _objection_to_tensors(
    tensors: Iterable[Tensor], dtype: torch.dtype | None = None
) -> str | None:
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"the kernels run on the CPU, and a tensor is on {tensor.device}"
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return f"the kernels read dense tensors, not a {tensor.layout} {type(tensor).__name__}"
        if dtype and tensor.dtype != dtype:
            return f"the cycle reads {tensor.dtype} as well as {dtype}"
    return None


def _objection_to_layers(call: Call, stage: Stage, wiring: Wiring) -> str | None:
    for step in stage.steps:
        if any(map(watched, call.layers[step.layer].modules())):
            return f"layer {step.layer!r} has a hook, which must see every step"
    if wiring.integers:
        return f"integers or booleans enter or leave the cycle ({wiring.integers[0]})"
    return None


class Fusion:
    """What is known of a network's cycles. A copy starts afresh."""

    def __init__(self) -> None:
        self._wirings: dict[str, Wiring] = {}  # by each cycle's first layer
        self._compiled: dict[str, Any] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, ()

    def _prepared(self, call: Call, stage: Stage, insist: bool) -> Any:
        """The kernels, the survey and the wiring, or else why there are no kernels."""
        dtype, key = call.prototype.dtype, stage.steps[0].layer
        if objection := _objection_to_tensors([call.prototype]) or _objection_to_mode(dtype):
            return objection
        from torchnerv.ops.fused.compiled import Compiled
        from torchnerv.ops.fused.watch import survey

        with self._lock:
            if key not in self._compiled:
                self._wirings[key] = Wiring(call, stage)
                self._compiled[key] = Compiled(self._wirings[key].cell)
            wiring = self._wirings[key]
            found = survey(wiring.cell.step)
            kernels = (
                _objection_to_layers(call, stage, wiring)
                or _objection_to_tensors(found.weights.values())
                or self._compiled[key].now(found, dtype, insist)
            )
        return kernels if isinstance(kernels, str) else (kernels, found, wiring)

    def kernels(self, call: Call, stage: Stage) -> Any:
        prepared = self._prepared(call, stage, insist=True)
        return prepared if isinstance(prepared, str) else prepared[0]

    def _attempt(
        self, call: Call, stage: Stage, values: Values, insist: bool
    ) -> dict[Port, Tensor] | str:
        if isinstance(prepared := self._prepared(call, stage, insist), str):
            return prepared
        (kernels, found, wiring), line = prepared, values.line
        inputs = wiring.inputs(call, values)
        states = [
            call.state[call.graph.state_key(port)][delay:]
            if delay < 0
            else call.filled(port, line.batch).expand(delay, -1, *call.traits.rows[port].shape)
            for port, delay, _ in wiring.carried
        ]
        if objection := _objection_to_tensors([*inputs, *states], call.prototype.dtype):
            return objection
        sequences = Sequences(
            line.steps, line.batch, line.lengths, line.resets, stage.stride < 0, call.fill
        )
        results = kernels(sequences, found, inputs, states)
        for port, carry in wiring.states.items():
            values.settle(port, results[len(wiring.outputs) + carry])
        return dict(zip(wiring.outputs, results, strict=False))

    def _run(self, call: Call, stage: Stage, values: Values, insist: bool) -> dict[Port, Tensor]:
        if not insist and values.line.steps < FEWEST_TURNS * abs(stage.stride):
            return run_cycle(call, stage, values)
        if not isinstance(made := self._attempt(call, stage, values, insist), str):
            return made
        if insist:
            raise BackendError(
                f'backend="fused" cannot run the cycle through {stage.steps[0].layer!r}: {made}. '
                'Use backend="auto", which runs such a cycle stepped.'
            )
        return run_cycle(call, stage, values)

    def loop(self, insist: bool) -> Loop:
        """Within `torch.compile`, fusing must be insisted on, since it breaks the graph."""
        if not torch.compiler.is_dynamo_compiling():
            return partial(self._run, insist=insist)
        return torch.compiler.disable(partial(self._run, insist=True)) if insist else run_cycle
