"""Finds each *log*: a local dict or list of lists, which may hold the placeholders of `pending`."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from torchnerv.autofuse.syntax import scopes

_MARK = "is_list_of_a_log"


def _log_in(node: Any) -> ast.Name | None:
    """Return the variable in `log[key]`."""
    is_entry = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice)
    return node.value if is_entry and isinstance(node.value, ast.Name) else None


def _appended(nodes: Iterable[Any]) -> Iterator[ast.Name]:
    """Yield the variable of each `log[key].append(y)`."""
    for node in nodes:
        is_append = isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "append"
        if is_append and (name := _log_in(node.func.value)):
            yield name


def _only_joined(node: Any, joined: list[ast.expr]) -> tuple[ast.Name, list[ast.expr]] | None:
    """Return `log` and the uses of `ys`, in `{key: stack(ys) for key, ys in log.items()}`."""
    match getattr(node, "generators", None) if type(node) is not ast.GeneratorExp else None:
        case [ast.comprehension(ast.Tuple([_, ast.Name(each)]), ast.Call(method, [], []))]:
            is_over_lists = getattr(method, "attr", None) == "items"
        case [ast.comprehension(ast.Name(each), ast.Call(method, [], []))]:
            is_over_lists = getattr(method, "attr", None) == "values"
        case _:
            return None
    names = (x for x in scopes.walk([node]) if isinstance(x, ast.Name) and x.id == each)
    uses: list[ast.expr] = [x for x in names if isinstance(x.ctx, ast.Load)]
    log = getattr(method, "value", None)
    is_harmless = is_over_lists and {*map(id, uses)} <= {*map(id, joined)}
    return (log, uses) if is_harmless and isinstance(log, ast.Name) else None


class Logs:
    """The logs of one function, which only its own loops append to and only it stacks.

    A variable that is used in any other way is no log, and its lists get real entries at once.

    Args:
        candidates: The function's own variables that no other code can read.
        joined: The first argument of each of its calls such as `torch.stack`.
    """

    def __init__(self, nodes: list[Any], candidates: set[str], joined: list[ast.expr]) -> None:
        uses = [(name, [node]) for node in joined if (name := _log_in(node))]
        uses += filter(None, (_only_joined(node, joined) for node in nodes))
        harmless = {*map(id, _appended(nodes)), *(id(name) for name, _ in uses)}
        read = (x for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store))
        self._names = candidates & {name.id for name in _appended(nodes)}
        self._names -= {x.id for x in read if id(x) not in harmless}
        self._names -= scopes.names_in(x.target for x in nodes if isinstance(x, ast.AugAssign))
        for node in (own for name, lists in uses if name.id in self._names for own in lists):
            setattr(node, _MARK, True)  # which a copy of the tree keeps

    def extended_in(self, body: list[ast.stmt]) -> frozenset[str]:
        """Return those that a loop appends to."""
        return frozenset(self._names & {name.id for name in _appended(scopes.own_nodes(body))})


def is_list_of_a_log(node: ast.expr) -> bool:
    """Whether an argument of `torch.stack` or the like has been found to be such a list."""
    return hasattr(node, _MARK)
