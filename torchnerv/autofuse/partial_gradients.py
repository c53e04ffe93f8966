"""Refuses to give a part of a gradient as the whole, for what a kernel has put in a list.

Later steps have read those tensors within the kernel, where autograd does not see it. Whatever the
loop has started from gets its whole gradient. But such an entry would get only what comes from the
code after the loop.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any, NoReturn

from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchnerv._compat.modes import backward_inputs
from torchnerv._compat.tensors import pytree, set_gradient_hooks
from torchnerv.errors import BackendError


def _refuse(way: str) -> NoReturn:
    raise BackendError(
        f"{way} asks for the gradient of a tensor that a fused loop has put in a list. Its later "
        "steps have used that tensor within a kernel, so a part of the gradient would be missing. "
        'Run the loop as it is written for this, with fuse(..., backend="stepped").'
    )


class _NoHooks(OrderedDict[int, Any]):
    def __setitem__(self, *_: Any) -> NoReturn:
        _refuse("A hook")


_NO_HOOKS = _NoHooks()


class _Check:
    """A hook that raises if the gradient of one of some entries is wanted."""

    def __init__(self) -> None:
        self.entries: list[weakref.ref[Tensor]] = []

    def __call__(self, _: Any) -> None:
        entries = {id(x): x for own in self.entries if (x := own()) is not None}
        if any(x.retains_grad for x in entries.values()):
            _refuse("retain_grad")
        if not entries:
            return
        wanted = pytree.tree_leaves(backward_inputs(), lambda x: type(x) is GradientEdge)
        edges = {x[:2] for x in wanted if type(x) is GradientEdge}
        by_edge = edges and any((x.grad_fn, x.output_nr) in edges for x in entries.values())
        if by_edge or not entries.keys().isdisjoint(map(id, wanted)):
            _refuse("A backward pass")


class GradientGuard:
    """Watches the entries that are made of one run of a kernel.

    Args:
        results: Those of the kernel, through which a backward pass may go that meets no entry.
    """

    def __init__(self, results: Iterable[Tensor]) -> None:
        self._all = _Check()
        for node in {x.grad_fn for x in results if x.grad_fn}:
            node.register_prehook(self._all)

    def watch(self, entries: list[Tensor]) -> list[Tensor]:
        """Have every way of asking for the gradients of some entries raise, and return them."""
        for node, alike in groupby(entries, attrgetter("grad_fn")):
            if node is None:
                continue
            own, check = [*alike], _Check()
            check.entries += map(weakref.ref, own)
            self._all.entries += check.entries
            own[0].register_hook(check)  # which stays with the node, and so serves for them all
            for entry in own:
                set_gradient_hooks(entry, _NO_HOOKS)
        return entries


def guard_against_unused_nans(frames: Tensor, entries: list[Tensor]) -> None:
    """Have a backward pass raise if it would meet NaN in steps that the original's leaves out.

    A kernel goes back through all its steps, even if the loss has taken only an early entry.
    """
    if not entries or (node := entries[0].grad_fn) is None:
        return
    sums = frames.detach().reshape(len(frames), -1).sum(1)

    def check(gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[-1] is None:
            used = max((k + 1 for k, own in enumerate(gradients) if own is not None), default=0)
            if sums[:used].isfinite().all() and not sums[used:].isfinite().all():
                raise BackendError(
                    "The loss takes only early entries of a list that a fused loop has filled, and "
                    "later ones are not finite, which would spoil the gradient. End the loop "
                    'sooner, or run it as it is written, with fuse(..., backend="stepped").'
                )

    node.register_prehook(check)
