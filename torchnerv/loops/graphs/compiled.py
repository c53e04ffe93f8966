"""A call under `torch.compile`, as one operator that runs `scan` when the graph runs.

Dynamo traces a single step between marker operators, and hands its graph to `_replacement`. That
cuts the step out and puts a custom operator in its place. So the time to compile does not depend on
the length, and the step gets the same kernels as without the compiler.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from torchnerv._compat.dynamo import (
    ON_SIZES,
    break_graph,
    enter_step,
    leave_step,
    python_draws,
    takes_unknown_sizes,
    traced_apart,
)
from torchnerv.loops.call import Call
from torchnerv.loops.graphs.body import Body, Options, fake_results
from torchnerv.loops.graphs.constant_work import applied
from torchnerv.loops.graphs.custom_op import call_body
from torchnerv.loops.masks.row_state import masks_of
from torchnerv.loops.run import run
from torchnerv.loops.trees import Tree
from torchnerv.utils.operators import autocasting, define


def _carry(init: Tensor, trained: Tensor) -> Tensor:
    return torch.empty_like(init)


def _frame(xs: Tensor) -> Tensor:
    return xs.new_empty(xs.shape[1:])


def _next(carry: Tensor) -> Tensor:
    return torch.empty_like(carry)


def _results(
    carry: list[Tensor],
    ys: list[Tensor],
    ended: Tensor | None,
    lengths: Tensor | None,
    steps: int,
    dim: int,
    reverse: bool,
    backend: str,
    warn: bool,
    masks: str,
) -> list[Tensor]:
    return fake_results(carry, ys, steps, dim, ended is not None)


_MARKERS = [define(f"scan{f.__name__}", f, f) for f in (_carry, _frame, _next, _results)]
_CARRY, _FRAME, _NEXT, _RESULTS = _MARKERS

_SIZES = torch.Size, torch.SymInt, torch.SymBool, int

with torch.inference_mode(False):
    # Dynamo leaves out a custom Function's backward pass unless an input requires a gradient.
    _TRAINED = torch.zeros((), device="cpu", requires_grad=True)


def has_ended(call: Call, carry: Sequence[Tensor]) -> Tensor:
    """Return the answer of a call's `until` as a scalar tensor, which a graph can hold."""
    assert call.until is not None
    answer = call.until(call.carry_tree.filled(carry))
    if isinstance(answer, Tensor):
        return answer.reshape(()) if answer.dim() else answer
    return torch.scalar_tensor(answer, dtype=torch.bool, device="cpu")


def _marked(call: Call, backend: str, warn: bool) -> tuple[Any, Any]:
    draws = python_draws()
    enter_step()
    carry, y = call.apply([_CARRY(x, _TRAINED) for x in call.init], [_FRAME(x) for x in call.xs])
    ended = None if call.until is None else has_ended(call, [_NEXT(x) for x in carry])
    leave_step()
    pairs = zip(call.init, carry, strict=True)
    turns = any(old.dtype != new.dtype and not autocasting(new.device) for old, new in pairs)
    if turns or python_draws() > draws:  # then this step does not stand for the others
        break_graph("scan's step draws random numbers in Python, or changes its carry's dtype")
    tree, ys = Tree.of("y", y)
    call.check_output(tree, ys)
    if ended is not None and ys and not takes_unknown_sizes():
        break_graph("the number of steps of a scan with until depends on the data")
    options = call.dim, call.reverse, backend, warn, masks_of(call)
    results = _RESULTS(carry, ys, ended, call.lengths, call.steps, *options)
    return call.carry_tree.filled(results[: len(carry)]), tree.filled(results[len(carry) :])


def _uncompiled(call: Call, backend: str, warn: bool) -> tuple[Any, Any]:
    carry, tree, ys = run(call, backend, call.roots, warn)
    return call.carry_tree.filled(carry), tree.filled(ys)


def _apply_function(*args: Any, **kwargs: Any) -> Any:
    return applied(torch.ops.higher_order.autograd_function_apply, *args, **kwargs)


