"""A carry that starts with Python's numbers in it, as in `scan(step, 0.0, xs)`.

The step gets them as they are, as it would in the plain loop. As a rule it makes tensors of them at
once, and the steps after the first are an ordinary call.
"""

from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.frontend.effects.snapshot import same
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.errors import UserError
from torchnerv.loops.call import RETURNED, Call, pair
from torchnerv.loops.trees import Tree, flattened, others_in

_NUMBERS = bool, int, float


def with_tensors(tree: Any, call: Call) -> Any:
    """Return a tree with scalar tensors for its numbers. Floats get the dtype of the sequences."""
    (leaves, structure), device = flattened(tree), call.xs[0].device if call.xs else None
    floats = (x for x in (*call.xs, *leaves) if isinstance(x, Tensor) and x.is_floating_point())
    dtype = next((x.dtype for x in floats), None)
    return structure.unflatten(
        [
            torch.tensor(x, dtype=dtype if isinstance(x, float) else None, device=device)
            if isinstance(x, _NUMBERS)
            else x
            for x in leaves
        ]
    )


class FirstSteps:
    """The steps that run on a carry which is not all tensors: one, or else two.

    Args:
        call: With no carry.

    Attributes:
        carry: What they have left.
        has_ended: Whether `until` has been true after one of them.
        rest: The call of the steps that remain. If the carry is still not all tensors, it has none,
            and its step keeps it as a neuron keeps its state.
        roots: The objects from which that step's Python starts.
        refusal: Why it has no kernel, if something in the carry that is no tensor keeps changing.
    """

    def __init__(self, call: Call, init: Any) -> None:
        self._call, self.carry = call, init
        self.roots, self.has_ended = call.roots, False
        self._ys: list[Any] = []
        self.refusal: Unsupported | None = None
        while len(self._ys) < min(2, call.steps) and (before := others_in(self.carry)):
            time = call.span(len(self._ys), len(self._ys) + 1).start
            self.carry, y = self._step(call.x_tree.filled([x[time] for x in call.xs]))
            self._ys.append(y)
            if call.until and call.until(self.carry):
                self.has_ended = True
                break
        self.rest = call.part(len(self._ys), call.steps)
        if not (after := others_in(self.carry)):
            tree, carry = Tree.of("init", self.carry)
            self.rest = self.rest._replace(carry_tree=tree, init=carry)
            return
        self._leaves, self._structure = flattened(self.carry)
        self.rest = self.rest._replace(step=self._keeping, until=call.until and self._until)
        self.roots = [*call.roots, self._leaves]
        if not all(map(same, before, after)):
            reason = "changes a Python number or object in its carry"
            self.refusal = Unsupported(reason, "Start it as a tensor, such as torch.tensor(0)")

    def _step(self, x: Any) -> tuple[Any, Any]:
        """Run a step. If it takes only tensors, as `torch.maximum` does, give it those."""
        step = self._call.step
        if self._ys or torch.compiler.is_compiling():
            return pair(step(self.carry, x))
        try:
            with (watch := Watch([step, self.carry])):
                return pair(step(self.carry, x))
        except (TypeError, AttributeError):
            if watch.effect:
                raise
            watch.restore()
        return pair(step(with_tensors(self.carry, self._call), x))

    def _keeping(self, _: None, x: Any) -> tuple[None, Any]:
        carry, y = pair(self._call.step(self._structure.unflatten(self._leaves), x))
        self._leaves[:], structure = flattened(carry)
        if structure != self._structure:
            raise UserError(f"{RETURNED} must keep the structure of init")
        return None, with_tensors(y, self._call) if others_in(y) else y

    def _until(self, _: None) -> Any:
        assert self._call.until
        return self._call.until(self._structure.unflatten(self._leaves))

    def joined(self, later: tuple[Any, Any] | None) -> tuple[Any, Any]:
        """Return the results of the whole call, given those of any remaining steps."""
        call, carry = self._call, self.carry
        tree, last = Tree.of("y", with_tensors(self._ys[-1], call))
        pieces = [tree.tensors(with_tensors(y, call), "an earlier step") for y in self._ys]
        shapes, rest = [y.shape for y in last], []
        if later:
            carry = self._structure.unflatten(self._leaves) if others_in(carry) else later[0]
            rest = [tree.tensors(later[1], "a later step")]
            shapes = [y.select(call.dim, 0).shape for y in rest[0]]
        pieces = [
            [y.expand(shape).unsqueeze(call.dim) for y, shape in zip(own, shapes, strict=True)]
            for own in pieces
        ] + rest
        columns = zip(*(pieces[::-1] if call.reverse else pieces), strict=True)
        return carry, tree.filled([torch.cat(own, call.dim) for own in columns])
