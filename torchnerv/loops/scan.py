"""`scan`, which runs a loop over time."""

from typing import Any

import torch
from torch import Tensor

from torchnerv.compiler.backends.registry import BACKENDS
from torchnerv.compiler.frontend.recording.recorder import Recorder
from torchnerv.errors import UserError
from torchnerv.loops.auto import costs
from torchnerv.loops.call import Call, Step, Until, checked
from torchnerv.loops.first_steps import FirstSteps, others_in, with_tensors
from torchnerv.loops.fusing import dispatch
from torchnerv.loops.graphs.compiled import compiled_scan, needs_one_graph
from torchnerv.loops.graphs.exported import exported_scan
from torchnerv.loops.masks.batch_first import (
    as_returned,
    find_axes,
    possible_axes,
    with_batch_first,
)
from torchnerv.loops.run import decline, run
from torchnerv.loops.trees import Tree
from torchnerv.utils.arguments import Lengths


def check_backend(backend: str) -> None:
    if backend not in ("auto", "fused", "stepped") and backend not in BACKENDS:
        names = ", ".join(["auto", "fused", "stepped", *BACKENDS])
        raise UserError(f"backend must be one of {names}, got {backend!r}")


def _without_steps(call: Call) -> tuple[Any, Any]:
    """Return `init`, and empty outputs whose shapes a step on zeros has shown, if one can."""
    x = [x.new_zeros(x.shape[1:]) for x in call.xs]
    try:
        with (
            dispatch.leaving_no_mark([call.step]) as new_watch,
            Recorder(dry_run=True).listening(),
            new_watch(),
        ):
            _, y = call.apply(call.init, x)
    except UserError:
        raise
    except Exception:  # the plain loop would not have called it
        return call.carry_tree.filled(call.init), None
    tree, ys = Tree.of("y", y)
    call.check_output(tree, ys)
    empty = [y.unsqueeze(call.dim).narrow(call.dim, 0, 0).clone() for y in ys]
    return call.carry_tree.filled(call.init), tree.filled(empty)


def _scan(call: Call, backend: str, roots: list[Any]) -> tuple[Any, Any]:
    warn = not getattr(getattr(call.step, "func", call.step), "is_silent", False)
    if torch.compiler.is_exporting():
        carry, tree, ys = exported_scan(call)
    elif call.steps == 0:
        compiling = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(_without_steps) if compiling else _without_steps)(call)
    elif torch.compiler.is_dynamo_compiling():
        return compiled_scan(call, backend, warn)
    else:
        carry, tree, ys = run(call, backend, roots, warn)
    return call.carry_tree.filled(carry), tree.filled(ys)


def _on_axes(call: Call, possible: list[list[int]], backend: str) -> tuple[Any, Any]:
    if not any(axes := find_axes(call, possible, call.roots)):
        return _scan(call, backend, call.roots)
    return as_returned(call, axes, *_scan(with_batch_first(call, axes), backend, call.roots))


def _with_masks(call: Call, backend: str) -> tuple[Any, Any]:
    """Run a call with `lengths` or `resets`, whose carry may have its batch on any axis."""
    possible = possible_axes(call)
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    if is_compiled and any(len(own) > 1 for own in possible):  # the step must then be tried
        return torch.compiler.disable(_on_axes)(call, possible, backend)
    return _on_axes(call, possible, backend)


def _from_numbers(call: Call, init: Any, backend: str) -> tuple[Any, Any]:
    """Run a call, given without its carry, whose `init` is not all tensors."""
    if call.steps == 0:
        first_y = call._replace(step=lambda _, x: (None, with_tensors(call.step(init, x)[1], call)))
        return init, _scan(first_y, backend, [])[1]
    first = FirstSteps(call, init)
    if first.has_ended or first.rest.steps == 0:
        return first.joined(None)
    if first.refusal and backend != "stepped":
        decline(first.refusal, call.step, backend, call.steps >= costs.FEWEST_STEPS)
        backend = "stepped"
    return first.joined(_scan(first.rest, backend, first.roots))


def scan(
    step: Step,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    dim: int = 0,
    reverse: bool = False,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reset_to: Any = None,
    until: Until | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Run a loop over time, as one kernel where that is possible.

    The results and all gradients are those of this loop:

    ```python
    carry, ys = init, []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    ys = torch.stack(ys)
    ```

    Whatever else the step reads, such as a module's parameters or a closed-over tensor, gets its
    gradient too. Every call runs its first step for real, so a kernel is never out of date.

    Args:
        step: Any callable that takes `(carry, x)` and returns `(carry, y)`.
        init: The first carry. Like `xs` and `y`, it is a tensor, or tuples, lists, dicts and
            dataclasses of tensors. It may also hold numbers, such as the 0.0 that starts a sum.
        xs: The sequences. Without any, the step gets None for `x`.
        length: The number of steps, which is needed where there is no `xs`.
        dim: The axis of time in each tensor of `xs` and `ys`.
        reverse: Whether to run from the last step to the first. `ys` stay in the order of `xs`.
        lengths: Each row's number of real steps. In the padding its carry stays as it is, its
            outputs are zeros, and `xs` may hold anything.
        resets: True where a row starts a new sequence. The carry does not cross that border in
            either direction, and `reset_to` takes its place.
        reset_to: A tree like `init`, or one tensor or number for all of it, which is broadcast.
            Zeros by default.
        until: Is asked after each step with the new carry, and returns one boolean. If that is
            true the loop ends, and `ys` has the steps that have run, that one included.
        backend: `"stepped"` is the plain loop, and `"fused"` a kernel for the tensors' device.
            `"cpu"` names the CPU's kernels, and `"triton"` those for a GPU or for Triton's
            interpreter. `"auto"` takes a kernel where there is one and it pays, and gives a
            `FusionWarning` where there is none.

    Returns:
        The last carry, and each `y` stacked along `dim`. With no steps the carry is `init`.

    Shape:
        - init: `[B, ...]` for a batch of B rows, or such as `[layers, B, ...]`. A loop with no
          batch may have any shapes.
        - xs and ys: `[T, B, ...]`, or `[B, T, ...]` with `dim=1`.
        - lengths: `[B]`.
        - resets: `[T, B]`, or `[B, T]` with any other `dim` than 0.

    Raises:
        ValueError: The carry changes its structure or shape, or the sequences differ in length.
            The message names the leaf. Or `lengths` or `resets` cannot be applied to state that the
            step keeps in attributes.
        BackendError: `backend="fused"`, `"cpu"` or `"triton"` cannot serve the call.

    Example:
        >>> cell, xs = nn.GRUCell(3, 8), torch.randn(100, 4, 3)
        >>> h, ys = scan(lambda h, x: (h := cell(x, h), h), torch.zeros(4, 8), xs)
        >>> ys.shape
        torch.Size([100, 4, 8])
    """
    check_backend(backend)
    if lengths is None and resets is None and others_in(init):
        call = checked(step, None, xs, length, dim, reverse, until=until)
        if until is None or not needs_one_graph():
            return _from_numbers(call, init, backend)
        init = with_tensors(init, call)  # a graph cannot ask `until` between its first steps
    call = checked(step, init, xs, length, dim, reverse, lengths, resets, reset_to, until)
    return _scan(call, backend, call.roots) if call.rows is None else _with_masks(call, backend)
