"""The trees of tensors that `scan` takes and gives, with errors that name the leaf."""

from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from torchnerv._compat.tensors import pytree
from torchnerv.errors import UserError

_LEAVES = Tensor, int, float
_DICTS = dict, OrderedDict, defaultdict


class _Fields:
    """Stands for a dataclass in torch's trees, so that the user's class need not be registered."""

    def __init__(self, instance: Any) -> None:
        names = getattr(instance, "__dict__", None) or [own.name for own in fields(instance)]
        self.context = type(instance), tuple(names)
        self.values = [_opened(getattr(instance, name)) for name in names]

    def flatten(self) -> tuple[list[Any], Any]:
        return self.values, self.context

    def flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        keys = map(pytree.GetAttrKey, self.context[1])
        return [*zip(keys, self.values, strict=True)], self.context

    @staticmethod
    def unflatten(values: Iterable[Any], context: Any) -> Any:
        """Return the dataclass itself. Its `__post_init__` has run once already."""
        instance = object.__new__(context[0])
        for name, value in zip(context[1], values, strict=True):
            object.__setattr__(instance, name, value)
        return instance


pytree.register_pytree_node(
    _Fields, _Fields.flatten, _Fields.unflatten, flatten_with_keys_fn=_Fields.flatten_with_keys
)


def _is_instance_of_dataclass(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor | type) and is_dataclass(leaf)


def _opened(tree: Any) -> Any:
    """Return a tree with `_Fields` in the place of each dataclass."""
    return pytree.tree_map(lambda x: _Fields(x) if _is_instance_of_dataclass(x) else x, tree)


def flattened(tree: Any) -> tuple[list[Any], Any]:
    """Return the leaves of a tree and its structure, in which a dataclass is a container."""
    leaves, structure = pytree.tree_flatten(tree)
    if any(_is_instance_of_dataclass(leaf) for leaf in leaves):
        return pytree.tree_flatten(_opened(tree))
    return leaves, structure


def _outline(tree: Any) -> dict[str, str]:
    """Return what a tree has at the path of each leaf."""
    leaves = pytree.tree_flatten_with_path(_opened(tree))[0]
    return {
        pytree.keystr(path): "None" if x is None else f"a {type(x).__name__}" for path, x in leaves
    }


class Tree(ABC):
    """The structure of tuples, lists, dicts and dataclasses, whose leaves are tensors or None.

    A plain loop comes here at each step. So Python's own containers have a class each, and only
    the others go through torch's trees.

    Attributes:
        name: Stands for the tree in messages.
        size: The number of its tensors.
    """

    name: str
    size: int

    @staticmethod
    def of(name: str, tree: Any) -> tuple["Tree", list[Tensor]]:
        """Return a tree's structure and its tensors."""
        tensors: list[Any] = []
        (found := _structure(tree, tensors)).name = name
        for x in tensors:
            if not isinstance(x, Tensor):
                kinds = zip(_outline(tree), flattened(tree)[0], strict=True)
                path = next(path for path, leaf in kinds if leaf is x)
                raise UserError(
                    f"{name}{path} is of type {type(x).__name__}, but scan takes tensors in "
                    "tuples, lists, dicts and dataclasses here. Wrap a number in torch.tensor"
                )
        return found, tensors

    @abstractmethod
    def filled(self, tensors: Sequence[Any]) -> Any:
        """Return the tree that has these tensors as its leaves."""

    @abstractmethod
    def leaves(self, tree: Any) -> list[Any] | None:
        """Return what another tree has in the places of the tensors, or None if it differs."""

    def each(self, columns: Sequence[Iterable[Tensor]]) -> Iterable[Any]:
        """Return the tree of each step, given the steps of each of its one or more tensors."""
        return map(self.filled, zip(*columns, strict=True))

    def tensors(self, tree: Any, what: str) -> list[Tensor]:
        """Return the tensors of another tree, which must have this structure."""
        if (leaves := self.leaves(tree)) is None:
            raise self.mismatch(tree, what)
        for x in leaves:
            if not isinstance(x, Tensor):
                raise self.mismatch(tree, what)
        return leaves

    def _example(self) -> Any:
        return self.filled([Tensor()] * self.size)

    def path(self, number: int) -> str:
        """Return the name of a tensor, such as `init['h'][0]`."""
        paths = [path for path, kind in _outline(self._example()).items() if kind != "None"]
        return self.name + paths[number]

    def mismatch(self, tree: Any, what: str) -> UserError:
        own, other = _outline(example := self._example()), _outline(tree)
        path = next((path for path in own | other if own.get(path) != other.get(path)), None)
        if path is None:
            found, expected = (pytree.tree_map(lambda _: ..., x) for x in (tree, example))
            return UserError(f"{what} is {found}, but {self.name} is {expected}")

        def at(outline: dict[str, str]) -> str:
            return outline.get(path) or (
                "a container" if any(p.startswith(path) for p in outline) else "missing"
            )

        return UserError(f"{self.name}{path} is {at(own)}, but in {what} it is {at(other)}")


