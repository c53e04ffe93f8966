import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer

from torchnerv.data import SequenceBuffer
from torchnerv.models import Spotter
from torchnerv.tasks import SpotterTask


class Echo(Spotter):
    """Says the classes that its inputs hold."""

    def forward(self, samples, state=None, resets=None):
        return F.one_hot(samples, 4).float(), None


def test_misnamed_repeated_and_stray_reports_are_false_alarms():
    spoken, said = (
        torch.tensor([*map(int, text.replace(" ", ""))])
        for text in ("0122 0133 011122 0133 0000 0", "0122 0122 012122 0000 0133 0")
    )
    streams = [{"inputs": said, "targets": spoken}]
    batches = SequenceBuffer(streams, batch_size=2, chunk_size=30, even_ranks=False)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (scores,) = trainer.validate(SpotterTask(Echo(8000, ["a", "b"], 8)), batches, verbose=False)
    assert scores["val/found"] == 2 / 4
    assert scores["val/false_alarms_per_hour"] == pytest.approx(3 / (23 * 0.02 / 3600))
