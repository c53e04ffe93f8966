"""The self-check, by which `"auto"` comes to rely on a GPU's kernel. It has two parts.

`is_trusted` runs the kernel beside its lowered loop in torch's operations, and `is_lowered_right`
runs that loop beside the step that it was lowered from. None of the step's Python runs, and neither
its state nor a generator changes.
"""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchnerv.compiler.ir.interpreter import interpret
from torchnerv.compiler.ir.loop import Extent
from torchnerv.compiler.ir.values import HALVES, Value
from torchnerv.compiler.runtime.launch import Launch
from torchnerv.compiler.runtime.program import Executable
from torchnerv.errors import FusionWarning
from torchnerv.utils.operators import recomputed_gradients
from torchnerv.utils.recent import Recent
from torchnerv.utils.transfer import capturing

STEPS, ROWS = 4, 19  # more rows than one program takes through a product
_LARGE = 5e3  # an entry that may stand for log 0, and must not hide the errors of the others
_OTHER_RESULTS = "gives other results than the plain loop"
_OTHER_GRADIENTS = "gives other gradients than the plain loop"

_LOWERINGS = Recent[Hashable, tuple[object, bool]](1024)
"""Each lowered step that has been checked, which is kept so that its id is, and the verdict."""


class Undecided(Exception):
    """A call's first steps do not allow a comparison."""


def interpreted(launch: Launch, like: Mapping[Value, Tensor], *tensors: Tensor) -> list[Tensor]:
    """Return the plain loop's results for some carries and outputs, in the shapes of `like`."""
    loop, leaves = launch.program.loop, dict(zip(launch.leaves, tensors, strict=True))
    results = interpret(loop, launch.extent, leaves, launch.numbers)
    by_place = dict(zip((*loop.carries, *loop.results), results, strict=True))
    return [by_place[place].reshape(x.shape) for place, x in like.items()]


def _sample(launch: Launch, tensors: Sequence[Tensor]) -> tuple[Launch, list[Tensor]]:
    """Return the launch for the first few frames, in which some rows end early."""
    steps, rows = min(launch.extent.steps, STEPS), min(launch.extent.batch, ROWS)
    lengths = (steps - torch.arange(rows, device=launch.device) % 3).clamp(min=1)
    if launch.extent.lengths is not None:
        lengths = lengths.minimum(launch.extent.length_tensor()[:rows].to(launch.device))
    extent = Extent(
        steps, rows, launch.executable.backend.row_lengths(lengths), launch.extent.reverse
    )
    shapes = [(rows, *shape[1:]) for shape in launch.shapes]
    frames = {"input": (slice(steps), slice(rows)), "weight": ()}
    pairs = zip(launch.leaves, tensors, strict=True)
    sampled = [x.detach()[frames.get(leaf.op, slice(rows))] for leaf, x in pairs]
    return launch._replace(shapes=shapes, extent=extent), sampled


def _tolerance(launch: Launch) -> float:
    """Return a wide one, since rounding may tip a threshold, and a faulty kernel is far off."""
    dtypes = {value.dtype for value in launch.program.forward.values()}
    rounds = launch.executable.backend.rounds_products and launch.program.schedule.products()
    if dtypes & HALVES or (rounds and torch.float32 in dtypes):
        return 0.05
    return 1e-3 if torch.float32 in dtypes else 1e-8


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


def made_up(x: Tensor) -> Tensor:
    """Return a tensor like `x` of unlike numbers between -1 and 1, which takes no generator."""
    return (torch.arange(x.numel(), device=x.device) * math.e).cos().to(x.dtype).view(x.shape)


def _disagreement(launch: Launch, tensors: Sequence[Tensor], given: frozenset[Value]) -> str:
    launch, tensors = _sample(launch, tensors)
    loop, tolerance = launch.program.loop, _tolerance(launch)
    results, plan, kept = launch.forward(tensors)
    found = dict(zip((*loop.carries, *loop.results), results, strict=True))
    if not _agree(results, interpreted(launch, found, *tensors), tolerance):
        return _OTHER_RESULTS
    if not given:
        return ""
    cotangents = {place: made_up(x) for place, x in found.items() if place in given}
    gradients = launch.backward(plan, kept, tensors, [x.shape for x in tensors], cotangents)
    needs = [leaf in launch.executable.wanted for leaf in launch.leaves]
    leaves = [x.clone().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)]
    expected = recomputed_gradients(
        partial(interpreted, launch, cotangents), leaves, needs, [*cotangents.values()]
    )
    agree = _agree(gradients, expected, tolerance, are_gradients=True)
    return "" if agree else _OTHER_GRADIENTS