class _Leaf(Tree):
    size = 1

    def filled(self, tensors: Sequence[Any]) -> Any:
        return tensors[0]

    def leaves(self, tree: Any) -> list[Any] | None:
        return [tree]

    def each(self, columns: Sequence[Iterable[Tensor]]) -> Iterable[Any]:
        return columns[0]


class _Nothing(Tree):
    size = 0

    def filled(self, tensors: Sequence[Any]) -> None:
        return None

    def leaves(self, tree: Any) -> list[Any] | None:
        return [] if tree is None else None


class _Sequence(Tree):
    """A tuple or a list."""

    def __init__(self, kind: Any, items: Iterable[Any], found: list[Any]) -> None:
        self._kind, self._is_flat, first = kind, True, len(found)
        self._parts: list[tuple[Tree, int, int]] = []  # each with the range of its tensors
        for item in items:
            start, part = len(found) - first, _structure(item, found)
            self._parts.append((part, start, start + part.size))
            self._is_flat = self._is_flat and isinstance(part, _Leaf)
        self.size = len(found) - first

    def filled(self, tensors: Sequence[Any]) -> Any:
        if self._is_flat:
            return self._kind(tensors)
        return self._kind([part.filled(tensors[start:stop]) for part, start, stop in self._parts])

    def leaves(self, tree: Any) -> list[Any] | None:
        if type(tree) is not self._kind or len(tree) != len(self._parts):
            return None
        if self._is_flat:
            return list(tree)
        found = []
        for k, (part, _, _) in enumerate(self._parts):
            if (own := part.leaves(tree[k])) is None:
                return None
            found += own
        return found


class _Dict(Tree):
    """A dict. Another may have its keys in any order."""

    def __init__(self, tree: dict[Any, Any], found: list[Any]) -> None:
        self._keys, self._values = list(tree), _Sequence(list, tree.values(), found)
        self.size = self._values.size

    def filled(self, tensors: Sequence[Any]) -> Any:
        values = self._values.filled(tensors)
        return {key: values[k] for k, key in enumerate(self._keys)}

    def leaves(self, tree: Any) -> list[Any] | None:
        if type(tree) not in _DICTS or len(tree) != len(self._keys):
            return None
        return self._values.leaves([tree[key] for key in self._keys if key in tree])


class _Registered(Tree):
    """A dataclass, or any other container that torch's trees know."""

    def __init__(self, tree: Any, found: list[Any]) -> None:
        leaves, self._spec = flattened(tree)
        self._leaves = _Sequence(list, [None if x is None else 0 for x in leaves], [])
        self.size = self._leaves.size
        found += [x for x in leaves if x is not None]

    def filled(self, tensors: Sequence[Any]) -> Any:
        return self._spec.unflatten(self._leaves.filled(tensors))

    def leaves(self, tree: Any) -> list[Any] | None:
        try:
            leaves = self._spec.flatten_up_to(tree)
        except ValueError:
            leaves, spec = flattened(tree)
            if spec != self._spec:
                return None
        return self._leaves.leaves(list(leaves))


def _structure(tree: Any, found: list[Any]) -> Tree:
    """Return the structure of a tree, and add its leaves to those `found`, unless they are None."""
    if isinstance(tree, _LEAVES):
        found.append(tree)
        return _Leaf()
    if tree is None:
        return _Nothing()
    if (kind := type(tree)) is tuple or kind is list:
        return _Sequence(kind, tree, found)
    return _Dict(tree, found) if kind is dict else _Registered(tree, found)


def others_in(tree: Any) -> list[Any]:
    """Return the leaves of a tree that are neither tensors nor None."""
    if tree is None or isinstance(tree, Tensor):
        return []
    if (kind := type(tree)) is tuple or kind is list or kind is dict:
        return [x for item in (tree.values() if kind is dict else tree) for x in others_in(item)]
    return [x for x in flattened(tree)[0] if x is not None and not isinstance(x, Tensor)]
