"""Runs a GPU's kernel beside the plain loop for a few steps, before `"auto"` first relies on it.

That loop is the recorded step in torch's operations. So none of the step's Python runs, and neither
its state nor a generator changes.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchnerv.errors import FusionWarning
from torchnerv.ops.library import recomputed_gradients
from torchnerv.ops.scan.backends import Extent
from torchnerv.ops.scan.backends.interpreter import interpret
from torchnerv.ops.scan.ir import HALVES, Value
from torchnerv.ops.scan.launch import Launch
from torchnerv.ops.transfer import capturing

_STEPS, _ROWS = 4, 19  # more rows than one program takes through a product
_LARGE = 5e3  # an entry that may stand for log 0, and must not hide the errors of the others


def plainly(launch: Launch, like: Mapping[Value, Tensor], *tensors: Tensor) -> list[Tensor]:
    """Return the plain loop's results for some carries and outputs, in the shapes of `like`."""
    loop, leaves = launch.program.loop, dict(zip(launch.leaves, tensors, strict=True))
    results = interpret(loop, launch.extent, leaves, launch.numbers)
    by_place = dict(zip((*loop.carries, *loop.results), results, strict=True))
    return [by_place[place].reshape(x.shape) for place, x in like.items()]


def _sample(launch: Launch, tensors: Sequence[Tensor]) -> tuple[Launch, list[Tensor]]:
    """Return the launch for the first few frames, in which some rows end early."""
    steps, rows = min(launch.extent.steps, _STEPS), min(launch.extent.batch, _ROWS)
    lengths = (steps - torch.arange(rows, device=launch.device) % 3).clamp(min=1)
    if launch.extent.lengths is not None:
        lengths = lengths.minimum(launch.extent.lengths[:rows])
    frames = {"input": (slice(steps), slice(rows)), "weight": ()}
    pairs = zip(launch.leaves, tensors, strict=True)
    return launch._replace(
        shapes=[(rows, *shape[1:]) for shape in launch.shapes],
        extent=Extent(steps, rows, lengths, launch.extent.reverse),
    ), [x.detach()[frames.get(leaf.op, slice(rows))] for leaf, x in pairs]


def _tolerance(launch: Launch) -> float:
    """It is wide, since rounding may tip a threshold, and a faulty kernel is far off."""
    chip, dtypes = launch.passes.target.chip, {v.dtype for v in launch.program.forward.values()}
    rounds = chip and chip.tf32 and torch.float32 in dtypes and launch.program.schedule.products()
    return 0.05 if rounds or dtypes & HALVES else 1e-3 if torch.float32 in dtypes else 1e-8


def _gaps(found: Tensor, expected: Tensor, is_gradient: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the errors of a tensor's ordinary and of its large entries, each with its scale."""
    if not expected.is_floating_point():
        share = (found != expected).double().mean()
        yield share, torch.ones_like(share)
        return
    found, expected = found.double(), expected.double()
    ordinary = expected.abs() < _LARGE
    yield (
        torch.where(ordinary, found - expected, 0).norm(),
        torch.where(ordinary, expected, 0).norm(),
    )
    # Whether a gradient through an infinity is NaN depends on the form of the derivative.
    large = ~ordinary & (expected.isfinite() if is_gradient else ~expected.isnan())
    relative = torch.where(found == expected, 0, found / expected - 1)
    yield torch.where(large, relative, 0).norm(), large.double().norm()


def _agree(
    found: Sequence[Tensor | None],
    expected: Sequence[Tensor | None],
    tolerance: float,
    are_gradients: bool = False,
) -> bool:
    gaps = [
        gap
        for own, right in zip(found, expected, strict=True)
        if right is not None
        for gap in _gaps(torch.zeros_like(right) if own is None else own, right, are_gradients)
    ]
    if not gaps:
        return True
    errors, sizes = map(torch.stack, zip(*gaps, strict=True))
    # A gradient whose terms cancel is nothing but rounding, so it has a share of the largest size.
    return bool((errors <= tolerance * (sizes + 1e-3 * sizes.max())).all())


def _disagreement(launch: Launch, tensors: Sequence[Tensor], given: frozenset[Value]) -> str | None:
    launch, tensors = _sample(launch, tensors)
    loop, tolerance = launch.program.loop, _tolerance(launch)
    results, plan, kept = launch.forward(tensors)
    found = dict(zip((*loop.carries, *loop.results), results, strict=True))
    if not _agree(results, plainly(launch, found, *tensors), tolerance):
        return "gives other results than the plain loop"
    if not given:
        return None
    cotangents = {
        place: (torch.arange(x.numel(), device=x.device) * math.e).cos().to(x.dtype).view(x.shape)
        for place, x in found.items()
        if place in given
    }
    gradients = launch.backward(plan, kept, tensors, [x.shape for x in tensors], cotangents)
    needs = [leaf in launch.passes.wanted for leaf in launch.leaves]
    leaves = [x.clone().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)]
    expected = recomputed_gradients(
        partial(plainly, launch, cotangents), leaves, needs, [*cotangents.values()]
    )
    agree = _agree(gradients, expected, tolerance, are_gradients=True)
    return None if agree else "gives other gradients than the plain loop"


def is_trusted(
    launch: Launch, tensors: Callable[[], Sequence[Tensor]], given: frozenset[Value] | None = None
) -> bool:
    """Whether a launch's kernels are known to be right. The first time, this waits for the device.

    Args:
        tensors: Returns one for each of the launch's leaves, with its first few steps at least.
        given: The results that have a cotangent, if the backward pass has begun. Until then, the
            backward kernel is checked for all results that can have one.
    """
    passes = launch.passes
    kernel: Any = passes.forward if given is None else passes.backward(given, None)[1]
    if kernel.verdict is not None or capturing(launch.device):
        return bool(kernel.verdict)
    given = frozenset(passes.differentiable) if given is None else given
    try:
        with (
            torch.no_grad(),
            torch.autocast(launch.device.type, enabled=False),
            saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # unseen by checkpointing
        ):
            fault = _disagreement(launch, tensors(), given)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way
        fault = f"cannot be compiled or launched ({type(error).__name__}: {error})"
    kernel.verdict = fault is None
    if given and not fault:
        backward: Any = passes.backward(given, None)[1]
        backward.verdict = True
    if fault:
        message = (
            f"a time loop runs in torch's operations, since its kernel on {launch.device} {fault}"
        )
        warnings.warn(message, FusionWarning, stacklevel=2)
    return kernel.verdict
