"""Turns list comprehensions and sums of generator expressions into functions with a loop."""

import ast
import copy

from torchnerv.autofuse import sums
from torchnerv.autofuse.auto import worth
from torchnerv.autofuse.syntax import scopes
from torchnerv.autofuse.syntax.build import Unit, function_def, load, parameters, store

ITERABLE, RESULT = ".iterable", ".result"

Comprehension = ast.ListComp | ast.GeneratorExp


def does_work(node: Comprehension) -> bool:
    """Whether it may be a time loop, and can be moved into a function of its own."""
    inner = [*scopes.walk([node])]
    if any(isinstance(x, ast.Await | ast.Yield) or getattr(x, "is_async", False) for x in inner):
        return False
    works = any(isinstance(own, ast.Call | ast.BinOp) for own in scopes.walk([node.elt]))
    return works and "super" not in scopes.names_in([node])


def is_unpacked(node: ast.Assign) -> bool:
    """Whether it is like `q, k, v = [f(x) for x in xs]`, which has too few steps to need a look."""
    if not (isinstance(node.value, ast.ListComp) and isinstance(node.targets[0], ast.Tuple)):
        return False
    names, (first, *others) = node.targets[0].elts, node.value.generators
    is_counted = not (others or first.ifs or any(isinstance(own, ast.Starred) for own in names))
    return is_counted and len(names) < worth.FEWEST_STEPS


def as_function(unit: Unit, name: str, node: Comprehension) -> tuple[ast.FunctionDef, ast.For]:
    """Return a function that takes the first iterable, and for a sum its start, and its loop."""
    node, is_list = copy.deepcopy(node), isinstance(node, ast.ListComp)
    append = ast.Call(ast.Attribute(load(RESULT), "append", ast.Load()), [node.elt], [])
    add = ast.Assign([store(RESULT)], ast.BinOp(load(RESULT), ast.Add(), node.elt))
    inner: ast.stmt = ast.Expr(append) if is_list else add
    node.generators[0].iter = load(ITERABLE)
    for generator in reversed(node.generators):
        for condition in reversed(generator.ifs):
            inner = ast.If(condition, [ast.copy_location(inner, node.elt)], [])
        inner = ast.For(generator.target, generator.iter, [ast.copy_location(inner, node.elt)], [])
    assert isinstance(inner, ast.For)
    first = ast.List([], ast.Load()) if is_list else unit.call(sums, "Terms", load(RESULT))
    last = load(RESULT) if is_list else unit.call(sums, "total", load(RESULT))
    body = [ast.Assign([store(RESULT)], first), inner, ast.Return(last)]
    if assigned := scopes.bound_in([node]) | {
        x.target.id for x in scopes.own_nodes([inner]) if isinstance(x, ast.NamedExpr)
    }:
        body.insert(0, ast.Nonlocal(sorted(assigned)))
    function = function_def(name, parameters(ITERABLE, *([] if is_list else [RESULT])), body)
    ast.copy_location(inner, node)
    return ast.fix_missing_locations(ast.copy_location(function, node)), inner
