"""What a program has put in the place of a module's methods, or around them by hooks.

Code that replaces a module by another must keep these, or say that it cannot.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from torchnerv._compat.modules import HOOK_TABLES


def has_own(module: nn.Module, method: str, kind: type | None = None) -> bool:
    """Whether a module's method is another than that of `kind`, which by default is its class."""
    return getattr(module, method) != MethodType(getattr(kind or type(module), method), module)


def replaced_methods(module: nn.Module) -> list[str]:
    """Return the names of its class's methods that have been replaced on this one module."""
    methods = (n for n in vars(module) if isinstance(getattr(type(module), n, None), FunctionType))
    return [name for name in methods if has_own(module, name)]


def hooks_of(module: nn.Module) -> list[Any]:
    """Return the module's own hooks that run before and after its forward and backward passes."""
    return [hook for table in HOOK_TABLES for hook in getattr(module, table).values()]


def name_of(hook: Any) -> str:
    """Return the name of a function, or of the class of another callable."""
    hook = hook.func if isinstance(hook, partial) else hook
    return getattr(hook, "__qualname__", type(hook).__qualname__)


def ignores_its_module(hook: Any) -> bool:
    """Whether a hook's code shows that it never uses its first argument, which is the module."""
    position = 0
    if isinstance(hook, partial):
        hook, position = hook.func, len(hook.args)
    if not isinstance(hook, FunctionType | MethodType):
        hook = hook.__call__
    if isinstance(hook, MethodType):
        hook, position = hook.__func__, position + 1
    if not isinstance(hook, FunctionType):
        return False
    arguments = inspect.getargs(hook.__code__)
    name = arguments.args[position] if position < hook.__code__.co_argcount else arguments.varargs
    # From Python 3.13 on, one instruction can name two variables.
    used = (step.argval for step in dis.get_instructions(hook) if step.opcode not in dis.hasconst)
    return not any(name in (own if isinstance(own, tuple) else [own]) for own in used)


def _attribute_paths(code: CodeType, owner: str) -> Iterator[list[str]]:
    """Yield the names in each expression `owner.a.b` of the code, and of the code within it."""
    path: list[str] | None = None
    for step in dis.get_instructions(code):
        if path is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            if path:
                yield path
            last = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
            path = [] if "LOAD" in step.opname and last == (owner,) else None
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _attribute_paths(inner, owner)


def weights_read_by(kind: type[nn.Module]) -> set[str]:
    """Return each `path` for which a class's `forward`, or a method it uses, reads `path.weight`.

    A layer at such a path may never be called, and then nothing that its own `forward` does counts.
    """
    found, methods = set[str](), ["forward"]
    for name in methods:
        for base in kind.__mro__:
            if isinstance(method := inspect.unwrap(vars(base).get(name, len)), FunctionType):
                code = method.__code__
                for path in _attribute_paths(code, code.co_varnames[0]) if code.co_argcount else ():
                    if "weight" in path[1:]:
                        found.add(".".join(path[: path.index("weight", 1)]))
                    elif path[0] not in methods:
                        methods.append(path[0])
    return found


def modules_named_by(function: Any) -> Iterator[nn.Module]:
    """Yield the modules that a function's variables hold, or of which they hold methods.

    `copy.deepcopy` does not copy a function, so in a model's copy it would still run these.
    """
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if isinstance(function, FunctionType):
        found = inspect.getclosurevars(function)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value in (*found.nonlocals.values(), *found.globals.values(), *defaults):
            owner = value.__self__ if isinstance(value, MethodType) else value
            if isinstance(owner, nn.Module):
                yield owner
