"""The values that a task of the user's own scores, which need not be its model's outputs.

Such a task may change a batch in a hook or in its `validation_step`, or the outputs before its
loss. So that step is run, and watched.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from torchnerv.cli.overrides import in_one_line
from torchnerv.cli.runs.stored.data import TRANSFER_HOOKS, as_dict, transferred
from torchnerv.cli.runs.stored.task import stored_task
from torchnerv.errors import UserError
from torchnerv.serialization.checkpoint import Checkpoint
from torchnerv.serialization.flat_model import REFUSALS, takes_state
from torchnerv.tasks import Task
from torchnerv.tasks.calling import Batch, Caller
from torchnerv.tasks.row_outputs import has_lanes
from torchnerv.tasks.watched_step import ModelCall, WatchedStep
from torchnerv.utils.trees import tensors_of

_AS_LOADED = "the batch as the task takes it"  # a key that no argument can be named after


class _Unscored(Task):
    """Comes just before `Task` among a task's bases, and keeps the outputs that it would score."""

    kept: list[Tensor]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.kept.append(Task.predict_step(self, batch, batch_idx))

    def log(self, *_: Any, **__: Any) -> None:
        """Drop the metrics."""


def _among(values: Tensor, outputs: Tensor) -> bool:
    return bool(torch.isin(*(x.double().nan_to_num() for x in (values, outputs))).all())


def _keeps_columns(values: Tensor, outputs: Tensor) -> bool:
    """Whether the values, if they have an axis like the outputs' last, have its order there."""
    width = outputs.shape[-1]
    known = outputs.nan_to_num().reshape(-1, width).double().unique(dim=0)
    found = (values.movedim(axis, -1) for axis, size in enumerate(values.shape) if size == width)
    joined = [torch.cat([known, x.nan_to_num().reshape(-1, width).double()]) for x in found]
    return not joined or any(len(rows.unique(dim=0)) == len(known) for rows in joined)


def _as_rows(scored: Tensor, calls: list[ModelCall], batch: Batch) -> Tensor | None:
    """Return the scored values with the batch's rows in their places, where that can be known."""
    outputs = calls[-1].outputs if calls else None
    selected = outputs is not None and _among(scored, outputs)  # reshaped, or without padding
    axes = 1 + has_lanes(batch)
    if selected and outputs is not None and outputs.dim() > axes and outputs.numel():
        selected = _keeps_columns(scored, outputs)
    if outputs is not None and scored.numel() == outputs.numel():
        if selected:
            return outputs
        if scored.squeeze().shape == outputs.squeeze().shape:
            return scored.reshape(outputs.shape)
    if scored.shape[:axes] == tensors_of(batch["inputs"])[0].shape[:axes]:
        return scored
    return outputs if selected else None


def _no_targets(batch: Batch) -> Tensor:
    x = tensors_of(batch["inputs"])[0]
    return torch.full(x.shape[: 1 + has_lanes(batch)], torch.nan, device=x.device)


def _forms(batch: Batch) -> list[Any]:
    """Return what validation's batches may be like, where a loader gives the inputs alone."""
    given: Any = batch[_AS_LOADED]
    if not isinstance(given, Tensor) and (isinstance(given, Mapping) or len(given) > 1):
        return [given]
    inputs, targets = batch["inputs"], _no_targets(batch)
    return [{"inputs": inputs, "targets": targets}, [inputs, targets], given]


def _has_nan(tree: Any) -> bool:
    return any(x.isnan().any() for x in tensors_of(tree))


