"""Makes a function of a loop's body, which a trial can call."""

import ast
import copy
from typing import Any

from torchnerv.autofuse.syntax import scopes
from torchnerv.autofuse.syntax.build import function_def, load, parameters, store
from torchnerv.autofuse.syntax.traced import Hooks

STEP, _ITEM = ".step", ".item"


class _Exits(ast.NodeTransformer):
    """Turns the ways out of a loop's body into returns, of whether the loop ends."""

    def __init__(self) -> None:
        self._depth = 0

    def _left_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = _left_alone

    def visit_For(self, node: Any) -> ast.AST:
        self._depth += 1
        node.body = [*map(self.visit, node.body)]
        self._depth -= 1
        node.orelse = [*map(self.visit, node.orelse)]
        return node

    visit_While = visit_For

    def visit_Return(self, node: ast.stmt) -> ast.AST:
        return ast.copy_location(ast.Return(ast.Constant(not isinstance(node, ast.Continue))), node)

    def visit_Break(self, node: ast.stmt) -> ast.AST:
        return node if self._depth else self.visit_Return(node)

    visit_Continue = visit_Break

    def visit_Global(self, node: ast.stmt) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global


def as_for(loop: ast.While) -> tuple[list[ast.stmt], ast.For, list[ast.stmt]]:
    """Return a `for` loop that does the same on an endless iterable, which is left out.

    The statements before and after it stand for an `else`.
    """

    def placed(node: Any) -> Any:
        return ast.fix_missing_locations(ast.copy_location(node, loop.test))

    before, ending, after = [], list[ast.stmt]([ast.Break()]), []
    if loop.orelse:
        ended = f".ended{loop.lineno}"
        before.append(placed(ast.Assign([store(ended)], ast.Constant(False))))
        ending.insert(0, placed(ast.Assign([store(ended)], ast.Constant(True))))
        after.append(placed(ast.If(load(ended), loop.orelse, [])))
    body = [placed(ast.If(ast.UnaryOp(ast.Not(), loop.test), ending, [])), *loop.body]
    looped = ast.For(placed(store(_ITEM)), ast.Constant(None), body, [])
    return before, ast.copy_location(looped, loop), after


def step_of(loop: ast.For, hooks: Hooks, shared: set[str], global_names: set[str]) -> ast.stmt:
    """Return the definition of a function that takes the loop's item and runs its body.

    A variable that each step binds before it reads it is the function's own. So a trial need not
    undo it, and a kernel need not carry it.

    Args:
        shared: The variables that other functions can read.
    """
    first = ast.copy_location(ast.Assign([loop.target], load(_ITEM)), loop.target)
    body = copy.deepcopy([first, *loop.body])
    bound = scopes.bound_in(body) - {_ITEM} - global_names
    carried = bound & (scopes.live_in(body, set()) | shared)
    body = [hooks.visit(_Exits().visit(own)) for own in body]
    body = hooks.leaving(loop, bound - carried, body)
    declarations = (ast.Nonlocal, carried), (ast.Global, global_names)
    body[:0] = (kind(sorted(names)) for kind, names in declarations if names)
    return ast.copy_location(function_def(STEP, parameters(_ITEM), body), loop)
