"""A whole model as the step that `export_c` takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.loops.call import Step
from torchnerv.loops.standalone import frames_like
from torchnerv.models.signal_model import SignalModel
from torchnerv.serialization.c_check import difference
from torchnerv.serialization.flat_model import (
    BATCH,
    REFUSALS,
    TIME,
    Axes,
    FlatModel,
    resized,
    takes_state,
)
from torchnerv.utils.trees import mapped, tensors_of

_TRIED_STEPS = 6


def _only(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else [*tensors]


def _streams(model: FlatModel, step: Step, state: Any, frame: list[Tensor], time: int) -> bool:
    """Whether a model gives a sequence the same outputs a step at a time as it does whole."""
    generator, ys = torch.Generator().manual_seed(0), []
    xs = [frames_like(x, _TRIED_STEPS, generator) for x in frame]
    try:
        whole, _ = model.start([torch.cat(x.unbind(), time) for x in xs])
        for k in range(_TRIED_STEPS):
            state, y = step(state, _only([x[k] for x in xs]))
            ys.append(tensors_of(y))
        for expected, found in zip(whole, zip(*ys, strict=True), strict=True):
            (axis,) = (a for a, size in enumerate(expected.shape) if size != found[0].shape[a])
            if difference(torch.cat(found, axis).view(expected.shape), expected):
                return False
    except REFUSALS:
        return False
    return True


@torch.no_grad()
def as_step(
    model: nn.Module, example: Any, axes: Axes | None, chunk_size: int | None
) -> tuple[Step, Any, Any]:
    """Return the step, the `init` and one frame of a model in float32, for a batch of one.

    Args:
        model: It is converted and put in evaluation mode, in place.
        example: A batch of its inputs.
        axes: Their batch axis and any time axis. By default those are found by trying.
        chunk_size: The steps in a frame. By default it is one step.

    Raises:
        UserError: The first state is not known, or the model needs several steps at once.
    """
    if not isinstance(model, SignalModel):  # whose own example has the dtype that its users need
        example = mapped(lambda x: x.float() if x.is_floating_point() else x, Tensor, example)
    flat, inputs = (
        FlatModel(model.eval().float(), (example,), takes_state(model)),
        tensors_of(example),
    )
    axes = flat.free_axes(inputs) if axes is None else axes
    time = next((axis for axis, name in axes.items() if name == TIME), None)
    if time is None and chunk_size is not None:
        raise UserError("chunk_size fixes the time axis, but the model's input has none")
    row = resized(inputs, {axis: 1 for axis, name in axes.items() if name == BATCH})
    if (state := flat.first_state(row, axes)) is None:
        raise UserError(
            "with state=None the model does not start from zeros, and C needs its first state as "
            f"tensors: give {type(model).__name__} a method initial_state(batch_size)"
        )

    def step(carry: list[Tensor], x: Any) -> tuple[list[Tensor], Any]:
        results = flat(tensors_of(x), carry)
        count = len(results) - len(carry)
        return [*results[count:]], _only(results[:count])

    frame = row if time is None else resized(row, {time: chunk_size or 1})
    is_by_steps = time is not None and chunk_size is None
    if is_by_steps and not _streams(flat, step, [*map(Tensor.clone, state)], frame, time or 0):
        raise UserError(
            "the model gives other outputs a step at a time than for a whole sequence, as one "
            "does that reads later steps or keeps no state. Give chunk_size=N, and each frame of "
            "the export is a sequence of N steps"
        )
    return step, state, _only(frame)
