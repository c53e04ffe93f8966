"""Compiles a rewritten syntax tree, to run with the original function's globals and closure.

The new code has the file and the lines of the old, so a traceback shows the user's own source.
"""

import ast
import copy
import dis
import warnings
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torchnerv.autofuse.syntax.scopes import names_in
from torchnerv.autofuse.syntax.source import NoSource, definition_of
from torchnerv.compiler.frontend.trust import Origin, origin_of

FUSION = ".fusion"
"""The variable by which rewritten code finds its `Fusion`. No name in source can clash with it."""

_FUNCTION, _MARK = ".function", "\0object "
_REFLECTING = {"locals", "eval", "exec"}
_LEFT_ALONE = {"lightning", "pytorch_lightning", "lightning_fabric", "tqdm", "hydra", "omegaconf"}
_LEFT_ALONE |= {"torch", "numpy"}  # of which a trial watches some parts, such as the optimizers


class Rewritten(NamedTuple):
    """The new code of a function.

    Attributes:
        cells: For each of its free variables, the position of the original's, or -1 for `FUSION`.
    """

    code: CodeType
    cells: tuple[int, ...]

    def in_place_of(self, function: FunctionType, fusion: CellType | None = None) -> FunctionType:
        """Return a function with this code, and all else of the original's."""
        cells: Any = (fusion,) if self.cells else None
        if own := function.__closure__:
            cells = (*map((*own, fusion).__getitem__, self.cells),)
        made = FunctionType(self.code, function.__globals__, None, function.__defaults__, cells)
        if function.__kwdefaults__:
            made.__kwdefaults__ = function.__kwdefaults__
        return made


class Unit:
    """One function that is being rewritten.

    Attributes:
        node: A copy of its tree, with no decorators, defaults or annotations.
    """

    def __init__(self, function: FunctionType) -> None:
        node, self._class_name, self._flags = definition_of(function)
        self.code, self.globals = function.__code__, function.__globals__
        self._objects: list[Any] = []
        node = copy.deepcopy(node)
        body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        arguments = node.args
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for own in ast.walk(arguments):
            if isinstance(own, ast.arg):
                own.annotation = None
        self.node = ast.copy_location(function_def(_FUNCTION, arguments, body), node)
        self.node.lineno = self.code.co_firstlineno

    def constant(self, value: Any) -> ast.expr:
        """Return an expression for any object, which becomes a constant of the code."""
        if not any(own is value for own in self._objects):
            self._objects.append(value)
        number = next(k for k, own in enumerate(self._objects) if own is value)
        return ast.Constant(f"{_MARK}{number}")

    def call(self, module: Any, name: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
        """Return a call of a module's function."""
        return ast.Call(
            ast.Attribute(self.constant(module), name, ast.Load()), [*args], [*keywords]
        )

    def is_builtin(self, node: ast.AST, *names: str) -> bool:
        """Whether a node names one of some built-in functions, which nothing hides."""
        if not (isinstance(node, ast.Name) and node.id in names and node.id not in self.globals):
            return False
        return not self._is_variable(node.id)

    def named_by(self, node: ast.AST) -> Any:
        """Return the global that a node names, or the member of a module, or else None."""
        if isinstance(node, ast.Attribute):
            module = self.named_by(node.value)
            return vars(module).get(node.attr) if type(module) is ModuleType else None
        is_global = isinstance(node, ast.Name) and not self._is_variable(node.id)
        return self.globals.get(node.id) if is_global else None  # type: ignore[attr-defined]

    def _is_variable(self, name: str) -> bool:
        return name in (*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars)

    def compiled(self) -> Rewritten:
        """Compile the tree as it is now."""
        free = self.code.co_freevars
        outer: ast.stmt = function_def(".outer", parameters(FUSION, *free), [self.node])
        if self._class_name:  # which mangles private names
            outer = ast.ClassDef(self._class_name, [], [], [outer], [])
        module = ast.Module([ast.copy_location(outer, self.node)], [])
        _locate(module, self.node)
        with warnings.catch_warnings(action="ignore"):  # Python has given them once
            code = compile(module, self.code.co_filename, "exec", self._flags, dont_inherit=True)
        while code.co_name != _FUNCTION:
            code = next(own for own in code.co_consts if isinstance(own, CodeType))
        code = self._finished(code, code.co_qualname).replace(co_name=self.code.co_name)
        return Rewritten(
            code, tuple(-1 if x == FUSION else free.index(x) for x in code.co_freevars)
        )

    def _finished(self, item: Any, qualname: str) -> Any:
        """Put the objects in the place of their marks, and the original's name in that of ours."""
        if isinstance(item, CodeType):
            consts = tuple(self._finished(own, qualname) for own in item.co_consts)
            return item.replace(
                co_consts=consts, co_qualname=self._finished(item.co_qualname, qualname)
            )
        if type(item) is str and item.startswith(_MARK):
            return self._objects[int(item.removeprefix(_MARK))]
        if type(item) is str and item.startswith(qualname):
            return self.code.co_qualname + item.removeprefix(qualname)
        return item


def _locate(node: ast.AST, around: ast.AST) -> None:
    """Give each new node the place of the nearest one around it that has a place."""
    if "lineno" in node._attributes:
        around = node if hasattr(node, "lineno") else ast.copy_location(node, around)
    for child in ast.iter_child_nodes(node):
        _locate(child, around)


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [*map(ast.arg, names)], None, [], [], None, [])


def function_def(name: str, arguments: ast.arguments, body: list[Any]) -> ast.FunctionDef:
    return ast.FunctionDef(name=name, args=arguments, body=body, decorator_list=[])


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def _has_loop(code: CodeType) -> bool:
    return any("JUMP_BACKWARD" in own.opname for own in dis.get_instructions(code))


def is_users(function: FunctionType) -> bool:
    """Whether a function is to be converted, as those of torch and of frameworks are not."""
    module = function.__globals__.get("__name__")
    return origin_of(module) is Origin.USER and str(module).partition(".")[0] not in _LEFT_ALONE


def _rewritten(function: FunctionType, rewrite: Callable[[Unit], bool]) -> Rewritten | str | None:
    code = function.__code__
    if not is_users(function):
        return None
    if FUSION in code.co_freevars:
        return None
    try:
        unit = Unit(function)
        calls = (own for own in ast.walk(unit.node) if isinstance(own, ast.Call))
        lists_variables = any(unit.is_builtin(x.func, "vars", "dir") and not x.args for x in calls)
        if lists_variables or not _REFLECTING.isdisjoint(names_in([unit.node])):
            raise NoSource("it looks up its variables by their names")
        return unit.compiled() if rewrite(unit) else None
    except NoSource as cause:
        return str(cause) if _has_loop(code) else None
    except RecursionError:
        return "its expressions are nested too deeply"


def once_for_each_code(
    rewrite: Callable[[Unit], bool],
) -> Callable[[FunctionType], Rewritten | str | None]:
    """Make a cached converter of a function that changes a unit's tree, and says whether it has.

    The converter returns None for a function that needs no change, or the cause for one with a loop
    that cannot be changed.
    """
    known: dict[int, Rewritten | str | None] = {}

    def convert(function: FunctionType) -> Rewritten | str | None:
        try:
            return known[id(function.__code__)]
        except KeyError:
            pass
        key = id(code := function.__code__)
        weakref.finalize(code, known.pop, key, None)
        found = known[key] = _rewritten(function, rewrite)
        return found

    return convert
