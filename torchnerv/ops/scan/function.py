"""Joins a program's kernels to autograd."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat import has_storage, saving_with_hooks, version
from torchnerv.ops.library import recomputed_gradients
from torchnerv.ops.scan.backends import Extent
from torchnerv.ops.scan.backends.interpreter import interpret
from torchnerv.ops.scan.frontend.lower import Lowered
from torchnerv.ops.scan.ir import Value
from torchnerv.ops.scan.program import Passes, Program


class Launch(NamedTuple):
    """All that a call's kernels need but its tensors.

    Attributes:
        leaves: What each of those tensors is.
        shapes: Of the last carries and then of each step's outputs, with the rows first.
        batch_major: Whether the outputs have their rows before their steps in memory.
    """

    program: Program
    passes: Passes
    leaves: list[Value]
    shapes: list[tuple[int, ...]]
    extent: Extent
    numbers: Sequence[float]
    batch_major: bool

    def frames(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return memory for a value of each frame, with zeros in the padding."""
        from torchnerv.ops.cpu import memory

        (rows, *rest), steps = shape, self.extent.steps
        tensor = memory.empty(
            (rows, steps, *rest) if self.batch_major else (steps, rows, *rest), dtype
        )
        if self.batch_major:
            tensor.transpose_(0, 1)  # a view could not be changed in place later
        return tensor if self.extent.lengths is None else tensor.zero_()


