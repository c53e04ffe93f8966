"""A call under `torch.compile`, as one operator that runs `scan` when the graph runs.

Dynamo traces a single step between marker operators, and hands its graph to `_replacement`. That
cuts the step out and puts a custom operator in its place. So the time to compile does not depend on
the length, and the step gets the same kernels as without the compiler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torchnerv._compat.modes import break_graph, python_draws, traced_apart
from torchnerv.loops.call import Call
from torchnerv.loops.custom_op import Body, call_body
from torchnerv.loops.row_state import masks_of
from torchnerv.loops.run import run
from torchnerv.loops.trees import Tree
from torchnerv.utils.operators import autocasting, define


def _carry(init: Tensor, trained: Tensor) -> Tensor:
    return torch.empty_like(init)


def _frame(xs: Tensor) -> Tensor:
    return xs.new_empty(xs.shape[1:])


def _results(
    carry: list[Tensor],
    ys: list[Tensor],
    lengths: Tensor | None,
    steps: int,
    dim: int,
    reverse: bool,
    backend: str,
    warn: bool,
    masks: str,
) -> list[Tensor]:
    stacked = (y.new_empty(steps, *y.shape).movedim(0, dim) for y in ys)
    return [x.new_empty(x.shape) for x in (*carry, *stacked)]


_CARRY, _FRAME, _RESULTS = (define(f"scan{f.__name__}", f, f) for f in (_carry, _frame, _results))

with torch.inference_mode(False):
    # Dynamo leaves out a custom Function's backward pass unless an input requires a gradient.
    _TRAINED = torch.zeros((), device="cpu", requires_grad=True)


def _marked(call: Call, backend: str, warn: bool) -> tuple[Any, Any]:
    draws = python_draws()
    carry, y = call.apply([_CARRY(x, _TRAINED) for x in call.init], [_FRAME(x) for x in call.xs])
    pairs = zip(call.init, carry, strict=True)
    turns = any(old.dtype != new.dtype and not autocasting(new.device) for old, new in pairs)
    if turns or python_draws() > draws:  # then this step does not stand for the others
        break_graph("scan's step draws random numbers in Python, or changes its carry's dtype")
    tree, ys = Tree.of("y", y)
    call.check_output(tree, ys)
    options = call.dim, call.reverse, backend, warn, masks_of(call)
    results = _RESULTS(carry, ys, call.lengths, call.steps, *options)
    return call.carry_tree.filled(results[: len(carry)]), tree.filled(results[len(carry) :])


def _uncompiled(call: Call, backend: str, warn: bool) -> tuple[Any, Any]:
    carry, tree, ys = run(call, backend, [call.step], warn)
    return call.carry_tree.filled(carry), tree.filled(ys)


class _Split:
    """A marked graph, taken apart into its step and the rest."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, nodes = module, list(module.graph.nodes)
        self._carries, self._frames, (self._end,) = (
            [node for node in nodes if node.target is marker]
            for marker in (_CARRY, _FRAME, _RESULTS)
        )
        self._given = [node for node in nodes if node.op == "placeholder"]
        markers = *self._carries, *self._frames
        self._inner = [node for node in nodes[: nodes.index(self._end)] if node.op != "placeholder"]
        carry, ys, _, _, *options = self._end.args
        steps = [node for node in self._inner if node not in markers]
        read = {*carry, *ys, *(other for node in steps for other in node.all_input_nodes)}
        self._free = [node for node in self._given if node in read]

        graph, sources = fx.Graph(), (*markers, *self._free)
        copies = {node: graph.placeholder(node.name) for node in sources}
        for node in steps:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.map_arg((carry, ys), copies.__getitem__))
        examples = [node.meta["example_value"] for node in sources]
        self._body = Body(
            fx.GraphModule(module, graph), len(self._carries), len(self._frames), examples, *options
        )

    def __call__(self, *arguments: Any) -> Any:
        known = dict(zip(self._given, arguments, strict=True))
        starts = [node.args[0] for node in (*self._carries, *self._frames)]
        operands, (lengths, steps) = fx.map_arg(
            ([*starts, *self._free], self._end.args[2:4]), known.__getitem__
        )
        results = call_body(self._body, operands, lengths, steps)
        skipped = dict.fromkeys(self._inner) | {self._end: results}
        return fx.Interpreter(self._module).run(*arguments, initial_env=skipped)


def _replacement(traced: Any) -> Callable[..., Any]:
    """Return what runs in the place of `_marked`, given its graph or, if it has none, itself."""
    if not isinstance(traced, fx.GraphModule):
        return _uncompiled
    if "torchnerv" not in vars(traced):
        vars(traced)["torchnerv"] = _Split(traced)
    return partial(vars(traced)["torchnerv"])


def compiled_scan(call: Call, backend: str, warn: bool = True) -> tuple[Any, Any]:
    """Return the carry and the outputs of a call that Dynamo is tracing."""
    return traced_apart(_replacement, _marked, call, backend, warn)
