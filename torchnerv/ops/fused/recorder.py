"""Takes down the operations that reach PyTorch's dispatcher, and plays them again.

`make_fx` listens at the same place. But it imports torch's compiler, which takes most of the time
that a process may spend on a cached kernel, and it is too slow to check a step at every call.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from torchnerv._compat import DispatchMode
from torchnerv.ops.fused.cell import subject
from torchnerv.ops.fused.operations import rewriting
from torchnerv.utils.trees import mapped


@dataclass(eq=False, repr=False)
class Node:
    """A call of `op`, or without one a tensor from outside.

    Attributes:
        example: What it gave when it was recorded.
        origin: The part of the step and the operation that it stems from.
    """

    example: Any
    op: Any = None
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: tuple[str, str] = ("the step", "an argument")

    @property
    def inputs(self) -> list["Node"]:
        found: list[Node] = []
        mapped(found.append, Node, (self.args, self.kwargs))
        return found

    @cached_property
    def _nested(self) -> bool:
        """Whether a node lies within a list or a keyword argument, as for `cat`."""
        return len(self.inputs) > sum(isinstance(argument, Node) for argument in self.args)

    def call(self, value_of: Callable[["Node"], Any], function: Any = None) -> Any:
        if self._nested:
            args, kwargs = mapped(value_of, Node, (self.args, self.kwargs))
        else:  # a walk through the tree takes longer than most operations
            args, kwargs = [value_of(a) if type(a) is Node else a for a in self.args], self.kwargs
        return (function or self.op)(*args, **kwargs)


class Recorder(DispatchMode):
    """
    Attributes:
        nodes: The `sources`, and then all others in order.
    """

    def __init__(self, sources: Iterable[Tensor], rewrite: bool = False) -> None:
        super().__init__()
        self.nodes, self._rewrite = [Node(source) for source in sources], rewrite
        self._known = {id(node.example): node for node in self.nodes}
        self.origin: tuple[str, str] | None = None

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        self._known[id(node.example)] = node
        return node

    def node(self, tensor: Tensor) -> Node:
        return self._known.get(id(tensor)) or self._add(Node(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._rewrite and (function := rewriting(op)):
            with self:
                result = function(*args, **kwargs)
            if result is not NotImplemented:
                return result
        origin = self.origin or (subject(), op.overloadpacket.__name__)
        positional, named = mapped(self.node, Tensor, (list(args), kwargs))
        node = self._add(Node(op(*args, **kwargs), op, positional, named, origin))
        for i, part in enumerate(node.example if isinstance(node.example, list | tuple) else ()):
            if part is not None:
                self._add(Node(part, operator.getitem, [node, i], {}, origin))
        return node.example


def needed(nodes: Sequence[Node], results: Any, given: Iterable[Node] = ()) -> list[Node]:
    """Those of `nodes` that the nodes among `results` are computed from, beyond the `given`."""
    live, given = set[Node](), set(given)
    mapped(live.add, Node, results)
    for node in reversed(nodes):
        if node in live and node not in given:
            live.update(node.inputs)
    return [node for node in nodes if node in live and node not in given]


def play(nodes: Iterable[Node], known: dict[Node, Any], recorder: Recorder | None = None) -> None:
    """Add each node's result to `known`. An unknown tensor from outside stands for itself."""
    for node in nodes:
        if recorder:
            recorder.origin = node.origin
        if node not in known:
            known[node] = node.call(known.__getitem__) if node.op else node.example