def _dense(tensor: Tensor, leading: int) -> Tensor:
    """Return the tensor, or a copy of it, that is dense beyond its `leading` axes."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.is_contiguous() and tensor.data_ptr():
        return tensor
    if tensor.data_ptr() and tensor[(0,) * leading].is_contiguous():
        return tensor
    once = tuple(slice(None if stride else 1) for stride in tensor.stride()[:leading])
    part = tensor[once]
    return part.new_empty(part.shape).copy_(part).expand(tensor.shape)


_LEADING = {"carry": 1, "input": 2, "row": 1, "weight": 0}


def _named(leaves: Iterable[Value], tensors: Iterable[Tensor | None]) -> dict[str, Tensor]:
    return {
        f"first{leaf.attr}" if leaf.op == "carry" else leaf.name: _dense(tensor, _LEADING[leaf.op])
        for leaf, tensor in zip(leaves, tensors, strict=True)
        if tensor is not None
    }


def _forward(
    launch: Launch, plan: Any, tensors: Sequence[Tensor], tape: Tensor | None
) -> list[Tensor]:
    loop, named, results = launch.program.loop, _named(launch.leaves, tensors), {}
    for place, shape in zip((*loop.carries, *loop.results), launch.shapes, strict=True):
        if place.op == "carry":
            results[f"last{place.attr}"] = torch.empty(shape, dtype=place.dtype, device="cpu")
        else:
            results[place.name] = launch.frames(shape, place.dtype)
    launch.passes.forward(plan, named | results, launch.numbers, tape)
    return list(results.values())


def _backward(
    ctx: Any, tape: Tensor, tensors: list[Any], cotangents: dict[Value, Tensor]
) -> list[Tensor | None]:
    launch: Launch = ctx.launch
    loop, kernel = launch.passes.backward(frozenset(cotangents))
    named, gradients = _named(launch.leaves, tensors), []
    named |= {f"cotangent{y.attr}": _dense(g, 2) for y, g in cotangents.items() if y.op == "output"}
    made = {
        target.name for target in (*loop.carries, *loop.results, *(o.target for o in loop.outers))
    }
    for leaf, shape, needed in zip(
        launch.leaves, ctx.shapes, ctx.needs_input_grad[1:], strict=True
    ):
        gradient, name = None, f"{leaf.op}_grad{leaf.attr}"
        if name in made and leaf.op == "input":
            gradient = named[name] = launch.frames(shape[1:], leaf.dtype)
        elif name in made:
            gradient = torch.zeros(shape, dtype=leaf.dtype, device="cpu")
            if leaf.op == "carry":  # a row's first value is read before its last is written
                named[f"first{leaf.attr}"] = _dense(cotangents.get(leaf, gradient), 1)
            named[f"last{leaf.attr}" if leaf.op == "carry" else name] = gradient
        gradients.append(gradient if needed else None)
    kernel(ctx.plan, named, launch.numbers, tape)
    return gradients


def _recomputed(
    ctx: Any, tensors: list[Any], cotangents: dict[Value, Tensor]
) -> list[Tensor | None]:
    """Return the gradients by the interpreter, which has derivatives of them and takes batches."""
    launch: Launch = ctx.launch
    loop = launch.program.loop
    for k, (tensor, then) in ctx.unsaved.items():
        if not tensor.is_inference() and version(tensor) != then:
            raise RuntimeError(
                "a tensor that a fused scan has read has been modified by an inplace operation, "
                "and this backward pass needs it as it was"
            )
        tensors[k] = tensor

    def plainly(*tensors: Tensor) -> list[Tensor]:
        results = interpret(
            loop, launch.extent, dict(zip(launch.leaves, tensors, strict=True)), launch.numbers
        )
        by_place = dict(zip((*loop.carries, *loop.results), results, strict=True))
        return [by_place[place].reshape(g.shape) for place, g in cotangents.items()]

    return recomputed_gradients(
        plainly, tensors, ctx.needs_input_grad[1:], list(cotangents.values())
    )


class FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, *tensors: Tensor) -> tuple[Tensor, ...]:
        passes, loop = launch.passes, launch.program.loop
        ctx.launch, ctx.plan = launch, passes.forward.plan(launch.extent)
        results = _forward(launch, ctx.plan, tensors, tape := passes.forward.new_tape(ctx.plan))
        # As in the plain loop, what the backward pass does not read may be changed before it.
        everything, saved, ctx.unsaved = saving_with_hooks(), list[Tensor | None](), {}
        for k, (leaf, tensor) in enumerate(zip(launch.leaves, tensors, strict=True)):
            if (everything or leaf in passes.read_back) and not tensor.is_inference():
                saved.append(tensor)
            elif leaf in passes.read_back:
                saved.append(tensor.clone())
            else:
                saved.append(None)
                ctx.unsaved[k] = tensor, tensor.is_inference() or version(tensor)
        ctx.save_for_backward(tape, *saved)
        ctx.shapes = [tensor.shape for tensor in tensors]
        ctx.set_materialize_grads(False)
        padded = launch.extent.lengths is not None  # a row of no steps hands its carry on
        ctx.mark_non_differentiable(
            *(
                result
                for place, result in zip((*loop.carries, *loop.results), results, strict=True)
                if place not in passes.differentiable and not (padded and place in passes.active)
            )
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *tensors = ctx.saved_tensors
        loop = ctx.launch.program.loop
        places = zip((*loop.carries, *loop.results), given, strict=True)
        cotangents = {place: g for place, g in places if g is not None}
        if not cotangents:
            return (None,) * (1 + len(tensors))
        if torch.is_grad_enabled() or not all(map(has_storage, cotangents.values())):
            return None, *_recomputed(ctx, tensors, cotangents)
        return None, *_backward(ctx, tape.contiguous(), tensors, cotangents)


def run_kernels(
    lowered: Lowered,
    program: Program,
    extent: Extent,
    given: Sequence[Tensor],
    outside: Sequence[Tensor],
    numbers: Sequence[float],
    batch_major: bool,
) -> list[Tensor]:
    """Return the last carries and then the outputs, given the first carries and then `xs`."""
    carries, rows = len(program.loop.carries), extent.batch
    tensors = [
        layout.enter(x, rows, 0) for layout, x in zip(lowered.given[:carries], given, strict=False)
    ]
    tensors += (lowered.given[k].enter(given[k], rows, 1) for k in lowered.inputs.values())
    tensors += outside
    leaves = [*program.loop.carries, *lowered.inputs, *lowered.sources]
    pairs = zip(leaves, tensors, strict=True) if torch.is_grad_enabled() else ()
    passes = program.passes(frozenset(leaf for leaf, tensor in pairs if tensor.requires_grad))
    shapes = [layout.kernel_shape(rows) for layout in lowered.results]
    launch = Launch(program, passes, leaves, shapes, extent, numbers, batch_major)
    if passes.active:
        results = FusedScan.apply(launch, *tensors)
    else:
        results = _forward(launch, passes.forward.plan(extent), tensors, None)
    return [
        layout.leave(x, rows, int(k >= carries))
        for k, (layout, x) in enumerate(zip(lowered.results, results, strict=True))
    ]
