"""Keeps `type(layer) is Cell` true in a fused module's methods while a compiler reads them.

They otherwise run as they are written then, and `type` would give them the generated subclass.
"""

import ast
import dis
from types import CellType, CodeType, FunctionType

from torchnerv.autofuse.subclasses import unfused_type
from torchnerv.autofuse.syntax.build import FUSION, Rewritten, Unit, load, once_for_each_code

_IS = dis.opmap["IS_OP"]


def _rewrite(unit: Unit) -> bool:
    calls = (node for node in ast.walk(unit.node) if isinstance(node, ast.Call))
    asking = [call for call in calls if unit.is_builtin(call.func, "type")]
    for call in asking:
        call.func = load(FUSION)
    return bool(asking)


_rewritten = once_for_each_code(_rewrite)


def _tests_identity(code: CodeType) -> bool:
    inner = (own for own in code.co_consts if isinstance(own, CodeType))
    is_here = "type" in code.co_names and _IS in code.co_code[::2]
    return is_here or any(map(_tests_identity, inner))


def with_exact_types(function: FunctionType) -> FunctionType:
    """Return a function to which `type` gives the original classes, if it could tell them apart."""
    if _tests_identity(function.__code__) and type(new := _rewritten(function)) is Rewritten:
        return new.in_place_of(function, CellType(unfused_type))
    return function
