"""Labels for frames of speech, and for whole utterances."""

from typing import Any

import torch
from torch import Tensor, nn

from torchnerv.errors import UserError
from torchnerv.models.output_units import add_denormalize, add_stored_denormalize, denormalize_of
from torchnerv.nn import Normalize
from torchnerv.serialization.checkpoint import KEY, require_same_classes
from torchnerv.serialization.metadata import SpeechFacts
from torchnerv.tasks import regression
from torchnerv.tasks.calling import Batch
from torchnerv.tasks.task import Task


class _Votes:
    """Each utterance's summed log posteriors. They are dropped once all its frames are in."""

    def __init__(self) -> None:
        self.right = self.decided = 0
        self.open: dict[int, tuple[Tensor, int, int, int]] = {}  # sum, frames in, all frames, label

    def add(self, number: int, scores: Tensor, frames: int, length: int, label: int) -> None:
        if number in self.open:
            earlier, seen, *_ = self.open.pop(number)
            scores, frames = earlier + scores, seen + frames
        if frames < length:
            self.open[number] = scores, frames, length, label
        else:
            self.decide(scores, label)

    def decide(self, scores: Tensor, label: int) -> None:
        self.right, self.decided = self.right + (int(scores.argmax()) == label), self.decided + 1


class FrameClassifier(Task):
    """A `Task` that also logs `val/utterance_accuracy`, where validation batches allow it.

    They then have `"utterances"`: for each target, its utterance's number and number of targets.
    An utterance gets the class whose log posteriors have the highest sum over its frames.

    Args:
        facts: A `SpeechDataModule`'s. Checkpoints keep them, and training first gives their mean
            and deviation to the model's first `Normalize`, and those of real targets to its last
            `Denormalize`. Under `MSELoss`, `L1Loss`, `HuberLoss` or `SmoothL1Loss`, a `SpeechDNN`,
            `nn.Sequential` or `Network` that ends in an `nn.Linear` gets that layer added.
    """

    _scales = False  # whether `facts` has the statistics of real targets

    def __init__(self, model: nn.Module, facts: SpeechFacts | None = None, **options: Any) -> None:
        super().__init__(model, **options)
        self.facts = facts
        one_value = facts and facts.regression and facts.outputs == 1
        if one_value and isinstance(self.loss, nn.CrossEntropyLoss):  # which would always be 0
            raise UserError(
                "the labels are real numbers: save classes as integers, or for a regression set "
                "loss._target_=torch.nn.MSELoss"
            )
        self._normalize = [m for m in model.modules() if isinstance(m, Normalize)][:1]
        if facts and not self._normalize and (facts.mean.any() or (facts.std != 1).any()):
            raise UserError(
                "the model has no torchnerv.nn.Normalize to hold the features' mean and variance: "
                "add one, or set data.normalize=false"
            )
        # A loaded regression model gives the targets' units as it is.
        is_trained = getattr(getattr(model, "facts", None), "regression", False)
        self._scales = bool(facts and facts.target_std is not None)
        if self._scales and regression.is_distance(self.loss) and not is_trained:
            add_denormalize(model)

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.facts and self._normalize:
            self._normalize[0].set(self.facts.mean, self.facts.std)
        if stage == "fit" and self._scales and (layer := denormalize_of(self.model)):
            facts: Any = self.facts
            layer.set(facts.target_mean, facts.target_std)

    def _training_outputs(self, batch: Batch) -> Tensor:
        outputs = super()._training_outputs(batch)
        if not (self.facts and self.facts.regression and regression.is_distance(self.loss)):
            return outputs
        if layer := denormalize_of(self.model):
            return regression.with_standard_gradient(outputs, layer.std, self.loss)
        if self._scales and self.global_step == 0:
            regression.require_within_reach(outputs, self.facts)
        return outputs

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._votes = _Votes()

    def _score(self, outputs: Tensor, rows: Batch) -> None:
        super()._score(outputs, rows)
        if "utterances" not in rows or not len(outputs):
            return
        facts = torch.cat([rows["utterances"], rows["targets"][:, None]], 1).cpu()
        utterances, place, frames = facts.unique(dim=0, return_inverse=True, return_counts=True)
        scores = outputs.cpu().double().log_softmax(-1)
        sums = scores.new_zeros(len(utterances), scores.shape[1]).index_add_(0, place, scores)
        for (number, length, label), total, seen in zip(
            utterances.tolist(), sums, frames.tolist(), strict=True
        ):
            self._votes.add(number, total.clone(), seen, length, label)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        total = _Votes()
        for votes in self._from_all_ranks(self._votes):
            total.right, total.decided = total.right + votes.right, total.decided + votes.decided
            for number, part in votes.open.items():
                total.add(number, *part)
        for scores, *_, label in total.open.values():  # cut short by a limit on the batches
            total.decide(scores, label)
        if total.decided:
            self.log("val/utterance_accuracy", total.right / total.decided)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["speech"] = self.facts and vars(self.facts)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require_same_classes(checkpoint, "speech", self.facts)
        weights = checkpoint["state_dict"]
        add_stored_denormalize(self.model, [name.removeprefix("model.") for name in weights])
        regression.fill_in_denormalize(self.model, weights, "model")
        super().on_load_checkpoint(checkpoint)
