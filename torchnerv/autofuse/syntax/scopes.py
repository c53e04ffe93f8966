"""Tells from a syntax tree which names some code binds, reads and shares."""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_RUN_LATER = *FUNCTIONS, ast.ClassDef, ast.GeneratorExp
_USING_UP = {"tuple", "list", "dict", "set", "sum", "min", "max", "any", "all"}
_NAMED = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs


def walk(nodes: Iterable[ast.AST], without: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """Yield some nodes and all within them, but for what is inside those of some types."""
    for node in nodes:
        yield node
        if not isinstance(node, without):
            yield from walk(ast.iter_child_nodes(node), without)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes of some code, but for those of the functions and classes that it defines."""
    return walk(nodes, (*FUNCTIONS, ast.ClassDef))


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in walk(nodes) if isinstance(node, ast.Name)}


def bound_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that some code binds or deletes in its own scope."""
    found: set[str] = set()
    for node in walk(nodes, (*FUNCTIONS, ast.ClassDef, *COMPREHENSIONS)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, (*_NAMED, ast.MatchStar)) and node.name:
            found.add(node.name)
        elif isinstance(node, ast.MatchMapping) and node.rest:
            found.add(node.rest)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, COMPREHENSIONS):
            found |= {x.target.id for x in own_nodes([node]) if isinstance(x, ast.NamedExpr)}
    return found


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(nodes) if isinstance(node, kind) for name in node.names}


def captured_in(nodes: list[ast.stmt]) -> set[str]:
    """Return the names that may be used later, by a function or a generator that the code makes."""
    calls = (x for x in walk(nodes) if isinstance(x, ast.Call))
    used_up = {id(arg) for x in calls if getattr(x.func, "id", "") in _USING_UP for arg in x.args}
    later = (x for x in walk(nodes) if isinstance(x, _RUN_LATER))
    return names_in(x for x in later if not (type(x) is ast.GeneratorExp and id(x) in used_up))


def read_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names whose values some code needs."""
    found: set[str] = set()
    for node in walk(nodes, COMPREHENSIONS):
        if isinstance(node, COMPREHENSIONS):
            own = bound_in(generator.target for generator in node.generators)
            found |= read_in(ast.iter_child_nodes(node)) - own | read_in([node.generators[0].iter])
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def is_choice(statement: ast.If) -> bool:
    """Whether both sides of an `if` only assign to variables, so that both could be run."""
    for own in (*statement.body, *statement.orelse):
        if not isinstance(own, ast.Assign) or not all(
            isinstance(x, ast.Name | ast.Tuple | ast.Store) for x in walk(own.targets)
        ):
            return False
    return not any(
        isinstance(x, ast.NamedExpr | ast.Yield | ast.YieldFrom) for x in walk([statement])
    )


def live_in(statements: Iterable[ast.stmt], bound: set[str]) -> set[str]:
    """Return the names that some statements may read before they bind them.

    To miss one is safe, since a trial then raises at an unbound variable.

    Args:
        bound: The names that are sure to be bound before them. Those bound after them are added.
    """
    live: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            live |= read_in([statement.test]) - bound
            then, otherwise = {*bound}, {*bound}
            live |= live_in(statement.body, then) | live_in(statement.orelse, otherwise)
            if is_choice(statement):  # a merge reads the value that one side leaves as it is
                live |= then ^ otherwise
            bound |= then & otherwise
        elif isinstance(statement, ast.For):
            live |= read_in([statement.iter, statement.target, *statement.orelse]) - bound
            live |= live_in(statement.body, bound | bound_in([statement.target]))
        elif isinstance(statement, ast.With):
            live |= read_in(statement.items) - bound
            bound |= bound_in(statement.items)
            live |= live_in(statement.body, bound)
        else:
            live |= read_in([statement]) - bound
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                bound |= bound_in(
                    x for x in ast.iter_child_nodes(statement) if x is not statement.value
                )
    return live
