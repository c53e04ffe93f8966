"""Reads from a function's bytecode which objects each of its lines goes to.

A line such as `self.log["h"].append(h.tanh().sum())` has the paths `self.log["h"].append` and
`h.tanh`. It also looks up `sum`, on an object that only running the line would show.
"""

import dis
import re
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

from torchnerv.utils.recent import cache_while_alive

_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_GLOBAL_STORES = "STORE_GLOBAL", "DELETE_GLOBAL"
_UNUSED = "EXTENDED_ARG", "PRECALL", "NOP", "PUSH_NULL", "LOAD_CLOSURE", "MAKE_CELL"
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__"}
_REFLECTION |= {"__reduce_ex__", "__getstate__"}  # by which a copy comes to share the attributes


class Access(Enum):
    """The ways in which a path goes from one object to the next."""

    ATTRIBUTE = auto()
    ITEM = auto()
    STORED_ITEM = auto()


class Link(NamedTuple):
    """One access in a path.

    Attributes:
        is_variable: Whether its key is in the local variable of that name.
        names: The attributes that the path takes, from this access on.
    """

    access: Access
    key: Any
    is_variable: bool = False
    names: frozenset[str] = frozenset()


class Path(NamedTuple):
    """A variable, and the attributes and items that are taken from it one after another."""

    variable: str
    is_global: bool
    links: tuple[Link, ...]


class Line(NamedTuple):
    """What one line of source does with Python's objects.

    Attributes:
        names: The attributes that it may look up outside its paths.
        imports: The modules that it imports.
        reflects: Whether it may look up an attribute whose name it computes.
        matches: Whether it has a class pattern, which looks up the attributes that the class names.
        may_print: Whether it calls `print` under a condition. That is not among its paths.
    """

    paths: tuple[Path, ...]
    names: frozenset[str]
    imports: tuple[str, ...]
    reflects: bool
    sets_globals: bool
    matches: bool
    may_print: bool


class Code(NamedTuple):
    """What is known of a function's code.

    Attributes:
        inner: The ids of the code of the functions and comprehensions that it defines.
        sets_closure: Whether it, or one of those, assigns to a variable of a closure.
    """

    lines: dict[int, Line]
    inner: frozenset[int]
    sets_closure: bool


class _Instruction(NamedTuple):
    """An instruction in terms that do not depend on the version of Python."""

    kind: str
    argument: Any
    line: int
    is_jumped_to: bool


def _kind(instruction: dis.Instruction) -> str:
    name, number = instruction.opname, instruction.opcode
    if number in dis.haslocal or number in dis.hasfree:
        return "local" if name.startswith("LOAD") else "assign"
    if number in dis.hasconst or name == "LOAD_SMALL_INT":
        return "constant"
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return "item"
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return "attribute"
    if name == "LOAD_GLOBAL" and instruction.argval == "print" and "NULL" in instruction.argrepr:
        return "print"  # which is called, and not passed on
    if number in dis.hasjrel:
        return "jump"
    if name in _GLOBAL_LOADS:
        return "global"
    return "name" if number in dis.hasname and name.startswith(("LOAD", "IMPORT_F")) else name


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    line, is_jumped_to = code.co_firstlineno, False
    for own in dis.get_instructions(code):
        line = (own.positions and own.positions.lineno) or line
        is_jumped_to |= own.is_jump_target
        if own.opname in _UNUSED:
            continue
        halves = re.findall("(LOAD|STORE)_FAST", own.opname)
        if len(halves) == 2:
            for half, variable in zip(halves, own.argval, strict=True):
                kind = "local" if half == "LOAD" else "assign"
                yield _Instruction(kind, variable, line, is_jumped_to)
                is_jumped_to = False
        else:
            yield _Instruction(_kind(own), own.argval, line, is_jumped_to)
        is_jumped_to = False