def difference(
    found: Sequence[Tensor], expected: Sequence[Tensor], tensors: Sequence[Tensor], launch: Launch
) -> str:
    """Return how two sets of results differ, or their gradients for `tensors`. "" if they agree."""
    tolerance = _tolerance(launch)
    if not _agree([*map(Tensor.detach, found)], [*map(Tensor.detach, expected)], tolerance):
        return _OTHER_RESULTS
    leaves = [x for x in tensors if x.requires_grad]

    def gradients(results: Sequence[Tensor]) -> Sequence[Tensor]:
        live = [y for y in results if y.requires_grad]
        if not live:
            return [*map(torch.zeros_like, leaves)]
        return torch.autograd.grad(live, leaves, [*map(made_up, live)], materialize_grads=True)

    agree = _agree(gradients(found), gradients(expected), tolerance, are_gradients=True)
    return "" if agree else _OTHER_GRADIENTS


def _finds_no_fault(launch: Launch, find_fault: Callable[[], str], failure: str) -> bool:
    """Run one part of the check, and warn if it finds a fault.

    Args:
        failure: The fault, if that part raises an error.
    """
    try:
        with (
            torch.no_grad(),
            torch.autocast(launch.device.type, enabled=False),
            saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # unseen by checkpointing
        ):
            fault = find_fault()
    except (torch.OutOfMemoryError, Undecided):
        raise
    except Exception as error:  # a compiler can fail in any way
        fault = f"{failure} ({type(error).__name__}: {error})"
    if fault:
        message = (
            f"a time loop runs in torch's operations, since its kernel on {launch.device} {fault}"
        )
        warnings.warn(message, FusionWarning, stacklevel=3)
    return not fault


def is_trusted(
    launch: Launch, tensors: Callable[[], Sequence[Tensor]], given: frozenset[Value] | None = None
) -> bool:
    """Whether a launch's kernels compute its loop. The first time, this waits for the device.

    Args:
        tensors: Returns one for each of the launch's leaves, with its first few steps at least.
        given: The results that have a cotangent, if the backward pass has begun. Until then, the
            backward kernel is checked for all results that can have one.
    """
    executable, verdicts = launch.executable, launch.executable.verdicts
    kernel = executable.forward if given is None else executable.backward(given).kernel
    if kernel in verdicts or capturing(launch.device):
        return verdicts.get(kernel, False)
    scored = frozenset(executable.differentiable) if given is None else given
    verdicts[kernel] = _finds_no_fault(
        launch, lambda: _disagreement(launch, tensors(), scored), "cannot be compiled or launched"
    )
    if scored and verdicts[kernel]:
        verdicts[executable.backward(scored).kernel] = True
    return verdicts[kernel]


def lowering_verdict(lowered: object, executable: Executable) -> bool | None:
    """Return what `is_lowered_right` has found, or None if it has not been asked."""
    known = _LOWERINGS.get((id(lowered), executable.wanted, executable.backend))
    return known and known[1]


def has_failed(lowered: object, executable: Executable) -> bool:
    """Whether either part of the check has found a fault so far."""
    return False in (
        executable.verdicts.get(executable.forward),
        lowering_verdict(lowered, executable),
    )


def is_lowered_right(lowered: object, launch: Launch, find_fault: Callable[[], str]) -> bool:
    """Whether a launch's loop computes its step. The first time, this waits for the device.

    Args:
        lowered: What the step was lowered to. The verdict stays with it and not with the kernel,
            since a step that is lowered wrongly may get the kernel of another.
        find_fault: Runs both forms, and returns their `difference`.
    """
    executable = launch.executable
    if (verdict := lowering_verdict(lowered, executable)) is not None or capturing(launch.device):
        return bool(verdict)
    try:
        verdict = _finds_no_fault(launch, find_fault, "cannot be compared with the step")
    except Undecided:
        return False
    _LOWERINGS.put((id(lowered), executable.wanted, executable.backend), (lowered, verdict))
    return verdict