class OwnTask:
    """Takes a `Caller`'s place, and returns what the run's task scores for a batch.

    Args:
        checkpoint: The run's, which the user trusts if it names their own classes.
        trust: Whether they do.
        trainer: Says on which device the task runs.
        data: The run's DataModule, for its hooks.

    Attributes:
        task: In evaluation mode, and set up as for validation.
        by_predict_step: Whether the values come from the task's `predict_step`, since its
            `validation_step` did not show them.
    """

    def __init__(
        self, checkpoint: Checkpoint, trust: bool, trainer: Any, data: LightningDataModule | None
    ) -> None:
        options: dict[str, Any] = {}
        if facts := checkpoint.speech or checkpoint.images:
            options["facts"] = facts
        if checkpoint.vocabulary:
            options["vocabulary"] = checkpoint.vocabulary
        task: Any = stored_task(checkpoint, trust, **options)
        self._name = type(task).__name__
        self._data = LightningDataModule() if data is None else data
        bases = (_Unscored,) if type(task) is Task else (type(task), _Unscored)
        task.__class__ = type(self._name, bases, {})
        self.task, self._device = task, trainer.strategy.root_device
        self.by_predict_step = self._without_targets = False
        self._calls: list[ModelCall] = []
        self._form, self._limited = 0, False
        self._set_up(checkpoint, trainer)

    def _set_up(self, checkpoint: Checkpoint, trainer: Trainer) -> None:
        """Call the hooks that come before a validation, in Lightning's order."""
        task = self.task
        task.trainer = self._data.trainer = trainer
        trainer.state.fn, trainer.validating = TrainerFn.VALIDATING, True
        trainer.datamodule = self._data  # type: ignore[attr-defined]
        task.prepare_data()
        task.setup(TrainerFn.VALIDATING)
        task.configure_model()
        if not checkpoint.is_export:
            task.on_load_checkpoint(checkpoint.contents)
            task.load_state_dict(checkpoint.contents["state_dict"], task.strict_loading)
        task.to(self._device).eval()
        with torch.no_grad():
            task.on_validation_start()

    def _with_targets(self, batch: Any) -> Any:
        """Give a batch of new data NaN for targets, since the task's code is written for some."""
        missing = isinstance(batch, Mapping) and "inputs" in batch and "targets" not in batch
        self._without_targets = missing
        return {**batch, "targets": _no_targets(dict(batch))} if missing else batch

    @torch.no_grad()
    def prepared(self, batch: Any) -> Batch:
        """Pass a loader's batch through the hooks of the DataModule and the task."""
        batch = transferred(self._with_targets(batch), self._device, self._data, self.task)
        known = as_dict(batch)
        if self._without_targets:
            known.pop("targets", None)
        return known | {_AS_LOADED: batch}

    def _step(self, batch: Batch, given: Any, number: int) -> Tensor | str:
        """Run the validation step, and return what it scores, or else why that is not known."""
        task, blind = self.task, self._without_targets or given is not batch[_AS_LOADED]
        targets = given[1:] if isinstance(given, list | tuple) else as_dict(given).get("targets")
        watch, task.kept, failure = WatchedStep(targets), [], None
        try:
            with warnings.catch_warnings(action="ignore"), watch.watching(task.model):
                task.on_validation_batch_start(given, number)
                task.validation_step(given, number)
        except UserError:
            raise
        except REFUSALS as error:
            failure = f"fails ({type(error).__name__}: {in_one_line(error)})"
        self._calls, self._limited = watch.calls, watch.limited
        if task.kept:
            found = task.kept[0]
        elif failure and (watch.scored is None or takes_state(task.model)):  # it may keep no state
            return failure
        elif watch.scored is None or (found := _as_rows(watch.scored, watch.calls, batch)) is None:
            return "scores values that cannot be matched with the batch's rows"
        if blind and _has_nan(found) and not _has_nan(batch["inputs"]):
            return "gives NaN without the targets"
        return found

    def _scored(self, batch: Batch, number: int) -> Tensor | str:
        """Like `_step`, with the first form of the batch that the step takes."""
        reasons = []
        for place, given in [*enumerate(_forms(batch))][self._form :]:
            if not isinstance(found := self._step(batch, given, number), str):
                self._form = place
                return found
            reasons.append(found)
        return reasons[0]

    def _values(self, batch: Batch, number: int) -> Tensor:
        if not self.by_predict_step:
            if not isinstance(found := self._scored(batch, number), str):
                return found
            if number or not is_overridden("predict_step", self.task, Task):
                raise UserError(
                    f"the validation_step of {self._name} {found}: give it a predict_step that "
                    "returns a row of outputs for each row"
                )
            self.by_predict_step = True
            self.task.on_predict_start()
        if number == 0:
            self.task.on_predict_epoch_start()
        return self.task.predict_step(batch[_AS_LOADED], number)

    @torch.no_grad()
    def __call__(self, model: nn.Module, batch: Batch, state: Any) -> tuple[Tensor, Any]:
        """Return the values, and the number of batches so far with the model's state.

        The task carries that state itself, and starts anew where `state` is None.
        """
        number = 0 if state is None else state[0]
        if number == 0:
            self.task.on_validation_epoch_start()
        values = self._values(batch if _AS_LOADED in batch else self.prepared(batch), number)
        carried = self._calls[-1].returned[1:] if self._calls and takes_state(model) else None
        return values, (number + 1, carried)

    @torch.no_grad()
    def is_its_model(self, checkpoint: Checkpoint, trust: bool, batch: Any) -> bool:
        """Whether the task scores just what the stored model gives for the inputs as they come.

        The model must get the very tensors of the batch, so that a change which this batch's
        values happen not to show, such as a clamp, is seen too.

        Args:
            checkpoint: The run's.
            trust: Whether it may name the user's own classes.
            batch: One that has been through the DataModule's hooks.
        """
        try:
            model = checkpoint.model(trust).eval()
        except RuntimeError:  # the weights are those of a wrapper that the task has put around it
            return False
        inputs = tensors_of(as_dict(batch)["inputs"])
        expected, _ = Caller(model)(model, as_dict(batch), None)
        expected = expected.clone()
        batch = self._with_targets(batch)
        for hook in (TRANSFER_HOOKS[0], TRANSFER_HOOKS[2]):
            if not is_overridden(hook, self._data):
                batch = getattr(self.task, hook)(batch, 0)
        self.task.on_validation_epoch_start()
        found = self._scored(as_dict(batch) | {_AS_LOADED: batch}, 0)
        if isinstance(found, str) or len(self._calls) != 1 or found is not self._calls[0].outputs:
            return False
        same = [*map(id, inputs)] == [*map(id, self._calls[0].arguments[: len(inputs)])]
        alike = found.shape == expected.shape and found.dtype == expected.dtype
        unchanged = same and alike and not self._limited
        return unchanged and found.allclose(expected, 1e-4, 1e-6, equal_nan=True)
