"""Follows a line's paths, such as `self.log["h"].append`, without running any of the user's code.

Passing through an object costs next to nothing. The object at a path's end is touched, since the
line may do anything with it. So is one whose next attribute or item only its own code could give.
"""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchnerv._compat.modules import MEMBER_TABLES, own_children
from torchnerv.compiler.frontend.effects.bytecode import Access, Link
from torchnerv.compiler.frontend.effects.classes import in_class
from torchnerv.compiler.frontend.effects.objects import ATOMS, Objects
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, NUMBERS
from torchnerv.compiler.frontend.trust import is_trusted

_DICTS, _SEQUENCES = {dict, OrderedDict, defaultdict}, {list, tuple, deque}
_LISTS_OF_LAYERS = {nn.Sequential, nn.ModuleList}
_ATTRIBUTE, _STORED_ITEM = Access.ATTRIBUTE, Access.STORED_ITEM
_WRITE_ONLY = {"append", "extend", "add"}
_CONSTANT = {"shape", "dtype", "ndim", "size"}  # of an array


def follow(
    objects: Objects, item: Any, is_old: bool, links: tuple[Link, ...], variables: Mapping[str, Any]
) -> Any:
    """Follow a path from an object for as far as no code need run, and touch its end."""
    seen = objects.seen
    for link in links:
        if type(item) in ATOMS:
            return item
        if is_old and id(item) not in seen:
            objects.see(item)
        access, key, is_variable, names = link
        if is_variable:
            key = variables.get(key, ABSENT)
        if access is _ATTRIBUTE:
            value, is_old = _attribute(objects, item, is_old, key)
        elif access is _STORED_ITEM and type(item) in (dict, list):
            if is_old:
                objects.snapshot.add(item)
            return None
        else:
            value, is_old = _item(objects, item, is_old, key)
        if value is ABSENT:
            if names and (is_old or link is not links[-1]):
                objects.look_up(names)
            break
        item, is_old = value, is_old or id(value) in seen
    if is_old:
        objects.touch(item)
    return item


def in_holder(objects: Objects, holder: Any, is_old: bool, key: Any) -> tuple[Any, bool]:
    """Return an entry of a dict or a sequence, and whether it was there before the step."""
    value = holder[key]
    return value, is_old and objects.read(holder, key, value)


def _item(objects: Objects, item: Any, is_old: bool, key: Any) -> tuple[Any, bool]:
    if (kind := type(item)) is Tensor:
        return ABSENT, is_old
    if type(key) is int and (kind in _SEQUENCES or kind in _LISTS_OF_LAYERS):
        if -len(item) <= key < len(item):
            if kind in _SEQUENCES:
                return in_holder(objects, item, is_old, key % len(item))
            return in_holder(objects, table := own_children(item), is_old, [*table][key])
    elif type(key) in NUMBERS and (kind in _DICTS or kind is nn.ModuleDict):
        if key in (table := own_children(item) if kind is nn.ModuleDict else item):
            return in_holder(objects, table, is_old, key)
    elif type(key) is int and kind is np.ndarray and item.ndim and -len(item) <= key < len(item):
        return item[key], is_old
    return ABSENT, is_old


def _attribute(objects: Objects, item: Any, is_old: bool, name: Any) -> tuple[Any, bool]:
    """Return an attribute and whether it is old. None ends a path that can change nothing."""
    if type(name) is not str:
        return ABSENT, is_old
    is_class, kind = isinstance(item, type), type(item)
    if kind.__dictoffset__ and not is_class:
        own = object.__getattribute__(item, "__dict__")
        if name in own:
            return in_holder(objects, own, is_old or kind is ModuleType, name)
        if isinstance(item, nn.Module):
            for table in map(own.get, MEMBER_TABLES):
                if table and name in table:
                    return in_holder(objects, table, is_old, name)
    base, member = in_class(item if is_class else kind, name)
    if member is ABSENT or name == "__dict__":
        return ABSENT, is_old or is_class
    if name == "__class__":
        return kind, True
    if isinstance(item, Tensor):
        return ABSENT if is_old and objects.on_tensor else None, is_old
    if kind is np.ndarray and name in _CONSTANT:
        return None, False
    if not hasattr(type(member), "__get__"):
        return in_holder(objects, gc.get_referents(vars(base))[0], True, name)
    if type(member) is FunctionType and not is_trusted(member.__module__):
        return member, True
    if is_old and kind in (list, set) and name in _WRITE_ONLY:
        objects.snapshot.add(item)
        return None, False
    objects.touch(member)
    if is_old and isinstance(item, nn.Module):
        objects.touch_members(item)
    return ABSENT, is_old or is_class
