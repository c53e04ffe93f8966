"""Rewrites a function so that its loops take their items from a driver, and its callees are fused.

Each loop stays as it is written. Before it, its body is defined once more, for trials:

```python
def step(item):
    nonlocal h  # the variables that one step leaves for the next
    t = item
    ...  # the body, with hooks

for t in fusion.loop(site, step, range(steps)):
    ...  # the body
```
"""

import ast
import builtins
import re
from dataclasses import replace
from types import ModuleType
from typing import Any

from torchnerv.autofuse.records import Site
from torchnerv.autofuse.syntax import comprehensions, scopes, subscripts
from torchnerv.autofuse.syntax.build import FUSION, Unit, load, once_for_each_code, store
from torchnerv.autofuse.syntax.headers import header
from torchnerv.autofuse.syntax.lists import Lists
from torchnerv.autofuse.syntax.steps import STEP, as_for, step_of
from torchnerv.autofuse.syntax.traced import Hooks
from torchnerv.compiler.frontend.trust import Origin, origin_of, words

_COMPILED_METHODS = words(
    """size dim numel view view_as reshape flatten squeeze unsqueeze transpose permute t contiguous
    expand expand_as repeat to type_as float double long clone detach item sum mean max min argmax
    any all abs exp sqrt pow tanh sigmoid relu clamp softmax masked_fill gather new_zeros new_ones
    add_ mul_ copy_ topk logsumexp tolist append extend insert get items keys values format"""
)
"""So common on tensors and containers that a hook on each call would cost more than it finds."""

_BUILTINS = [name for name in dir(builtins) if name not in ("type", "super")]
_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|nomial|poisson|exponential|geometric|cauchy|gumbel|sample"
    "|dropout|rrelu|attention|init|lstm|gru|rnn"
)
"""Is found in the name of each function of torch's that may draw random numbers."""


class _Drivers(ast.NodeTransformer):
    """Rewrites one function. Those that it defines are rewritten when they are called."""

    def __init__(
        self, unit: Unit, function: ast.FunctionDef, outer: "_Drivers | None" = None
    ) -> None:
        self._unit, self._function, body = unit, function, function.body
        self._hooks: Hooks = outer._hooks if outer else Hooks(unit)
        self._globals = scopes.declared(body, ast.Global)
        self._shared = scopes.captured_in(body) | scopes.declared(body, ast.Nonlocal)
        self._lists: Lists = Lists(unit, body, self._shared | self._globals, outer and outer._lists)
        self._helpers: list[ast.stmt] = []
        self._moving: set[str] = set()  # the names that the loops around a node bind
        self._is_guarded = self._is_nested = self._takes_frames = False
        self.sites: dict[ast.AST, Site] = {}
        self.has_changed = False

    def rewrite(self) -> bool:
        body = self._statements(self._function.body)
        self._function.body = [*self._helpers, *body]
        return self.has_changed

    def _statements(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(statements, [])
        self.generic_visit(holder)
        return holder.body

    def _fusion(self, method: str, like: ast.AST, *args: ast.expr) -> Any:
        self.has_changed = True
        call = ast.Call(ast.Attribute(load(FUSION), method, ast.Load()), [*args], [])
        return ast.copy_location(call, like)

    def _left_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = _left_alone

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        node.target = self.visit(node.target)
        return node

    def visit_Try(self, node: Any) -> ast.AST:
        was_guarded, self._is_guarded = self._is_guarded, True
        self.generic_visit(node)
        self._is_guarded = was_guarded
        return node

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> ast.AST:
        may_catch = any("suppress" in ast.unparse(own) for own in node.items)
        return self.visit_Try(node) if may_catch else self.generic_visit(node)

    def _site(self, loop: ast.For, is_while: bool = False) -> Site:
        nodes, cause = [*scopes.own_nodes(loop.body)], None
        if any(isinstance(own, ast.Yield | ast.YieldFrom) for own in nodes):
            cause = "it yields"
        elif self._lists.may_be_differentiated(loop.body):
            cause = "its function may ask for the gradients of the entries that it adds to a list"
        code, may_end = self._unit.code, any(isinstance(x, ast.Break | ast.Return) for x in nodes)
        callees = [own.func for own in scopes.walk(loop.body) if isinstance(own, ast.Call)]
        is_closed = all(self._is_compiled(x) and not _DRAWS.search(ast.unparse(x)) for x in callees)
        options = cause, may_end or is_while, self._is_guarded, is_closed
        lists = self._lists.extended_in(loop.body), self._lists.logs.extended_in(loop.body)
        return Site(code.co_filename, loop.lineno, code.co_qualname, *options, *lists)

    def visit_For(self, node: ast.For, is_while: bool = False) -> Any:
        site = self.sites.get(node) or self._site(node)
        before = [] if site.cause else [step_of(node, self._hooks, self._shared, self._globals)]
        given = self._unit.constant(site), ast.Constant(None) if site.cause else load(STEP)
        if is_while:
            node.iter = self._fusion("repeat", node.target, *given)
        else:
            iterable = header(self._unit, node.iter, self.visit)
            node.iter = self._fusion("loop", node.iter, *given, iterable)
        around, self._moving = self._moving, self._moving | scopes.bound_in([node])
        node.target, node.body = self.visit(node.target), self._statements(node.body)
        self._moving, takes_frames = around, self._takes_frames and not around
        self._takes_frames &= not takes_frames
        node.orelse = self._statements(node.orelse)
        if takes_frames:
            return [subscripts.new_blocks(node), *before, node, subscripts.new_blocks(node)]
        return [*before, node]

    def visit_While(self, node: ast.While) -> Any:
        before, loop, after = as_for(node)
        has_test = not isinstance(node.test, ast.Constant)
        self.sites[loop] = replace(self._site(loop, is_while=True), has_test=has_test)
        return [*before, *self.visit_For(loop, is_while=True), *self._statements(after)]

    def _as_loop(self, node: Any, whole: ast.expr, *start: ast.expr) -> ast.expr:
        """Return a choice between a comprehension, in the `whole` expression, and a loop for it."""
        name, generator = f".loop{len(self._helpers)}", node.generators[0]
        function, loop = comprehensions.as_function(self._unit, name, node)
        inner = _Drivers(self._unit, function, self)
        site = inner.sites[loop] = inner._site(loop)
        inner.rewrite()
        self._helpers.append(function)
        kept = f".iterable{len(self._helpers)}"
        iterable = ast.NamedExpr(store(kept), header(self._unit, generator.iter, self.visit))
        generator.iter = load(kept)
        self._visit_nested(node)
        test = self._fusion("may_fuse", node, self._unit.constant(site), iterable)
        looped = ast.Call(load(name), [load(kept), *start], [])
        return ast.copy_location(ast.IfExp(test, looped, whole), whole)

    def _visit_nested(self, node: ast.AST) -> ast.AST:
        was_nested, self._is_nested = self._is_nested, True
        self.generic_visit(node)
        self._is_nested = was_nested
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_nested

    def _may_loop(self, node: Any) -> bool:
        is_global = not scopes.bound_in([node]).isdisjoint(self._globals)
        return not (self._is_nested or is_global) and comprehensions.does_work(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if not comprehensions.is_unpacked(node):
            return self.generic_visit(node)
        self._visit_nested(node.value)
        node.targets = [*map(self.visit, node.targets)]
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return self._as_loop(node, node) if self._may_loop(node) else self._visit_nested(node)

    def _is_compiled(self, callee: ast.expr) -> bool:
        """Whether a callee is most likely none of the user's, so that it needs no hook."""
        if isinstance(callee, ast.Attribute) and callee.attr in _COMPILED_METHODS:
            return True
        root, code = callee, self._unit.code
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name) or root.id in (*code.co_varnames, *code.co_cellvars):
            return False
        if isinstance(module := self._unit.globals.get(root.id), ModuleType):
            is_users = origin_of(module.__name__) is Origin.USER
            return not (
                is_users
                or getattr(callee, "attr", "") == "checkpoint"
                or "ops" in ast.unparse(callee)
            )
        return root is callee and self._unit.is_builtin(root, *_BUILTINS)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        unit = self._unit
        if unit.is_builtin(node.func, "sum") and len(node.args) in (1, 2) and not node.keywords:
            terms, *start = node.args
            is_simple = all(isinstance(own, ast.Constant | ast.Name) for own in start)
            if isinstance(terms, ast.GeneratorExp) and is_simple and self._may_loop(terms):
                node.args[1:] = map(self.visit, start)
                return self._as_loop(terms, node, *(node.args[1:] or [ast.Constant(0)]))
        if rewritten := self._lists.call(node, self.visit):
            return rewritten
        needs_hook = not self._is_compiled(node.func)
        needs_hook = needs_hook and not (unit.is_builtin(node.func, "super") and not node.args)
        self.generic_visit(node)
        if needs_hook:
            node.func = self._fusion("callee", node.func, node.func)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._lists.name(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if rewritten := self._lists.subscript(node, self.visit):
            return rewritten
        position = None if self._is_nested else subscripts.moving_position(node, self._moving)
        self.generic_visit(node)
        if position is None:
            return node
        self._takes_frames = True
        return subscripts.through_blocks(self._unit, node, position)


with_drivers = once_for_each_code(lambda unit: _Drivers(unit, unit.node).rewrite())
"""Returns a function's code with drivers, or the cause for which it has none, or None."""
