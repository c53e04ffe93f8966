"""Finds a function's syntax tree, and proves that it is the code that was loaded.

The proof is to compile the tree and to compare the result with the function's own code.
"""

import __future__

import ast
import copy
import dis
import inspect
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag | __future__.barry_as_FLUFL.compiler_flag
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_NOT_A_DEFINITION = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class NoSource(Exception):
    """A function's source is missing, or is not what was loaded. The message says which."""


class Definition(NamedTuple):
    """A function as it is written.

    Attributes:
        node: Its tree, with the file's lines and columns. It is shared, so nobody may change it.
        class_name: That of the innermost class around it, with which private names are mangled.
        flags: The compiler's flags for the file's imports from `__future__`.
    """

    node: Function
    class_name: str | None
    flags: int


def definition_of(function: FunctionType) -> Definition:
    """Return the definition from which a function's code was compiled.

    Raises:
        NoSource: There is none to be read, or the one that is there compiles to other code.
    """
    code = function.__code__
    if code.co_flags & _NOT_A_DEFINITION:
        raise NoSource("it is a coroutine")
    # Python has warned of this source once, and a filter could make an error of a second time.
    with warnings.catch_warnings(action="ignore"):
        for text in _texts(function):
            if found := _proven(text, code):
                return found
    raise NoSource("its file was edited since the import, or its code was rewritten then")


def _texts(function: FunctionType) -> Iterator[str]:
    """Yield the function's file as tracebacks have it, and then as it is now if that differs."""
    file = function.__code__.co_filename
    if remembered := "".join(linecache.getlines(file, function.__globals__)):
        yield remembered
    linecache.checkcache(file)
    if not (text := "".join(linecache.getlines(file, function.__globals__))):
        raise NoSource("its source cannot be found")
    if text != remembered:
        yield text


@lru_cache(maxsize=16)
def _statements(text: str) -> list[tuple[ast.stmt, frozenset[str]]]:
    """Return the statements of a file, each with the names that it imports into the module."""
    try:
        return [(statement, frozenset(_imported(statement))) for statement in ast.parse(text).body]
    except (SyntaxError, ValueError, RecursionError):
        return []


def _imported(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, (*_SCOPES, ast.expr)):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child)


def _proven(text: str, code: CodeType) -> Definition | None:
    statements = _statements(text)
    for statement, own_imports in statements:
        for node, class_name in _candidates(statement, code, None):
            definition = Definition(node, class_name, code.co_flags & _FUTURE_FLAGS)
            # `name.f()` compiles differently if the unit imports that name. The unit is the file,
            # or in a notebook one statement, or a converted function around this one.
            imports = frozenset().union(*(names for _, names in statements))
            units = dict.fromkeys([imports, own_imports, frozenset()])
            if any(_compiles_to(code, definition, unit) for unit in units):
                return definition
    return None


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _candidates(
    node: Any, code: CodeType, class_name: str | None
) -> Iterator[tuple[Function, str | None]]:
    """Yield the functions in a tree that have the code's name and first line, with their class."""
    if hasattr(node, "lineno") and not _first_line(node) <= code.co_firstlineno <= node.end_lineno:
        return
    is_named = isinstance(node, Function) and getattr(node, "name", "<lambda>") == code.co_name
    if is_named and _first_line(node) == code.co_firstlineno:
        yield node, class_name
    for child in ast.iter_child_nodes(node):
        in_class = isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt)
        yield from _candidates(child, code, node.name if in_class else class_name)


def _compiles_to(code: CodeType, definition: Definition, imports: frozenset[str]) -> bool:
    try:
        compiled = _compiled(definition, code.co_freevars, imports)
    except (SyntaxError, RecursionError):
        return False
    if _fingerprint(compiled) == _fingerprint(code):
        return True
    if not any("@pytest_ar" in own.co_names for own in _with_nested(code)):
        return False
    asserts = [node for node in ast.walk(definition.node) if isinstance(node, ast.Assert)]
    return _outside_of(asserts, compiled) == _outside_of(asserts, code)


def _compiled(definition: Definition, free: tuple[str, ...], imports: frozenset[str]) -> CodeType:
    """Compile a definition by itself, within a function that gives it its free variables."""
    node, class_name, flags = definition
    module: Any = ast.parse("import names\nclass Owner:\n def scope(): pass")
    names, owner = module.body
    scope = owner.body[0]
    names.names = [ast.copy_location(ast.alias(name), names) for name in imports - {"*"}]
    owner.name = class_name
    scope.args.args = [ast.copy_location(ast.arg(name), scope) for name in free]
    if isinstance(node, ast.Lambda):
        scope.body = [ast.copy_location(ast.Expr(node), node)]
    else:
        scope.body = [renamed := copy.copy(node)]  # or its own name would be a free variable
        vars(renamed).update(name="<function>", type_params=[])
    module.body = [names] if names.names else []
    module.body.append(owner if class_name else scope)
    code = compile(module, "<source>", "exec", flags, dont_inherit=True)
    for _ in range(3 if class_name else 2):  # lambdas among the defaults come before the function
        code = _nested(code)[-1]
    return code


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in _nested(code):
        yield from _with_nested(inner)


def _fingerprint(code: CodeType) -> CodeType:
    """Return the code without the names and flags that depend on what lies around it.

    Code objects are equal if their instructions, constants, variables and positions are.
    """
    constants = (_constant(code, constant) for constant in code.co_consts)
    return code.replace(
        co_name="", co_flags=code.co_flags & ~inspect.CO_NESTED, co_consts=(*constants,)
    )


def _constant(code: CodeType, constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return constant.co_name, _fingerprint(constant)
    is_class_body = not code.co_flags & inspect.CO_OPTIMIZED
    return (
        ""
        if is_class_body and isinstance(constant, str) and constant == code.co_qualname
        else constant
    )


def _outside_of(asserts: list[ast.Assert], code: CodeType) -> set[tuple[Any, ...]]:
    """Return a function's instructions with their positions, but for those of its asserts.

    pytest rewrites these as it imports a test file. That also moves the targets of jumps, and
    changes how often the compiler repeats a `return`. The positions still show the structure.
    """
    lines = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    found: set[tuple[Any, ...]] = set()
    for own in _with_nested(code):
        arguments = str(inspect.getargs(own))
        if own.co_firstlineno not in lines:
            found.add((own.co_firstlineno, arguments))
        for step in dis.get_instructions(own):
            place: Any = step.positions
            if place.lineno in lines or place.lineno is None or step.opname == "EXTENDED_ARG":
                continue
            if "JUMP" in step.opname or step.opcode in dis.hasjrel:
                value = None
            elif isinstance(step.argval, CodeType):
                value = step.argval.co_name
            else:
                value = repr(_constant(own, step.argval))
            found.add((place, step.opname, value))
    return found
