"""What a module's Python code can read, in a form that compares equal while that is unchanged."""

import dis
from collections.abc import Hashable
from functools import lru_cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_PLAIN = {bool, int, float, str, type(None), slice, range, torch.dtype, torch.device}
_LIBRARIES = {"torch", "torchnerv", "math", "builtins", "abc", "typing"}
_FAR_REACHING = {"__import__", "eval", "exec", "globals", "input", "open", "vars"}
_MOST_ITEMS = 100


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names |= {"__import__" for step in steps if step.opname == "IMPORT_NAME"}
    inner = (_global_names(item) for item in code.co_consts if isinstance(item, CodeType))
    return tuple(sorted(names.union(*inner)))


def _of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_set(cell: CellType) -> bool:
    return cell != CellType()  # an empty cell compares without looking at the other's contents


class Snapshots:
    """It follows the user's classes and functions into their globals, and trusts the libraries.

    Attributes:
        opaque: Whether it has met anything else, such as an object with settings of its own.
        held: The containers and other objects that it has met.
    """

    def __init__(self) -> None:
        self.opaque, self.held, self._seen = False, list[Any](), set[Any]()

    def of(self, item: Any) -> Any:
        kind = type(item)
        if kind in _PLAIN or isinstance(item, np.number):
            return repr(item)
        if kind in (list, tuple, torch.Size, dict) and len(item) <= _MOST_ITEMS:
            self.held.append(item)
            return kind, *map(self.of, item.items() if kind is dict else item)
        if isinstance(item, type | FunctionType):
            return self._code(item)
        if isinstance(item, BuiltinFunctionType):  # it is a library's, unless bound to an object
            owner = item.__self__
            return item, None if owner is None else self.of(owner)
        if isinstance(item, MethodType):
            return self.of(item.__func__), self.of(item.__self__)
        if isinstance(item, ModuleType):
            self.opaque |= not _of_a_library(item.__name__)
            return item
        ours = kind.__module__.startswith("torchnerv.") and not isinstance(item, torch.nn.Module)
        if not ours:
            self.opaque = True
            self.held.append(item)
        return kind

    def _code(self, item: Any) -> Hashable:
        if item in self._seen or _of_a_library(item.__module__):
            return item
        self._seen.add(item)
        if isinstance(item, type):
            members = [
                member.__func__ if type(member) is staticmethod else member
                for name, member in vars(item).items()
                if not name.startswith("__") or (callable(member) and name != "__init__")
            ]
            return item, *map(self.of, (*item.__bases__, *members))
        names = _global_names(item.__code__)
        self.opaque |= not _FAR_REACHING.isdisjoint(names)
        captured = [cell.cell_contents for cell in item.__closure__ or () if _is_set(cell)]
        read = *map(item.__globals__.get, names), *captured, item.__defaults__, item.__kwdefaults__
        return item.__code__, *map(self.of, (*read, vars(item)))
