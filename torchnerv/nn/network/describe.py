"""A network's passes and their kernels as text, and its graph as a Mermaid flowchart."""

import re
from collections.abc import Iterable, Iterator

import torch

from torchnerv.loops.embedded import Kernels, gets_kernel, kernels_of
from torchnerv.nn.network.call import Call
from torchnerv.nn.network.graph import Graph, Port
from torchnerv.nn.network.layers import Layers
from torchnerv.nn.network.loop import hooked_layer
from torchnerv.nn.network.nodes import Node
from torchnerv.nn.network.passes import Pass, apart
from torchnerv.nn.network.probe import Traits
from torchnerv.nn.network.step import Step

_ROWS, _LONG = 2, 1000


def _is_loop(call: Call, own: Pass) -> bool:
    name, layer, *_ = own.step.nodes[0]
    return bool(own.direction or call.traits.habit(name, layer).state)


def _kernels(call: Call, step: Step) -> Kernels | str:
    """Return a step's kernels for made-up rows, or why it has none."""
    if name := hooked_layer(step):
        return f"layer {name!r} has a hook, which must see every step"
    try:
        with torch.inference_mode(False), torch.enable_grad():
            xs = tuple(call.zeros(edge.port, 1, _ROWS) for edge in step.inputs)
            sizes = (
                (p, [_ROWS, depth] if depth > 1 else [_ROWS]) for p, depth in step.depths.items()
            )
            carry = tuple(call.zeros(port, *own) for port, own in sizes)
            for x in (*carry, *xs):
                x.requires_grad_(x.is_floating_point())
            return kernels_of(step.prepared(), carry, xs, call.backend)
    except Exception as error:  # a layer can refuse made-up rows in any way
        return f"a layer cannot be tried ({type(error).__name__}: {error})"


def _shared(call: Call, passes: list[Pass]) -> Iterator[tuple[str, Kernels]]:
    """Yield the names and the kernel of each pass with several groups that large calls use."""
    is_used = call.backend != "reference" and gets_kernel(call.prototype, _LONG, call.backend)
    for step, _, _, parts in passes if is_used else ():
        if parts and not isinstance(kernels := _kernels(call, step), str):
            yield f"{step.nodes[0].name} to {step.nodes[-1].name}", kernels


def source(call: Call, passes: list[Pass]) -> str:
    parts = []
    for number, own in enumerate((own for own in apart(passes) if _is_loop(call, own)), 1):
        if isinstance(kernels := _kernels(call, own.step), str):
            parts.append(f"# Cycle {number} is not fused: {kernels!r}\n")
        else:
            parts += [f"# Cycle {number}, {way}\n{text}" for way, text in kernels.sources()]
    for names, kernels in _shared(call, passes):
        parts += [f"# Layers {names!r}, {way}\n{text}" for way, text in kernels.sources()]
    return "\n\n".join(parts)


def _title(call: Call, own: Pass) -> list[str]:
    if not _is_loop(call, own):
        return ["once, over all steps:"]
    start = {1: "cycle, forwards", -1: "cycle, backwards", 0: "loop, forwards"}[own.direction]
    if call.backend in ("reference", "stepped"):
        return [f"{start}, 1 step at a time:"]
    if isinstance(kernels := _kernels(call, own.step), str):
        return [f"{start}, 1 step at a time:", f"  # not fused: {kernels}"]
    return [f"{start}, fused, with {kernels.summary()}:"]


def _line(call: Call, node: Node) -> tuple[str, str]:
    name, layer, edges, *_ = node
    sources, notes = ", ".join(edge.text for edge in edges), list[str]()
    if edges != call.graph.arguments.get(name):
        rows = ((edge.text, call.traits.rows.get(edge.port)) for edge in edges)
        notes += (f"looks up {text}" for text, row in rows if row and not row.shape)
    if name in call.traits.in_place:
        notes.append("works in place, on a copy")
    if state := call.traits.habit(name, layer).state:
        notes.append(f"keeps state in {state}, so it sees one step at a time")
    return f"  {name} = {type(layer).__name__}({sources})", "; ".join(notes)


def plan(call: Call, passes: list[Pass], state: Iterable[str]) -> str:
    rows, follows_loop = list[tuple[str, str]](), True
    for own in apart(passes):
        if follows_loop or _is_loop(call, own):
            rows += [(text, "") for text in _title(call, own)]
        rows += [_line(call, node) for node in own.step.nodes]
        follows_loop = _is_loop(call, own)
    width = max((len(text) for text, note in rows if note), default=0)
    lines = [f"{text:{width}}  # {note}" if note else text for text, note in rows]
    for names, kernels in _shared(call, passes):
        lines.append(f"in large calls, one kernel from {names}, with {kernels.summary()}")
    run = {node.name for own in passes for node in own.step.nodes}
    if skipped := [name for name in call.graph.arguments if name not in run]:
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
