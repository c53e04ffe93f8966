"""Rewrites code for a trial, so that all which could mistake a stand-in goes through its hooks."""

import ast
import copy
from types import FunctionType
from typing import Any

from torchnerv.autofuse.syntax import scopes
from torchnerv.autofuse.syntax.build import (
    Rewritten,
    Unit,
    function_def,
    load,
    once_for_each_code,
    parameters,
    store,
)
from torchnerv.autofuse.trial import hooks

_SEEN_BY_THE_WATCH = "print", "getattr", "hasattr"
_NOT_IN_A_LAMBDA = ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await


def _is_constant(index: ast.expr) -> bool:
    kinds = ast.Constant, ast.Slice, ast.Tuple, ast.UnaryOp, ast.USub, ast.Load
    return all(isinstance(own, kinds) for own in ast.walk(index))


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _may_draw(node: ast.expr) -> bool:
    """Whether it looks like a comparison with a random number."""
    names = (getattr(own, "attr", getattr(own, "id", "")) for own in ast.walk(node))
    return isinstance(node, ast.Compare) and any(x.startswith(("rand", "uniform")) for x in names)


class Hooks(ast.NodeTransformer):
    """Puts the hooks into the code of one function."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._read = [x for x in ast.walk(unit.node) if isinstance(x, ast.Name)]
        self._shared = scopes.captured_in(unit.node.body)
        self._shared |= {
            x for kind in (ast.Global, ast.Nonlocal) for x in scopes.declared(unit.node.body, kind)
        }
        self._depth = 0  # of the functions within it

    def _hook(self, name: str, like: ast.AST, *args: ast.expr, keywords: Any = ()) -> Any:
        return ast.copy_location(self._unit.call(hooks, name, *args, keywords=keywords), like)

    def _where(self, node: ast.If | ast.expr) -> ast.expr:
        return ast.Constant(f"{self._unit.code.co_filename}:{node.lineno}:{node.col_offset}")

    def leaving(self, loop: ast.For, own: set[str], body: list[ast.stmt]) -> list[ast.stmt]:
        """Return a step's body, which shows those of its `own` variables that other code uses."""
        inside = {*map(id, scopes.walk([loop.target, *loop.body]))}
        if not (names := own & {x.id for x in self._read if id(x) not in inside}):
            return body
        shown = self._hook("leaving", loop, *map(ast.Constant, sorted(names)))
        return [ast.Try(body, [], [], [ast.Expr(shown)])]

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: Any) -> ast.AST:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        return node

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Drop the annotation, which a variable of another scope may not have."""
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        unit = self._unit
        if unit.is_builtin(node.func, "super") and not node.args:
            if "__class__" in unit.code.co_freevars and unit.code.co_argcount and not self._depth:
                node.args = [load("__class__"), load(unit.code.co_varnames[0])]
            return node
        asks_for_method = any(str(getattr(x, "value", "")).startswith("__") for x in node.args[1:2])
        if unit.is_builtin(node.func, *_SEEN_BY_THE_WATCH) and not asks_for_method:
            return node
        call = self._hook("bound", node, node.func, *node.args, keywords=node.keywords)
        return ast.copy_location(ast.Call(call, [], []), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_load = isinstance(node.ctx, ast.Load)
        needs_hook = isinstance(node.ctx, ast.Store) or (is_load and not _is_constant(node.slice))
        self.generic_visit(node)
        if needs_hook:
            node.value = self._hook("indexed", node.value, node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = node.left, *node.comparators
        asks_equality = any(
            isinstance(x, ast.Eq | ast.NotEq | ast.In | ast.NotIn) for x in node.ops
        )
        if asks_equality and not any(isinstance(own, ast.Constant) for own in operands):
            node.left, *node.comparators = (self._hook("compared", x, x) for x in operands)
        operator, pair = node.ops[0], (node.left, node.comparators[0])
        if len(node.ops) > 1 or not isinstance(operator, ast.Is | ast.IsNot | ast.In | ast.NotIn):
            return node
        is_identity = isinstance(operator, ast.Is | ast.IsNot)
        if is_identity and any(map(_is_none, pair)):
            return node
        answer = self._hook("identical" if is_identity else "contains", node, *pair)
        return (
            answer if isinstance(operator, ast.Is | ast.In) else self._hook("negated", node, answer)
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._hook("negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = self._hook("matched", node.subject, node.subject)
        return node

    def _looping(self, loop: Any, iterable: ast.expr) -> ast.expr:
        place = ast.Constant(self._unit.code.co_filename), ast.Constant(loop.lineno)
        return self._hook("looping", iterable, *place, iterable)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._looping(node, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = self._looping(node, node.test)
        return node

    def visit_ListComp(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        node.generators[0].iter = self._looping(node, node.generators[0].iter)
        return node

    visit_GeneratorExp = visit_ListComp

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        sides = node.body, node.orelse
        if any(isinstance(own, _NOT_IN_A_LAMBDA) for own in scopes.walk(sides)):
            return node
        lambdas = (ast.copy_location(ast.Lambda(parameters(), side), side) for side in sides)
        return self._hook("chosen", node, node.test, self._where(node), *lambdas)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """Let `random() < p and ...` be a choice as well, where it would make a guard."""
        may_draw = any(map(_may_draw, node.values[:-1]))
        self.generic_visit(node)
        if not may_draw or any(isinstance(x, _NOT_IN_A_LAMBDA) for x in scopes.walk(node.values)):
            return node
        is_and, result = isinstance(node.op, ast.And), node.values[-1]
        for first in reversed(node.values[:-1]):
            rest = ast.copy_location(ast.Lambda(parameters(), result), result)
            given = ast.Constant(is_and), first, self._where(first), rest
            result = self._hook("joined", first, *given)
        return result

    def visit_If(self, node: ast.If) -> Any:
        """Let an `if` that only assigns to variables run both sides, as two functions."""
        bound = scopes.bound_in([*node.body, *node.orelse])
        if self._depth or not scopes.is_choice(node) or bound & self._shared:
            return self.generic_visit(node)
        start, end = (
            (node.body[0].lineno, node.body[0].col_offset),
            (node.end_lineno, node.end_col_offset),
        )
        used = {x.id for x in self._read if not start <= (x.lineno, x.col_offset) <= end}
        used |= scopes.live_in(node.body, set()) | scopes.live_in(node.orelse, set())
        names = sorted(bound & used)
        self.generic_visit(node)
        functions, calls = [], []
        for name, side in ((".then", node.body), (".otherwise", node.orelse)):
            result = ast.Return(ast.Tuple([*map(load, names)], ast.Load()))
            body = [*copy.deepcopy(side), result]
            given = sorted(scopes.live_in(body, set()) & bound)
            functions.append(function_def(name, parameters(*given), body))
            calls.append(ast.Lambda(parameters(), ast.Call(load(name), [*map(load, given)], [])))
        where, test = self._where(node), node.test
        values = self._hook("chosen", test, load(".condition"), where, *calls)
        merge = ast.Assign([ast.Tuple([*map(store, names)], ast.Store())], values)
        may_merge = self._hook("may_merge", test, ast.NamedExpr(store(".condition"), test), where)
        node.test = ast.copy_location(load(".condition"), test)
        return ast.copy_location(ast.If(may_merge, [*functions, merge], [node]), test)


def _add_hooks(unit: Unit) -> bool:
    transformer = Hooks(unit)
    unit.node.body = [*map(transformer.visit, unit.node.body)]
    return True


_with_hooks = once_for_each_code(_add_hooks)


def with_hooks(function: FunctionType) -> Rewritten | str | None:
    """Return a function's code for a trial, unless it has been defined by such code."""
    return (
        None if any(own is hooks for own in function.__code__.co_consts) else _with_hooks(function)
    )
