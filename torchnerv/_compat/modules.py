"""The insides of `nn.Module`: hooks, members, scripting and quantisation."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import update_wrapper
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")

HOOK_TABLES = tuple(f"_{hooks}" for hooks in _HOOKS)
"""The attributes in which a module keeps the hooks that a call runs."""

HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
    "_is_full_backward_hook",
)
"""The attributes that say how it calls them."""

MEMBER_TABLES = "_parameters", "_buffers", "_modules"
"""The attributes in which a module keeps its members."""


def global_hooks() -> list[Any]:
    """Return the hooks that are set for all modules."""
    return [hook for table in _HOOKS for hook in getattr(_module, f"_global_{table}").values()]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it runs a hook, of its own or one that is set for all modules."""
    return any(getattr(module, table) for table in HOOK_TABLES) or bool(global_hooks())


@contextmanager
def without_hooks(module: nn.Module) -> Iterator[None]:
    """Set aside the hooks of a module and of those within it."""
    tables = [(vars(m), name, vars(m)[name]) for m in module.modules() for name in HOOK_TABLES]
    try:
        for own, name, hooks in tables:
            own[name] = type(hooks)()
        yield
    finally:
        for own, name, hooks in tables:
            own[name] = hooks


def hook_tables(modules: Sequence[nn.Module]) -> list[dict[int, Any]]:
    """Return the tables that are all empty for as long as calling these modules runs no hook."""
    shared = [getattr(_module, f"_global_{table}") for table in _HOOKS]
    return shared + [getattr(module, table) for module in modules for table in HOOK_TABLES]


def override_test(modules: Sequence[nn.Module]) -> Callable[[], bool]:
    """Return a quick test of whether any of these has a hook or a `forward` set on itself.

    It looks the tables up anew, since programs remove hooks by putting empty ones in their place.
    """
    places = [(vars(_module), f"_global_{table}") for table in _HOOKS]
    places += [(vars(module), name) for module in modules for name in (*HOOK_TABLES, "forward")]
    owners, names = zip(*places, strict=True)
    return lambda: any(map(dict.get, owners, names))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of parameters, with tied ones and None kept."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of buffers, with tied ones and None kept."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of submodules, with tied ones and None kept."""
    return module._modules


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def convolve(
    layer: nn.Conv1d | nn.Conv2d, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Apply the layer with another weight and bias in the place of its own."""
    return layer._conv_forward(input, weight, bias)


def convolves_as_torch(layer: nn.Module) -> bool:
    """Whether it is a `Conv1d` or `Conv2d` whose class has left torch's convolution as it is."""
    own = getattr(type(layer), "_conv_forward", None)
    return own is nn.Conv2d._conv_forward or own is nn.Conv1d._conv_forward


def padding_sides(layer: nn.Conv1d | nn.Conv2d) -> Sequence[int]:
    """Return the padding on the left, right, top and bottom, also where it was given by name."""
    return layer._reversed_padding_repeated_twice


class ExportedToScript:
    """Does what `torch.jit.export` does for a method, but not while a module is being traced.

    The tracer would script a module that exports a method, and with it that module's hooks.
    """

    def __init__(self, method: Any) -> None:
        own = FunctionType(method.__code__, method.__globals__, None, method.__defaults__)
        self._plain, self._exported = method, torch.jit.export(update_wrapper(own, method))

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        tracing = torch.jit._trace._trace_module_map is not None
        return (self._plain if tracing else self._exported).__get__(module, owner)


class QConfigOf:
    """A class's `qconfig`, which is the one that quantisation has been given for another class.

    torch looks a module's configuration up by its exact type, and then asks it for one of its own.
    It passes no argument, so this reads the table in the function that asks.
    """

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if (asking := sys._getframe(1)).f_code.co_name == "_propagate_qconfig_helper":
            table, name = asking.f_locals["qconfig_dict"], asking.f_locals["prefix"]
            if self._kind in table and owner not in table and name not in table:
                return table[self._kind]
        raise AttributeError("qconfig")


def fusers() -> dict[Any, Any]:
    """Return the table in which `fuse_modules` looks up the exact types of a group of modules."""
    return torch.ao.quantization.fuser_method_mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD
