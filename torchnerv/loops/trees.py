"""The trees of tensors that `scan` takes and gives, with errors that name the leaf."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from torchnerv._compat.tensors import pytree
from torchnerv.errors import UserError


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


class Tree:
    """The structure of tuples, lists, dicts and dataclasses, whose leaves are tensors or None.

    A tensor or a tuple of tensors takes a shorter way, since a plain loop comes here at each step.
    """

    def __init__(self, name: str, spec: Any, present: list[bool]) -> None:
        self.name, self._spec, self._present = name, spec, present

    @classmethod
    def of(cls, name: str, tree: Any) -> tuple["Tree", list[Tensor]]:
        """Return a tree's structure and its tensors. `name` stands for it in messages."""
        if isinstance(tree, Tensor):
            return cls(name, Tensor, [True]), [tree]
        if type(tree) is tuple and all(isinstance(leaf, Tensor) for leaf in tree):
            return cls(name, tuple, [True] * len(tree)), list(tree)
        leaves, spec = flattened(tree)
        for k, leaf in enumerate(leaves):
            if leaf is not None and not isinstance(leaf, Tensor):
                raise UserError(
                    f"{name}{list(_outline(tree))[k]} is of type {type(leaf).__name__}, but scan "
                    "takes tensors in tuples, lists, dicts and dataclasses here. Wrap a number in "
                    "torch.tensor"
                )
        tensors = [x for x in leaves if x is not None]
        return cls(name, spec, [x is not None for x in leaves]), tensors

    def filled(self, tensors: Sequence[Any]) -> Any:
        """Return the tree that has these tensors as its leaves."""
        if self._spec is Tensor:
            return tensors[0]
        if self._spec is tuple:
            return tuple(tensors)
        if len(tensors) < len(self._present):
            places = [sum(self._present[:k]) for k in range(len(self._present))]
            tensors = [
                tensors[k] if there else None
                for k, there in zip(places, self._present, strict=True)
            ]
        return self._spec.unflatten(tensors)

    def leaves(self, tree: Any) -> list[Any] | None:
        """Return what another tree has in the places of the tensors, or None if it differs."""
        if self._spec is Tensor:
            return [tree]
        if self._spec is tuple:
            return list(tree) if type(tree) is tuple and len(tree) == len(self._present) else None
        try:
            leaves = self._spec.flatten_up_to(tree)
        except ValueError:
            leaves, spec = flattened(tree)
            if spec != self._spec:
                return None
        if any(x is not None and not there for x, there in zip(leaves, self._present, strict=True)):
            return None
        return [x for x, there in zip(leaves, self._present, strict=True) if there]

    def tensors(self, tree: Any, what: str) -> list[Tensor]:
        """Return the tensors of another tree, which must have this structure."""
        if (leaves := self.leaves(tree)) is not None and all(isinstance(x, Tensor) for x in leaves):
            return leaves
        raise self.mismatch(tree, what)

    def _example(self) -> Any:
        return self.filled([Tensor()] * sum(self._present))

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
