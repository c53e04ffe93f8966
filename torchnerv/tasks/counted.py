"""The outputs and targets of a batch that count, and their loss, with no wait for the device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.serialization.torch_losses import loss_option, torch_class
from torchnerv.tasks.calling import Batch
from torchnerv.utils.masks import real_steps, where
from torchnerv.utils.transfer import host_copy, on_host, to_device

Loss = Callable[..., Tensor]

_OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_OF_ELEMENTS = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HuberLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.SmoothL1Loss,
)


def are_classes(targets: Tensor) -> bool:
    return not targets.is_floating_point() and targets.dim() == 1


def scores_classes(outputs: Tensor, targets: Tensor) -> bool:
    """Whether the targets are the ids of classes that the outputs' last axis scores."""
    whole = not (targets.is_floating_point() or targets.is_complex())
    ids = whole and targets.shape == outputs.shape[:-1]
    return ids and outputs.dim() > 1 and outputs.shape[-1] > 1


def ignored_class(loss: Loss) -> int:
    """Return the id that marks a target as not counting, which by default is torch's."""
    return loss_option(loss, "ignore_index", -100)


def divisor(loss: Loss, outputs: Tensor, targets: Tensor, rows: int) -> Tensor | int:
    """Return what a mean loss divides by: the rows, or the summed weights of their classes."""
    if not scores_classes(outputs, targets):
        return rows
    counts, weights = targets != ignored_class(loss), None
    if isinstance(loss, _OF_CLASSES) or torch_class(loss) in _OF_CLASSES:
        weights = loss_option(loss, "weight")
    return counts.sum() if weights is None else (weights[targets * counts] * counts).sum()


def counting_mask(batch: Batch, targets: Tensor) -> Tensor | None:
    """Return which targets count, if the batch says so. It is on the host if that takes no wait."""
    given = {name: batch[name] for name in ("mask", "lengths") if name in batch}
    known: dict[str, Any] = {name: host_copy(value) for name, value in given.items()}
    if any(value is None for value in known.values()):
        known = {name: to_device(value, targets.device) for name, value in given.items()}
    mask = known["mask"].bool() if "mask" in known else None
    if mask is not None and mask.dim() > 2 and mask.shape[2:].numel() == 1:
        mask = mask.flatten(1)  # it has an axis for the features only to broadcast over them
    if "lengths" in known:
        real = real_steps(known["lengths"], len(targets))
        if mask is None:
            return real
        require_shape(real, mask)
        mask = where(real, mask, False)
    return mask


def counted_rows(outputs: Tensor, fields: Batch, mask: Tensor | None) -> tuple[Tensor, Batch]:
    """Return the outputs that count, one row each, and the same rows of the fields.

    How many there are decides a shape, so a mask that the host does not know costs one wait.
    """
    (mask,) = on_host(mask)
    last = max(0, outputs.dim() - 2) if mask is None else mask.dim() - 1
    index = None
    if mask is not None and not mask.all():
        require_shape(mask, outputs, *fields.values())
        index = to_device(mask.flatten().nonzero()[:, 0], outputs.device)

    def rows(tensor: Tensor) -> Tensor:
        flat = tensor.flatten(0, last)
        return flat if index is None else flat.index_select(0, index)

    return rows(outputs), {name: rows(value) for name, value in fields.items()}


def require_shape(mask: Tensor, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.shape[: mask.dim()] != mask.shape:
            raise IndexError(
                f"the mask or lengths are for {list(mask.shape)} targets, which is not how outputs "
                f"or targets of {list(tensor.shape)} begin"
            )


def mean_loss(loss: Loss, outputs: Tensor, targets: Tensor, /, **fields: Any) -> Tensor:
    """Return the loss of rows. That of none is a zero that reaches all parameters, for DDP."""
    if not len(targets):
        return outputs.sum()
    ignores = hasattr(loss, "ignore_index") or torch_class(loss) in _OF_CLASSES
    if ignores and not targets.is_floating_point():
        ignored = (targets == ignored_class(loss)).all()  # their mean would be 0 / 0
        return loss(outputs, targets.masked_fill(ignored, 0), **fields) * ~ignored
    return loss(outputs, targets, **fields)


def _masked_loss(loss: Any, outputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor | None:
    """Return the loss with all rows kept in place, or None if this loss cannot leave any out."""
    require_shape(mask, outputs, targets)
    outputs, targets = outputs.flatten(0, mask.dim() - 1), targets.flatten(0, mask.dim() - 1)
    left_out = ~mask.view(-1, *[1] * (outputs.dim() - 1))
    if torch_class(loss) in _OF_CLASSES and are_classes(targets):
        targets = targets.masked_fill(left_out.flatten(), ignored_class(loss))
        return mean_loss(loss, outputs.masked_fill(left_out, 0), targets)
    if type(loss) in _OF_ELEMENTS and loss.reduction == "mean" and outputs.shape == targets.shape:
        each = copy.copy(loss)
        each.reduction = "none"
        losses = each(outputs.masked_fill(left_out, 0), targets.masked_fill(left_out, 0))
        count = mask.sum().clamp(min=1) * outputs.shape[1:].numel()
        wide = torch.promote_types(losses.dtype, torch.float32)
        return losses.masked_fill(left_out, 0).sum(dtype=wide) / count
    return None


def counted_loss(loss: Loss, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
    """Return one of torch's losses of the rows that count.

    It waits for the device only if the host does not know the mask and the loss is not one of
    torch's usual ones.
    """
    if mask is not None and not mask.is_cpu:
        masked = _masked_loss(loss, outputs, targets, mask.contiguous())
        if masked is not None:
            return masked
    outputs, rows = counted_rows(outputs, {"targets": targets}, mask)
    return mean_loss(loss, outputs, rows["targets"])
