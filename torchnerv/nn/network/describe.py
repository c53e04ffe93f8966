"""A schedule and its kernels as text, and a graph as a Mermaid flowchart."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from torchnerv.loops.describe import counted, products_of, sources_of
from torchnerv.nn.network.graph import Edge, Graph, Port
from torchnerv.nn.network.layers import Layers
from torchnerv.nn.network.probe import Traits
from torchnerv.nn.network.schedule import Stage, Step


def _names(edges: Iterable[Edge]) -> str:
    return ", ".join(edge.text for edge in edges)


def _line(step: Step, graph: Graph, layers: Layers, traits: Traits, looping: bool) -> list[str]:
    name, declared, notes = step.layer, graph.arguments[step.layer], []
    edges = step.arguments
    if product := step.product:
        parts = sorted((part for parts in product for part in parts), key=lambda p: p.columns.start)
        edges = tuple(part.edge for part in parts)
        if product.looked_up:
            notes.append(f"looks up {_names(part.edge for part in product.looked_up)}")
        if product.outer and looping:
            notes.append(
                f"multiplies {_names(part.edge for part in product.outer)} before the loop"
            )
        if looping:
            notes.append(
                "one weight gradient after it" if notes else "one weight gradient after the loop"
            )
    elif edges != declared:
        notes.append(f"looks up {_names(edges)}")
    if name in traits.in_place:
        notes.append("works in place, on a copy")
    if name in traits.stateful:
        notes.append(f"keeps state in {traits.stateful[name]}, so it sees one step at a time")
    if name in traits.mixing:
        notes.append("mixes rows, so it sees one step at a time")
    return [f"  {name} = {type(layers[name]).__name__}({_names(edges)})", "; ".join(notes)]


def _title(stride: int, kernels: Any) -> list[str]:
    if not stride:
        return ["once, over all steps:"]
    start = f"cycle, {'forwards' if stride > 0 else 'backwards'}"
    if kernels is None or isinstance(kernels, str):
        reason = [f"  # not fused: {kernels}"] if kernels else []
        return [f"{start}, {counted(abs(stride), 'step')} at a time:", *reason]
    return [f"{start}, fused, with {products_of(kernels)}:"]


def source(fused: Mapping[int, Any]) -> str:
    parts = []
    for number, kernels in enumerate(fused.values(), 1):
        if isinstance(kernels, str):
            parts.append(f"# Cycle {number} is not fused: {kernels!r}\n")
        else:
            parts += [
                f"# Cycle {number}, {way}\n{text}" for way, text in sources_of(kernels).items()
            ]
    return "\n\n".join(parts)


def plan(
    stages: list[Stage],
    fused: Mapping[int, Any],
    graph: Graph,
    layers: Layers,
    traits: Traits,
    state: Iterable[str],
) -> str:
    rows = []
    for _, alike in groupby(enumerate(stages), lambda pair: pair[0] if pair[1].stride else None):
        for i, (number, stage) in enumerate(alike):
            kernels = fused.get(number)
            if i == 0:
                rows += [[text, ""] for text in _title(stage.stride, kernels)]
            stepping = bool(stage.stride) and isinstance(kernels, str | None)
            rows += [_line(step, graph, layers, traits, stepping) for step in stage.steps]
    width = max((len(text) for text, note in rows if note), default=0)
    lines = [f"{text:{width}}  # {note}" if note else text for text, note in rows]
    run = {step.layer for stage in stages for step in stage.steps}
    if skipped := [name for name in graph.arguments if name not in run]:
        lines.append(f"never built: {', '.join(skipped)}")
    return "\n".join([*lines, f"state: {', '.join(state) or 'none'}"])


def _label(text: str) -> str:
    """Whatever a name holds, it stays text."""
    return re.sub(r"[^\w .,:@+-]", lambda match: f"#{ord(match[0])};", text)


def mermaid(graph: Graph, layers: Layers, traits: Traits) -> str:
    nodes = {name: f"n{i}" for i, name in enumerate((*graph.inputs, *graph.arguments))}
    lines = ["flowchart LR"]
    lines += [f'{nodes[n]}(["{_label(f"{n}: {traits.rows[Port(n)]}")}"])' for n in graph.inputs]
    lines += [
        f'{nodes[n]}["{_label(f"{n}: {type(layers[n]).__name__}")}"]' for n in graph.arguments
    ]
    for i, (reader, edge) in enumerate(graph.edges()):
        target = nodes[reader] if reader else f'out{i}((("{_label(edge.text)}")))'
        words = [f"result {edge.port.result}"] if edge.numbered else []
        if edge.delay:
            words.append(f"t{edge.delay:+}")
        arrow = ("-.->" if edge.delay else "-->") + (f'|"{", ".join(words)}"|' if words else "")
        lines.append(f"{nodes[edge.port.name]} {arrow} {target}")
    return "\n    ".join(lines)