def _cut_out(
    module: fx.GraphModule, sources: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Any
) -> fx.GraphModule:
    """Return some of a graph's nodes as a function of the `sources`, with all that they read."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in sources}
    for node in sources:
        copies[node].meta["example_value"] = node.meta["example_value"]

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
            if getattr(node.target, "__name__", None) == "autograd_function_apply":
                copies[node].target = _apply_function
        return copies[node]

    for node in nodes:
        copy(node)
    graph.output(fx.map_arg(results, copy))
    return fx.GraphModule(module, graph)


def _idle_sizes(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """Return the sizes that no operation takes, with Dynamo's assertions on them.

    A step needs no operand for their sake, and its record must not show them as read.
    """
    sizes, idle = set[fx.Node](), set[fx.Node]()
    for node in nodes:
        numbers = (own for own in node.all_input_nodes if own.op != "placeholder")
        examples = ((own, own.meta.get("example_value")) for own in numbers)
        is_derived = all(own in sizes or isinstance(x, Tensor) for own, x in examples)
        is_size = isinstance(node.meta.get("example_value"), _SIZES) and node.target != "item"
        if is_derived and (is_size or node.target in ON_SIZES):
            sizes.add(node)
    for node in reversed(nodes):
        if node in sizes and idle.issuperset(node.users):
            idle.add(node)
    return idle


class _Split:
    """A marked graph, taken apart into its step, its `until` and the rest."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, nodes = module, list(module.graph.nodes)
        carries, frames, nexts, (self._end,) = (
            [node for node in nodes if node.target is marker] for marker in _MARKERS
        )
        self._given = [node for node in nodes if node.op == "placeholder"]
        self._inner = [node for node in nodes[: nodes.index(self._end)] if node.op != "placeholder"]
        carry, ys, ended, _, _, *options = self._end.args
        idle = _idle_sizes(self._inner)
        work = [node for node in self._inner if node.target not in _MARKERS and node not in idle]
        read = {*carry, *ys, ended, *(other for node in work for other in node.all_input_nodes)}
        free = [node for node in self._given if node in read]
        self._operands = [*(node.args[0] for node in (*carries, *frames)), *free]

        asked = {*nodes[nodes.index(nexts[0]) :]} if nexts else set()
        steps, tests = [n for n in work if n not in asked], [n for n in work if n in asked]
        self._body = Body(
            _cut_out(module, [*carries, *frames, *free], steps, (carry, ys)),
            ended and _cut_out(module, [*nexts, *free], tests, ended),
            len(carries),
            len(frames),
            [node.meta["example_value"] for node in self._operands],
            Options(*options),
        )

    def __call__(self, *arguments: Any) -> Any:
        known = dict(zip(self._given, arguments, strict=True))
        operands, (lengths, steps) = fx.map_arg(
            (self._operands, self._end.args[3:5]), known.__getitem__
        )
        results = call_body(self._body, list(operands), lengths, steps)
        skipped = dict.fromkeys(self._inner) | {self._end: results}
        return fx.Interpreter(self._module).run(*arguments, initial_env=skipped)


def _replacement(traced: Any) -> Callable[..., Any]:
    """Return what runs in the place of `_marked`, given its graph or, if it has none, itself."""
    if not isinstance(traced, fx.GraphModule):
        return _uncompiled
    if "torchnerv" not in vars(traced):
        vars(traced)["torchnerv"] = _Split(traced)
    return partial(vars(traced)["torchnerv"])


def needs_one_graph() -> bool:
    """Whether a call with `until` is being traced into a graph that is not to break at it."""
    compiling = torch.compiler.is_dynamo_compiling()
    return torch.compiler.is_exporting() or (compiling and takes_unknown_sizes())


def compiled_scan(call: Call, backend: str, warn: bool = True) -> tuple[Any, Any]:
    """Return the carry and the outputs of a call that Dynamo is tracing."""
    return traced_apart(_replacement, _marked, call, backend, warn)
