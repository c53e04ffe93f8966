"""Rewrites each use of a local list that may hold the placeholders of `pending`."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchnerv.autofuse import pending
from torchnerv.autofuse.syntax import scopes
from torchnerv.autofuse.syntax.build import Unit
from torchnerv.autofuse.syntax.logs import Logs, is_list_of_a_log

_JOINING = "stack", "cat", "concat", "concatenate"
_COPYING = torch.stack, *pending.CONCATENATING, np.stack, np.concatenate
_ASKING_FOR_GRADIENTS = "grad", "retain_grad", "register_hook"


def _extended(node: ast.AST) -> ast.Name | None:
    """Return the variable in `ys.append(y)` or `ys += [y]`."""
    if isinstance(node, ast.AugAssign) and isinstance(node.value, ast.List):
        target: Any = node.target
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "append":
        target = node.func.value  # type: ignore[attr-defined]
    else:
        return None
    return target if isinstance(target, ast.Name) else None


def _called_name(node: ast.AST) -> str | None:
    """Return "stack" for `torch.stack(ys)` or `stack(ys)`, and None for what is no such call."""
    callee = node.func if isinstance(node, ast.Call) else None
    return getattr(callee, "attr", getattr(callee, "id", None))


def _sequence(node: Any) -> ast.expr | None:
    """Return the first argument of a call such as `torch.stack(ys)`."""
    return node.args[0] if _called_name(node) in _JOINING and node.args else None


def _joined(node: ast.AST) -> tuple[ast.Name, ast.Slice | None] | None:
    """Return the variable in such a call, and the slice in `torch.stack(ys[1:])`."""
    match _sequence(node):
        case ast.Name() as name:
            return name, None
        case ast.Subscript(ast.Name() as name, ast.Slice() as part):
            return name, part
    return None


def _asks_for_gradient(node: Any) -> bool:
    return _called_name(node) in _ASKING_FOR_GRADIENTS


def _after_rebinding(nodes: Iterable[Any]) -> Iterator[ast.Name]:
    """Yield the uses of variables that follow `ys = stack(ys)` or the like, in the same block.

    Args:
        nodes: Those whose `body` and `orelse` are such blocks.
    """
    for block in (getattr(own, field, None) for own in nodes for field in ("body", "orelse")):
        rebound = set[str]()
        for statement in block if isinstance(block, list) else ():
            within = [*scopes.own_nodes([statement])]
            rebound -= {name.id for own in within if (name := _extended(own))}
            yield from (x for x in within if isinstance(x, ast.Name) and x.id in rebound)
            if isinstance(statement, ast.Assign):
                rebound |= scopes.bound_in(statement.targets)


def _ends_of_lists(nodes: Iterable[Any]) -> Iterator[ast.expr]:
    """Yield the list in each `ys[0]` and `ys[-1]`, which are entries that Python has made."""
    for node in nodes:
        match node:
            case ast.Subscript(items, ast.Constant(0) | ast.UnaryOp(ast.USub(), ast.Constant(1))):
                yield items


def _read_back(loop: ast.AST) -> Iterator[ast.expr]:
    """Yield the list in each `ys[index]` within a loop that appends to it."""
    nodes = [*scopes.own_nodes([loop])]
    names = {name.id for own in nodes if (name := _extended(own))}
    subjects = (own.value for own in nodes if isinstance(own, ast.Subscript))
    return (own for own in subjects if getattr(own, "id", None) in names)


class Lists:
    """The variables of one function to which its loops append, and that no other code can read.

    Args:
        shared: The names that other code can read.
        outer: Those of the function around it, if it stands for a comprehension.
    """

    def __init__(self, unit: Unit, body: list[ast.stmt], shared: set[str], outer: Any) -> None:
        self._unit, nodes = unit, list[Any](scopes.own_nodes(body))
        loops = [own for own in nodes if isinstance(own, ast.For | ast.While)]
        repeated = (x.target for x in nodes if type(x) is ast.AugAssign and type(x.op) is ast.Mult)
        self._own = (self._appended(loops) & scopes.bound_in(body)) - shared
        self._own -= scopes.names_in(repeated)  # as in `ys *= 2`
        rebound = {*map(id, _after_rebinding([ast.Module(body, []), *nodes] if self._own else []))}
        harmless = rebound | {id(_extended(own)) for own in nodes}
        joining = [*filter(self._only_joins, nodes)]
        harmless |= {id(found[0]) for own in joining if (found := _joined(own))}
        harmless |= {id(own.args[0]) for own in nodes if self._is_len(own)}
        read = (x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load))
        looks = [x for x in read if id(x) not in harmless]
        self._looked_at = {x.id for x in looks}
        # Entries that are likely to be made are made at once. The last is then the next carry, so
        # that a backward pass comes to them.
        glances = {
            *map(id, _ends_of_lists(nodes)),
            *(id(x) for own in loops for x in _read_back(own)),
        }
        self._own -= {x.id for x in looks if id(x) not in glances}
        self._names: set[str] = self._own | (outer._names if outer else set())
        self.logs = Logs(nodes, scopes.bound_in(body) - shared, [own.args[0] for own in joining])
        self._asks_for_gradients = any(map(_asks_for_gradient, nodes))

    @staticmethod
    def _appended(nodes: Iterable[ast.AST]) -> set[str]:
        return {name.id for own in scopes.own_nodes(nodes) if (name := _extended(own))}

    def _only_joins(self, node: Any) -> bool:
        """Another function that is called `stack` may keep the entries, or write to them."""
        callee = _sequence(node) and self._unit.named_by(node.func)
        return any(callee is own for own in _COPYING)

    def _is_len(self, node: Any) -> bool:
        is_len = isinstance(node, ast.Call) and self._unit.is_builtin(node.func, "len")
        return is_len and len(node.args) == 1 and isinstance(node.args[0], ast.Name)

    def extended_in(self, body: list[ast.stmt]) -> dict[str, bool]:
        """Return those that a loop appends to, and for each whether it is only ever stacked."""
        return {name: name not in self._looked_at for name in self._appended(body) & self._own}

    def may_be_differentiated(self, body: list[ast.stmt]) -> bool:
        """Whether the function may want the gradient of an entry that a loop adds to a list."""
        return self._asks_for_gradients and not self._looked_at.isdisjoint(self._appended(body))

    def name(self, node: ast.Name) -> ast.expr:
        if node.id in self._names and isinstance(node.ctx, ast.Load):
            return ast.copy_location(self._unit.call(pending, "filled", node), node)
        return node

    def subscript(self, node: ast.Subscript, visit: Callable[[Any], Any]) -> ast.expr | None:
        if getattr(node.value, "id", None) in self._names and isinstance(node.ctx, ast.Load):
            call = self._unit.call(pending, "holding", node.value, visit(node.slice))
            return ast.copy_location(call, node)
        return None

    def call(self, node: ast.Call, visit: Callable[[Any], Any]) -> ast.expr | None:
        """Return a call that appends to one of the lists, or measures or stacks it, rewritten."""
        if self._is_len(node) and node.args[0].id in self._names:  # type: ignore[attr-defined]
            return node
        if (name := _extended(node)) and name.id in self._names:
            node.args = [*map(visit, node.args)]
            return node
        if (found := _joined(node)) and found[0].id in self._names:
            items, part = found[0], found[1] and visit(found[1])
        elif (sequence := _sequence(node)) and is_list_of_a_log(sequence):
            items, part = visit(sequence), None
        else:
            return None
        args = visit(node.func), items, part or ast.Constant(None), *map(visit, node.args[1:])
        call = self._unit.call(pending, "joined", *args, keywords=map(visit, node.keywords))
        return ast.copy_location(call, node)
