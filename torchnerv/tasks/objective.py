"""A task's loss on a batch: what it is given, and which outputs and targets it refuses."""

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.serialization.torch_losses import loss_option, torch_class
from torchnerv.tasks.calling import Batch
from torchnerv.tasks.counted import (
    Loss,
    counted_loss,
    counted_rows,
    counting_mask,
    divisor,
    ignored_class,
    mean_loss,
    scores_classes,
)
from torchnerv.tasks.own_loss import OwnLoss

_TAKE_IDS = (nn.CrossEntropyLoss, nn.MultiMarginLoss, nn.NLLLoss)
_SUM_TOLERANCE = 0.02  # of probabilities, which may have been rounded to bfloat16
_OTHER_LOSSES = (
    "Choose the task's `loss`: torch.nn.MSELoss() for a regression, or "
    "torch.nn.BCEWithLogitsLoss() for yes-or-no labels. On the command line that is "
    "loss._target_=torch.nn.MSELoss"
)


def _without_single_axes(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


class Objective:
    """Applies a loss to the outputs and targets that count.

    Torch's losses get them as rows. A loss of the user's own gets them as `OwnLoss` says.

    Args:
        loss: The task's.
        chosen: Whether the user has surely chosen it. Cross-entropy then also takes targets that
            do not sum to one, such as counts.
        time_major: Whether the model's outputs are known to be `[T, B, ...]`.
    """

    def __init__(self, loss: Loss, chosen: bool, time_major: bool) -> None:
        self.loss, self._kind, self._chosen = loss, torch_class(loss), chosen
        self._own = None if self._kind else OwnLoss(loss, time_major)
        self._seen_probabilities = False

    def _matched(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the targets in the shape and dtype that one of torch's losses pairs row by row."""
        assert self._kind is not None
        ids = self._kind in _TAKE_IDS and not targets.is_floating_point()
        shape = outputs.shape[:-1] if ids else outputs.shape
        if self._kind is nn.CrossEntropyLoss and outputs.shape[1:][-1:] in ((), (1,)):
            if not ids:
                raise UserError(
                    "the targets are real numbers and the model has one output, so cross-entropy "
                    f"would always be 0. {_OTHER_LOSSES}"
                )
            if outputs.dim() < 2 or ((targets > 0) & (targets != ignored_class(self.loss))).any():
                raise UserError(
                    "the model has one output, but cross-entropy needs one for each class. "
                    f"{_OTHER_LOSSES}"
                )
        if targets.shape != shape:
            if _without_single_axes(targets.shape) != _without_single_axes(shape):
                cure = " The ids of classes must be integers." if self._kind in _TAKE_IDS else ""
                raise UserError(
                    f"for outputs of {list(outputs.shape)}, the loss {self._kind.__name__} needs "
                    f"targets of {list(shape)}, got {list(targets.shape)}.{'' if ids else cure}"
                )
            targets = targets.reshape(shape)
        if ids or targets.dtype != torch.int64 or self._kind is nn.MultiLabelMarginLoss:
            return targets
        return targets.to(torch.promote_types(outputs.dtype, torch.float32))

    def _require_probabilities(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        """Look at the first real targets under cross-entropy, by one wait for the device."""
        rows = counted_rows(outputs, {"targets": targets}, mask)[1]["targets"]
        rows = rows.detach().cpu().double()
        sums = rows.sum(-1)
        unnormalised = ((sums - 1).abs() > _SUM_TOLERANCE) & (sums != 0)
        if (rows < 0).any() or (not self._chosen and unnormalised.any()):
            raise UserError(
                "cross-entropy takes real targets as the probabilities of the classes, but these "
                f"are negative or do not sum to 1. {_OTHER_LOSSES}"
            )
        self._seen_probabilities = bool(sums.any())

    def _prepared(
        self, outputs: Tensor, targets: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """Return the targets for one of torch's losses, and the mask of those that count."""
        targets, mask = self._matched(outputs, targets), counting_mask(batch, targets)
        soft = self._kind is nn.CrossEntropyLoss and targets.is_floating_point()
        if soft and not self._seen_probabilities:
            self._require_probabilities(outputs, targets, mask)
        return targets, mask

    def __call__(self, outputs: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """Return the loss to train on."""
        if self._own is not None:
            return self._own(outputs, targets, batch)
        return counted_loss(self.loss, outputs, *self._prepared(outputs, targets, batch))

    def evaluate(
        self, outputs: Tensor, targets: Tensor, batch: Batch
    ) -> tuple[float, float, tuple[Tensor, Batch] | None]:
        """Return the batch's summed loss, what divides that, and the rows that count.

        The rows are the outputs with their `"targets"` and any `"utterances"`. There are none
        where a loss of the user's own takes targets that are laid out unlike the outputs.
        """
        if self._own is None:
            targets, mask = self._prepared(outputs, targets, batch)
        else:
            mask = self._own.mask(targets, batch)
            leading = max(1, outputs.dim() - 1) if mask is None else mask.dim()
            if outputs.shape[:leading] != targets.shape[:leading]:
                weight = float(outputs.shape[:leading].numel())
                return weight and float(self(outputs, targets, batch)) * weight, weight, None
        fields = {"targets": targets} | {n: batch[n] for n in ["utterances"] if n in batch}
        found, rows = counted_rows(outputs, fields, mask)
        if scores_classes(found, rows["targets"]):
            found, rows = counted_rows(found, rows, rows["targets"] != ignored_class(self.loss))
        if not (weight := float(divisor(self.loss, found, rows["targets"], len(found)))):
            return 0, 0, (found, rows)
        if self._own is not None:
            return float(self._own(outputs, targets, batch)) * weight, weight, (found, rows)
        value = float(mean_loss(self.loss, found, rows["targets"]))
        summed = loss_option(self.loss, "reduction") == "sum"
        return value if summed else value * weight, weight, (found, rows)
