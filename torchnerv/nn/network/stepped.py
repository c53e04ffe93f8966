"""Runs a schedule, stage by stage."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchnerv.nn.network.call import Call, Result
from torchnerv.nn.network.cycle import run_cycle
from torchnerv.nn.network.graph import Port
from torchnerv.nn.network.layers import is_sequence_layer, on_sequences
from torchnerv.nn.network.product import outer_sum
from torchnerv.nn.network.schedule import Stage, Step
from torchnerv.nn.network.timeline import joined
from torchnerv.nn.network.values import Values

Loop = Callable[[Call, Stage, Values], dict[Port, Tensor]]
"""Gives the rows of the ports that a cycle keeps, or sets a port's next state itself."""


def _once(call: Call, step: Step, values: Values) -> Sequence[Tensor]:
    layer: Any = call.layers[step.layer]
    if step.product:
        return (outer_sum(layer, step.product, values),)
    arguments, line = [values.read(edge) for edge in step.arguments], values.line
    if step.layer in call.traits.stateful:
        steps = zip(*(rows.split(line.counts) for rows in arguments), strict=True)
        made = [call.on_rows(step.layer, own) for own in steps]
        return [joined(parts) for parts in zip(*made, strict=True)]
    if not is_sequence_layer(layer):
        return call.on_rows(step.layer, arguments)
    dense = [line.unpack(rows, padded=False) for rows in arguments]
    results, own = on_sequences(step.layer, layer, dense, call.state, line.lengths, line.resets)
    values.state |= own
    return [line.pack(result) for result in results]


def _advance(call: Call, stage: Stage, values: Values, loop: Loop) -> None:
    if stage.stride:
        made = loop(call, stage, values)
    else:
        (step,) = stage.steps
        made = {Port(step.layer, i): rows for i, rows in enumerate(_once(call, step, values))}
    for port in filter(made.__contains__, stage.keeps):
        values.add(port, made[port])
    for port in stage.frees:
        values.free(port)


def run(call: Call, stages: list[Stage], loop: Loop = run_cycle) -> Result:
    values = Values(call)
    for stage in stages:
        _advance(call, stage, values, loop)
    outputs = {e.text: values.line.unpack(values.read(e), padded=True) for e in call.graph.outputs}
    return outputs, values.state
