"""A loss of the user's own, which may work along time, on batches with padding."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchnerv.errors import UserError
from torchnerv.serialization.flat_model import REFUSALS
from torchnerv.tasks.calling import Batch, further_arguments
from torchnerv.tasks.counted import (
    Loss,
    counted_rows,
    counting_mask,
    divisor,
    mean_loss,
    require_shape,
)
from torchnerv.tasks.loss_axes import AxisWatch, Broadcast, NeedsRows, differ_by_one_axis
from torchnerv.utils.masks import where
from torchnerv.utils.transfer import on_host, to_device

_OUTPUTS, _TARGETS = "<outputs>", "<targets>"  # no argument can have these names


def _stretches(mask: Tensor) -> list[Tensor]:
    """Return the unbroken stretches of steps that count, as places in the flattened mask.

    Those of one length stand side by side in one `[length, count]`, the longest first. A mask of
    one axis is of rows, which have no order in time, so all that count come as one `[rows]`.
    """
    if mask.dim() == 1:
        return [mask.nonzero()[:, 0]]
    lanes = mask.flatten(1).t()
    changes = torch.nn.functional.pad(lanes.to(torch.int8), (1, 1)).diff()
    lane, start = (changes > 0).nonzero().t()
    lengths = (changes < 0).nonzero()[:, 1] - start
    first = start * len(lanes) + lane
    return [
        torch.arange(length)[:, None] * len(lanes) + first[lengths == length]
        for length in lengths.unique().flip(0).tolist()
    ]


def _cut(field: Any, mask: Tensor, stretches: list[Tensor]) -> Iterator[Any]:
    """Yield a field's part for each group of stretches. It may be by step, by lane or neither."""
    if isinstance(field, Tensor) and field.shape[: mask.dim()] == mask.shape:
        places = to_device(torch.cat([group.flatten() for group in stretches]), field.device)
        rows = field.flatten(0, mask.dim() - 1).index_select(0, places)
        parts = rows.split([group.numel() for group in stretches])
        for part, group in zip(parts, stretches, strict=True):
            yield part.unflatten(0, group.shape)
    elif isinstance(field, Tensor) and mask.dim() == 2 and field.shape[:1] == mask.shape[1:]:
        for group in stretches:
            yield field[to_device(group[0] % mask.shape[1], field.device)]
    else:
        yield from [field] * len(stretches)


