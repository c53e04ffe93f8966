"""Training a spotter, and scoring it by the words that it finds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnerv.models.spotter import Spotter, Word, find_words
from torchnerv.tasks.calling import Batch
from torchnerv.tasks.task import Task


def _hits(spoken: list[Word], reported: list[Word]) -> int:
    """Count the spoken words that a report of their label overlaps. Each report counts once."""
    left = list(reported)
    for word in spoken:
        alike = (r for r in left if r.label == word.label)
        if hit := next((r for r in alike if r.start < word.end and word.start < r.end), None):
            left.remove(hit)
    return len(reported) - len(left)


class SpotterTask(Task):
    """A `Task` for a `Spotter`, whose validation batches are whole streams.

    Beside the loss, it logs `val/found`, the share of words that are found and rightly named, and
    `val/false_alarms_per_hour`, which counts every other report.
    """

    model: Spotter

    def _outputs(self, batch: Batch, stage: str) -> Tensor:
        outputs = super()._outputs(batch, stage)
        if stage == "val":
            self._count(outputs, batch)
        # The loss takes logits, and the logarithms of probabilities are such.
        return outputs if stage == "predict" else outputs.clamp(min=1e-30).log()

    def _count(self, outputs: Tensor, batch: Batch) -> None:
        ideal = F.one_hot(batch["targets"], outputs.shape[2])
        for lane, steps in enumerate(batch["lengths"].tolist()):
            spoken, reported = (
                [*find_words(rows[:steps, lane].tolist(), self.model.threshold)]
                for rows in (ideal, outputs)
            )
            self._counts += torch.tensor(
                [len(spoken), len(reported), _hits(spoken, reported), steps]
            )

    def _score(self, outputs: Tensor, rows: Batch) -> None:
        """The accuracy of steps is left out, since most steps are no word."""

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._counts = torch.zeros(4, dtype=torch.int64)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        spoken, reported, hits, steps = (
            torch.stack(self._from_all_ranks(self._counts)).sum(0).tolist()
        )
        hours = steps * self.model.hop / self.model.sample_rate / 3600
        if spoken:
            self.log("val/found", hits / spoken, prog_bar=True)
        self.log("val/false_alarms_per_hour", (reported - hits) / hours)
