"""Rewrites what a loop iterates over, so that no tensor is taken apart ahead of its steps."""

import ast
from collections.abc import Callable
from typing import Any

from torchnerv.autofuse import iterators
from torchnerv.autofuse.syntax.build import Unit

_IN_PLACE_OF = {"enumerate": "enumerated", "reversed": "backwards"}


def _is_plain_call(node: Any) -> bool:
    if not isinstance(node, ast.Call) or not all(own.arg for own in node.keywords):
        return False
    return not any(isinstance(own, ast.Starred) for own in node.args)


def header(unit: Unit, node: Any, visit: Callable[[Any], Any]) -> ast.expr:
    """Return the expression with `iterators` in the place of `unbind`, `enumerate` and the like.

    Args:
        visit: Rewrites any other expression.
    """
    if not _is_plain_call(node):
        return visit(node)
    if unit.is_builtin(node.func, "zip"):
        parts = (header(unit, own, visit) for own in node.args)
        node.args = [ast.copy_location(unit.call(iterators, "frames", x), x) for x in parts]
        node.keywords = [*map(visit, node.keywords)]
        return node
    if unit.is_builtin(node.func, *_IN_PLACE_OF) and node.args:
        name = _IN_PLACE_OF[node.func.id]
        args = [header(unit, node.args[0], visit), *map(visit, node.args[1:])]
    elif getattr(node.func, "attr", None) in iterators.CUTTING:
        name, args = "cut", [ast.Constant(node.func.attr), *map(visit, (node.func, *node.args))]
    else:
        return visit(node)
    call = unit.call(iterators, name, *args, keywords=map(visit, node.keywords))
    return ast.copy_location(call, node)