class OwnLoss:
    """Calls a loss with the axes that the model gave, and with the batch's fields that it names.

    Where some targets do not count, it is called once for each length among the stretches of steps
    that do, with those stretches as its batch. The results are averaged by their numbers of
    targets. So it never sees padding, and a mean over steps is the mean over those that count.

    A loss that names `mask` or `lengths` leaves out the padding itself. It is called once, with
    zeros in the padding.

    Args:
        loss: Returns the mean loss of outputs and targets.
        time_major: Whether outputs are `[T, B, ...]` even in batches without `lengths` or `resets`.
    """

    def __init__(self, loss: Loss, time_major: bool) -> None:
        self._loss, self._time_major = loss, time_major
        self._names = further_arguments(loss, 2)
        self._scripted = isinstance(loss, torch.jit.ScriptModule | torch.jit.ScriptFunction)
        self._checked = False  # whether a batch has been through the loss under an `AxisWatch`
        self._reshape = False  # whether its targets need a last axis of one added or removed

    def mask(self, targets: Tensor, batch: Batch) -> Tensor | None:
        """Return which targets count. Lengths that the loss takes may be those of outputs alone."""
        lengths = batch.get("lengths") if "lengths" in self._names else None
        if lengths is not None and targets.shape[1:2] != lengths.shape:
            batch = {name: value for name, value in batch.items() if name != "lengths"}
        return counting_mask(batch, targets)

    def __call__(self, outputs: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """Return the mean loss of what counts."""
        if self._scripted and differ_by_one_axis(outputs, targets):
            raise UserError(
                f"a TorchScript loss could broadcast outputs of {list(outputs.shape)} with targets "
                f"of {list(targets.shape)} unseen: give them one shape"
            )
        given, targets = targets, _reshaped(targets, outputs) if self._reshape else targets
        try:
            return self._of_batch(outputs, targets, batch)
        except Broadcast:
            if self._reshape:
                raise UserError(
                    f"with outputs of {list(outputs.shape)} and targets of {list(given.shape)}, "
                    "the loss pairs values of [..., 1] with values of [...], and so each row with "
                    "all the others: give the two one shape wherever they meet"
                ) from None
            self._reshape = True
            return self(outputs, targets, batch)
        except NeedsRows as error:
            raise _needs_rows(outputs, error) from None
        except UserError:
            raise
        except REFUSALS as error:
            if self._checked:
                raise
            if differ_by_one_axis(outputs, targets):
                with suppress(*REFUSALS):
                    value = self(outputs, targets.reshape(outputs.shape), batch)
                    self._reshape = True
                    return value
            if self._takes_rows(outputs, targets, batch):
                raise _needs_rows(outputs, error) from error
            raise

    def _takes_rows(self, outputs: Tensor, targets: Tensor, batch: Batch) -> bool:
        try:
            rows, fields = counted_rows(outputs, {"targets": targets}, self.mask(targets, batch))
            self._loss(rows, fields["targets"])
        except REFUSALS:
            return False
        return rows.dim() < outputs.dim()

    def _of_batch(self, outputs: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        if not outputs.numel():
            return outputs.sum()
        fields = {name: batch[name] for name in self._names if name in batch}
        mask = self.mask(targets, batch)
        time_major = self._time_major or "resets" in batch or (mask is not None and mask.dim() > 1)
        masks_itself = "mask" in self._names or ("lengths" in fields and "mask" not in batch)
        (known,) = on_host(mask)
        if known is not None and not known.all():
            require_shape(known, outputs, targets)
            if not known.any():
                return outputs[:0].sum()  # a zero that reaches all parameters, for DDP
            if not masks_itself:
                fields |= {_OUTPUTS: outputs, _TARGETS: targets}
                value = self._of_stretches(fields, known, time_major)
                self._checked = True
                return value
        if known is not None and masks_itself:
            mask = to_device(known, outputs.device)
            if "mask" in self._names:
                fields["mask"] = mask
            outputs, targets = where(mask, outputs, 0), where(mask, targets, 0)
        value = self._of_whole(fields | {_OUTPUTS: outputs, _TARGETS: targets}, time_major)
        self._checked = True
        return value

    def _of_whole(self, arguments: Batch, time_major: bool) -> Tensor:
        fields = dict(arguments)
        outputs, targets = fields.pop(_OUTPUTS), fields.pop(_TARGETS)
        if self._checked:
            return mean_loss(self._loss, outputs, targets, **fields)
        with (watch := AxisWatch(outputs := outputs.contiguous(), targets, time_major)):
            value = mean_loss(self._loss, outputs, targets, **fields)
        watch.require_all_lanes()
        return value

    def _of_stretches(self, arguments: Batch, mask: Tensor, time_major: bool) -> Tensor:
        stretches, steps = _stretches(mask), len(mask)
        parts = zip(*(_cut(field, mask, stretches) for field in arguments.values()), strict=True)
        groups = [dict(zip(arguments, part, strict=True)) for part in parts]
        if mask.dim() == 1:
            return self._of_whole(groups[0], time_major=False)
        values, weights, zero = [], [], arguments[_OUTPUTS].new_zeros((), dtype=torch.float32)
        for group, places in zip(groups, stretches, strict=True):
            if "lengths" in group:
                group["lengths"] = torch.full_like(group["lengths"], len(places))
            weights.append(zero + divisor(self._loss, *_pair(group), places.numel()))
            try:
                values.append(self._of_whole(group, time_major).reshape(()))
            except REFUSALS:
                if len(places) == steps:
                    raise
                values.append(zero + torch.nan)
        # A stretch can be too short for the loss, as for a window or a difference of steps.
        for i, finite in enumerate(torch.stack(values).isfinite().tolist()):
            if not finite and len(stretches[i]) < steps:
                longer = _extended(groups[i], stretches[i].shape, steps)
                values[i] = self._of_whole(longer, time_major).reshape(())
        each, stacked = torch.stack(weights), torch.stack(values)
        each = each.to(torch.promote_types(each.dtype, stacked.dtype))
        return (stacked * each).sum() / each.sum().where(each.any(), 1)


def _reshaped(targets: Tensor, outputs: Tensor) -> Tensor:
    """Return the targets with a last axis of one added, or else without the one that they have."""
    return targets[..., None] if targets.dim() < outputs.dim() else targets.squeeze(-1)


def _pair(arguments: Batch) -> tuple[Tensor, Tensor]:
    return arguments[_OUTPUTS], arguments[_TARGETS]


def _extended(arguments: Batch, shape: torch.Size, steps: int) -> Batch:
    """Return the arguments with zeros after those of `[length, count, ...]`, up to `steps`."""
    return {
        name: torch.cat([x, x.new_zeros(steps - len(x), *x.shape[1:])])
        if isinstance(x, Tensor) and x.shape[:2] == shape
        else x
        for name, x in arguments.items()
    }


def _needs_rows(outputs: Tensor, cause: Exception) -> UserError:
    return UserError(
        f"a loss of your own gets sequences as [T, B, ...], here {list(outputs.shape)}, but this "
        f"one needs rows ({cause}). Begin it with `outputs, targets = outputs.flatten(0, 1), "
        "targets.flatten(0, 1)`"
    )
