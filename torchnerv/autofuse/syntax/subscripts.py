"""Rewrites `x[:, t]` within a loop, so that a tensor with a gradient goes through `slices`."""

import ast
import copy

from torchnerv.autofuse import slices
from torchnerv.autofuse.syntax import scopes
from torchnerv.autofuse.syntax.build import Unit, load, store

BLOCKS, _SUBJECT = ".blocks", ".subject"
_NOT_COPIED = ast.NamedExpr, ast.Subscript, ast.Call, ast.Lambda, ast.Starred
"""An index with one of these is left alone, since it would stand in the code twice."""


def _entries(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def _takes_one_axis(node: ast.expr) -> bool:
    return isinstance(node, ast.Slice) or type(getattr(node, "value", None)) is int


def moving_position(node: ast.Subscript, moving: set[str]) -> int | None:
    """Return the first entry of an index with one of some names, if its axis is plain to see."""
    entries = _entries(node)
    is_complex = (isinstance(x, _NOT_COPIED + scopes.COMPREHENSIONS) for x in scopes.walk(entries))
    if not isinstance(node.ctx, ast.Load) or any(is_complex):
        return None
    for position, entry in enumerate(entries):
        if not moving.isdisjoint(scopes.names_in([entry])):
            others = entries[:position]
            if isinstance(entries[0], ast.Constant) and entries[0].value is ...:
                others = others[1:] + entries[position + 1 :]
            return position if all(map(_takes_one_axis, others)) else None
    return None


def through_blocks(unit: Unit, node: ast.Subscript, position: int) -> ast.expr:
    """Return a subscript that is as quick as before for any other object than such a tensor."""
    subject, name = node.value, getattr(node.value, "id", _SUBJECT)
    if name == _SUBJECT:  # a variable needs no second one, which would keep its value alive
        subject = ast.NamedExpr(store(name), subject)
    node.value = load(name)
    kind = ast.Attribute(subject, "__class__", ast.Load())
    tensor = ast.Attribute(unit.constant(slices), "Tensor", ast.Load())
    has_gradient = ast.Attribute(load(name), "requires_grad", ast.Load())
    test = ast.BoolOp(ast.And(), [ast.Compare(kind, [ast.Is()], [tensor]), has_gradient])
    index = copy.deepcopy(node.slice)
    frame = unit.call(slices, "frame", load(BLOCKS), load(name), index, ast.Constant(position))
    return ast.copy_location(ast.IfExp(test, frame, node), node)


def new_blocks(loop: ast.stmt) -> ast.stmt:
    """Return the statement that starts a loop's blocks, or lets go of them."""
    return ast.copy_location(ast.Assign([store(BLOCKS)], ast.Dict([], [])), loop)