class _Reader:
    """Goes through the instructions that make up one stretch of a line."""

    def __init__(self, instructions: list[_Instruction]) -> None:
        self._instructions, self._position = instructions, 0
        self._assigned: set[str] = set()  # whose values at the start of the line say nothing
        self.paths: list[Path] = []
        self.names: set[str] = set()
        self.has_jumped = self.may_print = False

    def _take(self, *kinds: str) -> list[Any] | None:
        """Return the arguments of the next instructions and pass them, if they are these kinds."""
        ahead = self._instructions[self._position : self._position + len(kinds)]
        if tuple(own.kind for own in ahead) != kinds or any(own.is_jumped_to for own in ahead):
            return None
        if any(own.kind == "local" and own.argument in self._assigned for own in ahead):
            return None
        self._position += len(kinds)
        return [own.argument for own in ahead]

    def _keyed(self, access: Access, *rest: str) -> Link | None:
        for source in ("constant", "local"):
            if arguments := self._take(source, *rest):
                return Link(access, arguments[0], source == "local")
        return None

    def _links(self) -> Iterator[Link]:
        while True:
            if arguments := self._take("attribute"):
                yield Link(Access.ATTRIBUTE, arguments[0])
            elif link := self._keyed(Access.ITEM, "item"):
                yield link
            else:
                yield from filter(None, [self._keyed(Access.STORED_ITEM, "STORE_SUBSCR")])
                return

    def _looked_up(self) -> Path | None:
        """Read the rest of `getattr(a.b, name)`, which is a path unless the name is computed."""
        start = self._position
        for source in ("local", "global"):
            if arguments := self._take(source):
                links = tuple(self._links())
                for rest in (["CALL"], ["constant", "CALL"]):
                    link = self._keyed(Access.ATTRIBUTE, *rest)
                    if link and self._instructions[self._position - 1].argument == len(rest) + 1:
                        return Path(arguments[0], source == "global", (*links, link))
        self._position = start
        return None

    def read(self) -> None:
        while self._position < len(self._instructions):
            kind, argument, *_ = self._instructions[self._position]
            self._position += 1
            if kind == "assign":
                self._assigned.add(argument)
            elif kind == "jump":
                self.has_jumped = True
            elif kind == "print" and self.has_jumped:
                self.may_print = True
            elif kind == "print":
                self.paths.append(Path(argument, True, ()))
            elif kind in ("attribute", "name"):
                self.names.add(argument)
            elif kind == "constant" and isinstance(argument, str):
                self.names.update(filter(str.isidentifier, argument.split(".")))
            elif kind == "MATCH_CLASS":  # whose keywords are the constant before it
                self.names.update(self._instructions[self._position - 2].argument)
            elif (
                kind == "global"
                and argument in ("getattr", "hasattr")
                and (path := self._looked_up())
            ):
                self.paths.append(path)
            elif kind == "global" or (kind == "local" and argument not in self._assigned):
                self.paths.append(Path(argument, kind == "global", tuple(self._links())))


def _with_names(path: Path) -> Path:
    links, names = list[Link](), frozenset[str]()
    for link in reversed(path.links):
        if link.access is Access.ATTRIBUTE:
            names |= {link.key}
        links.append(link._replace(names=names))
    return path._replace(links=tuple(reversed(links)))


def _line(code: CodeType, stretches: list[list[_Instruction]]) -> Line:
    paths, names, may_print = list[Path](), set[str](), False
    for stretch in stretches:
        (reader := _Reader(stretch)).read()
        paths, names = paths + reader.paths, names | reader.names
        may_print |= reader.may_print
    variables = {path.variable for path in paths if path.is_global}
    if "super" in variables and code.co_argcount:
        paths.append(Path(code.co_varnames[0], False, ()))
    if "type" in variables:
        names.add("__class__")
    named = names | variables | {x.key for path in paths for x in path.links if type(x.key) is str}
    instructions = [own for stretch in stretches for own in stretch]
    return Line(
        tuple(map(_with_names, {repr(path): path for path in paths}.values())),
        frozenset(names),
        tuple(own.argument for own in instructions if own.kind == "IMPORT_NAME"),
        not _REFLECTION.isdisjoint(named),
        any(own.kind in _GLOBAL_STORES for own in instructions),
        any(own.kind == "MATCH_CLASS" for own in instructions),
        may_print,
    )


@cache_while_alive
def read(code: CodeType) -> Code:
    """Return what is known of some code."""
    stretches: dict[int, list[list[_Instruction]]] = {}
    previous, sets_closure = None, False
    for own in _instructions(code):
        if own.line != previous:
            stretches.setdefault(previous := own.line, []).append([])
        stretches[own.line][-1].append(own)
        sets_closure |= own.kind == "assign" and own.argument in code.co_freevars
    inner = {id(own): read(own) for own in code.co_consts if isinstance(own, CodeType)}
    return Code(
        {number: _line(code, own) for number, own in stretches.items()},
        frozenset(inner).union(*(own.inner for own in inner.values())),
        sets_closure or any(own.sets_closure for own in inner.values()),
    )
