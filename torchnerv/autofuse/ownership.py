"""Tells by reference counts which objects only a loop's own variables can reach."""

import sys
from collections import defaultdict
from types import CellType, FunctionType
from typing import Any

from torchnerv.autofuse import pending
from torchnerv.autofuse.records import Site
from torchnerv.compiler.frontend.effects.captured_state import load
from torchnerv.compiler.frontend.effects.snapshot import ABSENT


def _references(cell: CellType) -> int:
    return 0 if load(cell, 0) is ABSENT else sys.getrefcount(cell.cell_contents)


def _entries(log: Any) -> Any:
    return log.values() if type(log) in (dict, defaultdict) else log if type(log) is list else ()


def _references_within(log: Any) -> set[int]:
    return {*map(sys.getrefcount, _entries(log))}


# What a count includes beside the one holder depends on the version of Python.
_ALONE, _ALONE_WITHIN = _references(CellType([])), _references_within([[]])


def is_alone(cell: CellType) -> bool:
    """Whether nothing else refers to a variable's object."""
    return _references(cell) == _ALONE


def lazy_lists(step: FunctionType, site: Site, alone: tuple[bool, ...]) -> dict[int, bool]:
    """Return the lists that may get placeholders, and replace those in the other variables' lists.

    Args:
        alone: For each variable of the step, whether nothing else refers to its object.

    Returns:
        By the id of each, whether it is only ever stacked.
    """
    found, logs = dict[int, bool](), []
    cells = zip(step.__code__.co_freevars, step.__closure__ or (), alone, strict=True)
    for name, cell, is_unshared in cells:
        items = load(cell, 0)
        if is_unshared and name in site.logs:
            logs.append(items)
        elif is_unshared and name in site.lists and type(items) is list:
            found[id(items)] = site.lists[name]
        elif type(items) is list:
            pending.filled(items)
    # It is all of those or none, so that their number tells a kept proof which they are.
    if all(_references_within(log) == _ALONE_WITHIN for log in logs):
        found |= {id(own): True for log in logs for own in _entries(log) if type(own) is list}
    return found
